"""Which utterances belong to which client."""

from collections.abc import Sequence

import numpy as np

from fl_jax.data.utterances import Utterances


def by_speaker(utterances: Utterances) -> Sequence[np.ndarray]:
    """One client for each speaker, in the order of their names."""
    return _grouped(np.arange(len(utterances)), utterances.speaker_index, len(utterances.speakers))


def _grouped(indices: np.ndarray, owners: np.ndarray, clients: int) -> Sequence[np.ndarray]:
    ends = np.cumsum(np.bincount(owners, minlength=clients))
    return np.split(indices[np.argsort(owners, kind="stable")], ends[:-1])
