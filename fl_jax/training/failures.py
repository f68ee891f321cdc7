"""Remedies for what the hardware does to a run."""

import contextlib
import os
from collections.abc import Iterator

import jax
from rich.filesize import decimal

from fl_jax.config.settings import Config
from fl_jax.errors import UsageError
from fl_jax.execution.placement import Placement
from fl_jax.models.speech_model import SpeechModel, parameter_count

# In float32: the weights before and after a round, at the very least.
_LEAST_BYTES_PER_WEIGHT = 8


def require_room(model: SpeechModel, placement: Placement) -> None:
    """A CPU that runs out of memory raises no error: it swaps, or the system kills the run."""
    if not placement.is_cpu:
        return
    parameters = parameter_count(model)
    needed = _LEAST_BYTES_PER_WEIGHT * parameters * placement.local.size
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
        if (
            isinstance(error, MemoryError)
            or "RESOURCE_EXHAUSTED" in text
            or "Out of memory" in text
        ):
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
