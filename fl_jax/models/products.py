"""Matrix products and convolutions, in the forms at which XLA's CPU back end is quick."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fl_jax.performance import traced_performance

Frames = Float[Array, "rows frames width"]
Kernel = Float[Array, "taps group_width width"]


def product(subscripts: str, a: Array, b: Array) -> Array:
    """`jnp.einsum` with factors in the type of `a`. A CPU's result is at least float32."""
    if a.dtype == jnp.bfloat16 and traced_performance().own_bfloat16_products:
        return rounded_product(subscripts, a, b.astype(a.dtype))
    return jnp.einsum(subscripts, a, b.astype(a.dtype))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def rounded_product(subscripts: str, a: Array, b: Array) -> Array:
    """`jnp.einsum` in float32, of factors that are rounded to bfloat16.

    XLA takes a CPU's bfloat16 instructions only in this form. Any other product in bfloat16 is
    widened first, and is slower than one in float32.
    """
    return _from_bfloat16(subscripts, a, b)


def widened(function: Callable[[Array], Array], x: Array) -> Array:
    """An elementwise function that rounds once. In bfloat16, a CPU would round after each step."""
    return function(x.astype(jnp.promote_types(x.dtype, jnp.float32))).astype(x.dtype)


def _from_bfloat16(subscripts: str, a: Array, b: Array) -> Array:
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


def _backward(subscripts: str, factors: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    """JAX's own rule would multiply a float32 by a bfloat16.

    The second gradient sums over the rows of both its factors. XLA has no bfloat16 kernel for that,
    so rounding them would only take time.
    """
    (a, b), (of_a, of_b, of_y) = factors, subscripts.replace("->", ",").split(",")
    return (
        _from_bfloat16(f"{of_y},{of_b}->{of_a}", dy, b).astype(a.dtype),
        jnp.einsum(f"{of_a},{of_y}->{of_b}", a.astype(dy.dtype), dy).astype(b.dtype),
    )


rounded_product.defvjp(lambda subscripts, *xs: (_from_bfloat16(subscripts, *xs), xs), _backward)


@jax.custom_vjp
def grouped_convolution(x: Frames, kernel: Kernel) -> Frames:
    """Over time, keeping its input's length.

    For the input's gradient, JAX's convolution is one that takes a CPU thirty times longer. Here
    that gradient has the same form as the forward pass.
    """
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


def _convolution_backward(inputs: tuple[Frames, Kernel], dy: Frames) -> tuple[Frames, Kernel]:
    x, kernel = inputs
    taps, group_width, _ = kernel.shape
    # Time runs backwards, and within each group the inputs and outputs change places.
    by_group = kernel[::-1].reshape(taps, group_width, -1, group_width)
    # Without the barrier, XLA would fold this into the convolution and make the slow one again.
    reverse = jax.lax.optimization_barrier(by_group.swapaxes(1, 3).reshape(kernel.shape))
    to_kernel = jax.linear_transpose(lambda k: _convolve(x, k, before=taps // 2), kernel)
    return _convolve(dy, reverse, before=(taps - 1) // 2), to_kernel(dy)[0]


grouped_convolution.defvjp(lambda *xs: (grouped_convolution(*xs), xs), _convolution_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def depthwise_convolution(x: Frames, kernel: Float[Array, "taps 1 width"], before: int) -> Frames:
    """Each channel is convolved alone, over time. An output sees `before` earlier frames.

    With JAX's own gradient, a CPU would compute all that leads to it again for each tap.
    """
    return _sum_over_taps(x, kernel, before)


def _sum_over_taps(x: Frames, kernel: Kernel, before: int) -> Frames:
    padded = jnp.pad(x, [(0, 0), (before, len(kernel) - 1 - before), (0, 0)])
    terms = [padded[:, first : first + x.shape[1]] * tap[None] for first, tap in enumerate(kernel)]
    return sum(terms[1:], terms[0])


def _depthwise_backward(
    before: int, inputs: tuple[Frames, Kernel], dy: Frames
) -> tuple[Frames, Kernel]:
    x, kernel = inputs
    to_kernel = jax.linear_transpose(lambda k: _sum_over_taps(x, k, before), kernel)
    dx = _sum_over_taps(dy, kernel[::-1], before=len(kernel) - 1 - before)
    return dx.astype(x.dtype), to_kernel(dy)[0]


depthwise_convolution.defvjp(
    lambda x, kernel, before: (_sum_over_taps(x, kernel, before), (x, kernel)), _depthwise_backward
)
