"""An experiment that takes seconds."""

import json

import numpy as np

from fl_jax.training.checkpoints import read_newest

SMALL = [
    "rounds=4",
    "cohort_size=6",
    "devices=2",
    "model.width=16",
    "model.blocks=1",
    "model.dropout=0.1",
    "speed.shapes=1",
    "evaluation.every=2",
    "checkpoint.every=2",
    "server.decay=none",
]


def small(corpus, out, *overrides):
    return [*SMALL, f"data={corpus}", f"out={out}", *overrides]


def weights(out):
    _, (arrays,) = read_newest(out / "checkpoints", "weights")
    return np.concatenate([arrays[name].ravel() for name in sorted(arrays)])


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
