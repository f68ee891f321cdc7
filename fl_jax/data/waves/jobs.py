"""A cohort's round as a timetable's jobs: its usable utterances, seated in each step's batches."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fl_jax import ragged
from fl_jax.data.targets import Targets
from fl_jax.data.waves.batcher import Batcher
from fl_jax.data.waves.packing import Picks, Seats
from fl_jax.data.waves.shapes import Fit, ShapeLadder
from fl_jax.execution.turns import ChunkKind, Jobs
from fl_jax.federated.cohorts.schedule import Minibatches
from fl_jax.speech.batch import Shape
from fl_jax.trees.axes import take


class Contents(NamedTuple):
    """What the batches of some `Jobs` hold: `counts` successive picks each."""

    picks: Picks
    seats: Seats
    counts: np.ndarray

    def of(self, batches: np.ndarray) -> "Contents":
        counts = self.counts[batches]
        members = ragged.ranges(ragged.starts(self.counts)[batches], counts)
        return Contents(take(self.picks, members), take(self.seats, members), counts)


class Chunking(NamedTuple):
    """How many clients a device trains side by side. It follows from the settings alone.

    Attributes:
      width: For clients who have only words, given the one shape of all their steps.
      words_alike: Those clients get one shape where they can. That suits an accelerator which is
        not full even with a large share of them.
      sentence_width: For the other clients. Above 1, each sentence is a micro-batch, which is
        computed beside others of its shape, whoever said them.
      lanes: How many of those micro-batches are computed at once, given their shape.
      one_by_one: A client who is alone takes its sentences as micro-batches too, and not packed in
        one batch. That suits a CPU, which one sentence keeps busy.
      alike_together: Unless they are all of one length. That suits a model whose gradient is too
        large for the CPU's cache, and so dear to add up.
    """

    width: Callable[[Shape], int] = lambda shape: 1
    words_alike: bool = False
    sentence_width: int = 1
    lanes: Callable[[Shape], int] = lambda shape: 1
    one_by_one: bool = False
    alike_together: bool = False


class JobMaker:
    """Makes each client's batches from the settings and its own utterances, and nothing else."""

    def __init__(
        self, batcher: Batcher, ladder: ShapeLadder, targets: Targets, chunking: Chunking
    ) -> None:
        self._batcher, self._ladder, self._targets = batcher, ladder, targets
        self._chunking = chunking

    def picks(self, clients: np.ndarray, steps: Minibatches) -> Picks:
        """The utterances of these clients' steps, less those that have too many tokens."""
        labels = self._targets.counts(steps.examples)
        step, utterance = (x[labels > 0] for x in (ragged.owners(steps.counts), steps.examples))
        return Picks(
            utterance,
            clients[steps.owners[step]],
            step,
            ragged.ranges(0, ragged.run_lengths(step)),
            self._targets.positions[utterance],
            labels[labels > 0],
        )

    def jobs(self, picks: Picks) -> Iterator[Jobs]:
        """One for each kind of chunk that these clients need."""
        ladder, chunking = self._ladder, self._chunking
        has_sentence = ladder.has_sentence(picks, picks.client)
        is_alone = has_sentence & (chunking.sentence_width == 1)
        if chunking.sentence_width > 1 and has_sentence.any():
            own = take(picks, has_sentence)
            yield self._jobs(own, ladder.for_lanes(own), chunking.sentence_width, chunking.lanes)
        if not has_sentence.all():
            own = take(picks, ~has_sentence)
            fit = ladder.by_client(own, chunking.words_alike)
            widths = ragged.for_each(lambda *sizes: chunking.width(Shape(*sizes)), *fit.shape)
            for width in np.unique(widths[widths > 1]).tolist():
                yield self._jobs(take(own, widths == width), take(fit, widths == width), width)
            is_alone[~has_sentence] = widths == 1
        if is_alone.any():
            own = take(picks, is_alone)
            if chunking.one_by_one:
                yield self._jobs(own, ladder.by_sentence(own, chunking.alike_together))
            else:
                yield self._jobs(own, ladder.by_step(own))

    def _jobs(
        self, picks: Picks, fit: Fit, width: int = 1, lanes: Callable[[Shape], int] | None = None
    ) -> Jobs:
        picks, fit = take((picks, fit), np.lexsort((fit.micro_batch, picks.step)))
        counts = ragged.run_lengths(picks.step, fit.micro_batch)
        first, in_step = ragged.starts(counts), ragged.run_lengths(picks.step)
        shapes, shape = ragged.distinct(*take(fit.shape, first))
        return Jobs(
            kind=ChunkKind(width, lanes),
            shapes=tuple(map(Shape._make, shapes)),
            contents=Contents(picks, fit.seat, counts),
            client=picks.client[first],
            weight=self._batcher.weights[picks.client[first]],
            step=picks.step[first],
            shape=shape,
            share=counts / np.repeat(in_step, in_step)[first],
        )
