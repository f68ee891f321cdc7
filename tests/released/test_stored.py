"""What a release stored opens whole: a corpus, a finished private run, and a killed one."""

import json
import shutil
from pathlib import Path

import pytest
import soundfile
import yaml

import fl_jax
from fl_jax.cli.main import main
from fl_jax.runs.resuming import load_experiment
from fl_jax.runs.stored_run import StoredRun, TrainedRun
from tests.small_runs import lines

STORED = Path(__file__).parent / "stored" / "6e9b9a6"
EXPECTED = json.loads((STORED / "expected.json").read_text())
# Where the runs were made. Nothing is there now.
STARTED_FROM = "init_from=/srv/study/finished"


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def assert_same_privacy(found, expected):
    assert {key: found[key] for key in expected} == expected | {
        "epsilon": pytest.approx(expected["epsilon"], rel=1e-6),
        "adjacency": "zero-out",
    }


def test_the_corpus_opens():
    train, test = (fl_jax.load_corpus("corpus", split) for split in ("train", "test"))
    assert (len(train), len(train.speakers), len(test)) == (40, 16, 10)
    assert [utterance.text for utterance in test] == EXPECTED["finished"]["hypotheses"]
    assert (test[0].speaker, test[0].audio.shape) == ("test0", (5600,))
    assert (test[3].id, test.facts) == ("test/3", {})
    assert abs(test[0].audio).max() == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize("run", ["finished", "half"])
def test_a_run_scores_the_same(run):
    scores = fl_jax.evaluate(run, data="corpus", split="test")
    heard = [row["hypothesis"] for row in lines(Path(scores["hypotheses"]))]
    assert (scores["wer"], heard) == (EXPECTED[run]["wer"], EXPECTED[run]["hypotheses"])
    soundfile.write("clip.wav", fl_jax.load_corpus("corpus", "test")[3].audio, 16_000)
    assert fl_jax.transcribe(run, ["clip.wav"]) == [heard[3]]


def test_the_killed_run_goes_on_to_the_same_epsilon():
    summary = fl_jax.run("private.yaml", [STARTED_FROM, "rounds=6", "out=half"])
    assert_same_privacy(summary["privacy"], EXPECTED["whole"]["privacy"])
    found, expected = lines(Path("half/metrics.jsonl")), EXPECTED["whole"]["metrics"]
    assert [line.get("epsilon") for line in found] == pytest.approx(
        [line.get("epsilon") for line in expected]
    )


def test_a_new_run_from_the_finished_one_has_the_same_clients_and_epsilon():
    summary = fl_jax.run("private.yaml", ["init_from=finished", "rounds=6", "out=new"])
    assert summary["privacy"]["epsilon"] == pytest.approx(EXPECTED["whole"]["privacy"]["epsilon"])
    assert StoredRun("new").lineage.speakers == StoredRun("finished").lineage.speakers


@pytest.mark.parametrize("last_written", ["tokenizer.json", "ledger.json", "config.yaml"])
def test_an_upgrade_that_is_killed_between_two_files_loses_nothing(last_written, monkeypatch):
    replace = Path.replace

    def killed(scratch, path):
        replace(scratch, path)
        if path.name == last_written:
            raise KeyboardInterrupt

    before = StoredRun("half").privacy()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", killed)
        with pytest.raises(KeyboardInterrupt):
            fl_jax.run("half/config.yaml")
    assert StoredRun("half").privacy() == before
    assert_same_privacy(fl_jax.run("half/config.yaml")["privacy"], EXPECTED["whole"]["privacy"])


