"""Evens out the audio in a client's steps, since its longest step sets the padding of them all."""

from collections.abc import Iterator

import numpy as np


def balance_batches(
    batches: list[list[int]], lengths: np.ndarray, keep_counts: bool, rng: np.random.Generator
) -> list[list[int]]:
    """The same utterances in as many batches, none of which is longer than the longest was.

    Utterances move only within one pass over the client's data, and with `keep_counts` every
    batch keeps its number of them.
    """
    result = []
    for group in _passes(batches):
        dealt = _dealt(group, lengths, keep_counts) if len(group) > 1 else group
        if dealt is not group and _longest(dealt, lengths) < _longest(group, lengths):
            # Shuffled, or the longest utterance would always come first.
            group = [dealt[index] for index in rng.permutation(len(dealt))]
        result += group
    return result


def _passes(batches: list[list[int]]) -> Iterator[list[list[int]]]:
    """Runs of batches that share no utterance. A long run is cut, which keeps dealing cheap."""
    group: list[list[int]] = []
    seen: set[int] = set()
    for batch in batches:
        if len(group) == 16 or not seen.isdisjoint(batch):
            yield group
            group, seen = [], set()
        group.append(batch)
        seen.update(batch)
    yield group


def _dealt(group: list[list[int]], lengths: np.ndarray, keep_counts: bool) -> list[list[int]]:
    """Longest first, each to the emptiest batch that has room."""
    dealt: list[list[int]] = [[] for _ in group]
    totals, has_room = [0] * len(group), list(range(len(group)))
    for utterance in sorted((u for batch in group for u in batch), key=lambda u: -lengths[u]):
        target = min(has_room, key=totals.__getitem__)
        dealt[target].append(utterance)
        totals[target] += int(lengths[utterance])
        if keep_counts and len(dealt[target]) == len(group[target]):
            has_room.remove(target)
    return dealt


def _longest(group: list[list[int]], lengths: np.ndarray) -> int:
    return max(sum(lengths[utterance] for utterance in batch) for batch in group)
