"""Made stored/e18c226/ and stored/ad02207/, each with the code of that release.

    PYTHONPATH=SOURCE python -P make_releases.py RELEASE

It ran in an empty /srv/stored/RELEASE, beside a copy of stored/6e9b9a6/. It is kept as the record
of that data. Never run it with later code: the data stands for what users already have on their
disks.
"""

import csv
import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile

import fl_jax

PITCH = {"a": 400, "b": 1100, "c": 2600}
WORDS = ["ab", "bc", "ca", "ba", "ac", "cb"]
FIRST_CORPUS = "../6e9b9a6/corpus"

# With these seeds and names, each part's rounded count differs from the number of speakers whose
# lot, as a fraction, is below its share. So a run that is divided by that rule shows it.
DATA = {
    "e18c226": f"data: {FIRST_CORPUS}\npartition: {{public_share: 0.25, seed: 1}}",
    "ad02207": "data: corpus\npartition: {public_share: 0.25}",
}
SHARED = """
devices: 2
model: {blocks: 1, width: 8, heads: 2, dropout: 0.0, layer_drop: 0.0}
augment: {frequency_masks: 0, time_masks: 0}
checkpoint: {every: 3, keep: 1}
speed: {shapes: 1}
"""
PUBLIC = """
mode: central
rounds: 150
cohort_size: 2
server: {optimizer: adam, learning_rate: 0.02}
evaluation: {every: 150}
"""
# The front end is most of the weights. Frozen, it has no moments and no noise buffers to store.
PRIVATE = """
rounds: 9
cohort_size: 3
freeze: [front_end.*]
client: {steps: 1, batch_size: 2}
server: {optimizer: lamb, learning_rate: 0.02}
clipping: {kind: global}
evaluation: {every: 2}
"""
SECRET = ["privacy.secret_seed=true", "privacy.noise_multiplier=1.5", "privacy.delta=0.001"]
BLT = [*SECRET, "privacy.noise=blt"]
BANDED = [*SECRET, "privacy.noise=banded", "privacy.separation=2", "sampling=poisson"]

# Each run's overrides, and the rounds in which it is killed. A kill in round 6 leaves two rounds
# logged past the checkpoint of round 3, and one in round 8 leaves one past that of round 6.
KILLED = {
    "e18c226": {"secret": (SECRET, [6])},
    "ad02207": {
        "known": (["privacy.epsilon=4"], [6]),
        "secret": (SECRET, [6, 8]),
        "blt": (BLT, [6, 8]),
        "banded": (BANDED, [6, 8]),
    },
}
# These have no starting model, whose public speakers would leave a run from the export no ε.
EXPORTED = {"e18c226": (SECRET, []), "ad02207": (BLT, [6])}
# At a rate of 0, this run ends with the weights that it read from the export.
FROM_EXPORT = [
    "init_from=export",
    f"data={FIRST_CORPUS}",
    "partition.public_share=0",
    "rounds=1",
    "cohort_size=3",
    "sampling=poisson",
    "server.learning_rate=0",
    "privacy.noise=independent",
    "privacy.accountant=pld",
    *SECRET,
    "out=from_export",
]
# One round of noise alone. ad02207 held the first one's blocks stacked, and the second one's apart.
DEEP = [
    *("model.blocks=5", "model.width=2", "model.heads=1", "rounds=1", "client.learning_rate=0"),
    *("server.optimizer=sgd", "server.learning_rate=100", "privacy.separation=2", *BLT),
]
DEEP_RUNS = {"deep": [*DEEP, "freeze=[]"], "deep_frozen": [*DEEP, "freeze=[blocks.1.*]"]}
KILL = """
import os, sys, time, fl_jax
from fl_jax.training import rounds
finish = rounds._finish
def killed(number, *rest):
    if number == int(sys.argv[1]):
        time.sleep(3)
        os.kill(os.getpid(), 9)
    return finish(number, *rest)
rounds._finish = killed
fl_jax.run("private.yaml", sys.argv[2:])
"""
NOT_KEPT = ("report.html", "figures", "tensorboard", ".lock")


def command(*arguments):
    line = [sys.executable, "-P", "-m", "fl_jax", *arguments]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout


