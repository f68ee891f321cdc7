import json
import shlex
from pathlib import Path

import pytest

import fl_jax
from fl_jax.cli.main import main
from fl_jax.runs.resuming import load_experiment
from fl_jax.studies.planning.advice import advise
from tests.small_runs import SMALL

SETTING = "--sigma 1e-5 --rounds 2006 --delta 1e-9 --accountant rdp"


def test_the_least_population_for_the_papers_epsilon_is_the_papers():
    deployments = fl_jax.Deployments(sigma=1e-5, rounds=2006, delta=1e-9, accountant="rdp")
    population, found = deployments.smallest_population(204_800, epsilon=4.439)
    assert population == pytest.approx(6_950_600, rel=0.005)
    assert found.epsilon <= 4.439 < deployments.guarantee(int(0.99 * population), 204_800).epsilon
    assert deployments.smallest_population(1024, epsilon=4.439) is None
    assert deployments.smallest_population(10**8, epsilon=4.439)[0] == 10**8


def test_the_table_and_the_plot(tmp_path, capsys):
    grid = "--cohort-sizes 102400 204800 --populations 1e5 3475300 6950600 --epsilon 5"
    assert main(f"plan {SETTING} {grid} --plot {tmp_path / 'plan.png'}".split()) == 0
    title, header, small, large = capsys.readouterr().out.splitlines()
    assert all(word in title for word in ("δ = 1e-09", "poisson", "add-remove", "RDP"))
    assert "least K" in header
    assert (small.split()[2], large.split()[3]) == ("12.7", "4.44")
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_the_default_grid_shows_useful_and_useless_deployments(capsys):
    assert main(f"plan {SETTING} --json".split()) == 0
    epsilons = [cell["epsilon"] for cell in json.loads(capsys.readouterr().out)["table"]]
    assert min(epsilons) < 1 < 100 < max(epsilons)


def test_a_plan_from_a_runs_config_names_a_folder_of_its_own(finished, monkeypatch):
    wanted = ("seconds", "memory_bytes_per_device", "devices", "device_kind", "privacy")
    monkeypatch.setattr("fl_jax.studies.planning.advice.dry_run", lambda *_: dict.fromkeys(wanted))
    given = ["privacy.noise=independent", "privacy.accountant=rdp"]
    found = advise(str(finished[0] / "config.yaml"), given, epsilon=8, cohort_sizes=[4])
    _, _, experiment, *settings = shlex.split(found["command"])
    config = load_experiment(experiment, settings)
    assert (config.cohort_size, config.privacy.epsilon) == (4, 8)
    assert not Path(config.out).exists()


def test_a_plan_samples_as_its_noise_asks_and_counts_no_canary_as_signal(
    corpus, tmp_path, monkeypatch
):
    wanted = ("seconds", "memory_bytes_per_device", "devices", "device_kind", "privacy")
    monkeypatch.setattr("fl_jax.studies.planning.advice.dry_run", lambda *_: dict.fromkeys(wanted))
    (baseline := tmp_path / "baseline.yaml").write_text("clipping: {kind: global}")
    settings = [*SMALL, f"data={corpus}", "privacy.accountant=rdp", "privacy.noise=independent"]
    settings.remove("cohort_size=6")

    def chosen(size, *given):
        return advise(str(baseline), [*settings, *given], epsilon=8, cohort_sizes=[size])["chosen"]

    plain, planted = chosen(10), chosen(20, "canaries.speakers=40")
    assert plain["sampling"] == "poisson"
    assert planted["noise_left"] == pytest.approx(plain["noise_multiplier"] / 10)
    assert chosen(10, "privacy.noise=skellam")["server_epsilon"] <= 8
