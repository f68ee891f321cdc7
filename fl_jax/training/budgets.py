"""Measures each layer on the public speakers, and makes clipping budgets of that."""

import numpy as np
from jaxtyping import PyTree

from fl_jax.config.parts import assembly, feeding
from fl_jax.config.settings import Config
from fl_jax.data import partition
from fl_jax.data.utterances import Utterances
from fl_jax.data.waves.cohorts import WaveCounts
from fl_jax.errors import UsageError
from fl_jax.execution.placement import Placement
from fl_jax.federated.diagnostics import Diagnostics
from fl_jax.models.speech_model import SpeechModel
from fl_jax.privacy.clipping import GlobalClip, PerLayerClip
from fl_jax.privacy.plan import PrivacyPlan
from fl_jax.privacy.seeds import Purpose, generator, seed_key
from fl_jax.trees.parts import trained_part

# {layer: {diagnostic: value}}
Layers = dict[str, dict[str, float]]

_MOST_SPEAKERS = 256
# A layer that the public speech happens not to move must still be able to learn.
_LEAST_SHARE = 1e-3


def diagnose_public(
    config: Config,
    public: Utterances,
    model: SpeechModel,
    placement: Placement,
    params: PyTree,
) -> Layers:
    """The diagnostics of one round of public clients' local training."""
    clients = partition.by_speaker(public)
    everyone = PrivacyPlan(len(clients), len(clients), GlobalClip(config.clipping.bound))
    model = feeding.model_for_training(config, model, placement)
    algorithm = assembly.build_algorithm(config, model, placement, everyone)
    state = algorithm.init(model.for_round(params))
    chosen = generator(config.seed, Purpose.SAMPLING).permutation(len(clients))[:_MOST_SPEAKERS]
    cohorts = feeding.build_cohorts(config, public, clients, model, algorithm, config.seed)
    waves = cohorts.waves(placement.own_share(chosen), 0, WaveCounts())
    return Diagnostics(algorithm, rounds=1)(state, waves, seed_key(config.seed, Purpose.ROUNDS))


def budgets_from(layers: Layers, config: Config, model: SpeechModel) -> dict[str, float]:
    """C_h ∝ M_h^power, where M_h is the layer's mean gradient norm."""
    norms = np.array([layer["gradient_norm"] for layer in layers.values()])
    if not norms.any():
        raise UsageError("clipping.split=public found no finite gradient on the public speakers.")
    shares = np.maximum((norms / norms.max()) ** config.clipping.power, _LEAST_SHARE)
    settings = config.clipping
    trained = trained_part(model.weight_shapes, [*model.frozen, *config.local])
    shares *= PerLayerClip(1.0, budgets=settings.budgets).layer_bounds(trained)
    bounds = settings.bound * shares / np.linalg.norm(shares)
    return dict(zip(layers, bounds.tolist(), strict=True))
