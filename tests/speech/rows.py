"""Packs a row with a plain loop, where a run packs whole waves at once."""

from fl_jax.speech.batch import SEPARATOR
from fl_jax.speech.features.front_end import position_count


def fill(batch, row, utterances, front_end):
    """Writes each (features, targets, number) into one row of an empty batch."""
    frame = label = 0
    for slot, (features, targets, number) in enumerate(utterances):
        frames = len(features) - front_end.overhang
        if slot:
            batch.labels[row, label - 1] = SEPARATOR
        batch.features[row, frame : frame + len(features)] = features
        batch.frames[row, slot], batch.numbers[row, slot] = frames, number
        batch.labels[row, label : label + len(targets)] = targets
        frame += (position_count(frames, front_end.stride) + 1) * front_end.stride
        label += len(targets) + 1
