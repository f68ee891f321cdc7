"""A loop over the blocks that layer drop keeps, with its own backward pass.

`lax.scan` visits every block. For a dropped one it still slices the weights, and fills and copies
all that the backward pass would need. JAX cannot differentiate a loop of varying length, so both
of its directions are written out here.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Int, PyTree

from fl_jax.execution.sharding import is_within_sharded_replica

# (one block's weights, its input, its place in the stack, what all blocks share) -> its output
BlockFn = Callable[[PyTree, Array, Array | int, PyTree], Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def run_kept_blocks(
    apply: BlockFn, stack: PyTree, x: Array, kept: Bool[Array, " blocks"], shared: PyTree
) -> Array:
    """Applies the blocks of `stack` that are `kept`, in order. `shared` gets no gradient."""
    places, turns = _kept_first(kept)

    def turn(number: Array, x: Array) -> Array:
        place = places[number]
        return jnp.where(_is_own(kept, place), apply(_at(stack, place), x, place, shared), x)

    return jax.lax.fori_loop(0, turns, turn, x)


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["values"], meta_fields=["structure", "sources"]
)
@dataclasses.dataclass(frozen=True)
class _Pullback:
    """What `jax.vjp` returns, less the inputs that the backward pass has anyway.

    Attributes:
      sources: For each of its leaves, the input that it is, or None if it is in `values`.
    """

    values: list[Array]
    structure: Any
    sources: tuple[int | None, ...]

    @classmethod
    def of(cls, pullback: Any, inputs: PyTree) -> "_Pullback":
        position = {id(leaf): index for index, leaf in enumerate(jax.tree.leaves(inputs))}
        leaves, structure = jax.tree.flatten(pullback)
        values = [leaf for leaf in leaves if id(leaf) not in position]
        return cls(values, structure, tuple(position.get(id(leaf)) for leaf in leaves))

    def whole(self, inputs: PyTree) -> Any:
        given, values = jax.tree.leaves(inputs), iter(self.values)
        leaves = (next(values) if source is None else given[source] for source in self.sources)
        return jax.tree.unflatten(self.structure, leaves)


def _forward(
    apply: BlockFn, stack: PyTree, x: Array, kept: Array, shared: PyTree
) -> tuple[Array, PyTree]:
    places, turns = _kept_first(kept)

    @jax.jit  # Traced once, for the shapes and for the loop.
    def one(block: PyTree, x: Array, place: Array, shared: PyTree) -> tuple[Array, _Pullback]:
        y, pullback = jax.vjp(lambda block, x: apply(block, x, place, shared), block, x)
        return y, _Pullback.of(pullback, (block, place, shared))

    def turn(number: Array, carried: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        (x, saved), place = carried, places[number]
        y, pullback = one(_at(stack, place), x, place, shared)
        return jnp.where(_is_own(kept, place), y, x), _with_row(saved, number, pullback.values)

    _, pullback = jax.eval_shape(one, _at(stack, 0), x, places[0], shared)
    # XLA cannot shard an empty array, and each device would hold all of it.
    blank = jnp.zeros if is_within_sharded_replica() else jax.lax.empty
    room = [blank((len(kept), *value.shape), value.dtype) for value in pullback.values]
    x, saved = jax.lax.fori_loop(0, turns, turn, (x, room))
    return x, (stack, kept, shared, dataclasses.replace(pullback, values=saved))


def _backward(apply: BlockFn, residuals: PyTree, dx: Array) -> tuple[PyTree, Array, None, None]:
    stack, kept, shared, saved = residuals
    places, turns = _kept_first(kept)

    def turn(done: Array, carried: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
        (gradients, dy), number = carried, turns - 1 - done
        place = places[number]
        pullback = _at(saved, number).whole((_at(stack, place), place, shared))
        # Chosen afterwards, since 0 times a dropped block's overflow would be NaN. Whether such a
        # block is visited at all depends on the other clients of the chunk.
        untouched = (optax.tree.zeros_like(_at(stack, place)), dy)
        gradient, dx = optax.tree.where(_is_own(kept, place), pullback(dy), untouched)
        return _with_row(gradients, place, gradient), dx

    gradients, dx = jax.lax.fori_loop(0, turns, turn, (optax.tree.zeros_like(stack), dx))
    return gradients, dx, None, None


run_kept_blocks.defvjp(_forward, _backward)


def _kept_first(kept: Array) -> tuple[Int[Array, " blocks"], Int[Array, ""]]:
    """The places of the kept blocks and then of the others, and how many of them to visit."""
    return jnp.argsort(~kept, stable=True), _largest_of_chunk(kept.sum())


@jax.custom_batching.custom_vmap
def _largest_of_chunk(count: Array) -> Array:
    """Clients side by side take equally many turns, and discard their dropped blocks' output.

    Given a length for each of them, `vmap` would copy all that the loop carries in every turn.
    """
    return count


_largest_of_chunk.def_vmap(lambda size, batched, counts: (_largest_of_chunk(counts.max()), False))


@jax.custom_batching.custom_vmap
def _is_own(kept: Array, place: Array) -> Array:
    """Whether a visited block is kept. A client who is alone visits no other, and XLA sees that."""
    return jnp.bool(True)


@_is_own.def_vmap
def _is_own_in_chunk(size: int, batched: list[bool], kept: Array, place: Array) -> PyTree:
    axes = [0 if is_batched else None for is_batched in batched]
    return jax.vmap(lambda own, index: own[index], axes)(kept, place), True


def _at(tree: PyTree, row: Array | int) -> PyTree:
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, row, keepdims=False), tree)


def _with_row(tree: PyTree, row: Array, values: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x, y: jax.lax.dynamic_update_index_in_dim(x, y, row, 0), tree, values
    )
