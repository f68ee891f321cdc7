"""Made stored/6e9b9a6/ with the code of that release, run in an empty folder.

It is kept as the record of that data. Never run it with later code: the data stands for what users
already have on their disks.
"""

import csv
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
SPEAKERS = {"train": 16, "dev": 2, "test": 4}

SHARED = """
data: corpus
devices: 2
partition: {public_share: 0.25}
model: {blocks: 1, width: 8, heads: 2, dropout: 0.1, layer_drop: 0.0}
augment: {frequency_masks: 1, frequency_width: 4, time_masks: 0}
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
PRIVATE = """
cohort_size: 5
client: {steps: 2, batch_size: 2}
server: {optimizer: lamb, learning_rate: 0.02, decay: cosine, decay_factor: 0.1}
clipping: {kind: per_layer, split: dim}
privacy: {noise_multiplier: 1.5, delta: 0.001}
evaluation: {every: 2}
"""
KILLED_IN_ROUND_5 = """
import os, sys, time, fl_jax
from fl_jax.training import rounds
finish = rounds._finish
def killed(number, *rest):
    if number == 5:
        time.sleep(5)
        os.kill(os.getpid(), 9)
    return finish(number, *rest)
rounds._finish = killed
fl_jax.run("private.yaml", sys.argv[1:])
"""


def write_corpus():
    """Each letter is a tone, which a tiny model learns in seconds."""
    rng, time = np.random.default_rng(0), np.arange(2000) / 16_000
    rows = [["audio", "split", "speaker", "text"]]
    Path("clips").mkdir()
    for split, speakers in SPEAKERS.items():
        for speaker in range(speakers):
            for word in rng.choice(WORDS, 2 + speaker % 2, replace=False):
                tones = [np.sin(2 * np.pi * PITCH[x] * rng.uniform(0.9, 1.1) * time) for x in word]
                name = f"clips/{len(rows)}.wav"
                soundfile.write(name, 0.01 * np.pad(np.concatenate(tones), 800), 16_000)
                rows.append([name, split, f"{split}{speaker}", word])
    with Path("clips.csv").open("w") as file:
        csv.writer(file).writerows(rows)
    command = "prepare manifest --source clips.csv --out corpus"
    subprocess.run([sys.executable, "-P", "-m", "fl_jax", *command.split()], check=True)


def heard(run):
    scores = fl_jax.evaluate(run)
    rows = Path(scores["hypotheses"]).read_text().splitlines()
    return {"wer": scores["wer"], "hypotheses": [json.loads(row)["hypothesis"] for row in rows]}


def main():
    write_corpus()
    Path("public.yaml").write_text(SHARED + PUBLIC)
    Path("private.yaml").write_text(SHARED + PRIVATE)
    fl_jax.run("public.yaml", ["out=public"])
    finished = fl_jax.run("private.yaml", ["init_from=public", "rounds=3", "out=finished"])
    half = ["init_from=finished", "rounds=6", "out=half"]
    subprocess.run([sys.executable, "-P", "-c", KILLED_IN_ROUND_5, *half], check=False)

    shutil.copytree("half", "whole")
    expected = {"finished": heard("finished") | {"privacy": finished["privacy"]}}
    expected["half"] = heard("whole")
    whole = fl_jax.run("private.yaml", [*half, "out=whole"])
    metrics = [json.loads(line) for line in Path("whole/metrics.jsonl").read_text().splitlines()]
    expected["whole"] = heard("whole") | {"privacy": whole["privacy"], "metrics": metrics}
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
