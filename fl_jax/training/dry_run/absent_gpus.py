"""H100s that are not there: XLA needs only their description to compile for them."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Self
from unittest import mock

import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

from fl_jax.cores import use_cpu_cores
from fl_jax.data.waves.shapes import ShapeLadder
from fl_jax.errors import UsageError
from fl_jax.execution.placement import IN_A_HOST, Placement
from fl_jax.training.dry_run.schedule import Turn

# Of the SXM model, with 80 GB.
_MEMORY_BYTES = 84_942_979_072
# Its peak in dense products. JAX multiplies float32 matrices as TF32.
_OPERATIONS_A_SECOND = {"bfloat16": 989e12, "float32": 495e12}
# These three are fitted to `tiny`, `sentences` and `paper` on a real one. A model whose
# `attention_length`, a multiple of its width, is the first spends as long on moving values as its
# products would take at the peak, and a narrower one spends longer in proportion.
_BALANCED_LENGTH, _SECONDS_TO_LAUNCH_A_TURN, _SECONDS_AROUND_A_ROUND = 11_000, 0.0005, 0.005
_CUDNN_VERSION = 91000

# XLA's GpuTargetConfigProto.
_DESCRIPTION = f"""
platform_name: "CUDA" device_description_str: "NVIDIA H100"
dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }}
  device_memory_size: {_MEMORY_BYTES} memory_bandwidth: {3352 * 10**9} l2_cache_size: {50 * 2**20}
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: {2**16} registers_per_core_limit: {2**16}
  shared_memory_per_block: {48 * 2**10} shared_memory_per_block_optin: {227 * 2**10}
  shared_memory_per_core: {228 * 2**10}
  block_dim_limit_x: {2**31 - 1} block_dim_limit_y: {2**16 - 1} block_dim_limit_z: {2**16 - 1}
}}
"""


@dataclasses.dataclass(frozen=True)
class AbsentH100s(Placement):
    """Programs can be traced and compiled for them. No array can be put there."""

    @classmethod
    def in_one_host(cls, count: int) -> Self:
        """That many, up to eight."""
        use_cpu_cores()
        topology = f"1x1x{min(count, IN_A_HOST)}"
        try:
            found = topologies.get_topology_desc(
                platform="cuda", target_config=_DESCRIPTION, topology=topology
            )
        except NotImplementedError as error:
            raise UsageError(
                "--for h100 needs the GPU's compiler, which runs on Linux. In fl-jax's folder, "
                'install it with: pip install ".[aot]"'
            ) from error
        return cls.over(Mesh(np.array(found.devices), ("devices",)))

    def matmul_rate(self, dtype: str) -> float:
        return self.size * _OPERATIONS_A_SECOND[dtype]

    def round_seconds(self, turns: Mapping[Turn, float], ladder: ShapeLadder, dtype: str) -> float:
        """For a replica that takes so many of each turn."""
        operations = sum(n * turn.lanes * turn.operations(ladder) for turn, n in turns.items())
        slowdown = 1 + _BALANCED_LENGTH / ladder.model.attention_length
        fixed = _SECONDS_AROUND_A_ROUND + sum(turns.values()) * _SECONDS_TO_LAUNCH_A_TURN
        return fixed + slowdown * operations / ladder.devices / _OPERATIONS_A_SECOND[dtype]


def as_if_cudnn_were_installed() -> contextlib.AbstractContextManager:
    """As it traces, JAX asks for cuDNN's version and the GPU's, and has no option not to."""
    return mock.patch.multiple(
        "jax._src.cudnn.fused_attention_stablehlo",
        check_cudnn_version=lambda: _CUDNN_VERSION,
        check_compute_capability=lambda least: float(least) <= 9,
    )