def write_corpus():
    """Each letter is a tone. There is no dev or test split, so a run holds speakers out."""
    rng, time = np.random.default_rng(0), np.arange(2000) / 16_000
    rows = [["audio", "speaker", "text", "gender", "accent"]]
    Path("clips").mkdir()
    for speaker in range(20):
        facts = [("female", "male")[speaker % 2], ("north", "south", "")[speaker % 3]]
        for word in rng.choice(WORDS, 2, replace=False):
            tones = [np.sin(2 * np.pi * PITCH[x] * rng.uniform(0.9, 1.1) * time) for x in word]
            name = f"clips/{len(rows)}.wav"
            soundfile.write(name, 0.01 * np.pad(np.concatenate(tones), 800), 16_000)
            rows.append([name, f"talker{speaker}", word, *facts])
    with Path("clips.csv").open("w") as file:
        csv.writer(file).writerows(rows)
    command("prepare", "manifest", "--source", "clips.csv", "--out", "corpus")
    corpus = fl_jax.load_corpus("corpus", "train")
    return {"utterances": [[x.id, x.speaker, x.text] for x in corpus], "facts": corpus.facts}


def kill_in(numbers, overrides):
    for number in numbers:
        line = [sys.executable, "-P", "-c", KILL, str(number), *overrides]
        assert subprocess.run(line, check=False).returncode == -9


def weights_sha256(weights):
    """For each name in sorted order: its UTF-8, then its array's raw bytes in C order."""
    parts = (name.encode() + np.asarray(weights[name]).tobytes() for name in sorted(weights))
    return hashlib.sha256(b"".join(parts)).hexdigest()


def newest_weights(run):
    from fl_jax.training.trained_run import TrainedRun

    return TrainedRun(run).weights


def scored(run, split):
    rows = Path(fl_jax.evaluate(run, split=split)["hypotheses"]).read_text().splitlines()
    return [json.loads(row) for row in rows]


def describe_run(run, overrides):
    """All is read from a copy, which then goes on to its end."""
    copy = str(shutil.copytree(run, f"copy_of_{run}"))
    rows = {split: scored(copy, split) for split in ("dev", "test")}
    speakers = {split: sorted({row["speaker"] for row in rows[split]}) for split in rows}
    return {
        "experiment": "private.yaml",
        "overrides": overrides,
        "weights_sha256": weights_sha256(newest_weights(copy)),
        "privacy": json.loads(command("privacy", "--run", copy, "--json")),
        "hypotheses": [row["hypothesis"] for row in rows["test"]],
        "speakers": {"train": json.loads(Path(copy, "ledger.json").read_text())["speakers"]}
        | speakers,
        "privacy_at_end": fl_jax.run("private.yaml", [*overrides, f"out={copy}"])["privacy"],
    }


def describe_export(run, release):
    lacks = "privacy.noise=" if release == "e18c226" else ()
    overrides = [override for override in FROM_EXPORT if not override.startswith(lacks)]
    command("export", run, "--out", "export")
    clips = [utterance.audio for utterance in fl_jax.load_corpus(FIRST_CORPUS, "test")]
    privacy = fl_jax.run("private.yaml", overrides)["privacy"]
    digest = weights_sha256(newest_weights(run))
    assert digest == weights_sha256(newest_weights("from_export"))
    return {
        "weights_sha256": digest,
        "transcripts": fl_jax.load_model("export").transcribe(clips),
        "new_run": {"experiment": "private.yaml", "overrides": overrides, "privacy": privacy},
    }


def remove(path):
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def main(release):
    expected = {"corpus": write_corpus()} if release == "ad02207" else {}
    Path("public.yaml").write_text(DATA[release] + SHARED + PUBLIC)
    Path("private.yaml").write_text(DATA[release] + SHARED + PRIVATE)
    fl_jax.run("public.yaml", ["out=public"])

    runs = {}
    for run, (settings, kills) in KILLED[release].items():
        runs[run] = ["init_from=public", *settings, f"out={run}"]
        kill_in(kills, runs[run])
    settings, kills = EXPORTED[release]
    finished = [*settings, "out=finished"]
    kill_in(kills, finished)
    fl_jax.run("private.yaml", finished)
    if release == "ad02207":
        runs["finished"] = finished

    expected["runs"] = {run: describe_run(run, overrides) for run, overrides in runs.items()}
    expected["export"] = describe_export("finished", release)
    for path in list(Path().iterdir()):
        if path.name not in ("corpus", "export", "private.yaml", *runs):
            remove(path)
    for run in runs:
        for name in NOT_KEPT:
            remove(Path(run, name))
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    if release == "ad02207":
        store_deep_runs()


def store_deep_runs():
    for run, settings in DEEP_RUNS.items():
        fl_jax.run("private.yaml", [*settings, f"out={run}"])
        for name in (*NOT_KEPT, "hypotheses"):
            remove(Path(run, name))


if __name__ == "__main__":
    main(sys.argv[1])
