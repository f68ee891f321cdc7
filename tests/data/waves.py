"""Reads waves back from their arrays, as a device would."""

import collections
import math

import numpy as np

from fl_jax.federated.ragged import SharedWave
from fl_jax.speech.batch import Batch


def steps_of(wave):
    """(device, client, batch) for each computed step. An empty place has no client."""
    if isinstance(wave, SharedWave):
        for step in np.flatnonzero(wave.client.step_mask):
            yield None, int(wave.client.client_ids), Batch(*(x[step] for x in wave.client.batches))
        return
    for device, stint in np.argwhere(wave.stints.stop):
        for step in range(wave.stints.first[device, stint], wave.stints.stop[device, stint]):
            sizes = wave.shapes[wave.steps.shape[device, step]]
            for place, is_real in enumerate(wave.steps.mask[device, step]):
                arrays = (
                    buffer[device, place, offsets[device, step] :][: math.prod(size)].reshape(size)
                    for buffer, offsets, size in zip(
                        wave.buffers, wave.steps.offsets, sizes, strict=True
                    )
                )
                client = int(wave.stints.client_ids[device, stint, place])
                yield device, client if is_real else None, Batch(*arrays)


def batches_by_client(waves):
    found = collections.defaultdict(list)
    for wave in waves:
        for _, client, batch in steps_of(wave):
            if client is not None:
                found[client].append(batch)
    return found
