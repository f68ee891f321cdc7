"""Matrix products that use a CPU's bfloat16 instructions.

XLA's CPU back end takes them only where both factors are bfloat16 and the result is float32. Any
other product in bfloat16 is widened first, and is slower than one in float32.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fl_jax.performance import traced_performance


def product(subscripts: str, a: Array, b: Array) -> Array:
    """`jnp.einsum` with factors in the type of `a`. A CPU's result is at least float32."""
    if a.dtype == jnp.bfloat16 and traced_performance().own_bfloat16_products:
        return _on_cpu(subscripts, a, b.astype(a.dtype))
    return jnp.einsum(subscripts, a, b.astype(a.dtype))


def widened(function: Callable[[Array], Array], x: Array) -> Array:
    """An elementwise function that rounds once. In bfloat16, a CPU would round after each step."""
    return function(x.astype(jnp.promote_types(x.dtype, jnp.float32))).astype(x.dtype)


def _through_float32(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


# JAX's own gradient would multiply a float32 by a bfloat16.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _on_cpu(subscripts: str, a: Array, b: Array) -> Array:
    return _through_float32(subscripts, a, b)


def _forward(subscripts: str, a: Array, b: Array) -> tuple[Array, tuple[Array, Array]]:
    return _through_float32(subscripts, a, b), (a, b)


def _backward(subscripts: str, factors: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    (a, b), (of_a, of_b, of_y) = factors, subscripts.replace("->", ",").split(",")
    dy = dy.astype(a.dtype)
    return (
        _through_float32(f"{of_y},{of_b}->{of_a}", dy, b).astype(a.dtype),
        _through_float32(f"{of_a},{of_y}->{of_b}", a, dy).astype(b.dtype),
    )


_on_cpu.defvjp(_forward, _backward)
