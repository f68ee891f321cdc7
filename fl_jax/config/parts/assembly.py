"""Turns each section of the settings into its part. No part is given more than its section."""

import dataclasses
from collections.abc import Mapping

from fl_jax.checks import require_positive
from fl_jax.config import plugins
from fl_jax.config.parts.optimizers import build_client_optimizer, build_server_optimizer
from fl_jax.config.settings import Aggregator as AggregatorSettings
from fl_jax.config.settings import Clipping, Config
from fl_jax.errors import UsageError, users_mistake
from fl_jax.execution.placement import Placement
from fl_jax.federated.builder import central_training, federated_averaging
from fl_jax.federated.correction import Correction
from fl_jax.federated.methods.scaffold import Scaffold
from fl_jax.federated.round import FederatedAveraging
from fl_jax.models.custom import kind_for
from fl_jax.models.pretrained.checkpoint import Checkpoint
from fl_jax.models.pretrained.families import Pretrained, model_of
from fl_jax.models.pretrained.pretrained_model import Tuning
from fl_jax.models.recognizer.model import RecognizerModel
from fl_jax.models.selection import Selection
from fl_jax.models.speech_model import SpeechModel
from fl_jax.models.wrappers import AdaptedModel
from fl_jax.privacy import clipping as rules
from fl_jax.privacy.accounting.calibration import designed
from fl_jax.privacy.accounting.mechanism import PrivacyParameters
from fl_jax.privacy.aggregator import Aggregator
from fl_jax.privacy.clipping import AdaptiveClip
from fl_jax.privacy.noise import noise_with
from fl_jax.privacy.plan import PrivacyPlan
from fl_jax.privacy.seeds import Purpose, generator
from fl_jax.speech.tokenizer import Tokenizer


def build_model(config: Config, tokenizer: Tokenizer) -> SpeechModel:
    """The paper's recogniser, or the user's own."""
    if not config.lora.rank:
        is_partial = config.train or config.freeze or config.local
        return _plain_model(config, tokenizer, _selection(config) if is_partial else None)
    plain = _plain_model(config, tokenizer, selection=None)
    rng = generator(config.seed, Purpose.INITIAL_WEIGHTS)
    return AdaptedModel(plain, config.lora, _selection(config), rng)


def build_pretrained(config: Config, start: Checkpoint) -> Pretrained:
    tuning = Tuning(
        _selection(config),
        dropout=config.pretrained.dropout,
        dtype=config.model.dtype,
        remat=config.model.remat,
        fused_attention=config.model.attention == "cudnn",
        temperature=config.pretrained.temperature,
        blank_bonus=config.pretrained.blank_bonus,
        augment=config.augment if config.pretrained.augment else None,
    )
    return model_of(start, tuning)


def _selection(config: Config) -> Selection:
    # Noise in both factors would be squared in their product (arXiv:2403.12313).
    chosen = config.lora.freeze_random
    freeze_random = config.privacy.noisy if chosen is None else chosen
    return Selection(config.train, config.freeze, freeze_random, config.local)


def _plain_model(config: Config, tokenizer: Tokenizer, selection: Selection | None) -> SpeechModel:
    settings = config.model
    if settings.custom is not None:
        make = plugins.load("model.custom", settings.custom, settings.options, 2)
        with users_mistake(f"model.custom={settings.custom}: "):
            kind = kind_for(make, tokenizer.size)
            return kind(make, config.augment, tokenizer, 4 * settings.size.width, selection)
    return RecognizerModel(settings, config.augment, tokenizer, selection=selection)


