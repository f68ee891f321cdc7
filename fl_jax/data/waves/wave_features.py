"""Three ways for the features of a wave's utterances to reach its buffer."""

import functools
import math
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from fl_jax import ragged
from fl_jax.cores import core_count
from fl_jax.data.utterances import Utterances
from fl_jax.execution.placement import Placement
from fl_jax.execution.pool import Copies, laid_out
from fl_jax.speech.features.front_end import FrontEnd
from fl_jax.trees.axes import take

# A wave's pool is padded to one of this many sizes, since each size is compiled.
_POOL_SIZES = 8
_READ_AT_ONCE = 1024
# For each so many bytes of a clip's features, one more thread pays. A short clip's time goes to
# Python, and sixteen threads that wait for one another take over twice as long as one.
_BYTES_FOR_A_THREAD = 2**15


class Wanted(NamedTuple):
    """For each utterance of a wave: its device, and its first frame in that device's buffer."""

    utterance: np.ndarray
    device: np.ndarray
    frame: np.ndarray


# Given a buffer [devices, values] and the most utterances that a device can have in it, this gives
# the buffer with the features, or another array in its place.
WaveFeatures = Callable[[Wanted, np.ndarray, int], Any]


class Reader:
    """Reads the features of one wave after another. A client who goes on is not read again."""

    def __init__(self, utterances: Utterances, front_end: FrontEnd) -> None:
        self._front_end, self._utterances = front_end, utterances
        self._last: dict[int, np.ndarray] = {}

    def _read(self, indices: np.ndarray) -> Mapping[int, np.ndarray]:
        wanted = np.unique(indices).tolist()
        self._last = {index: self._last[index] for index in wanted if index in self._last}
        unread = [index for index in wanted if index not in self._last]
        self._last |= self._utterances.features(self._front_end, unread)
        return self._last

    def written_on_host(self, wanted: Wanted, buffer: np.ndarray, most: int) -> np.ndarray:
        features = self._read(wanted.utterance)
        frames = buffer.reshape(len(buffer), -1, self._front_end.channels)
        for index, device, first in zip(*(x.tolist() for x in wanted), strict=True):
            frames[device, first : first + len(features[index])] = features[index]
        return buffer

    def sent_with_wave(
        self, placement: Placement, wanted: Wanted, buffer: np.ndarray, most: int
    ) -> jax.Array:
        """Each utterance goes to its device once, which copies it into the steps."""
        features, channels = self._read(wanted.utterance), self._front_end.channels
        frames = buffer.shape[1] // channels
        rung = math.ceil(frames / _POOL_SIZES)

        def on_replica(number: int) -> list[jax.Array]:
            own = take(wanted, wanted.device == number)
            distinct, which = np.unique(own.utterance, return_inverse=True)
            examples = [features[index] for index in distinct.tolist()]
            lengths = np.array(list(map(len, examples)), int)
            room = rung * math.ceil(max(lengths.sum(), 1) / rung)
            pool = np.zeros((room, channels), buffer.dtype)
            if examples:
                np.concatenate(examples, out=pool[: lengths.sum()])
            copies = Copies(own.frame, ragged.starts(lengths)[which], lengths[which])
            sent = (jax.device_put(pool, device) for device in placement.devices_of(number))
            return [laid_out(own, copies, frames, most) for own in sent]

        with ThreadPoolExecutor(placement.replicas) as threads:
            return placement.from_parts(list(threads.map(on_replica, range(placement.replicas))))


class KeptOnDevices:
    """All the features, on every device. The host then sends a wave only where they go.

    Args:
      lengths: The frames to keep of each utterance: all of them, or none.

    Attributes:
      size: In bytes, on each device.
    """

    def __init__(
        self, utterances: Utterances, front_end: FrontEnd, lengths: np.ndarray, placement: Placement
    ) -> None:
        self._utterances, self._front_end, self._placement = utterances, front_end, placement
        self._lengths, self._firsts = lengths, ragged.starts(lengths)
        self._lock = threading.Lock()
        self.size = int(lengths.sum()) * front_end.channels * front_end.dtype.itemsize

    def __call__(self, wanted: Wanted, buffer: np.ndarray, most: int) -> jax.Array:
        frames, parts = buffer.shape[1] // self._front_end.channels, []
        with self._lock:  # A run's diagnostics ask beside the thread that reads ahead.
            pools = self._pools
        for number in range(self._placement.replicas):
            index, _, target = take(wanted, wanted.device == number)
            copies = Copies(target, self._firsts[index], self._lengths[index])
            devices = self._placement.devices_of(number)
            parts.append([laid_out(pools[device], copies, frames, most) for device in devices])
        return self._placement.from_parts(parts)

    @functools.cached_property
    def _pools(self) -> dict[Any, jax.Array]:
        front_end = self._front_end
        pool = np.empty((self._lengths.sum(), front_end.channels), front_end.dtype)
        kept = np.flatnonzero(self._lengths)
        threads = min(math.ceil(self.size / len(kept) / _BYTES_FOR_A_THREAD), core_count())
        for part in np.array_split(kept, math.ceil(len(kept) / _READ_AT_ONCE)):
            found = self._utterances.computed(front_end, part.tolist(), threads)
            for index, features in found.items():
                pool[self._firsts[index] :][: self._lengths[index]] = features
        return {
            device: jax.device_put(pool, device) for device in self._placement.mesh.devices.flat
        }
