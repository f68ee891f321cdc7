"""What a choice cost travels with the chosen model, and a study forgets no training."""

import json
import shutil
from pathlib import Path

import dp_accounting
import pytest

import fl_jax
from fl_jax.cli.main import main
from fl_jax.evaluation.reports.groups import load_groups
from fl_jax.evaluation.reports.outcomes import wer_against_epsilon
from fl_jax.studies.cells import cells
from fl_jax.studies.study import load_study
from tests.small_runs import small
from tests.studies.test_budget import TUNED, epsilon_of, rounds_of

ONE, RDP = rounds_of(0.61), "privacy.accountant=rdp"
SEARCH = dp_accounting.dp_event.RepeatAndSelectDpEvent(ONE, mean=4, shape=0)


@pytest.fixture(autouse=True)
def _two_trials(monkeypatch):
    monkeypatch.setattr("fl_jax.studies.cells.draw_trials", lambda mean, rng: 2)


def exported(run, out, *flags):
    assert main(["export", str(run), "--out", str(out), *flags]) == 0
    return json.loads((out / "privacy.json").read_text())["epsilon"]


def child_of(start, corpus, out, *overrides):
    given = small(corpus, out, "rounds=1", RDP, f"init_from={start}", *overrides)
    return fl_jax.run("lamb_perlayer", given)["privacy"]["epsilon"]


@pytest.mark.parametrize(("text", "cost"), [("", [ONE, ONE]), ("trials: 4", [SEARCH])])
def test_a_winner_carries_its_choice_wherever_it_goes(study, text, cost, corpus, tmp_path):
    found, chosen = fl_jax.sweep(*study(TUNED + text, RDP)), pytest.approx(epsilon_of(*cost))
    (row,) = (run for run in found["runs"] if run["chosen"])
    assert (found["arms"][0]["epsilon"], row["epsilon"]) == (chosen, chosen)
    assert row["own_epsilon"] == pytest.approx(epsilon_of(ONE))
    assert "choice of it, ε =" in Path(fl_jax.report(tmp_path / "out")).read_text()

    winner = shutil.copytree(tmp_path / "out" / row["folder"], tmp_path / "taken away")
    privacy = json.loads((winner / "summary.json").read_text())["privacy"]
    assert (privacy["epsilon"], privacy["chosen"]["epsilon"]) == (row["own_epsilon"], chosen)
    assert exported(winner, tmp_path / "export") == chosen
    assert child_of(winner, corpus, tmp_path / "child") == pytest.approx(epsilon_of(*cost, ONE))
    # An export names nobody, so its dev speakers may have been these clients.
    assert child_of(tmp_path / "export", corpus, tmp_path / "unsure") is None
    vouched = child_of(tmp_path / "export", corpus, tmp_path / "sure", "privacy.new_speakers=true")
    assert vouched == pytest.approx(epsilon_of(*cost, ONE))


def test_later_seeds_and_stages_carry_it_and_so_does_a_study_that_is_narrowed(study, tmp_path):
    stages = "stages: {a: {seeds: [0, 1]}, b: {init_from: a, tune: {}}}"
    path, given = study(TUNED + stages, RDP)
    found = fl_jax.sweep(path, given)
    chosen = [run for run in found["runs"] if run["chosen"]]
    assert [x["epsilon"] for x in chosen] == pytest.approx(
        [epsilon_of(*[ONE] * n) for n in (2, 3, 3)]
    )
    assert found["total_epsilon"] == pytest.approx(epsilon_of(*[ONE] * 4))

    moved, (rate,) = (tmp_path / "out").rename(tmp_path / "moved"), chosen[0]["tuned"].values()
    again = fl_jax.sweep(path, [*given, f"out={moved}", f"a:server.learning_rate={rate}"])
    assert (again["runs"][0]["epsilon"], again["failures"]) == (chosen[0]["epsilon"], {})
    assert again["total_epsilon"] == found["total_epsilon"]


