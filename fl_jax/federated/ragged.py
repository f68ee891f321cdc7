"""The arrays of a timetable's waves, whose steps differ in shape."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Array, PyTree

from fl_jax.federated.cohort import Cohort
from fl_jax.federated.placement import Placement
from fl_jax.federated.timetable import (
    STEPS_IN_SHARED_WAVE,
    AnyBooking,
    Booking,
    SharedBooking,
    StepShape,
    Stint,
)

# (a step's content, from its `Job`; one client's batch, of zeros) -> None, having written the batch
Fill = Callable[[Any, PyTree], None]


class StepFormat(Protocol):
    def cost(self, shape: StepShape) -> float:
        """The time of a step, in any unit."""

    def arrays(self, shape: StepShape) -> PyTree:
        """A batch, as `jax.ShapeDtypeStruct`s. Only their shapes may vary."""


class Steps(NamedTuple):
    """A device's steps, in order.

    Attributes:
      shape: [steps]: an index into the wave's `shapes`.
      offsets: Like a batch, with leaves [steps]: where the step begins in that leaf's buffer.
      mask: bool [steps, width]: False for a client that is padding, or has finished.
    """

    shape: Any
    offsets: PyTree
    mask: Any


class Stints(NamedTuple):
    """A device's stints, in order. Those past its last have no steps.

    Attributes:
      first, stop: [stints]: the range of `Steps`.
      begins, ends: bool [stints]: whether it holds its clients' first step, and their last.
      client_ids, weights: [stints, width].
    """

    first: Any
    stop: Any
    begins: Any
    ends: Any
    client_ids: Any
    weights: Any


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["buffers", "steps", "stints"],
    meta_fields=["shapes"],
)
@dataclasses.dataclass(frozen=True)
class RaggedWave:
    """Each device's next steps. Every array has a leading axis of devices.

    Attributes:
      buffers: Like a batch, with leaves [width, room]: the steps' arrays, flat and end to end.
      shapes: For each shape that a step may have, those of a batch's leaves.
    """

    buffers: PyTree
    steps: Steps
    stints: Stints
    shapes: tuple[tuple[tuple[int, ...], ...], ...]

    @property
    def width(self) -> int:
        return self.steps.mask.shape[-1]

    def batch(self, buffers: PyTree, step: Array | int, shape: int) -> PyTree:
        """On a device: a client's batch out of its `buffers`, if the step has that shape."""
        leaves, structure = jax.tree.flatten(buffers)
        parts = zip(leaves, jax.tree.leaves(self.steps.offsets), self.shapes[shape], strict=True)
        return jax.tree.unflatten(
            structure,
            [
                jax.lax.dynamic_slice_in_dim(buffer, offsets[step], math.prod(sizes)).reshape(sizes)
                for buffer, offsets, sizes in parts
            ],
        )


class SharedWave(NamedTuple):
    """A `SharedBooking` with its data.

    Attributes:
      client: Without the client axis, so its batches are [steps, rows, ...].
    """

    client: Cohort
    heir: int | None


Wave = Cohort | RaggedWave | SharedWave


def assemble(
    booking: AnyBooking, form: StepFormat, fill: Fill, map_devices: Callable = map
) -> RaggedWave | SharedWave:
    """`map_devices` may be that of a thread pool."""
    if isinstance(booking, SharedBooking):
        return _shared_wave(booking, form, fill)
    wave = _blank_wave(booking, form)
    index = {shape: number for number, shape in enumerate(booking.menu.shapes)}

    def write(device: int) -> None:
        own = jax.tree.map(lambda x: x[device], wave)
        _write_stints(own.stints, booking.stints[device])
        _write_steps(own, booking.stints[device], index, fill)

    list(map_devices(write, range(len(booking.stints))))
    return wave


