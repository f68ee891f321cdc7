"""What ends a run early: the hardware, or divergence."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax
from jaxtyping import PyTree
from rich.filesize import decimal

from fl_jax.config.settings import Config
from fl_jax.errors import UsageError
from fl_jax.execution.placement import Placement
from fl_jax.models.speech_model import SpeechModel, parameter_count
from fl_jax.trees.norms import all_finite

# In float32: the weights before and after a round, at the very least.
_LEAST_BYTES_PER_WEIGHT = 8
# One speaker whose update is never finite must not stop a run, also where cohorts are small.
_MOST_FAILED_UPDATES = 8


def require_room(model: SpeechModel, placement: Placement) -> None:
    """A CPU that runs out of memory raises no error: it swaps, or the system kills the run."""
    if not placement.is_cpu:
        return
    parameters = parameter_count(model)
    needed = _LEAST_BYTES_PER_WEIGHT * parameters * placement.local.replicas
    if needed > (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        raise UsageError(
            f"{parameters:,} parameters on {placement.local.size} CPU devices need more than "
            f"{decimal(needed)} of memory, and this machine has {decimal(memory)}.\n"
            "Choose a smaller `model`, or fewer `devices`."
        )


def ways_to_save_memory(config: Config) -> list[str]:
    """Those that leave the result as it is come first."""
    ways = {
        "lower speed.clients_per_chunk (down to 1)": config.speed.clients_per_chunk != 1,
        "raise speed.devices_per_client, given several devices": config.devices != 1,
        "set speed.cache_mb=0, so that no speech is kept": config.speed.cache_mb > 0,
        "set model.remat=true": not config.model.remat,
        "set model.dtype=bfloat16": config.model.dtype != "bfloat16",
        "lower client.batch_size": True,
    }
    return [way for way, is_open in ways.items() if is_open]


@contextlib.contextmanager
def explained_failures(config: Config) -> Iterator[None]:
    """Turns running out of memory, and losing another process, into a remedy."""
    try:
        yield
    except UsageError:  # It has its cause, and may quote a path with any of the words below.
        raise
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        text = str(error)
        is_full = "RESOURCE_EXHAUSTED" in text or "Out of memory" in text
        if is_full or isinstance(error, MemoryError):
            raise UsageError(
                f"Out of memory. Try, in this order: {'; '.join(ways_to_save_memory(config))}.\n"
                "To resume with another setting, give the same `out`. `--dry-run` shows the need."
            ) from error
        if "Gloo" in text or "NCCL" in text:
            raise UsageError(
                f"Lost touch with another process ({text.splitlines()[0]:.150}).\n"
                "Start every process again with the same command to resume."
            ) from error
        raise


class DivergenceWatch:
    """Stops a run that has diverged, before its checkpoints have."""

    def __init__(self, placement: Placement, last_round: int) -> None:
        self._is_finite, self._last_round = placement.jit(all_finite), last_round
        self._failed_updates = self._sound_updates = 0

    @property
    def is_sound(self) -> bool:
        """False while the newest updates have all been NaN or infinite."""
        return not self._failed_updates

    def cause(self, weights: PyTree, metrics: dict[str, Any]) -> str | None:
        """Why the run must stop after the round that gave these, if it must."""
        if not self._is_finite(weights):
            return "the server's step left NaN or infinity in the weights"
        sound = metrics["clients"] - metrics["non_finite"]
        self._sound_updates += sound
        self._failed_updates = 0 if sound else self._failed_updates + metrics["non_finite"]
        never_trained = metrics["round"] == self._last_round and not self._sound_updates
        if self._failed_updates >= _MOST_FAILED_UPDATES or (never_trained and not self.is_sound):
            return f"the last {self._failed_updates:,} updates were all NaN or infinite"
        return None
