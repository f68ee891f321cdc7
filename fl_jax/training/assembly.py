"""Builds the model and the round from an experiment's settings."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from fl_jax.data.cohorts import Planner, SpeechCohorts
from fl_jax.data.utterances import Utterances
from fl_jax.errors import UsageError
from fl_jax.federated.round import FederatedAveraging, federated_averaging
from fl_jax.federated.schedule import LocalSchedule
from fl_jax.federated.sharding import client_mesh, use_cpu_cores
from fl_jax.privacy import clipping as rules
from fl_jax.privacy.noise import GaussianNoise
from fl_jax.speech.model import MOST_UNROLLED_BLOCKS, Recognizer
from fl_jax.speech.task import SpeechTask
from fl_jax.speech.tokenizer import Tokenizer
from fl_jax.training.config import Clipping, Config
from fl_jax.training.optimizers import build_optimizer, build_schedule


def build_mesh(devices: int | None) -> Mesh:
    use_cpu_cores(devices)
    available = jax.devices()
    if devices and devices > len(available):
        raise UsageError(
            f"devices={devices}, but JAX has {len(available)} ({available[0].device_kind}). "
            "Ask for fewer, or leave `devices` out."
        )
    return client_mesh(Mesh(np.array(available[:devices]), ("devices",)))


def build_task(config: Config, tokens: int) -> SpeechTask:
    return SpeechTask(functools.partial(Recognizer, config.model, config.augment, tokens))


def working_form(config: Config, task: SpeechTask, params: PyTree) -> PyTree:
    """The weights as the round gets them: stacked, if the model is deep."""
    return task.stacked(params) if config.model.size.blocks > MOST_UNROLLED_BLOCKS else params


def build_clipping(settings: Clipping) -> rules.Clipping | None:
    if settings.kind == "none":
        return None
    if settings.kind == "global":
        return rules.GlobalClip(settings.bound)
    if settings.kind == "per_layer":
        return rules.PerLayerClip(settings.bound, settings.split, settings.rule)
    raise UsageError(f"clipping.kind must be none, global or per_layer; got {settings.kind}")


def build_algorithm(
    config: Config, task: SpeechTask, mesh: Mesh, noise: GaussianNoise | None
) -> FederatedAveraging:
    schedule = build_schedule(config.server, config.rounds)
    return federated_averaging(
        task.loss,
        has_aux=True,
        client_optimizer=build_optimizer("client", config.client, config.client.learning_rate),
        server_optimizer=build_optimizer("server", config.server, schedule),
        clipping=build_clipping(config.clipping),
        noise=noise,
        cohort_size=config.cohort_size,
        proximal=config.client.proximal,
        mesh=mesh,
        clients_per_chunk=config.speed.clients_per_chunk,
    )


def build_cohorts(
    config: Config,
    utterances: Utterances,
    clients: Sequence[np.ndarray],
    tokenizer: Tokenizer,
    mesh: Mesh,
) -> SpeechCohorts:
    client = config.client
    steps = client.steps or (None if client.epochs else 1)
    planner = Planner(
        utterances,
        clients,
        LocalSchedule(client.batch_size, steps, client.epochs, client.shuffle),
        config.seed,
        in_seconds=client.unit == "seconds",
        weight_cap=client.weight_cap,
        max_seconds=config.limits.seconds,
        max_tokens=config.limits.tokens,
    )
    return SpeechCohorts(
        planner,
        tokenizer,
        devices=mesh.size,
        clients_per_device=wave_clients_per_device(config, mesh),
        most_shapes=config.speed.shapes,
        attention_length=4 * config.model.size.width,
    )


def wave_clients_per_device(config: Config, mesh: Mesh) -> int:
    """A CPU takes clients one by one, so short waves lose nothing, and hold less padding."""
    widest = 64 if mesh.local_devices[0].platform == "cpu" else 1024
    return min(
        max(widest, config.speed.clients_per_chunk or 1), -(-config.cohort_size // mesh.size)
    )
