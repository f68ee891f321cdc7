"""What later releases stored opens as they opened it, and goes on to the ε that they reached.

Each release's expected.json is its own account of that data; see make_releases.py. The noise and
the cohorts of further rounds are free to change, so nothing that follows from them is compared.
"""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest
import safetensors.numpy

import fl_jax
from fl_jax.cli.main import main
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.resuming import continued, load_experiment
from fl_jax.training.experiment import Experiment
from tests.federated.problem import KEY, build, flat
from tests.small_runs import lines

STORED = Path(__file__).parent / "stored"
RELEASES = ["e18c226", "ad02207", "cef3a01"]
EXPECTED = {name: json.loads((STORED / name / "expected.json").read_text()) for name in RELEASES}
FIRST_CORPUS = "../6e9b9a6/corpus"

each_release = pytest.mark.parametrize("release", RELEASES)
each_run = pytest.mark.parametrize(
    ("release", "run"), [(name, run) for name in RELEASES for run in EXPECTED[name]["runs"]]
)


@pytest.fixture(autouse=True)
def copy(release, tmp_path, monkeypatch):
    """The tests run in their release's folder of this copy."""
    folder = shutil.copytree(STORED, tmp_path / "stored")
    monkeypatch.chdir(folder / release)
    return folder


@pytest.fixture
def read_only(copy):
    """Root may write all the same, so this also checks that nothing did but an export's mark."""
    modes = {path: path.stat().st_mode for path in (copy, *copy.rglob("*"))}
    before = {k: v for k, v in contents(copy).items() if "exported" not in k.parts}
    for path, mode in modes.items():
        path.chmod(mode & ~0o222)
    yield
    for path, mode in modes.items():
        path.chmod(mode)
    assert {k: v for k, v in contents(copy).items() if "exported" not in k.parts} == before


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def weights_sha256(run, tmp_path):
    """An export is the public way to a run's weights."""
    assert main(["export", run, "--out", str(tmp_path / "exported")]) == 0
    weights = safetensors.numpy.load_file(tmp_path / "exported" / "model.safetensors")
    parts = (name.encode() + weights[name].tobytes() for name in sorted(weights))
    return hashlib.sha256(b"".join(parts)).hexdigest()


