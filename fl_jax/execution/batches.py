"""How a client's step gets its batches from a wave, on a device."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PyTree

from fl_jax.execution.wave import TurnTable, Wave
from fl_jax.trees.axes import side_by_side, take

# Names the axis of a chunk's clients. It is no string, so that no user's code can name it too.
CHUNK = object()

Function = Callable[..., PyTree]


class WithBatch(Protocol):
    def __call__(self, function: Function, *own: PyTree) -> PyTree:
        """The sum of `function(*own, batch, share)` over a step's micro-batches.

        Each has its share of the step's examples, and most steps are one batch. The function is
        traced for each shape that a batch may have. All that is the client's must be in `own`.
        """


def with_one_batch(
    wave: Wave, shape: Array, offsets: PyTree, function: Function, *own: PyTree
) -> PyTree:
    def branch(number: int) -> PyTree:
        return function(*own, wave.batch(offsets, number), 1.0)

    return _switch(shape, wave, branch)


def with_micro_batches(wave: Wave, first: Array, function: Function, *own: PyTree) -> PyTree:
    """For the step that begins with turn `first`."""

    def in_lane(number: int, own: PyTree, offsets: PyTree, share: Array) -> PyTree:
        return function(*own, wave.batch(offsets, number), share)

    add_turns = _add_own_turns if wave.width == 1 else _add_turns_of_chunk
    return add_turns(wave, first, first + wave.steps.in_step[first], in_lane, own)


def _add_own_turns(wave: Wave, first: Array, stop: Array, in_lane: Function, own: PyTree) -> PyTree:
    @jax.jit  # Traced once, for the shapes and for the loop.
    def one(index: Array) -> PyTree:
        turn = take(wave.steps, index)
        lane = take((turn.offsets, turn.share))
        return _switch(turn.shape, wave, lambda number: in_lane(number, own, *lane))

    zeros = optax.tree.zeros_like(jax.eval_shape(one, first))
    return jax.lax.fori_loop(first, stop, lambda i, total: optax.tree.add(total, one(i)), zeros)


def _add_turns_of_chunk(
    wave: Wave, first: Array, stop: Array, in_lane: Function, own: PyTree
) -> PyTree:
    """Called under `vmap`, it computes for the whole chunk once, and gives each client its part.

    A turn's lanes hold micro-batches of one shape, of whichever clients have such. So none is
    padded to another's length, and no client waits in a shape that it does not need.
    """
    of_chunk = jax.lax.all_gather(own, CHUNK)
    lane = (take(of_chunk), *take((wave.steps.offsets, wave.steps.share), (0, 0)))
    like = optax.tree.zeros_like(jax.eval_shape(functools.partial(in_lane, 0), *lane))
    zeros, as_tree = ravel_pytree(like)  # As one vector, a result takes one kernel to add.

    def branch(number: int, turn: TurnTable, totals: Array) -> Array:
        place, *lanes = take((turn.place, turn.offsets, turn.share), slice(wave.lanes[number]))
        owners = jax.tree.map(lambda x: x.at[place].get(mode="clip"), of_chunk)
        results = side_by_side(lambda *x: ravel_pytree(in_lane(number, *x))[0], owners, *lanes)
        return _added_in_order(totals, place, results)

    def add_turn(index: Array, totals: Array) -> Array:
        turn = take(wave.steps, index)
        return _switch(turn.shape, wave, lambda number, x: branch(number, turn, x), totals)

    totals = jax.lax.fori_loop(first, stop, add_turn, jnp.tile(zeros[None], (wave.width, 1)))
    return as_tree(totals[jax.lax.axis_index(CHUNK)])


def _added_in_order(
    totals: Float[Array, "width values"],
    place: Int[Array, " lanes"],
    results: Float[Array, "lanes values"],
) -> Array:
    """Adds each lane to its client's total. A place past the end is nobody's.

    A client's micro-batches are added one after another, so that the rounding of their sum does not
    depend on which of them the other clients have pushed into another turn.
    """
    lane, is_real = jnp.arange(len(place)), place < len(totals)
    earlier = ((place[:, None] == place[None]) & (lane[None] < lane[:, None])).sum(axis=1)

    def add(rank: Array, totals: Array) -> Array:
        target = jnp.where(is_real & (earlier == rank), place, len(totals) + lane)
        return totals.at[target].add(results, mode="drop", unique_indices=True)

    return jax.lax.fori_loop(0, 1 + jnp.where(is_real, earlier, 0).max(), add, totals)


def _switch(index: Array, wave: Wave, branch: Function, *operands: PyTree) -> PyTree:
    """`branch(index, *operands)` as a `lax.switch` over the wave's shapes.

    A lone branch stays a branch. Else XLA would fuse it with what follows, and round it otherwise
    than beside other shapes.
    """
    branches: Sequence[Function] = [functools.partial(branch, n) for n in range(len(wave.shapes))]
    if len(branches) == 1:
        only = jax.jit(branches[0])  # Traced once.
        branches = [only, lambda *x: optax.tree.zeros_like(jax.eval_shape(only, *x))]
    return jax.lax.switch(index, branches, *operands)
