"""Kills a private run at random moments, and watches what its files state. Run it as `make stress`.

The run has a target ε and its default, secret seed. It is taken a few rounds further whenever it
finishes, so kills also fall around its summary and its report. At no time may a file state less
than the ε of the weights beside it. The run must end within its target, with the weights of one
that had the same secret and was never killed.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import random
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

import dp_accounting
import numpy as np

from fl_jax.cli.main import main as fl_jax_main
from fl_jax.execution.client_store import read_store
from fl_jax.runs.checkpoints import clients_path
from fl_jax.runs.stored_run import StoredRun
from tests.privacy import dense
from tests.small_runs import SMALL, lines, weights

POPULATION, COHORT_SIZE, SEPARATION, TARGET, DELTA = 40, 6, 4, 8, 1e-5
ROUNDS, ROUNDS_ADDED = 240, 8
NOISES = {
    "independent": [],
    "blt": ["privacy.noise=blt", f"privacy.separation={SEPARATION}"],
    "memory": ["local=*norm*", "aggregator.kind=fl_jax:TopK", "drop_out=0.1"],
}
# fl-jax's grid and the oracle's differ, and each gives an upper bound.
TOLERANCE = 1e-3
# Each run is forked from a process that has only imported, which is most of a start.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["fl_jax.cli.main", "fl_jax.training.run"])


@functools.cache
def true_epsilon(out, rounds):
    parameters = json.loads((out / "ledger.json").read_text())["terms"]
    z, correlation = parameters["noise_multiplier"], parameters["correlation"]
    if correlation["kind"] == "blt":
        matrix = dense.blt_matrix(correlation["decays"], correlation["scales"], rounds)
        return dense.gaussian_epsilon(np.linalg.norm(matrix[:, ::SEPARATION].sum(1)) / z, DELTA)
    gaussian = dp_accounting.GaussianDpEvent(z)
    event = dp_accounting.PoissonSampledDpEvent(COHORT_SIZE / POPULATION, gaussian)
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=0.001)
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


def start_run(settings, out, rounds):
    return start(out, "run", "lamb_perlayer", *settings, f"out={out}", f"rounds={rounds}")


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
        assert epsilon >= true_epsilon(out, rounds) * (1 - TOLERANCE), (
            f"the {name} is behind {rounds}"
        )


def check_command(out):
    if rounds := newest_weights(out):
        assert StoredRun(out).privacy()["epsilon"] >= true_epsilon(out, rounds) * (1 - TOLERANCE)


def watch(process, out, until):
    """Checks the files again and again, until the process ends or `until()` holds."""
    while process.is_alive() and not until():
        check_files(out)
        time.sleep(0.02)


def changed(path):
    def stamp():
        if path.name == "checkpoints":  # It also changes as a run proves that it can save.
            return sorted(path.glob("[0-9]*"))
        with contextlib.suppress(FileNotFoundError):
            return path.stat().st_mtime_ns

    before = stamp()
    return lambda: stamp() != before


def elapsed(seconds):
    end = time.monotonic() + seconds
    return lambda: time.monotonic() > end


def kill_at_random(settings, out, kills, rng):
    # Most of a start writes nothing, so each wait begins as a file changes, and lasts up to this.
    waits = {"tokenizer.json": 0.05, "run.json": 1, "ledger.json": 4, "hypotheses/dev.jsonl": 2}
    waits |= {"checkpoints": 2, "tensorboard": 3}
    # The first rounds fix the noise, so they must be asked for with all that are planned.
    rounds, killed = ROUNDS, 0
    while killed < kills:
        after = rng.choice([*waits, "checkpoints", "checkpoints"])
        if after == "hypotheses/dev.jsonl" and rounds == ROUNDS:
            after = "checkpoints"  # That file comes only with the last round.
        process = start_run(settings, out, rounds)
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
        if saved := newest_weights(out):
            rounds = min((saved // ROUNDS_ADDED + 1) * ROUNDS_ADDED, ROUNDS)
        assert saved < ROUNDS, "the run ended before its kills: raise ROUNDS, or take fewer"


def compare_with_unbroken(settings, killed, unbroken):
    unbroken.mkdir()
    shutil.copy(killed / "secret", unbroken)
    for out in (killed, unbroken):
        finish(start_run(settings, out, ROUNDS), out)
    check_files(killed)
    np.testing.assert_array_equal(weights(killed), weights(unbroken))
    if clients_path(unbroken / "checkpoints", ROUNDS).exists():
        stores = (read_store(clients_path(x / "checkpoints", ROUNDS)) for x in (killed, unbroken))
        np.testing.assert_equal(*map(dict, stores))
    assert lines(killed / "metrics.jsonl") == lines(unbroken / "metrics.jsonl")
    ours, theirs = (json.loads((out / "summary.json").read_text()) for out in (killed, unbroken))
    assert ours["privacy"] == theirs["privacy"]
    assert ours["privacy"]["epsilon"] <= TARGET
    return ours["privacy"]["epsilon"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--noise", nargs="+", choices=NOISES, default=NOISES)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        corpus, rng = Path(scratch, "corpus"), random.Random(arguments.seed)
        finish(
            start(corpus, "prepare", "synthetic", "--speakers", POPULATION, "--out", corpus), corpus
        )
        for name in arguments.noise:
            killed, unbroken = Path(scratch, name), Path(scratch, f"{name}_unbroken")
            settings = [*SMALL, f"data={corpus}", f"privacy.epsilon={TARGET}", *NOISES[name]]
            kill_at_random(settings, killed, arguments.kills, rng)
            epsilon = compare_with_unbroken(settings, killed, unbroken)
            print(f"{name}: an unbroken run's weights after {arguments.kills} kills, ε = {epsilon}")


if __name__ == "__main__":
    main()
