"""Groups of unlike size, held end to end in one array, so that no Python loop visits each.

`counts` is always the size of each group, in order.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np


def starts(counts: np.ndarray) -> np.ndarray:
    """Where each group begins.

    >>> starts(np.array([2, 0, 3]))
    array([0, 2, 2])
    """
    return counts.cumsum() - counts


def owners(counts: np.ndarray) -> np.ndarray:
    """Each member's group.

    >>> owners(np.array([2, 0, 3]))
    array([0, 0, 2, 2, 2])
    """
    return np.arange(len(counts)).repeat(counts)


def ranges(firsts: np.ndarray | int, counts: np.ndarray) -> np.ndarray:
    """So many successive numbers from each of `firsts`. From 0, each member's place in its group.

    >>> ranges(np.array([7, 9, 1]), np.array([2, 0, 3]))
    array([7, 8, 1, 2, 3])
    """
    return (firsts - starts(counts)).repeat(counts) + np.arange(counts.sum())


def in_rows(counts: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Each group's members as a row, filled up by repeating them, and which are no repeats.

    >>> in_rows(np.array([2, 3]), 3)[0].tolist()
    [[0, 1, 0], [2, 3, 4]]
    """
    column, sizes = np.arange(width), counts[:, None]
    return starts(counts)[:, None] + column % np.maximum(sizes, 1), column < sizes


def order_within(owner: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The order by group, and then by distinct values. For many, `np.lexsort` is far slower.

    >>> order_within(np.array([0, 0, 1, 1]), np.array([9, 4, 1, 7]))
    array([1, 0, 2, 3])
    """
    by_value = values.argsort()
    return by_value[(owner[by_value] * len(owner) + np.arange(len(owner))).argsort()]


def run_lengths(*labels: np.ndarray) -> np.ndarray:
    """The counts of the groups in which no label changes.

    >>> run_lengths(np.array([5, 5, 1, 1, 1]), np.array([0, 0, 0, 0, 8]))
    array([2, 2, 1])
    """
    is_edge = np.ones(len(labels[0]) + 1, bool)
    is_edge[1:-1] = np.any([x[1:] != x[:-1] for x in labels], axis=0)
    return np.diff(np.flatnonzero(is_edge))


def sums(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Of groups that are not empty."""
    return np.add.reduceat(values, starts(counts))


def maxima(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Of groups that are not empty."""
    return np.maximum.reduceat(values, starts(counts))


def in_step(counts: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Walks through all groups at once: those that have a first member, and its index, and so on.

    >>> [members.tolist() for groups, members in in_step(np.array([2, 0, 3]))]
    [[0, 2], [1, 3], [4]]
    """
    groups, firsts = np.arange(len(counts)), starts(counts)
    for place in range(counts.max(initial=0)):
        groups = groups[counts[groups] > place]
        yield groups, firsts[groups] + place


def distinct(*columns: np.ndarray) -> tuple[list[tuple[int, ...]], np.ndarray]:
    """The sorted rows of a table of counts, each once, and which of them each row is."""
    sizes = [int(column.max(initial=0)) + 1 for column in columns]
    keys, which = np.unique(np.ravel_multi_index(columns, sizes), return_inverse=True)
    return list(zip(*(x.tolist() for x in np.unravel_index(keys, sizes)), strict=True)), which


def for_each(function: Callable[..., Any], *columns: np.ndarray) -> np.ndarray:
    """`function` of each row of such a table. It is called once for rows that are alike."""
    rows, which = distinct(*columns)
    return np.array([function(*row) for row in rows])[which]


@dataclasses.dataclass(frozen=True, eq=False)
class Groups(Sequence[np.ndarray]):
    """Group k is `counts[k]` successive `members`, from `firsts[k]`. Groups may overlap."""

    members: np.ndarray
    firsts: np.ndarray
    counts: np.ndarray

    @classmethod
    def by_owner(cls, owner: np.ndarray, groups: int) -> Self:
        """The indices into `owner` that belong to each group."""
        counts = np.bincount(owner, minlength=groups)
        return cls(np.argsort(owner, kind="stable"), starts(counts), counts)

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, group: Any) -> Any:
        return self.members[self.firsts[group] :][: self.counts[group]]

    def chosen(self, groups: np.ndarray) -> Self:
        return type(self)(self.members, self.firsts[groups], self.counts[groups])

    def filtered(self, is_kept: np.ndarray) -> Self:
        """`is_kept` has an entry for each value that a member can have."""
        is_kept = is_kept[self.members]
        firsts = np.append(0, np.cumsum(is_kept))[self.firsts]
        return type(self)(self.members[is_kept], firsts, self._sums(is_kept))

    def totals(self, values: np.ndarray) -> np.ndarray:
        """For each group, the sum of its members' whole-numbered `values`."""
        return self._sums(values[self.members])

    def _sums(self, of_members: np.ndarray) -> np.ndarray:
        running = np.append(0, np.cumsum(of_members))
        return running[self.firsts + self.counts] - running[self.firsts]