def stated_privacy(run, capsys):
    capsys.readouterr()
    assert main(["privacy", "--run", run, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def assert_same_privacy(found, expected):
    assert found["epsilon"] == pytest.approx(expected["epsilon"], rel=1e-4)
    assert (found["delta"], found["secret_seed"]) == (expected["delta"], expected["secret_seed"])


def speakers_of(run, ending=""):
    """From the files that a run, or an evaluation of it, has written."""
    rows = {
        split: lines(Path(run, "hypotheses", f"{split}{ending}.jsonl")) for split in ("dev", "test")
    }
    scored = {split: sorted({row["speaker"] for row in rows[split]}) for split in rows}
    return {"train": json.loads(Path(run, "ledger.json").read_text())["speakers"]} | scored


@pytest.mark.parametrize("release", ["ad02207", "cef3a01"])
@pytest.mark.usefixtures("read_only")
def test_the_corpus_opens(release):
    corpus, expected = fl_jax.load_corpus("corpus", "train"), EXPECTED[release]["corpus"]
    assert [[x.id, x.speaker, x.text] for x in corpus] == expected["utterances"]
    assert {name: list(values) for name, values in corpus.facts.items()} == expected["facts"]
    assert corpus[0].audio.shape == (5600,)
    assert abs(corpus[0].audio).max() == pytest.approx(0.01, rel=0.01)


@each_run
@pytest.mark.usefixtures("read_only")
def test_a_read_only_run_has_the_same_weights_epsilon_and_hypotheses(
    release, run, tmp_path, capsys
):
    expected = EXPECTED[release]["runs"][run]
    assert weights_sha256(run, tmp_path) == expected["weights_sha256"]
    assert_same_privacy(stated_privacy(run, capsys), expected["privacy"])
    where = (FIRST_CORPUS, "test") if release == "e18c226" else ("corpus", "train")
    tested = expected["speakers"]["test"]
    clips = [x.audio for x in fl_jax.load_corpus(*where) if x.speaker in tested]
    assert fl_jax.load_model(run).transcribe(clips) == expected["hypotheses"]


@each_run
def test_a_run_is_scored_on_the_same_speakers_and_gains_only_hypotheses(release, run, copy):
    expected = EXPECTED[release]["runs"][run]
    shutil.rmtree(Path(run, "hypotheses"), ignore_errors=True)
    before = contents(copy)
    fl_jax.evaluate(run, split="dev")
    heard = [row["hypothesis"] for row in lines(Path(fl_jax.evaluate(run)["hypotheses"]))]
    assert heard == expected["hypotheses"]
    # The files behind a finished run's report have another normalizer, and keep their names.
    suffix = {"ad02207": "-standard-2-stored", "cef3a01": "-standard-2"}.get(release, "")
    assert speakers_of(run, suffix * (run == "finished")) == expected["speakers"]
    shutil.rmtree(Path(run, "hypotheses"))
    assert contents(copy) == before


@each_run
def test_the_same_command_goes_on_to_the_same_epsilon_with_the_same_speakers(release, run, capsys):
    expected = EXPECTED[release]["runs"][run]
    shutil.rmtree(Path(run, "hypotheses"), ignore_errors=True)
    summary = fl_jax.run(expected["experiment"], expected["overrides"])
    assert_same_privacy(summary["privacy"], expected["privacy_at_end"])
    assert_same_privacy(stated_privacy(run, capsys), expected["privacy_at_end"])
    assert speakers_of(run) == expected["speakers"]
    clients = len(expected["speakers"]["train"]) + 2 * (run == "memory")
    assert (summary["rounds"], summary["population"]) == (9, clients)


@each_release
@pytest.mark.usefixtures("read_only")
def test_a_read_only_export_transcribes_the_same(release):
    clips = [utterance.audio for utterance in fl_jax.load_corpus(FIRST_CORPUS, "test")]
    heard = fl_jax.load_model("export").transcribe(clips)
    assert heard == EXPECTED[release]["export"]["transcripts"]


@each_release
def test_a_run_from_the_export_gets_its_weights_and_the_same_epsilon(release, tmp_path):
    """The run's learning rate is 0, so it ends with the weights that it read."""
    expected, before = EXPECTED[release]["export"], contents(Path("export"))
    new = expected["new_run"]
    assert_same_privacy(fl_jax.run(new["experiment"], new["overrides"])["privacy"], new["privacy"])
    assert weights_sha256("from_export", tmp_path) == expected["weights_sha256"]
    assert contents(Path("export")) == before


@pytest.mark.parametrize("release", ["ad02207"])
def test_a_deep_models_noise_buffers_stay_with_their_weights(release):
    """Its one round moved the weights by the noise alone, and each buffer holds that noise."""
    for run in ("deep", "deep_frozen"):
        folder = RunFolder(run)
        setup = Experiment.of(continued(folder, load_experiment(folder.config)), folder)
        saved = setup.states.read_saved(folder, setup.config)
        start = setup.algorithm.trained(setup.states.initial()).params
        moved = flat(start) - flat(setup.algorithm.trained(saved).params)
        for buffer in saved.privacy.buffers:
            assert np.corrcoef(moved, flat(buffer))[0, 1] > 0.9999


@pytest.mark.parametrize("release", ["cef3a01"])
def test_a_search_keeps_its_trials_and_its_winner_gains_the_cost_of_its_choice(release, tmp_path):
    then, trials = EXPECTED[release]["study"], sorted(Path("study/main").glob("s*"))
    winner = f"study/{then['runs'][0]['folder']}"

    def exported_epsilon(name):
        assert main(["export", winner, "--out", str(tmp_path / name), "--allow-worse"]) == 0
        return json.loads((tmp_path / name / "privacy.json").read_text())["epsilon"]

    assert exported_epsilon("before") is None
    found = fl_jax.sweep("study.yaml", ["out=study"])
    assert (sorted(Path("study/main").glob("s*")), found["failures"]) == (trials, {})
    assert found["runs"][0]["folder"] == then["runs"][0]["folder"]
    assert exported_epsilon("after") == found["total_epsilon"]
    assert found["total_epsilon"] == pytest.approx(then["total_epsilon"])
    with pytest.raises(fl_jax.UsageError, match="spelt"):
        fl_jax.sweep("study.yaml", ["out=study", "init_from=./export/"])


@pytest.mark.parametrize("release", ["cef3a01"])
def test_from_python_a_secret_does_not_repeat_that_releases_noise(release):
    """It drew other minibatches, so its sums were others."""
    algorithm = build(
        lambda weights, batch, key: 0 * weights.sum(),
        server_optimizer=optax.sgd(1.0),
        cohort_size=1,
        clipping=fl_jax.GlobalClip(1.0),
        noise=fl_jax.GaussianNoise(1.0),
        secret=bytes(32),
    )
    cohort = fl_jax.Cohort(np.ones((1, 1), "f"), np.ones((1, 1), bool))
    state, _ = algorithm.round(algorithm.init(np.zeros(4, "f")), cohort, KEY)
    assert np.abs(state.params - np.array([-0.56, 0.816, -1.102, -0.906])).max() > 0.1