def test_a_trial_that_lost_or_a_choice_on_clients_gives_no_epsilon(study, corpus, tmp_path):
    found, out = fl_jax.sweep(*study(TUNED + "trials: 4")), tmp_path / "out"
    (loser,) = set(out.glob("main/s*")) - {out / found["runs"][0]["folder"]}
    assert exported(shutil.copytree(loser, tmp_path / "loser"), tmp_path / "export") is None
    assert child_of(loser, corpus, tmp_path / "child") is None
    (arm,) = fl_jax.sweep(*study(TUNED, "splits.dev=train", f"out={tmp_path}/heard"))["arms"]
    assert (arm["epsilon"], arm["own_epsilon"] > 0) == (None, True)


def test_a_run_that_is_removed_still_counts(study, tmp_path):
    given = study("extends: lamb_perlayer", RDP)
    for trainings in (1, 2, 3):
        found = fl_jax.sweep(*given)
        assert found["total_epsilon"] == pytest.approx(epsilon_of(*[ONE] * trainings))
        shutil.rmtree(tmp_path / "out/main/seed=0")
    given = study("extends: lamb_perlayer", RDP, "total_epsilon=5", f"out={tmp_path}/budget")
    fl_jax.sweep(*given)
    shutil.rmtree(tmp_path / "budget/main/seed=0")
    with pytest.raises(fl_jax.UsageError, match="was removed, and has spent its share"):
        fl_jax.sweep(*given)


def test_heirs_that_were_there_first_gain_the_cost_of_a_choice(study, tmp_path, monkeypatch):
    monkeypatch.setattr("fl_jax.studies.cells.Outcome.rank", 0)  # The first point wins.
    stages = "stages: {a: {}, b: {init_from: a, tune: {}}, c: {init_from: b, tune: {}}}"
    path, given = study(TUNED + stages, RDP)
    fl_jax.sweep(path, [*given, "a:server.learning_rate=0.01"])
    found = fl_jax.sweep(path, given)
    expected = pytest.approx([epsilon_of(*[ONE] * n) for n in (2, 3, 4)])
    assert ([arm["epsilon"] for arm in found["arms"]], found["failures"]) == (expected, {})
    last = exported(tmp_path / "out/c/seed=0", tmp_path / "export", "--allow-worse")
    assert [last, found["total_epsilon"]] == pytest.approx([epsilon_of(*[ONE] * 4)] * 2)

    (figure, *_) = wer_against_epsilon(load_groups([tmp_path / "out"])[0])
    drawn = [(x["epsilon"], x["own_epsilon"]) for x in figure.points if "epsilon" in x]
    assert drawn
    assert set(drawn) <= {(arm["epsilon"], arm["own_epsilon"]) for arm in found["arms"]}


def test_dev_speakers_travel_with_a_choice_even_from_a_stage_without_noise(study, corpus, tmp_path):
    public = ("mode=central", "clipping.kind=none", "privacy.noise_multiplier=0")
    share = "partition.public_share=0.3"
    found = fl_jax.sweep(*study(TUNED, *public, share))
    (winner,) = (tmp_path / "out" / run["folder"] for run in found["runs"] if run["chosen"])
    assert child_of(winner, corpus, tmp_path / "apart", share) > 0
    on_dev = ("splits.train=[dev]", "splits.dev=null", "cohort_size=2")
    assert child_of(winner, corpus, tmp_path / "on dev", *on_dev) is None


def test_the_public_speakers_of_a_loser_count_even_once_it_is_removed(study, tmp_path):
    text = "extends: lamb_perlayer\ntune: {partition.seed: [0, 1]}"
    public = ("partition.public_share=0.3", "tokenizer.kind=sentencepiece", "tokenizer.pieces=40")
    found = fl_jax.sweep(*study(text, *public))
    loser, winner = sorted(found["runs"], key=lambda run: run["chosen"])
    assert (winner["epsilon"], winner["own_epsilon"] > 0) == (None, True)
    shutil.rmtree(tmp_path / "out" / loser["folder"])
    found = fl_jax.sweep(
        *study(text, *public, "partition.seed=" + winner["tuned"]["partition.seed"])
    )
    assert (found["total_epsilon"], found["arms"][0]["epsilon"]) == (None, None)


