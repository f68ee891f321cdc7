"""Which of a client's examples make up each of its local steps."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from fl_jax.checks import require_count, require_positive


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

    def batches(self, sizes: np.ndarray, rng: np.random.Generator) -> list[list[int]]:
        """Indices into `sizes`, for each step."""
        if not len(sizes):
            return []
        passes = (
            rng.permutation(len(sizes)) if self.shuffle else np.arange(len(sizes))
            for _ in itertools.count()
        )
        if self.epochs:
            epochs = itertools.islice(passes, self.epochs)
            return [batch for epoch in epochs for batch in self._fill(iter(epoch), sizes)]
        if sizes.sum() <= self.batch_size:
            return [order.tolist() for order in itertools.islice(passes, self.steps)]
        examples = itertools.chain.from_iterable(passes)
        return list(itertools.islice(self._fill(examples, sizes), self.steps))

    def _fill(self, examples: Iterator[int], sizes: np.ndarray) -> Iterator[list[int]]:
        batch: list[int] = []
        filled = 0.0
        for example in examples:
            if batch and filled + sizes[example] > self.batch_size:
                yield batch
                batch, filled = [], 0.0
            batch.append(int(example))
            filled += sizes[example]
        yield batch


def capped_weight(size: float, cap: float | None) -> float:
    """A client's weight: its amount of data over `cap`, at most 1; without a cap, 1.

    The cap must not come from the clients' data, or the weights would leak it.
    """
    return 1.0 if cap is None else min(size / cap, 1.0)