def test_the_runs_state_the_same_epsilon(capsys):
    def stated(run):
        assert main(["privacy", "--run", run, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert_same_privacy(stated("finished"), EXPECTED["finished"]["privacy"])
    assert stated("half")["epsilon"] == pytest.approx(EXPECTED["whole"]["metrics"][3]["epsilon"])
    assert "ε = 1.78" in fl_jax.report(["finished", "half"], out="page").read_text()


def test_a_study_takes_every_key_that_the_release_wrote():
    settings = yaml.safe_load(Path("finished/config.yaml").read_text())
    settings |= {"data": "corpus", "init_from": None, "rounds": 1}
    Path("every_key.yaml").write_text(yaml.safe_dump(settings))
    Path("study.yaml").write_text("extends: every_key.yaml\n")
    found = fl_jax.sweep("study.yaml", ["out=study"], cell=0)
    assert (found["failures"], found["runs"][0]["status"]) == ({}, "finished")


def test_going_on_removes_the_old_checkpoint_only_once_there_is_a_new_one(monkeypatch):
    def saved():
        return [path.name for path in Path("half/checkpoints").iterdir()]

    def stop(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("fl_jax.training.recorder.Recorder.record", stop)
        with pytest.raises(KeyboardInterrupt):
            fl_jax.run("half/config.yaml")
    assert saved() == ["3"]
    assert_same_privacy(fl_jax.run("half/config.yaml")["privacy"], EXPECTED["whole"]["privacy"])
    assert saved() == ["6"]


@pytest.mark.parametrize("run", ["finished", "half"])
@pytest.mark.parametrize(
    ("key", "then", "now"),
    [
        ("cohort_size", "5", "1"),
        ("cohort_size", "5", "4"),
        ("sampling", "poisson", "fixed"),
        ("delta", "0.001", "0.01"),
        ("noise_multiplier", "1.5", "15"),
        ("noise_multiplier", "1.5", "null"),
        ("kind", "speaker", "iid"),
        ("public_share", "0.25", "0.1"),
    ],
)
def test_an_edit_of_a_stored_config_lowers_no_epsilon(run, key, then, now, capsys):
    path = Path(run, "config.yaml")
    path.write_text(path.read_text().replace(f"{key}: {then}\n", f"{key}: {now}\n"))
    true = EXPECTED["finished"]["privacy"] if run == "finished" else EXPECTED["whole"]["metrics"][3]
    status, printed = main(["privacy", "--run", run, "--json"]), capsys.readouterr()
    if status:
        assert key in printed.err
    else:
        assert json.loads(printed.out)["epsilon"] == pytest.approx(true["epsilon"])
    with pytest.raises(fl_jax.UsageError, match="partition" if key == "public_share" else key):
        fl_jax.run(path, ["rounds=7"])


def test_a_stored_run_with_no_epsilon_in_its_log_is_known_by_its_cohorts(capsys):
    logged = lines(Path("half/metrics.jsonl"))
    bare = ({key: line[key] for key in ("round", "clients")} for line in logged)
    Path("half/metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in bare))
    config, original = Path("half/config.yaml"), Path("half/config.yaml").read_text()
    assert main(["privacy", "--run", "half"]) == 0
    for then, now in (("cohort_size: 5", "cohort_size: 3"), ("seed: false", "seed: true")):
        config.write_text(original.replace(then, now))
        assert main(["privacy", "--run", "half"]) == 2
        assert "other cohorts" in capsys.readouterr().err


def test_a_stored_config_that_was_cut_short_is_not_filled_with_defaults():
    path = Path("half/config.yaml")
    path.write_text(path.read_text().partition("privacy:")[0])
    with pytest.raises(fl_jax.UsageError, match=r"config\.yaml is damaged"):
        fl_jax.evaluate("half")


def replace_in(path, then, now):
    assert then in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(then, now))


def test_an_edit_cannot_make_a_stored_runs_seed_secret():
    replace_in("finished/config.yaml", "secret_seed: false", "secret_seed: true")
    assert StoredRun("finished").privacy()["secret_seed"] is None
    assert [use.secret for use in TrainedRun("finished").speaker_uses()] == [False, None]


@pytest.mark.parametrize("secret", ["false", "true"])
def test_cohorts_of_one_size_are_not_taken_for_poisson_ones(secret):
    replace_in("half/config.yaml", "secret_seed: false", f"secret_seed: {secret}")
    fixed = (json.dumps({"round": number, "clients": 5}) + "\n" for number in range(1, 9))
    Path("half/metrics.jsonl").write_text("".join(fixed))
    with pytest.raises(fl_jax.UsageError, match="sampling"):
        StoredRun("half").privacy()
    replace_in("half/config.yaml", "sampling: poisson", "sampling: fixed")
    assert StoredRun("half").ledger.contradiction is None


def test_a_stored_run_without_its_log_or_summary_has_nothing_to_vouch_for_its_config():
    Path("half/metrics.jsonl").write_text("")
    with pytest.raises(fl_jax.UsageError, match=r"metrics\.jsonl.*empty"):
        StoredRun("half").privacy()


def test_a_summary_that_followed_an_edit_gives_way_to_a_config_that_fits_the_log():
    replace_in("finished/summary.json", '"sigma": 0.3', '"sigma": 1.5')
    assert_same_privacy(StoredRun("finished").privacy(), EXPECTED["finished"]["privacy"])


def test_an_edited_out_never_sends_other_settings_into_the_stored_run():
    for run in ("finished", "half"):
        replace_in(f"{run}/config.yaml", f"out: /srv/study/{run}", "out: other")
    assert load_experiment("finished/config.yaml").out == "other"
    with pytest.raises(fl_jax.UsageError, match=r"(?s)moved or edited.*out=half"):
        load_experiment("half/config.yaml")
