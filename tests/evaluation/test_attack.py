"""Canaries in a run, and the attack on its model."""

import html
import json
import shutil

import numpy as np
import pytest

import fl_jax
from fl_jax.cli.main import main
from fl_jax.data.canaries import CanaryPairs
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.start_files import load_canaries
from tests.small_runs import small, weights, with_secret

CANARIES = ["canaries.speakers=20", "canaries.repeats=2"]


@pytest.fixture(scope="module", autouse=True)
def _no_figures():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fl_jax.evaluation.reports.outcomes.learning_curves", lambda groups: ())
        patch.setattr("fl_jax.evaluation.reports.outcomes.wer_by_speaker", lambda groups: ())
        yield


@pytest.fixture(scope="module")
def planted(corpus, tmp_path_factory):
    out = with_secret(tmp_path_factory.mktemp("planted"))
    return out, fl_jax.run("lamb_perlayer", small(corpus, out, *CANARIES, "privacy.epsilon=3"))


@pytest.fixture
def copy(planted, tmp_path):
    return shutil.copytree(planted[0], tmp_path / "copy")


def test_canaries_count_in_the_population_and_in_its_epsilon(planted, capsys):
    out, summary = planted
    privacy = summary["privacy"]
    expected = fl_jax.privacy_guarantee(
        population=60,
        cohort_size=6,
        rounds=4,
        noise_multiplier=privacy["noise_multiplier"],
        delta=1e-5,
    )
    assert (summary["population"], privacy["epsilon"]) == (60, expected.epsilon)
    assert main(["privacy", "--run", str(out), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["epsilon"] == expected.epsilon


def test_each_pair_has_a_coin_of_its_own_and_the_secret_draws_them():
    one, again, other = (CanaryPairs.draw(20, "abc", bytes([n] * 32)) for n in (1, 1, 2))
    assert one.digest == again.digest != other.digest
    assert sorted([*one.joined, *one.kept_out]) == list(range(40))
    assert (one.joined // 2 == one.kept_out // 2).all()
    assert 3 < one.coins.sum() < 17
    assert (one.coins != other.coins).any()
    assert set("".join(one.texts)) == set("abc ")


def test_a_run_with_canaries_resumes_exactly(planted, corpus, tmp_path):
    given = small(corpus, with_secret(tmp_path), *CANARIES, "privacy.epsilon=3")

    def stop(row):
        if row["round"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fl_jax.run("lamb_perlayer", given, on_round=stop)
    fl_jax.run("lamb_perlayer", given)
    np.testing.assert_array_equal(weights(tmp_path), weights(planted[0]))


def test_it_finds_the_canaries_of_a_model_that_has_learnt_them(corpus, tmp_path):
    learning = ["rounds=40", "cohort_size=30", "privacy.noise_multiplier=0", "model.dropout=0"]
    learning += ["partition.most_utterances=1", "client.batch_size=1", "canaries.repeats=1"]
    learning += ["evaluation.every=40", "checkpoint.every=40", "devices=1"]
    fl_jax.run("lamb_perlayer", small(corpus, tmp_path, *CANARIES, *learning))
    found = fl_jax.attack(tmp_path)
    assert (found["interval"][0] > 0.5, found["epsilon_lower_bound"] > 0) == (True, True)
    assert (found["claim"]["epsilon"], found["refuted"]) == (None, False)


def test_the_command_and_the_report_set_the_attack_beside_the_claim(copy, capsys):
    assert main(["attack", str(copy), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["interval"][0] < found["auc"] < found["interval"][1]
    assert 0 <= found["epsilon_lower_bound"] <= found["largest_bound"] < found["claim"]["epsilon"]
    page = html.unescape((copy / "report.html").read_text())
    assert f"AUC of {found['auc']:.3f}" in page
    assert "trained in only 0.4 rounds on average" in page
    assert "no attack on so few could refute it" in page
    assert "An attack that wrongly accuses 1% of the people" in page
    points = (copy / "figures/attack.csv").read_text("utf-8-sig").splitlines()
    fpr, tpr = map(float, next(x for x in points if "ceiling of ε" in x).split(",")[1:])
    epsilon = found["claim"]["epsilon"]
    assert tpr == pytest.approx(np.exp(epsilon) * fpr + 1e-5)


def test_a_model_that_gives_its_canaries_away_refutes_the_claim(copy, capsys, monkeypatch):
    joined, scored = load_canaries(RunFolder(copy)).joined, []

    def losses(self, model, speech, label):
        scored.append(model)  # The starting model comes first.
        return np.isin(np.arange(40), joined) * (len(scored) == 1) * 1.0

    monkeypatch.setattr("fl_jax.evaluation.leakage.attack.SpeakerLosses.__call__", losses)
    claim = fl_jax.attack(copy)["claim"] | {"epsilon": 0.5}
    monkeypatch.setattr("fl_jax.runs.stored_run.StoredRun.privacy", lambda self: claim)
    scored.clear()
    assert main(["attack", str(copy)]) == 1
    assert "The claim of ε = 0.5 is REFUTED." in capsys.readouterr().out


def test_an_export_is_attacked_through_its_own_run_alone(copy, finished, tmp_path, capsys):
    export = tmp_path / "export"
    assert main(["export", str(copy), "--out", str(export)]) == 0
    assert "can find at most" in (export / "README.md").read_text()
    assert not (export / "canaries.npz").exists()
    assert fl_jax.attack(copy, export=export) == fl_jax.attack(copy)
    with pytest.raises(fl_jax.UsageError, match="does not hold the weights"):
        fl_jax.attack(finished[0], export=export)
    assert main(["attack", str(export)]) == 2
    assert f"attack RUN --export {export}" in capsys.readouterr().err


def test_canaries_do_not_hide_that_an_export_had_as_many_speakers(copy, corpus, tmp_path):
    assert main(["export", str(copy), "--out", str(tmp_path / "export")]) == 0
    vouched = [f"init_from={tmp_path}/export", "privacy.new_speakers=true", "rounds=1"]
    later = fl_jax.run("lamb_perlayer", small(corpus, tmp_path / "later", *vouched))
    assert len(later["privacy"]["composed_with"]) == 1


def test_too_few_canaries_are_told_so_and_a_later_round_outdates_an_attack(
    corpus, tmp_path, capsys
):
    given = small(corpus, tmp_path, "canaries.speakers=3", "rounds=1")
    assert main(["run", "lamb_perlayer", *given]) == 0
    assert "too few for an attack" in capsys.readouterr().err
    assert main(["attack", str(tmp_path)]) == 0
    assert "too few for an attack" in capsys.readouterr().out
    assert "AUC" in (tmp_path / "report.html").read_text()
    fl_jax.run("lamb_perlayer", [*given, "rounds=2"])
    assert "AUC" not in fl_jax.report(tmp_path).read_text()


def test_other_canaries_and_a_users_file_are_refused(copy):
    (copy / "attack.json").write_text("{}")
    with pytest.raises(fl_jax.UsageError, match="fl-jax did not write"):
        fl_jax.attack(copy)
    (copy / "attack.json").unlink()
    with np.load(copy / "canaries.npz") as stored:
        np.savez(copy / "canaries.npz", **dict(stored) | {"coins": 1 - stored["coins"]})
    with pytest.raises(fl_jax.UsageError, match=r"canaries\.npz is damaged"):
        fl_jax.attack(copy)


def test_limits_that_would_leave_the_canaries_out_are_refused(corpus, tmp_path):
    with pytest.raises(fl_jax.UsageError, match="cannot train on canaries"):
        fl_jax.run("lamb_perlayer", small(corpus, tmp_path, *CANARIES, "limits.tokens=8"))


def test_without_canaries_it_sets_clients_against_test_speakers(finished, tmp_path):
    found = fl_jax.attack(shutil.copytree(finished[0], tmp_path / "copy"))
    assert (found["members"], found["non_members"]) == (40, 20)
    assert (found["epsilon_lower_bound"], "no canaries" in found["reason"]) == (None, True)
    assert 0 < found["start_auc"] < 1


def test_a_model_that_has_not_moved_has_the_auc_of_its_start(corpus, tmp_path):
    fl_jax.run("lamb_perlayer", small(corpus, tmp_path, "server.learning_rate=0", "rounds=1"))
    found = fl_jax.attack(tmp_path)
    assert found["auc"] == found["start_auc"]
