"""Writes the waves of a timetable into arrays."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from fl_jax import ragged
from fl_jax.execution.timetable import BatchFormat, Buckets, WaveOutline, turn_cost
from fl_jax.execution.turns import NOBODY, Chunks, Jobs, Turns
from fl_jax.execution.wave import Participant, SegmentTable, TurnTable, Wave
from fl_jax.trees.axes import take


class Placed(NamedTuple):
    """Where a wave's real batches lie in its buffers. Each array has an entry for each of them.

    Attributes:
      batch: An index into the jobs.
      offsets: Like a batch: where each of its arrays begins, in its device's buffer.
    """

    batch: np.ndarray
    device: np.ndarray
    offsets: PyTree


# (the jobs; where their batches go; buffers of zeros, like a batch with leaves [devices, values])
# -> those buffers with the batches written, or others in their place
Fill = Callable[[Jobs, Placed, PyTree], PyTree]


def assemble(outline: WaveOutline, form: BatchFormat, fill: Fill) -> Wave:
    wave = blank_wave(outline.buckets, form, len(outline.turns))
    each = []
    for device, turns in enumerate(outline.turns):
        offsets = _write_steps(take(wave.steps, device), outline, turns, form)
        wave.count[device] = _write_segments(take(wave.segments, device), outline.chunks, turns)
        each.append(Placed(turns.batches, np.full(len(turns.batches), device), offsets))
    placed = jax.tree.map(lambda *parts: np.concatenate(parts), *each)
    return dataclasses.replace(wave, buffers=fill(outline.jobs, placed, wave.buffers))


def blank_wave(buckets: Buckets, form: BatchFormat, devices: int) -> Wave:
    """One without clients. Its sizes follow from the buckets, so that those are compiled once."""
    kind, shapes, room, accumulates = buckets
    batches, lanes = list(map(form.arrays, shapes)), tuple(map(kind.lanes_for, shapes))
    turns = [room / turn_cost(form.cost, kind, shape) for shape in shapes]
    most = math.ceil(max(turns))

    def zeros(dtype: Any, *shape: int) -> np.ndarray:
        return np.zeros((devices, *shape), dtype)

    def buffer(*leaves: jax.ShapeDtypeStruct) -> np.ndarray:
        size = max(np.multiply(turns, lanes) * [leaf.size for leaf in leaves])
        # In whole vectors along the last axis, such as frames of features.
        vector = math.prod(leaves[0].shape[-1:])
        return zeros(leaves[0].dtype, vector * math.ceil(size / vector))

    in_lanes, in_chunk = (most, max(lanes)), (most, kind.width)
    offsets = jax.tree.map(lambda _: zeros("int32", *in_lanes), batches[0])
    steps = TurnTable(zeros("int32", most), offsets, zeros(bool, *in_chunk))
    if accumulates:
        steps = steps._replace(
            in_step=zeros("int32", most),
            place=zeros("int32", *in_lanes) + kind.width,
            share=zeros("float32", *in_lanes),
        )
    clients = Participant(zeros("uint32", *in_chunk), zeros("float32", *in_chunk))
    return Wave(
        jax.tree.map(buffer, *batches),
        steps,
        SegmentTable(
            zeros("int32", most),
            zeros("int32", most),
            zeros(bool, most),
            zeros(bool, most),
            clients,
        ),
        count=zeros("int32"),
        shapes=tuple(tuple(leaf.shape for leaf in jax.tree.leaves(batch)) for batch in batches),
        lanes=lanes,
    )


def _write_steps(own: TurnTable, outline: WaveOutline, turns: Turns, form: BatchFormat) -> PyTree:
    """One device's. Returns the offsets of its real batches.

    An empty lane reads the start of the buffers, to no effect.
    """
    own = take(own, slice(len(turns.shape)))
    numbers = {shape: number for number, shape in enumerate(outline.buckets.shapes)}
    own.shape[:] = outline.jobs.by_shape(lambda shape: numbers.get(shape, NOBODY))[turns.shape]
    own.mask[:] = turns.step[:, None] < outline.chunks.steps[turns.chunk]
    turn, lane = real = np.nonzero(turns.batch != NOBODY)
    if own.in_step is not None:
        own.in_step[:] = np.repeat(turns.in_steps(), turns.in_steps())
        own.place[real], own.share[real] = turns.place[real], outline.jobs.share[turns.batch[real]]

    def write_offsets(offsets: np.ndarray, *leaves: jax.ShapeDtypeStruct) -> np.ndarray:
        offsets[turn, lane] = ragged.starts(np.array([x.size for x in leaves])[own.shape[turn]])
        return offsets[real]

    return jax.tree.map(write_offsets, own.offsets, *map(form.arrays, outline.buckets.shapes))


def _write_segments(own: SegmentTable, chunks: Chunks, turns: Turns) -> int:
    """One device's. Returns their number."""
    counts = ragged.run_lengths(turns.chunk)
    own = take(own, slice(len(counts)))
    own.first[:], own.stop[:] = ragged.starts(counts), np.cumsum(counts)
    own.clients.id[:], own.clients.weight[:], steps = take(chunks, turns.chunk[own.first])
    own.begins[:] = turns.step[own.first] == 0
    own.ends[:] = turns.step[own.stop - 1] == steps[:, 0] - 1
    return len(counts)
