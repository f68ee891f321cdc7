"""Evens out the audio in a client's steps, since its longest step sets the padding of them all."""

import numpy as np

from fl_jax import ragged
from fl_jax.federated.cohorts.schedule import NO_PASS, Minibatches

# A longer run of steps is cut, which keeps dealing cheap.
_MOST_STEPS_IN_GROUP = 16


def balance_batches(
    steps: Minibatches, lengths: np.ndarray, keep_counts: bool, lots: np.ndarray
) -> Minibatches:
    """The same utterances in as many steps, none of which is longer than the longest was.

    Utterances move only within one pass over the client's data, and with `keep_counts` the steps
    keep their numbers of them.

    Args:
      lengths: Of each of `steps.examples`.
      lots: A random number for each step.
    """
    groups, before = _groups(steps), ragged.owners(steps.counts)
    group = ragged.owners(groups)
    after = _dealt(steps.counts, groups, lengths, keep_counts)

    def longest(step: np.ndarray) -> np.ndarray:
        return ragged.maxima(np.bincount(step, lengths, len(steps.counts)), groups)

    # Shuffled, or the longest utterance would always come first.
    shuffled = np.lexsort((lots, group))[after]
    step = np.where((longest(after) < longest(before))[group[before]], shuffled, before)
    return steps._replace(
        examples=steps.examples[np.argsort(step, kind="stable")],
        counts=np.bincount(step, minlength=len(steps.counts)),
    )


def _groups(steps: Minibatches) -> np.ndarray:
    """The counts of the runs of steps that may trade utterances."""
    apart = np.where(steps.passes == NO_PASS, np.arange(len(steps.passes)), -1)
    passes = ragged.run_lengths(steps.owners, steps.passes, apart)
    parts = ragged.ranges(0, passes) // _MOST_STEPS_IN_GROUP
    return ragged.run_lengths(ragged.owners(passes), parts)


def _dealt(
    counts: np.ndarray, groups: np.ndarray, lengths: np.ndarray, keep_counts: bool
) -> np.ndarray:
    """Each utterance's step: longest first, each to the emptiest of its group that has room."""
    sizes, first_step = ragged.sums(counts, groups), ragged.starts(groups)
    longest_first = np.lexsort((-lengths, ragged.owners(sizes)))
    load = np.where(np.arange(groups.max(initial=0))[None] < groups[:, None], 0.0, np.inf)
    room, dealt = counts.copy(), np.empty(len(lengths), int)
    for group, members in ragged.in_step(sizes):
        utterance, place = longest_first[members], load[group].argmin(axis=1)
        dealt[utterance] = step = first_step[group] + place
        room[step] -= 1
        is_full = keep_counts & (room[step] == 0)
        load[group, place] += np.where(is_full, np.inf, lengths[utterance].clip(1))
    return dealt
