"""Reads waves back from their arrays, as a device would."""

import collections
import math

import numpy as np

from fl_jax.data.waves.packing import Picks
from fl_jax.speech.batch import Batch


def as_lists(minibatches, clients):
    """For each client, the examples of each of its steps."""
    found = [[] for _ in range(clients)]
    batches = np.split(minibatches.examples, np.cumsum(minibatches.counts))
    for owner, batch in zip(minibatches.owners, batches, strict=False):
        found[owner].append(batch.tolist())
    return found


def picks_of(steps, client=0):
    """From each step's (positions, labels) of its utterances."""
    rows = [(0, client, n, *each) for n, step in enumerate(steps) for each in _numbered(step)]
    return Picks(*np.array(rows).T)


def _numbered(sizes):
    return ((number, *size) for number, size in enumerate(sizes))


def steps_of(wave):
    """(device, client, batch) for each computed step. An empty lane has no client."""
    for device, segment in np.argwhere(wave.segments.stop):
        for step in range(
            wave.segments.first[device, segment], wave.segments.stop[device, segment]
        ):
            steps, shape = wave.steps, wave.steps.shape[device, step]
            for lane in range(wave.lanes[shape]):
                arrays = (
                    buffer[device, offsets[device, step, lane] :][: math.prod(size)].reshape(size)
                    for buffer, offsets, size in zip(
                        wave.buffers, steps.offsets, wave.shapes[shape], strict=True
                    )
                )
                place = lane if steps.place is None else steps.place[device, step, lane]
                is_real = place < wave.width and steps.mask[device, step, place]
                client = int(wave.segments.clients.id[device, segment, place]) if is_real else None
                yield device, client, Batch(*map(np.asarray, arrays))


def batches_by_client(waves):
    found = collections.defaultdict(list)
    for wave in waves:
        for _, client, batch in steps_of(wave):
            if client is not None:
                found[client].append(batch)
    return found
