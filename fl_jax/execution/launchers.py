"""What started this process, and whether it started others beside it."""

import os
from typing import NamedTuple

from jax._src import clusters

from fl_jax.errors import UsageError

_FIRST_PORT, _PORTS = 61440, 4096  # Those from which JAX chooses.


class Launcher(NamedTuple):
    """`method` is JAX's name for it, and `name` tells this launch from any other."""

    method: str
    tasks: int
    name: str


def of_several_tasks() -> Launcher | None:
    """Open MPI comes first: inside a Slurm job, its processes inherit the variables of `srun`."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return _open_mpi()
    # A batch script has SLURM_NTASKS but no step, and `srun --pty` runs only its first task.
    if not clusters.SlurmCluster.is_env_present() or "SLURM_PTY_PORT" in os.environ:
        return None
    return launcher if (launcher := slurm()).tasks > 1 else None


def slurm() -> Launcher:
    if "SLURM_STEP_NODELIST" not in os.environ:
        raise UsageError("hosts.slurm=true works only in a task that `srun` started.")
    job, step = (int(os.environ.get(f"SLURM_{x}_ID", 0)) for x in ("JOB", "STEP"))
    # JAX would give all the steps of a job one port, though they may run at once on one node.
    os.environ.setdefault("JAX_COORDINATOR_PORT", str(_FIRST_PORT + (job + 257 * step) % _PORTS))
    # The shell of `salloc` is a step of one task, with the whole job's SLURM_NTASKS.
    count = int(os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ["SLURM_NTASKS"])
    return Launcher("slurm", count, f"{job}.{step} {os.environ.get('SLURM_SRUN_COMM_PORT')}")


def _open_mpi() -> Launcher | None:
    if (count := int(os.environ["OMPI_COMM_WORLD_SIZE"])) == 1:
        return None
    if not clusters.OmpiCluster.is_env_present():
        raise UsageError(
            "This JAX cannot find the first process under Open MPI 5. Give hosts.coordinator, "
            "hosts.count and hosts.index=${oc.env:OMPI_COMM_WORLD_RANK}; or hosts.count=1."
        )
    names = (os.environ.get(x) for x in ("OMPI_MCA_orte_hnp_uri", "PMIX_NAMESPACE"))
    return Launcher("ompi", count, repr(list(names)))


def is_tpu_host() -> bool:
    """JAX sets this as it is imported."""
    return "TPU_ML_PLATFORM" in os.environ