def test_earlier_runs_without_noise_matter_only_on_the_same_speakers(study, tmp_path):
    plain, others = "privacy.noise_multiplier=0", ("splits.train=[test]", "cohort_size=2")
    for out, speakers in ((tmp_path / "apart", others), (tmp_path / "same", ())):
        fl_jax.sweep(*study(TUNED, plain, *speakers, f"out={out}"))
        shutil.rmtree(out / "main")
    found = fl_jax.sweep(*study(TUNED, RDP, f"out={tmp_path}/apart"))
    both = [found["arms"][0]["epsilon"], found["total_epsilon"]]
    assert both == pytest.approx([epsilon_of(ONE, ONE)] * 2)
    with pytest.raises(fl_jax.UsageError, match="earlier runs on these speakers"):
        fl_jax.sweep(*study(TUNED, f"out={tmp_path}/same"))
    assert not (tmp_path / "same/main").exists()


def test_a_search_is_the_same_under_any_spelling_and_needs_its_secret(study, finished, tmp_path):
    path, given = study(TUNED + "trials: 4")
    first = fl_jax.sweep(path, [*given, f"init_from={finished[0]}"])
    given.append(f"init_from={shutil.copytree(finished[0], tmp_path / 'start')}/")
    assert fl_jax.sweep(path, given) == first
    for damage in (lambda file: file.write_bytes(bytes(32)), Path.unlink):
        damage(tmp_path / "out/secret")
        with pytest.raises(fl_jax.UsageError, match=r"secret is (missing|damaged)"):
            fl_jax.sweep(path, given)


def test_a_studys_usual_folder_does_not_follow_a_paths_spelling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine").mkdir()
    spellings = ("mine", "mine/", "./mine", tmp_path / "mine")
    assert len({load_study("iid", [f"data={x}"]).out for x in spellings}) == 1


@pytest.mark.parametrize("override", ["total_epsilon=", "trials= ", "out=", "privacy.epsilon="])
def test_an_empty_value_is_refused(study, override):
    with pytest.raises(fl_jax.UsageError, match="has no value"):
        fl_jax.sweep(*study(TUNED, override))


def test_a_studys_file_may_unset_the_total(study):
    assert load_study(*study(TUNED + "total_epsilon: null")).total_epsilon is None


def test_one_arms_public_speakers_cannot_be_anothers_clients(study):
    text = "extends: lamb_perlayer\ngrid: {partition.seed: [0, 1]}"
    public = ("partition.public_share=0.3", "tokenizer.kind=sentencepiece", "tokenizer.pieces=40")
    with pytest.raises(fl_jax.UsageError, match="another run's clients"):
        fl_jax.sweep(*study(text, *public, "total_epsilon=5"))
    found = fl_jax.sweep(*study(text, *public))
    assert (found["total_epsilon"], "for the subwords" in found["reason"]) == (None, True)


def test_a_search_reads_few_points_of_a_huge_grid(study):
    keys = ("server.learning_rate", "client.learning_rate", "client.clip_norm", "clipping.bound")
    tune = {key: [n / 1000 for n in range(1, 21)] for key in keys}
    path, given = study(json.dumps({"extends": "lamb_perlayer", "tune": tune, "trials": 4}))
    (cell,) = cells(load_study(path, given))
    assert len(cell.points()) == 1 + 4 * 19
    assert list(cell.stage.point({}, 20**4 - 2).values()) == ["0.02", "0.02", "0.02", "0.019"]
    with pytest.raises(fl_jax.UsageError, match="over 10,000 runs"):
        load_study(path, [*given, "trials=null"])
