"""Builds the model and the round from an experiment's settings."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from fl_jax.checks import require_positive
from fl_jax.config import plugins
from fl_jax.config.settings import Clipping, Config
from fl_jax.data.cohorts import Planner, SpeechCohorts
from fl_jax.data.utterances import Utterances
from fl_jax.errors import UsageError, users_mistake
from fl_jax.federated.central import central_training
from fl_jax.federated.placement import client_mesh, use_cpu_cores
from fl_jax.federated.round import FederatedAveraging, federated_averaging
from fl_jax.federated.schedule import LocalSchedule
from fl_jax.models.ctc_model import SpeechTask
from fl_jax.models.custom import CustomTask
from fl_jax.models.recognizer.network import MOST_UNROLLED_BLOCKS, Recognizer
from fl_jax.privacy import clipping as rules
from fl_jax.privacy.noise import GaussianNoise
from fl_jax.speech.tokenizer import Tokenizer
from fl_jax.training.optimizers import build_optimizer, build_schedule
from fl_jax.trees.layers import layer_names
from fl_jax.trees.parts import trained_part

_MOST_SLOTS = 32


def build_mesh(devices: int | None) -> Mesh:
    use_cpu_cores(devices)
    available = jax.devices()
    if devices and devices > len(available):
        raise UsageError(
            f"devices={devices}, but JAX has {len(available)} ({available[0].device_kind}). "
            "Ask for fewer, or leave `devices` out."
        )
    if devices and devices < len(available) and jax.process_count() > 1:
        raise UsageError("A run on several processes uses all their devices: leave `devices` out.")
    return client_mesh(Mesh(np.array(available[:devices]), ("devices",)))


def build_task(config: Config, tokens: int) -> SpeechTask:
    model = config.model
    if model.attention == "cudnn" and jax.default_backend() != "gpu":
        model = dataclasses.replace(model, attention="plain")
    if model.custom is None:
        build = functools.partial(Recognizer, model, config.augment, tokens)
        cuts = _changes_in_freezing(SpeechTask(build), config.freeze) if config.freeze else ()
        return SpeechTask(functools.partial(build, cuts=cuts))
    make = plugins.load("model.custom", model.custom, model.options, 2)
    with users_mistake(f"model.custom={model.custom}: "):
        return CustomTask(functools.partial(make, tokens), config.augment)


def _changes_in_freezing(task: SpeechTask, freeze: Sequence[str]) -> list[int]:
    blocks = trained_part(task.weight_shapes, freeze)["blocks"]
    return [
        i for i in range(1, len(blocks)) if layer_names(blocks[i]) != layer_names(blocks[i - 1])
    ]


def working_form(config: Config, task: SpeechTask, params: PyTree) -> PyTree:
    """The weights as the round gets them: stacked if deep, whole, and unseen by users' code."""
    parts = (config.clipping.kind, config.client.optimizer, config.server.optimizer)
    built_in = not (config.model.custom or any(map(plugins.is_import_path, parts)))
    deep = config.model.size.blocks > MOST_UNROLLED_BLOCKS
    return task.stacked(params) if built_in and deep and not config.freeze else params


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
    built_in = {
        "none": None,
        "global": rules.GlobalClip(settings.bound),
        "per_layer": rules.PerLayerClip(
            settings.bound, split, settings.rule, measured or settings.budgets
        ),
    }
    if settings.kind not in built_in or settings.options:
        raise UsageError(
            f"clipping.kind must be one of {', '.join(built_in)}, or an import path, which alone "
            f"takes clipping.options; got {settings.kind}"
        )
    return built_in[settings.kind]


def build_algorithm(
    config: Config,
    task: SpeechTask,
    mesh: Mesh,
    noise_multiplier: float,
    budgets: Mapping[str, float] | None = None,
) -> FederatedAveraging:
    server = build_optimizer("server", config.server, build_schedule(config.server, config.rounds))
    shared: dict[str, Any] = {
        "has_aux": True,
        "mesh": mesh,
        "freeze": config.freeze,
        "clients_per_chunk": config.speed.clients_per_chunk,
    }
    if config.mode == "central":
        return central_training(
            task.loss, optimizer=server, batches_per_step=config.cohort_size, **shared
        )
    return federated_averaging(
        task.loss,
        client_optimizer=build_optimizer("client", config.client, config.client.learning_rate),
        server_optimizer=server,
        clipping=build_clipping(config.clipping, budgets),
        noise=GaussianNoise(noise_multiplier) if noise_multiplier else None,
        cohort_size=config.cohort_size,
        proximal=config.client.proximal,
        **shared,
    )


def build_cohorts(
    config: Config,
    utterances: Utterances,
    clients: Sequence[np.ndarray],
    tokenizer: Tokenizer,
    mesh: Mesh,
    seed: int,
) -> SpeechCohorts:
    client = config.client
    if config.mode == "central":
        client = dataclasses.replace(client, steps=1, epochs=None, shuffle=True, weight_cap=None)
    steps = client.steps or (None if client.epochs else 1)
    planner = Planner(
        utterances,
        clients,
        LocalSchedule(client.batch_size, steps, client.epochs, client.shuffle),
        seed,
        in_seconds=client.unit == "seconds",
        weight_cap=client.weight_cap,
        max_seconds=config.limits.seconds,
        max_tokens=config.limits.tokens,
    )
    return SpeechCohorts(
        planner,
        tokenizer,
        devices=len(mesh.local_devices),
        clients_per_device=wave_clients_per_device(config, mesh),
        most_shapes=config.speed.shapes,
        most_slots=1 if config.model.custom else _MOST_SLOTS,
        attention_length=4 * config.model.size.width,
    )


def wave_clients_per_device(config: Config, mesh: Mesh) -> int:
    """A CPU takes clients one by one, so short waves lose nothing, and hold less padding."""
    widest = 64 if mesh.local_devices[0].platform == "cpu" else 1024
    return min(
        max(widest, config.speed.clients_per_chunk or 1), -(-config.cohort_size // mesh.size)
    )
