"""Reads waves back from their arrays, as a device would."""

import collections
import math

import numpy as np

from fl_jax.execution.wave import SharedWave
from fl_jax.speech.batch import Batch


def steps_of(wave):
    """(device, client, batch) for each computed step. An empty place has no client."""
    if isinstance(wave, SharedWave):
        for step in np.flatnonzero(wave.client.step_mask[0]):
            batch = Batch(*(x[0, step] for x in wave.client.batches))
            yield None, int(wave.client.clients.id[0]), batch
        return
    for device, segment in np.argwhere(wave.segments.stop):
        for step in range(
            wave.segments.first[device, segment], wave.segments.stop[device, segment]
        ):
            sizes = wave.shapes[wave.steps.shape[device, step]]
            for place, is_real in enumerate(wave.steps.mask[device, step]):
                arrays = (
                    buffer[device, offsets[device, step, place] :][: math.prod(size)].reshape(size)
                    for buffer, offsets, size in zip(
                        wave.buffers, wave.steps.offsets, sizes, strict=True
                    )
                )
                client = int(wave.segments.clients.id[device, segment, place])
                yield device, client if is_real else None, Batch(*arrays)


def batches_by_client(waves):
    found = collections.defaultdict(list)
    for wave in waves:
        for _, client, batch in steps_of(wave):
            if client is not None:
                found[client].append(batch)
    return found