def on_devices(wave: Wave, placement: Placement) -> Wave:
    if not isinstance(wave, SharedWave):
        return placement.shard(wave)
    batches = placement.shard(wave.client.batches, axis=1)
    return wave._replace(client=dataclasses.replace(wave.client, batches=batches))


def _blank_wave(booking: Booking, form: StepFormat) -> RaggedWave:
    """Its sizes follow from the menu alone, so that each menu is compiled once."""
    (shapes, width, room), devices = booking.menu, len(booking.stints)
    batches = [form.arrays(shape) for shape in shapes]
    counts = [room / form.cost(shape) for shape in shapes]
    most = math.ceil(max(counts))

    def zeros(dtype: Any, *shape: int) -> np.ndarray:
        return np.zeros((devices, *shape), dtype)

    def buffer(*leaves: jax.ShapeDtypeStruct) -> np.ndarray:
        size = max(count * leaf.size for count, leaf in zip(counts, leaves, strict=True))
        return zeros(leaves[0].dtype, width, math.ceil(size))

    offsets = jax.tree.map(lambda _: zeros("int32", most), batches[0])
    return RaggedWave(
        jax.tree.map(buffer, *batches),
        Steps(zeros("int32", most), offsets, zeros(bool, most, width)),
        Stints(
            *(zeros(dtype, most) for dtype in ("int32", "int32", bool, bool)),
            *(zeros(dtype, most, width) for dtype in ("uint32", "float32")),
        ),
        tuple(tuple(leaf.shape for leaf in jax.tree.leaves(batch)) for batch in batches),
    )


def _write_stints(arrays: Stints, stints: Sequence[Stint]) -> None:
    stop = 0
    for number, (chunk, steps) in enumerate(stints):
        arrays.first[number], stop = stop, stop + len(steps)
        arrays.stop[number] = stop
        arrays.begins[number] = steps.start == 0
        arrays.ends[number] = steps.stop == len(chunk[0].shapes)
        arrays.client_ids[number, : len(chunk)] = [job.client_id for job in chunk]
        arrays.weights[number, : len(chunk)] = [job.weight for job in chunk]


def _write_steps(
    own: RaggedWave, stints: Sequence[Stint], index: dict[StepShape, int], fill: Fill
) -> None:
    buffers, structure = jax.tree.flatten(own.buffers)
    offsets, used = jax.tree.leaves(own.steps.offsets), [0] * len(buffers)
    steps = itertools.chain(*(itertools.product([s.chunk], s.steps) for s in stints))
    for number, (chunk, step) in enumerate(steps):
        own.steps.shape[number] = shape = index[chunk[0].shapes[step]]
        views = []
        for leaf, sizes in enumerate(own.shapes[shape]):
            offsets[leaf][number] = start = used[leaf]
            used[leaf] += math.prod(sizes)
            views.append(buffers[leaf][:, start : used[leaf]].reshape(own.width, *sizes))
        for place, job in enumerate(chunk):
            if step < len(job.shapes):
                assert index[job.shapes[step]] == shape, "a chunk's clients must share each shape"
                own.steps.mask[number, place] = True
                fill(
                    job.contents[step],
                    jax.tree.unflatten(structure, [view[place] for view in views]),
                )


def _shared_wave(booking: SharedBooking, form: StepFormat, fill: Fill) -> SharedWave:
    stint = booking.stint
    (job,), arrays = stint.chunk, form.arrays(stint.shapes[0])
    batches = jax.tree.map(lambda x: np.zeros((STEPS_IN_SHARED_WAVE, *x.shape), x.dtype), arrays)
    leaves, structure = jax.tree.flatten(batches)
    for number, step in enumerate(stint.steps):
        fill(job.contents[step], jax.tree.unflatten(structure, [leaf[number] for leaf in leaves]))
    mask = np.arange(STEPS_IN_SHARED_WAVE) < len(stint.steps)
    return SharedWave(Cohort(batches, mask, client_ids=np.uint32(job.client_id)), booking.heir)
