"""Writes the waves of a timetable into arrays."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from fl_jax.execution.placement import Placement
from fl_jax.execution.pool import Pool
from fl_jax.execution.timetable import (
    STEPS_IN_SHARED_WAVE,
    AnyPlan,
    BatchFormat,
    BatchShape,
    Segment,
    SharedPlan,
    WavePlan,
)
from fl_jax.execution.wave import AnyWave, Client, DenseWave, Segments, SharedWave, Steps, Wave
from fl_jax.trees.axes import take

# (a `MicroBatch`'s content; one client's batch, of zeros) -> None, having written the batch
Fill = Callable[[Any, PyTree], None]


def assemble(
    plan: AnyPlan,
    form: BatchFormat,
    fill: Fill,
    map_devices: Callable = map,
    pooled_on: Placement | None = None,
) -> AnyWave:
    """`map_devices` may be that of a thread pool.

    With `pooled_on`, a batch's first array is [rows, frames, channels], `fill` gets a `PoolView`
    in its place, and its buffer is laid out on those devices.
    """
    if isinstance(plan, SharedPlan):
        return _shared_wave(plan, form, fill)
    wave, devices = _blank_wave(plan, form), range(len(plan.segments))
    (first, *others), structure = jax.tree.flatten(wave.buffers)

    def write(device: int, pool: Pool | None = None) -> None:
        _write(take(wave, device), plan.segments[device], plan.buckets.shapes, fill, pool)

    if pooled_on is None:
        list(map_devices(write, devices))
        return wave

    def write_pooled(device: int) -> jax.Array:
        channels = wave.shapes[0][0][-1]
        write(device, pool := Pool(first.shape[1] // channels, channels, first.dtype))
        return pool.buffer_on(pooled_on.mesh.devices[device])

    pooled = pooled_on.from_parts(list(map_devices(write_pooled, devices)))
    return dataclasses.replace(wave, buffers=jax.tree.unflatten(structure, [pooled, *others]))


def on_devices(wave: AnyWave, placement: Placement) -> AnyWave:
    if not isinstance(wave, SharedWave):
        return placement.shard(wave)
    batches = placement.shard(wave.client.batches, axis=2)
    return wave._replace(client=dataclasses.replace(wave.client, batches=batches))


def _blank_wave(plan: WavePlan, form: BatchFormat) -> Wave:
    """Its sizes follow from the buckets alone, so that those are compiled once."""
    (shapes, width, room, accumulates), devices = plan.buckets, len(plan.segments)
    batches = [form.arrays(shape) for shape in shapes]
    counts = [room / form.cost(shape) for shape in shapes]
    most = math.ceil(max(counts))

    def zeros(dtype: Any, *shape: int) -> np.ndarray:
        return np.zeros((devices, *shape), dtype)

    def buffer(*leaves: jax.ShapeDtypeStruct) -> np.ndarray:
        size = max(count * leaf.size for count, leaf in zip(counts, leaves, strict=True))
        return zeros(leaves[0].dtype, width * math.ceil(size))

    offsets = jax.tree.map(lambda _: zeros("int32", most, width), batches[0])
    clients = Client(zeros("uint32", most, width), zeros("float32", most, width))
    micro = (zeros("int32", most), zeros("float32", most)) if accumulates else ()
    return Wave(
        jax.tree.map(buffer, *batches),
        Steps(zeros("int32", most), offsets, zeros(bool, most, width), *micro),
        Segments(
            zeros("int32", most),
            zeros("int32", most),
            zeros(bool, most),
            zeros(bool, most),
            clients,
        ),
        count=np.array(list(map(len, plan.segments)), "int32"),
        shapes=tuple(tuple(leaf.shape for leaf in jax.tree.leaves(batch)) for batch in batches),
    )


def _write(
    own: Wave,
    segments: Sequence[Segment],
    shapes: Sequence[BatchShape],
    fill: Fill,
    pool: Pool | None,
) -> None:
    """One device's part. An empty place in a chunk reads the start of the buffers, to no effect."""
    buffers, structure = jax.tree.flatten(own.buffers)
    offsets, used, number = jax.tree.leaves(own.steps.offsets), [0] * len(buffers), 0

    def next_batch(place: int, shape: int) -> PyTree:
        views: list[Any] = []
        for leaf, sizes in enumerate(own.shapes[shape]):
            offsets[leaf][number, place] = start = used[leaf]
            used[leaf] += math.prod(sizes)
            if pool is not None and leaf == 0:
                views.append(pool.view(start, sizes))
            else:
                views.append(buffers[leaf][start : used[leaf]].reshape(sizes))
        return jax.tree.unflatten(structure, views)

    for index, (chunk, steps) in enumerate(segments):
        own.segments.first[index], own.segments.begins[index] = number, steps.start == 0
        own.segments.clients.id[index, : len(chunk)] = [job.client_id for job in chunk]
        own.segments.clients.weight[index, : len(chunk)] = [job.weight for job in chunk]
        for step in steps:
            present = [job.steps[step] for job in chunk if step < len(job.steps)]
            for side_by_side in zip(*present, strict=True):
                (shape,) = {shapes.index(batch.shape) for batch in side_by_side}
                own.steps.shape[number], own.steps.mask[number, : len(present)] = shape, True
                if own.steps.in_step is not None:
                    own.steps.in_step[number] = len(present[0])
                    own.steps.share[number] = side_by_side[0].share
                for place, batch in enumerate(side_by_side):
                    fill(batch.content, next_batch(place, shape))
                number += 1
        own.segments.stop[index] = number
        own.segments.ends[index] = steps.stop == len(chunk[0].steps)


def _shared_wave(plan: SharedPlan, form: BatchFormat, fill: Fill) -> SharedWave:
    ((job,), steps), arrays = plan.segment, form.arrays(plan.segment.shapes[0])
    batches = jax.tree.map(lambda x: np.zeros((1, STEPS_IN_SHARED_WAVE, *x.shape), x.dtype), arrays)
    for number, content in enumerate(plan.contents()):
        fill(content, take(batches, (0, number)))
    mask = np.arange(STEPS_IN_SHARED_WAVE)[None] < len(steps)
    client = Client(np.array([job.client_id], "uint32"), np.array([job.weight], "float32"))
    return SharedWave(DenseWave(batches, mask, client), plan.owner)
