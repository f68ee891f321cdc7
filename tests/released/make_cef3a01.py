"""Made stored/cef3a01/ with the code of that release.

    PYTHONPATH=SOURCE python -P make_cef3a01.py

It ran in an empty /srv/stored/cef3a01, beside a copy of stored/6e9b9a6/. It is kept as the record
of that data. Never run it with later code.
"""

import importlib.util  # noqa: I001 (These are that release's modules.)
import json
from pathlib import Path

import fl_jax
from fl_jax.sources.trained_run import TrainedRun
from fl_jax.studies.cells import arms
from fl_jax.studies.study import load_study

spec = importlib.util.spec_from_file_location("_", Path(__file__).with_name("make_releases.py"))
spec.loader.exec_module(earlier := importlib.util.module_from_spec(spec))
earlier.newest_weights = lambda run: TrainedRun(run).weights

TARGET = ["privacy.epsilon=4", "privacy.delta=0.001"]
MEMORY = ["local=[head.bias]", "aggregator.kind=fl_jax:TopK", "canaries.speakers=2"]
# Each is killed in round 6, which leaves two rounds logged past its checkpoint.
KILLED = {
    "plain": TARGET,
    "memory": [*earlier.SECRET, *MEMORY],
    "skellam": [*TARGET, "privacy.noise=skellam"],
}
STUDY = """
extends: private.yaml
settings: {rounds: 1, privacy.noise_multiplier: 1.5, privacy.delta: 0.001, init_from: export}
tune: {server.learning_rate: [0.01, 0.02], client.learning_rate: [0.1, 0.2]}
trials: 2
"""

if __name__ == "__main__":
    expected = {"corpus": earlier.write_corpus()}
    Path("private.yaml").write_text(earlier.DATA["ad02207"] + earlier.SHARED + earlier.PRIVATE)
    runs = {run: [*settings, f"out={run}"] for run, settings in KILLED.items()}
    for overrides in runs.values():
        earlier.kill_in([6], overrides)
    runs["finished"] = [*earlier.SECRET, "out=finished"]
    fl_jax.run("private.yaml", runs["finished"])
    expected["runs"] = {run: earlier.describe_run(run, given) for run, given in runs.items()}
    expected["export"] = earlier.describe_export("finished", "cef3a01")
    Path("study.yaml").write_text(STUDY)
    Path("study").mkdir()
    for byte in range(256):  # A secret that draws two trials, since each is stored.
        Path("study/secret").write_bytes(bytes([byte]) * 32)
        if len(next(arms(load_study("study.yaml", ["out=study"]))).trials()) == 2:
            break
    expected["study"] = fl_jax.sweep("study.yaml", ["out=study"])

    for path in list(Path().iterdir()):
        if path.name not in ("corpus", "export", "private.yaml", "study.yaml", "study", *runs):
            earlier.remove(path)
    for run in (*runs, "study", *Path().glob("study/main/s*")):
        for name in earlier.NOT_KEPT:
            earlier.remove(Path(run, name))
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
