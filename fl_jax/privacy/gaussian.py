"""Gaussian noise in float32 that shows nothing of the sum that it is added to.

`jax.random.normal` alone would not do. It has only 2²³ values and none past 5.4 σ, and the last
bits of a noisy number can show what the noise was added to (Mironov, CCS 2012).
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from fl_jax.trees.axes import divided
from fl_jax.trees.layers import cut_like

# Its keys have 128 bits, and it makes each value from the key and the value's index alone. So a
# key gives the same noise on any mesh, and no two shards get the same.
GENERATOR = "threefry4x32"
# A CPU draws a multiple of this many values four times as fast as an odd number of them.
VECTOR_FRIENDLY = 1024
_LARGE = 2**20

# Their sum fills the gaps between one draw's values, and reaches past 10 σ.
_DRAWS = 4
# A step is wider than the gap between two float32 numbers, anywhere within 8 σ.
_STEPS_PER_SIGMA = 2.0**20


def draw_like(key: PRNGKeyArray, tree: PyTree) -> tuple[PyTree, PyTree]:
    """`draw`, for every leaf. A large one has a draw of its own, which is sharded as it is.

    The others share one, since a generator for each would dominate the compile time.
    """
    leaves, structure = jax.tree.flatten(tree)
    small = [n for n, leaf in enumerate(leaves) if leaf.size < _LARGE]
    large = [n for n, leaf in enumerate(leaves) if leaf.size >= _LARGE]
    shared_key, *keys = jax.random.split(key, 1 + len(large))
    drawn = {n: draw(own, leaves[n].shape) for n, own in zip(large, keys, strict=True)}
    like = [leaves[n] for n in small]
    flat = draw(shared_key, (_padded(sum(leaf.size for leaf in like)),), _on_devices)
    drawn |= zip(small, zip(*(cut_like(like, x) for x in flat), strict=True), strict=True)
    normal, dither = ([drawn[n][part] for n in range(len(leaves))] for part in (0, 1))
    return jax.tree.unflatten(structure, normal), jax.tree.unflatten(structure, dither)


def draw(
    key: PRNGKeyArray, shape: tuple[int, ...], lay_out: Callable[[Array], Array] = lambda x: x
) -> tuple[Array, Array]:
    """Standard normal values and, independent of them, a dither that is uniform in [0, 1).

    One loop draws all the uniform values, and each but the last becomes a normal one. Outside a
    loop, XLA would draw the dither inside its copies between devices, at a tenth of the speed.
    """

    def draw_next(number: Array, drawn: tuple[Array, Array]) -> tuple[Array, Array]:
        total, uniform = drawn
        total = jnp.where(number > 0, total + _as_normal(uniform), 0)
        return lay_out(total), lay_out(jax.random.uniform(keys[number], shape, "float32"))

    keys = jax.random.split(key, _DRAWS + 1)
    # Never read. Zeros would be made with the sum's, and take memory while the clients train.
    unset = lay_out(jnp.full(shape, jax.random.key_data(key)[0], "float32"))
    total, dither = jax.lax.fori_loop(0, _DRAWS + 1, draw_next, (unset, unset))
    return total / _DRAWS**0.5, dither


@jax.custom_jvp
def with_noise(values: Array, sigma: float | Array, noise: Array, dither: Array) -> Array:
    """values + σ·noise, with its last bits replaced by random ones.

    The result is rounded down to a step of 2⁻²⁰ σ, and then put anywhere within that step. That
    only post-processes the noisy value, so it costs no ε.
    """
    steps = jnp.floor((values / sigma + noise) * _STEPS_PER_SIGMA)
    return (steps + dither) / _STEPS_PER_SIGMA * sigma


@with_noise.defjvp
def _slope(inputs: tuple[Array, ...], slopes: tuple[Array, ...]) -> tuple[Array, Array]:
    """That of values + σ·noise. The rounding's own is zero, and would hide the clients' part."""
    noisy = with_noise(*inputs)
    return noisy, (slopes[0] + slopes[1] * inputs[2]).astype(noisy.dtype)


def _as_normal(uniform: Array) -> Array:
    """A uniform value is a multiple of 2⁻²³. The middle of its step keeps the result symmetric."""
    return 2**0.5 * jax.lax.erf_inv(2 * uniform - (1 - 2.0**-23))


def _padded(count: int) -> int:
    return count + -count % (max(jax.sharding.get_abstract_mesh().size, 1) * VECTOR_FRIENDLY)


def _on_devices(values: Array) -> Array:
    """In a round, each device draws a part of the values."""
    mesh = jax.sharding.get_abstract_mesh()
    return divided(values, mesh) if not mesh.empty and mesh.are_all_axes_auto else values
