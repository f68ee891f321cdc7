"""What is done one way on a CPU and another on an accelerator, for speed alone."""

import dataclasses

import jax


@dataclasses.dataclass(frozen=True)
class Performance:
    """The defaults suit an accelerator, which pays for launching and compiling kernels.

    A CPU pays for arithmetic, and for all that does not fit its cache.
    """

    # Models
    cudnn: bool = False
    loop_over_like_blocks: bool = True
    checkpoint_every_block: bool = True
    blocks_share_kernels: bool = False
    own_bfloat16_products: bool = False
    cache_sized_pieces: bool = False  # A bulky stage takes a row at a time, and attention a head.
    ctc_by_stretches: bool = True
    ctc_unroll: int = 4
    joint_values: int = 2**26  # How many of a transducer's logits are held at once.

    # Rounds
    wide_chunks: bool = True
    own_convolutions: bool = False
    features_on_device: bool = True
    always_cache_prefix: bool = False
    # What a step costs however small its batch, in positions: it reads and writes all the weights,
    # and launches every kernel. This is an estimate. The CPU's is measured on `tiny` and `small`.
    step_cost: float = 1000.0
    matmul_size: int = 8192  # Of the matrices whose product shows the devices' full speed.

    # Decoding
    many_lengths: bool = False  # Of rows, as far as each repays its compiling.
    rows_factor: int = 8  # Times the positions that a CPU takes at once.


CPU = Performance(
    loop_over_like_blocks=False,
    checkpoint_every_block=False,
    blocks_share_kernels=True,
    own_bfloat16_products=True,
    cache_sized_pieces=True,
    ctc_by_stretches=False,
    ctc_unroll=1,  # Unrolled, a sentence would be nine times as slow.
    joint_values=2**21,
    wide_chunks=False,
    own_convolutions=True,
    features_on_device=False,
    always_cache_prefix=True,
    step_cost=20.0,
    matmul_size=1536,
    many_lengths=True,
    rows_factor=1,
)


def performance_on(platform: str) -> Performance:
    return CPU if platform == "cpu" else Performance(cudnn=platform == "gpu")


def traced_performance() -> Performance:
    """For the devices of the program that is being traced, whatever this machine has."""
    return performance_on(_traced_platform())


def _traced_platform() -> str:
    device = jax.sharding.get_abstract_mesh().abstract_device
    return jax.default_backend() if device is None else device.platform
