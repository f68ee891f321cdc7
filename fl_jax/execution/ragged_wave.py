"""Clients with unlike numbers of steps, as waves of one shape that hold only the real steps."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from fl_jax.execution.assemble import Placed, assemble, blank_wave
from fl_jax.execution.timetable import LEAST_BYTES, LEAST_STEPS, Buckets, Timetable
from fl_jax.execution.turns import BatchShape, ChunkKind, Jobs
from fl_jax.execution.wave import RaggedWave, Wave
from fl_jax.trees.layers import byte_count


class _OneShape(NamedTuple):
    """The format of batches that are all alike, so that a turn costs 1."""

    batch: PyTree

    def cost(self, shape: BatchShape) -> float:
        return 1

    def arrays(self, shape: BatchShape) -> PyTree:
        return self.batch


def in_one_shape(wave: RaggedWave, devices: int, width: int) -> Iterator[Wave]:
    """At least one wave, in chunks of that width. Its shape does not follow who was drawn."""
    form, kind, shapes = _OneShape(wave.batches.like), ChunkKind(width), (0,)
    usual_turns = LEAST_STEPS * wave.batches.usual_clients // (devices * width)
    room = max(min(usual_turns, LEAST_BYTES // (width * byte_count(form.batch))), LEAST_STEPS)
    buckets = Buckets(kind, shapes, room, accumulates=False)
    owner, step = np.nonzero(wave.step_mask)
    if not len(owner):
        yield blank_wave(buckets, form, devices)
        return
    jobs = Jobs(
        kind,
        shapes,
        contents=wave.batches.numbers[owner, step],
        client=owner,  # A place, since a sampler of the user's may draw an id twice.
        weight=wave.clients.weight[owner],
        step=step,
        shape=np.zeros_like(step),
        share=np.ones(len(step)),
    )
    for outline in Timetable(devices, form.cost).outlines(jobs, buckets):
        filled = assemble(outline, form, functools.partial(_filled, wave))
        filled.segments.clients.id[:] = wave.clients.id[filled.segments.clients.id]
        yield filled


def _filled(wave: RaggedWave, jobs: Jobs, placed: Placed, buffers: PyTree) -> PyTree:
    def write(buffer: np.ndarray, offsets: np.ndarray, batches: np.ndarray) -> np.ndarray:
        by_batch = buffer.reshape(len(buffer), -1, *batches.shape[1:])
        by_batch[placed.device, offsets // batches[0].size] = batches
        return buffer

    batches = wave.batches.read(jobs.contents[placed.batch])
    return jax.tree.map(write, buffers, placed.offsets, batches)
