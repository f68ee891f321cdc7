"""Kills a private run at random moments, and watches what its files state. Run it as `make stress`.

The run is extended whenever it finishes, so kills also fall around its summary and its report. At
no time may a file state less than the ε of the weights beside it, and the run must end with the
weights of one that was never killed.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import random
import re
import sys
import tempfile
import time
from pathlib import Path

import dp_accounting
import numpy as np

from fl_jax.cli.main import main as fl_jax_main
from fl_jax.training.stored_run import StoredRun
from tests.small_runs import lines, small, weights

POPULATION, COHORT_SIZE, Z, DELTA = 40, 6, 0.61, 1e-5
ROUNDS_ADDED = 8
# fl-jax's grid and the oracle's differ, and each gives an upper bound.
TOLERANCE = 1e-3
# Each run is forked from a process that has only imported, which is most of a start.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["fl_jax.cli.main", "fl_jax.reports.reported_run"])


@functools.cache
def true_epsilon(rounds):
    gaussian = dp_accounting.GaussianDpEvent(Z)
    event = dp_accounting.PoissonSampledDpEvent(COHORT_SIZE / POPULATION, gaussian)
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=0.01)
    return accountant.compose(event, rounds).get_epsilon(DELTA)


def command(log, *arguments):
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(fl_jax_main([str(argument) for argument in arguments]))


def start(out, *arguments):
    process = PROCESSES.Process(target=command, args=(out.with_suffix(".log"), *arguments))
    process.start()
    return process


def start_run(corpus, out, rounds):
    return start(out, "run", "lamb_perlayer", *small(corpus, out, f"rounds={rounds}"))


def finish(process, out, allowed=(0,)):
    process.join()
    assert process.exitcode in allowed, out.with_suffix(".log").read_text()
    return process.exitcode


def newest_weights(out):
    """The round of the newest weights on the disk, even if their save was never finished."""
    names = (re.match(r"\d+", path.name) for path in out.glob("checkpoints/*"))
    return max((int(name[0]) for name in names if name), default=0)


def check_files(out):
    """The weights are looked at first: a file that is read later may not be behind them."""
    if not (rounds := newest_weights(out)):
        return
    stated = {}
    ledger = json.loads((out / "ledger.json").read_text())
    assert ledger["rounds"] >= rounds, f"ledger.json has {ledger['rounds']} of {rounds} rounds"
    with contextlib.suppress(FileNotFoundError):
        stated["summary"] = json.loads((out / "summary.json").read_text())["privacy"]["epsilon"]
    with contextlib.suppress(FileNotFoundError):
        stated["report"] = float(re.search(r"ε = ([\d.]+)", (out / "report.html").read_text())[1])
    for name, epsilon in stated.items():
        assert epsilon >= true_epsilon(rounds) * (1 - TOLERANCE), f"the {name} is behind {rounds}"


def check_command(out):
    if rounds := newest_weights(out):
        assert StoredRun(out).privacy()["epsilon"] >= true_epsilon(rounds) * (1 - TOLERANCE)


def watch(process, out, until):
    """Checks the files again and again, until the process ends or `until()` holds."""
    while process.is_alive() and not until():
        check_files(out)
        time.sleep(0.02)


def changed(path):
    def stamp():
        with contextlib.suppress(FileNotFoundError):
            return path.stat().st_mtime_ns

    before = stamp()
    return lambda: stamp() != before


def elapsed(seconds):
    end = time.monotonic() + seconds
    return lambda: time.monotonic() > end


def kill_at_random(corpus, out, kills, rng):
    """Returns the number of rounds that the run was last asked for."""
    # Most of a start writes nothing, so each wait begins as a file changes, and lasts up to this.
    waits = {"tokenizer.json": 0.05, "run.json": 1, "ledger.json": 4, "hypotheses/dev.jsonl": 2}
    waits |= {"checkpoints": 2, "tensorboard": 3}
    rounds, killed = ROUNDS_ADDED, 0
    while killed < kills:
        after = rng.choice([*waits, "checkpoints", "checkpoints"])
        process = start_run(corpus, out, rounds)
        try:
            watch(process, out, changed(out / after))
            watch(process, out, elapsed(rng.uniform(0, waits[after])))
        finally:
            process.kill()
        status = finish(process, out, allowed=(0, -9))
        check_files(out)
        check_command(out)
        if status:
            killed += 1
            saved = " ".join(sorted(path.name for path in out.glob("checkpoints/*")))
            print(f"kill {killed}, after {after}: rounds={rounds}, saved {saved}", flush=True)
        if (out / "summary.json").exists() and newest_weights(out) == rounds:
            rounds += ROUNDS_ADDED
    return rounds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        corpus, killed, unbroken = (Path(scratch, name) for name in ("corpus", "killed", "whole"))
        prepare = ("prepare", "synthetic", "--speakers", POPULATION, "--out", corpus)
        finish(start(corpus, *prepare), corpus)
        rounds = kill_at_random(corpus, killed, arguments.kills, random.Random(arguments.seed))
        for out in (killed, unbroken):
            finish(start_run(corpus, out, rounds), out)
        check_files(killed)
        np.testing.assert_array_equal(weights(killed), weights(unbroken))
        assert lines(killed / "metrics.jsonl") == lines(unbroken / "metrics.jsonl")
        ours, theirs = (
            json.loads((out / "summary.json").read_text()) for out in (killed, unbroken)
        )
        assert ours["privacy"] == theirs["privacy"]
    print(f"After {arguments.kills} kills and {rounds} rounds: an unbroken run's weights and ε.")


if __name__ == "__main__":
    main()
