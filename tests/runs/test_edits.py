"""No edit of a run's config.yaml lowers an ε that the run states."""

import json
import shutil
import typing
from pathlib import Path

import numpy as np
import pytest
import yaml

import fl_jax
from fl_jax.cli.main import main
from fl_jax.config.keys import flatten, key_types
from fl_jax.privacy.accounting.mechanism import Mechanism
from fl_jax.privacy.accounting.statement import statement
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.resuming import continued, load_experiment
from fl_jax.runs.stored_run import TrainedRun
from tests.small_runs import lines, small

# docs/configuration.md lists these as accepted.
FREE = ("out", "data", "rounds", "devices", "model.remat", "model.attention", "privacy.max_delta")
FREE_SECTIONS = ("extrapolate.", "evaluation.", "diagnostics.", "checkpoint.", "speed.", "hosts.")
# Text whose valid values its type does not list.
OTHER_TEXT = {
    "clipping.kind": "global",
    "client.optimizer": "adam",
    "server.optimizer": "adam",
    "model.preset": "small",
}


def other_value(key, value, rng):
    """One of the key's type, and mostly a valid one."""
    kind = key_types()[key]
    kinds = typing.get_args(kind) or (kind,)
    if typing.get_origin(kind) is typing.Literal:
        return str(rng.choice([x for x in kinds if x not in (value, "auto")]))
    if typing.get_origin(kind) is dict:
        return {"head.*": 2}
    if typing.get_origin(kind) is list:
        return ["head.*" if key == "freeze" else "dev"]
    if bool in kinds:
        return not value
    if int in kinds:
        return int(rng.choice([x for x in (1, 2, 3, 5, 8) if x != value]))
    if float in kinds:
        return float((value or 0.1) * rng.choice([0.1, 0.5, 2, 5]))
    return OTHER_TEXT.get(key, "other")


def edit(run, **changes):
    settings = flatten(yaml.safe_load((run / "config.yaml").read_text()))
    (run / "config.yaml").write_text(yaml.safe_dump(settings | changes))


@pytest.fixture
def copy(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(finished[0], tmp_path / "copy")


def refusal(run):
    """Why the run's config.yaml cannot go on in its folder; "" if it can."""
    try:
        continued(RunFolder(run), load_experiment(run / "config.yaml"))
    except fl_jax.UsageError as error:
        return str(error)
    return ""


@pytest.fixture(scope="module")
def one_copy(finished, tmp_path_factory):
    return shutil.copytree(finished[0], tmp_path_factory.mktemp("edited") / "copy")


@pytest.mark.parametrize(("seed", "key"), list(enumerate(key_types())))
def test_an_edit_is_refused_by_name_or_leaves_epsilon_as_it_was(
    finished, one_copy, capsys, seed, key
):
    copy = Path(shutil.copy(finished[0] / "config.yaml", one_copy)).parent
    value = flatten(yaml.safe_load((copy / "config.yaml").read_text()))[key]
    edit(copy, **{key: other_value(key, value, np.random.default_rng(seed))})

    assert main(["privacy", "--run", str(copy), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == finished[1]["privacy"]
    (inherited,) = TrainedRun(copy).speaker_uses()
    assert inherited.mechanism == Mechanism(40, 6, 0.61, rounds=4, sampling="poisson")
    if key not in FREE and not key.startswith(FREE_SECTIONS):
        assert key.rpartition(".")[2] in refusal(copy)


def test_edits_that_are_accepted_extend_the_run_and_its_epsilon(finished, copy):
    free = {"rounds": 6, "evaluation.every": 3, "checkpoint.keep": 1, "speed.cache_mb": 0}
    edit(copy, **free, **{"extrapolate.population": 10**6, "extrapolate.cohort_size": 10**3})
    privacy = fl_jax.run(copy / "config.yaml")["privacy"]
    setting = {"population": 40, "cohort_size": 6, "noise_multiplier": 0.61, "delta": 1e-5}
    assert privacy["epsilon"] == fl_jax.privacy_guarantee(**setting, rounds=6).epsilon
    assert (len(lines(copy / "metrics.jsonl")), len(lines(finished[0] / "metrics.jsonl"))) == (6, 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cohort_size": 1, "rounds": 6}, "cohort_size was 6 and is now 1"),
        ({"rounds": 2}, "has taken 4 rounds"),
    ],
)
def test_an_edit_that_would_lower_epsilon_is_refused_when_it_is_run(copy, changes, message):
    edit(copy, **changes)
    with pytest.raises(fl_jax.UsageError, match=message):
        fl_jax.run(copy / "config.yaml")


def test_an_edit_reaches_neither_the_report_nor_a_run_that_starts_from_it(finished, copy, corpus):
    edit(copy, cohort_size=1, **{"privacy.secret_seed": False, "privacy.delta": 0.01})
    assert statement(finished[1]["privacy"]) in fl_jax.report(copy).read_text()
    heir = fl_jax.run("lamb_perlayer", small(corpus, "heir", f"init_from={copy}", "rounds=1"))
    assert heir["privacy"]["epsilon"] > finished[1]["privacy"]["epsilon"]


def test_an_iid_run_cannot_be_given_an_epsilon(corpus, tmp_path, capsys):
    fl_jax.run("lamb_perlayer", small(corpus, tmp_path, "partition.kind=iid", "rounds=1"))
    edit(tmp_path, **{"partition.kind": "speaker"})
    assert main(["privacy", "--run", str(tmp_path)]) == 0
    assert capsys.readouterr().out.startswith("no ε")
    assert "partition.kind was iid" in refusal(tmp_path)


def test_the_ledger_outranks_an_edit_of_run_json_too(copy):
    edit(copy, cohort_size=1)
    record = copy / "run.json"
    record.write_text(record.read_text().replace('"cohort_size: 6"', '"cohort_size: 1"'))
    assert "cohort_size was 6 and is now 1" in refusal(copy)


def test_an_edited_ledger_is_not_believed(finished, copy, capsys):
    ledger = copy / "ledger.json"
    ledger.write_text(ledger.read_text().replace('"cohort_size": 6', '"cohort_size": 1'))
    assert main(["privacy", "--run", str(copy), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == finished[1]["privacy"]
    with pytest.raises(fl_jax.UsageError, match=r"ledger\.json is damaged"):
        fl_jax.run(copy / "config.yaml", ["rounds=5"])


def test_an_edited_out_begins_a_run_of_its_own(copy):
    edit(copy, out="elsewhere", cohort_size=1)
    assert Path(load_experiment(copy / "config.yaml").out) == Path("elsewhere")
