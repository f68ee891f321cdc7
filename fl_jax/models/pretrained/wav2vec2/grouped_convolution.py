"""A grouped convolution over time that keeps its input's length, with a gradient of its own.

For the input's gradient, JAX's convolution is one that XLA's CPU back end takes thirty times longer
over. Here that gradient has the same form as the forward pass.
"""

import jax
from jaxtyping import Array, Float

Frames = Float[Array, "rows frames width"]
Kernel = Float[Array, "taps group_width width"]


@jax.custom_vjp
def grouped_convolution(x: Frames, kernel: Kernel) -> Frames:
    return _convolve(x, kernel, before=len(kernel) // 2)


def _convolve(x: Frames, kernel: Kernel, before: int) -> Frames:
    """Each output sees `before` earlier frames."""
    taps, group_width, width = kernel.shape
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        window_strides=(1,),
        padding=[(before, taps - 1 - before)],
        # Inside a loop, XLA's CPU back end is several times slower with PyTorch's layout.
        dimension_numbers=("NWC", "WIO", "NWC"),
        feature_group_count=width // group_width,
    )


def _forward(x: Frames, kernel: Kernel) -> tuple[Frames, tuple[Frames, Kernel]]:
    return grouped_convolution(x, kernel), (x, kernel)


def _backward(inputs: tuple[Frames, Kernel], dy: Frames) -> tuple[Frames, Kernel]:
    x, kernel = inputs
    taps, group_width, _ = kernel.shape
    # Time runs backwards, and within each group the inputs and outputs change places.
    by_group = kernel[::-1].reshape(taps, group_width, -1, group_width)
    # Without the barrier, XLA would fold this into the convolution and make the slow one again.
    reverse = jax.lax.optimization_barrier(by_group.swapaxes(1, 3).reshape(kernel.shape))
    to_kernel = jax.linear_transpose(lambda k: _convolve(x, k, before=taps // 2), kernel)
    return _convolve(dy, reverse, before=(taps - 1) // 2), to_kernel(dy)[0]


grouped_convolution.defvjp(_forward, _backward)
