"""The CPU's cores as JAX devices."""

import contextlib
import os
from pathlib import Path

import jax

# Each has threads of its own, and a mistyped count would hang the machine.
_MOST_CPU_DEVICES = 1024


def core_count() -> int:
    """The cores that this process may use, which under a scheduler are not all the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def has_nvidia_gpu() -> bool:
    """Whether the system shows one, under Linux or WSL, whether or not JAX can use it."""
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/nvidia-smi").exists()


def use_cpu_cores(devices: int | None = None) -> None:
    """Makes each CPU core a JAX device, so that clients train side by side.

    It works only before JAX first computes, and never overrides a device count that was set
    through JAX's own settings. `federated_averaging` calls it too, which may be too late.

    Args:
      devices: How many CPU devices to make. The default is one for each core of this process.
    """
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):
        # Beside an accelerator, the CPU designs correlated noise and answers callbacks.
        jax.config.update("jax_platforms", f"{platforms},cpu")
    if not has_nvidia_gpu():
        # With the extra `aot` and no GPU, JAX would miss CUDA's libraries and print a traceback.
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    flags = os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] > 0 or "host_platform_device_count" in flags:
        return
    with contextlib.suppress(RuntimeError):  # JAX has started.
        jax.config.update("jax_num_cpu_devices", min(devices or core_count(), _MOST_CPU_DEVICES))
