"""Which of a client's examples make up each of its local steps."""

import dataclasses
import enum
from typing import NamedTuple

import numpy as np

from fl_jax import ragged
from fl_jax.checks import require_count, require_positive
from fl_jax.privacy.seeds import Lots

NO_PASS = -1
# Larger than any client's data, and small enough to add to a count.
_LARGEST_BATCH = 2**53


class Draw(enum.IntEnum):
    """The first coordinate of a lot: what it decides."""

    ORDER_OF_EXAMPLES = 0
    EXAMPLES_IN_REACH = 1
    ORDER_OF_STEPS = 2


class Minibatches(NamedTuple):
    """The steps of several clients, one client after another.

    Attributes:
      examples: Those of all the steps, end to end.
      counts: For each step, how many examples it has.
      owners: For each step, its client's place among these clients.
      passes: For each step, which of its client's passes over the examples it lies in. It is
        NO_PASS if it runs on into the next.
    """

    examples: np.ndarray
    counts: np.ndarray
    owners: np.ndarray
    passes: np.ndarray


@dataclasses.dataclass(frozen=True)
class LocalSchedule:
    """Local training for a number of steps or of epochs.

    An epoch uses every example once, and its last batch may be short. Steps run on from one pass
    over the examples into the next, so their batches are full unless the client has too few.

    Attributes:
      batch_size: The most that a batch holds, in the unit of the examples' sizes: a count if each
        has size 1, or seconds. An example that is larger still gets a batch of its own.
      shuffle: Each pass over the examples takes them in a new order.
    """

    batch_size: float
    steps: int | None = None
    epochs: int | None = None
    shuffle: bool = True

    def __post_init__(self) -> None:
        require_positive("batch_size", self.batch_size)
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give exactly one of steps and epochs")
        for name, count in (("steps", self.steps), ("epochs", self.epochs)):
            if count is not None:
                require_count(name, count)

    def batches(
        self, clients: np.ndarray, counts: np.ndarray, sizes: np.ndarray, lots: Lots
    ) -> Minibatches:
        """A client's steps follow from its id and its own examples, whoever else is here.

        Args:
          clients, counts: Each client's id, and how many examples it has.
          sizes: Of all their examples, in whole numbers. The result has indices into it.
        """
        (present,), room = counts.nonzero(), int(min(self.batch_size, _LARGEST_BATCH))
        clients, counts = clients[present], counts[present]
        passes, runs_on = self._passes(counts, sizes, room)

        owner, number = ragged.owners(passes), ragged.ranges(0, passes)
        pass_of = ragged.owners(counts[owner])
        place = ragged.ranges(0, counts[owner])
        if self.shuffle:
            lot = lots(Draw.ORDER_OF_EXAMPLES, clients[owner][pass_of], number[pass_of], place)
            place = place[ragged.order_within(pass_of, lot)]
        examples = ragged.starts(counts)[owner][pass_of] + place

        # A stream is what a batch cannot run beyond: a pass, or all the passes of a client.
        streams = ragged.run_lengths(owner, np.where(runs_on[owner], 0, number))
        streams = ragged.sums(counts[owner], streams)
        first, stop = _filled(sizes[examples], streams, room, self.steps)
        own_pass = pass_of[first]
        return Minibatches(
            examples[ragged.ranges(first, stop - first)],
            stop - first,
            present[owner[own_pass]],
            np.where(own_pass == pass_of[stop - 1], number[own_pass], NO_PASS),
        )

    def _passes(
        self, counts: np.ndarray, sizes: np.ndarray, room: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """How many each client needs, and whether its batches run on from one into the next."""
        if self.steps is None:
            return np.full(len(counts), self.epochs), np.zeros(len(counts), bool)
        total = ragged.sums(sizes, counts)
        fullest = np.maximum(ragged.maxima(sizes, counts), np.minimum(total, room))
        runs_on = total > room
        return np.where(runs_on, -(-self.steps * fullest // total.clip(1)), self.steps), runs_on


def _filled(
    sizes: np.ndarray, streams: np.ndarray, room: int, most: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Cuts each stream into batches that are as full as can be. Gives their firsts and stops."""
    ends, index = np.cumsum(sizes), np.arange(len(sizes))
    limit = np.repeat(np.cumsum(streams), streams)
    stop = np.searchsorted(ends, ends - sizes + room, side="right").clip(index + 1, limit)
    is_first, first, taken = np.zeros(len(sizes), bool), ragged.starts(streams), 0
    while len(first) and taken != most:
        is_first[first] = True
        first, taken = stop[first][stop[first] < limit[first]], taken + 1
    return index[is_first], stop[is_first]


def capped_weights(sizes: np.ndarray, cap: float | None) -> np.ndarray:
    """Each client's weight: its amount of data over `cap`, at most 1; without a cap, 1.

    The cap must not come from the clients' data, or the weights would leak it.
    """
    return np.ones(len(sizes)) if cap is None else np.minimum(sizes / cap, 1.0)
