"""Packs a batch's utterances end to end in rows."""

from collections.abc import Sequence
from typing import NamedTuple

from fl_jax.speech.batch import Shape


class UtteranceSize(NamedTuple):
    """The room that one utterance takes."""

    positions: int
    labels: int


def pack(sizes: Sequence[UtteranceSize], shape: Shape) -> list[list[int]]:
    """Rows of indices into `sizes`, first fit from the longest. Each must fit a row.

    There may be more rows than `shape.rows`.
    """
    rows: list[list[int]] = []
    room: list[list[int]] = []
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        positions, labels = sizes[index]
        for row, left in zip(rows, room, strict=True):
            if len(row) < shape.slots and positions <= left[0] and labels <= left[1]:
                break
        else:
            rows.append(row := [])
            room.append(left := [shape.positions, shape.labels])
        row.append(index)
        left[0] -= positions + 1
        left[1] -= labels + 1
    return rows