def build_clipping(
    settings: Clipping, measured: Mapping[str, float] | None = None
) -> rules.Clipping | None:
    """`measured` holds the budgets of split=public."""
    if plugins.is_import_path(settings.kind):
        rule = plugins.load("clipping.kind", settings.kind, settings.options, 1)(settings.bound)
        if not isinstance(rule, rules.Clipping):
            raise UsageError(f"{settings.kind} must make a callable that has a `sensitivity`.")
        with users_mistake(f"{settings.kind}: "):
            require_positive("sensitivity", rule.sensitivity)
        return rule
    split = "uniform" if settings.split == "public" else settings.split
    per_layer = rules.PerLayerClip(
        settings.bound, split, settings.rule, measured or settings.budgets
    )
    adapting = (settings.quantile, settings.rate, settings.count_noise)
    built_in: dict[str, rules.Clipping | None] = {
        "none": None,
        "global": rules.GlobalClip(settings.bound),
        "per_layer": per_layer,
        "adaptive": AdaptiveClip(settings.bound, *adapting),
        "adaptive_per_layer": AdaptiveClip(per_layer, *adapting),
    }
    if settings.kind not in built_in or settings.options:
        raise UsageError(
            f"clipping.kind must be one of {', '.join(built_in)}, or an import path, which alone "
            f"takes clipping.options; got {settings.kind}"
        )
    return built_in[settings.kind]


def build_aggregator(settings: AggregatorSettings) -> Aggregator | None:
    if settings.kind is None:
        return None
    aggregator = plugins.load("aggregator.kind", settings.kind, settings.options, 0)()
    if not isinstance(aggregator, Aggregator):
        raise UsageError(f"{settings.kind} must make an object with `init`, `encode` and `decode`.")
    return aggregator


def build_correction(name: str | None) -> Correction | None:
    if name is None:
        return None
    if name == "scaffold":
        return Scaffold()
    is_path = plugins.is_import_path(name)
    correction = plugins.load("client.correction", name, {}, 0)() if is_path else None
    if not isinstance(correction, Correction):
        raise UsageError(
            f"client.correction must be scaffold, or the import path of a Correction; got {name}"
        )
    return correction


def design_parameters(config: Config, population: int) -> PrivacyParameters:
    """Who takes part and how the noise is correlated, but not yet how much of it there is."""
    privacy, delta = config.privacy, config.privacy.delta_for(population)
    with users_mistake():
        return designed(
            population,
            config.cohort_size,
            config.rounds,
            sampling="fixed" if config.mode == "central" else config.cohort_sampling,
            noise=privacy.noise if privacy.noisy else "independent",
            separation=privacy.separation,
            target=None if privacy.epsilon is None else (privacy.epsilon, delta),
            bits=privacy.bits if privacy.noisy and privacy.noise == "skellam" else None,
        )


def build_plan(
    config: Config,
    parameters: PrivacyParameters,
    clipping: rules.Clipping | None,
    secret: bytes | None = None,
) -> PrivacyPlan:
    """The one place where a run's noise is made."""
    z = parameters.noise_multiplier
    with users_mistake():
        return PrivacyPlan(
            parameters.population,
            parameters.cohort_size,
            clipping,
            noise_with(z, parameters.correlation) if z else None,
            parameters.sampling,
            parameters.separation,
            config.drop_out,
            secret=secret,
        )


def build_algorithm(
    config: Config, model: SpeechModel, placement: Placement, plan: PrivacyPlan
) -> FederatedAveraging:
    server = build_server_optimizer(config.server, config.rounds)
    if config.mode == "central":
        return central_training(
            model.loss,
            optimizer=server,
            batches_per_step=plan.cohort_size,
            has_aux=True,
            mesh=placement.mesh,
            clients_per_chunk=config.speed.clients_per_chunk,
            freeze=model.frozen,
        )
    client, clip_norm = config.client, None
    if client.correction:  # It must see the gradients that the steps really take.
        client, clip_norm = dataclasses.replace(client, clip_norm=None), client.clip_norm
    return federated_averaging(
        model.loss,
        plan=plan,
        client_optimizer=build_client_optimizer(client),
        client_clip_norm=clip_norm,
        server_optimizer=server,
        aggregator=build_aggregator(config.aggregator),
        correction=build_correction(config.client.correction),
        local=config.local,
        proximal=config.client.proximal,
        weighting=config.client.weighting,
        has_aux=True,
        mesh=placement.mesh,
        clients_per_chunk=config.speed.clients_per_chunk,
        freeze=model.frozen,
    )
