"""Packs the utterances of many steps end to end in rows, all steps at once."""

from typing import NamedTuple

import numpy as np

from fl_jax import ragged


class Picks(NamedTuple):
    """The utterances of successive steps. Each array has an entry for each of them.

    Attributes:
      step: A label that changes with each step, and with each client.
      number: Its place in its step, which its randomness follows.
      positions, labels: The room that it takes.
    """

    utterance: np.ndarray
    client: np.ndarray
    step: np.ndarray
    number: np.ndarray
    positions: np.ndarray
    labels: np.ndarray


class Shapes(NamedTuple):
    """For each utterance, the `Shape` of its batch."""

    rows: np.ndarray
    positions: np.ndarray
    slots: np.ndarray
    labels: np.ndarray


class Seats(NamedTuple):
    """Where each utterance lies in its batch: its row, and its slot and its starts in that row."""

    row: np.ndarray
    slot: np.ndarray
    position: np.ndarray
    label: np.ndarray


def pack(picks: Picks, shape: Shapes) -> Seats:
    """First fit from the longest. Each must fit a row, and there may be more than `shape.rows`."""
    counts = ragged.run_lengths(picks.step)
    longest_first = np.lexsort((-picks.positions, ragged.owners(counts)))
    ones = np.ones_like(picks.positions)
    # Slots, positions and labels. A gap of one follows an utterance, but need not fit.
    need = np.stack([ones, picks.positions + 1, picks.labels + 1])
    room = np.stack([shape.slots, shape.positions + 1, shape.labels + 1])
    used = np.zeros((3, len(counts), counts.max(initial=0)), int)
    seats, open_rows = np.zeros((4, len(ones)), int), 1
    for step, members in ragged.in_step(counts):
        pick = longest_first[members]
        fits = used[:, step, :open_rows] <= (room[:, pick] - need[:, pick])[..., None]
        chosen = fits.all(axis=0).argmax(axis=1)
        seats[0, pick], seats[1:, pick] = chosen, used[:, step, chosen]
        used[:, step, chosen] += need[:, pick]
        open_rows = max(open_rows, chosen.max() + 2)
    return Seats(*seats)
