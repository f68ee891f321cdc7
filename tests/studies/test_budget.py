"""A study that is given a total ε, and one that draws its trials."""

import json

import dp_accounting
import pytest

import fl_jax
from fl_jax.cli.main import main
from fl_jax.studies.budget import within_budget
from fl_jax.studies.cells import cells
from fl_jax.studies.study import load_study
from fl_jax.training.run import run_and_report
from tests.small_runs import weights

TUNED = "extends: lamb_perlayer\ntune: {server.learning_rate: [0.01, 0.03]}\n"


def rounds_of(z, rounds=1, cohort_size=6):
    one = dp_accounting.PoissonSampledDpEvent(cohort_size / 40, dp_accounting.GaussianDpEvent(z))
    return dp_accounting.SelfComposedDpEvent(one, rounds)


def epsilon_of(*events):
    composed = dp_accounting.ComposedDpEvent(list(events))
    return dp_accounting.rdp.RdpAccountant().compose(composed).get_epsilon(1e-5)


def noise_in(folder):
    summaries = (json.loads(path.read_text()) for path in folder.glob("*/*/summary.json"))
    return [summary["privacy"]["noise_multiplier"] for summary in summaries]


def test_the_runs_share_the_total_with_what_their_start_has_spent(study, finished, tmp_path):
    text = TUNED + "total_epsilon: 10\nseeds: [0, 1]"
    given = study(text, f"init_from={finished[0]}", "privacy.accountant=rdp")
    found = fl_jax.sweep(*given)
    noise = noise_in(tmp_path / "out")
    expected = epsilon_of(rounds_of(0.61, rounds=4), *map(rounds_of, noise))
    assert (len(noise), len(set(noise)), found["failures"]) == (3, 1, {})
    assert 9.9 < found["total_epsilon"] == pytest.approx(expected)
    assert found["total_epsilon"] <= 10

    for seeds in ("seeds=0,1,2", "seeds=1,0"):
        with pytest.raises(fl_jax.UsageError, match="not one of the runs among which"):
            fl_jax.sweep(given[0], [*given[1], seeds])
    with pytest.raises(fl_jax.UsageError, match="2 is unreachable"):
        fl_jax.sweep(given[0], [*given[1], "total_epsilon=2"])


def test_arms_of_other_sizes_get_the_same_epsilon(study):
    text = "extends: lamb_perlayer\ngrid: {cohort_size: [4, 12]}"
    path, given = study(text, "total_epsilon=3", "privacy.accountant=rdp")
    given.remove("cohort_size=6")
    configs = [cell.planned() for cell in cells(within_budget(load_study(path, given)))]
    small, large = (rounds_of(x.privacy.noise_multiplier, 1, x.cohort_size) for x in configs)
    assert epsilon_of(small) == pytest.approx(epsilon_of(large), rel=0.01)
    assert 2.97 < epsilon_of(small, large) <= 3


