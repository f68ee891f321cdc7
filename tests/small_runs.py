"""An experiment that takes seconds."""

import hashlib
import json

import numpy as np

from fl_jax.runs.checkpoints import read_newest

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

SECRET = hashlib.sha256(b"for tests").digest()
# With a secret, runs on other devices or with other `speed` settings have other noise and cohorts.
KNOWN_SEED = "privacy.secret_seed=false"

# The start of a program that runs the command line.
WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None  # Else tensorboardX imports it, which is slow.
import tensorboardX
del sys.modules["torch"]
"""

# Put before a program, so that a kill in a later round never overtakes a checkpoint.
WAITING_FOR_SAVES = f"""{WITHOUT_TORCH}
from fl_jax.runs.checkpoints import CheckpointWriter

def save_and_wait(self, *arguments, save=CheckpointWriter.save):
    save(self, *arguments)
    self.wait()

CheckpointWriter.save = save_and_wait
"""

# Runs the command line, and signals itself just before the nth call of a function.
SIGNALLED = f"""{WITHOUT_TORCH}
import itertools, os, pkgutil
from fl_jax.cli.main import main
from fl_jax.training import circumstances

circumstances._installation = lambda: None  # As in conftest.py.
owner, name, nth, number, *arguments = sys.argv[1:]
owner, calls = pkgutil.resolve_name(owner), itertools.count(1)
function = getattr(owner, name)

def signalled(*args, **kwargs):
    if next(calls) == int(nth):
        os.kill(os.getpid(), int(number))
    return function(*args, **kwargs)

setattr(owner, name, signalled)
sys.exit(main(arguments))
"""


def small(corpus, out, *overrides):
    return [*SMALL, f"data={corpus}", f"out={out}", *overrides]


def with_secret(out):
    """A new run in that folder gets the secret of the `finished` one."""
    out.mkdir(exist_ok=True)
    (out / "secret").write_bytes(SECRET)
    return out


def unsealed(out):
    """Whatever is asked of that run next is computed, and not taken from its folder."""
    for path in list(out.rglob("*.seal")):
        path.unlink()
    return out


def weights(out):
    _, (arrays,) = read_newest(out / "checkpoints", "weights")
    return np.concatenate([arrays[name].ravel() for name in sorted(arrays)])


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