def test_a_search_shows_its_best_trial_alone(study, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("fl_jax.studies.cells.draw_trials", lambda mean, rng: 3)
    path, given = study(TUNED, "trials=10", "total_epsilon=5")
    assert main(["sweep", str(path), *given]) == 0
    printed, out = capsys.readouterr().out, tmp_path / "out"
    found, trials = json.loads((out / "study.json").read_text()), sorted(out.glob("main/s*"))
    dev = {x: json.loads((x / "summary.json").read_text())["dev"]["wer"] for x in trials}
    ((shown,), (z, *_)) = found["runs"], noise_in(out)
    assert (len(dev), dev[out / shown["folder"]]) == (3, min(dev.values()))
    assert len({weights(trial).tobytes() for trial in trials}) == 3
    search = dp_accounting.dp_event.RepeatAndSelectDpEvent(rounds_of(z), mean=10, shape=0)
    assert 4.95 < found["total_epsilon"] == pytest.approx(epsilon_of(search))
    assert (found["total_epsilon"] <= 5, found["total_mu"]) == (True, None)
    assert "stay unpublished" in printed
    loser, _ = others = [trial for trial in trials if trial != out / shown["folder"]]
    public = printed + "".join(x.read_text() for x in out.glob("[rs]*.*"))
    assert not any(trial.name in public for trial in others)

    assert main(["export", str(loser), "--out", str(tmp_path / "export")]) == 2
    assert main(["export", str(out / shown["folder"]), "--out", str(tmp_path / "export")]) == 0
    exported = json.loads((tmp_path / "export/privacy.json").read_text())
    assert exported["epsilon"] == shown["epsilon"] == pytest.approx(epsilon_of(search))
    assert "stay unpublished" in (tmp_path / "export/README.md").read_text()
    assert not list(out.glob("main/*/tensorboard"))

    kept = loser.rename(tmp_path / "kept")
    with pytest.raises(fl_jax.UsageError, match="was removed"):
        fl_jax.sweep(path, given)
    kept.rename(loser)

    # No total may tell how many trials an earlier search had.
    with pytest.raises(fl_jax.UsageError, match="earlier runs on these speakers"):
        fl_jax.sweep(path, [*given, "total_epsilon=null", "trials=null"])
    other = fl_jax.sweep(*study("extends: lamb_perlayer\nstages: {other: {}}"))
    assert (other["total_epsilon"], "no longer describes" in other["reason"]) == (None, True)


def test_under_a_budget_no_other_seed_runs_until_every_point_has_ended(study, monkeypatch):
    def all_but_one_point(config, *rest):
        if config.server.learning_rate == 0.01:
            raise OSError("The disk is full.")
        return run_and_report(config, *rest)

    path, given = study(TUNED, "total_epsilon=4", "seeds=0,1", "privacy.accountant=rdp")
    with monkeypatch.context() as patch:
        patch.setattr("fl_jax.studies.sweep.run_and_report", all_but_one_point)
        statuses = [run["status"] for run in fl_jax.sweep(path, given)["runs"]]
    assert statuses == ["unfinished", "finished", "unfinished"]
    assert 3.9 < fl_jax.sweep(path, given)["total_epsilon"] <= 4


def test_a_key_that_epsilon_does_not_depend_on_may_be_tuned(study):
    text = "extends: lamb_perlayer\ntune: {model.layer_drop: [0, 0.1]}\ntotal_epsilon: 4"
    assert within_budget(load_study(*study(text, "privacy.accountant=rdp"))).noise


def test_a_search_shows_nothing_until_every_trial_has_ended(study, monkeypatch):
    def first_alone(config, *rest):
        monkeypatch.setattr("fl_jax.studies.sweep.run_and_report", None)
        return run_and_report(config, *rest)

    monkeypatch.setattr("fl_jax.studies.cells.draw_trials", lambda mean, rng: 2)
    monkeypatch.setattr("fl_jax.studies.sweep.run_and_report", first_alone)
    found = fl_jax.sweep(*study(TUNED + "trials: 4"))
    assert [(run["status"], run["dev_wer"]) for run in found["runs"]] == [("unfinished", None)]
    assert (found["total_epsilon"], "have not all ended" in found["reason"]) == (None, True)


PLAIN_STAGE = "stages: {private: {}, plain: {settings: {mode: central, clipping.kind: none, %s}}}"


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        ("", "total_epsilon=0", "must be a number above 0"),
        ("", "total_epsilon=eight", "must be a number above 0"),
        ("stages: {a: {total_epsilon: 3}}", "seeds=0", "above `stages`"),
        ("", "trials=1", "from 2 to 1,000"),
        ("seeds: [0, 1]", "trials=5", "Give one seed"),
        ("trials: 5", "server.learning_rate=0.1", "no arm has two"),
        ("trials: 5", "privacy.secret_seed=false", "noise of its own"),
        ("trials: 5", "splits.dev=train", "are clients too"),
        ("total_epsilon: 5", "splits.dev=train", "are clients too"),
        ("total_epsilon: 5", "partition.kind=iid", "IID partition"),
        ("total_epsilon: 5\ngrid: {privacy.sigma: [0.1, 0.2]}", "seeds=0", "its own privacy.sigma"),
        ("trials: 5\ngrid: {a: {b: {tune.sampling: [fixed, poisson]}}}", "seeds=0", "in sampling"),
        (PLAIN_STAGE % "privacy.noise_multiplier: 0", "total_epsilon=5", "cannot take noise"),
    ],
)
def test_what_no_total_would_cover_is_refused_before_any_run(
    study, tmp_path, text, override, message
):
    with pytest.raises(fl_jax.UsageError, match=message):
        fl_jax.sweep(*study(TUNED + text, override))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (TUNED + "settings: {splits.dev: train}", "are clients too"),
        (
            "extends: lamb_perlayer\nseeds: [0, 1]\ntune: {privacy.noise_multiplier: [0.61, 2]}",
            "spend different amounts",
        ),
    ],
)
def test_a_choice_that_composition_does_not_cover_leaves_no_total(study, text, reason):
    found = fl_jax.sweep(*study(text))
    assert (found["total_epsilon"], reason in found["reason"]) == (None, True)
