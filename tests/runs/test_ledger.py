"""A run's own ε, however the run came about."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

import fl_jax
from fl_jax import UsageError, privacy_guarantee, run
from fl_jax.cli.main import main
from fl_jax.config.files import load_config
from fl_jax.config.settings import Extrapolate
from fl_jax.data.waves.cohorts import WaveCounts
from fl_jax.privacy.accounting.caveats import Reason
from fl_jax.privacy.accounting.mechanism import PrivacyParameters
from fl_jax.privacy.accounting.statement import rounded_up
from fl_jax.runs.files import from_json
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.ledger.ledger import Ledger
from fl_jax.runs.ledger.lineage import Lineage
from fl_jax.runs.stored_run import StoredRun
from fl_jax.training.experiment import Experiment
from fl_jax.training.recorder import Recorder
from tests.small_runs import lines, small

SETTING = {"population": 40, "cohort_size": 6, "delta": 1e-5}
SPEAKERS = [f"s{n}" for n in range(40)]


def epsilon(rounds, z=0.61):
    return privacy_guarantee(**SETTING, rounds=rounds, noise_multiplier=z).epsilon


def ledger(*overrides, earlier=(), speakers=SPEAKERS):
    config = load_config("lamb_perlayer", overrides)
    noiseless = PrivacyParameters(40, 6, config.cohort_sampling, 0.01, 0)
    blank = Ledger.blank(config, noiseless, Lineage(speakers, list(earlier)))
    z = blank.noise_for(config.privacy, rounds=4)
    return blank.with_parameters(dataclasses.replace(noiseless, noise_multiplier=z))


def uses(ledger, rounds, speakers=SPEAKERS):
    return ledger.uses_of(speakers, "start", rounds)


def test_the_noise_is_given_in_one_way():
    assert ledger("privacy.sigma=0.5").parameters.noise_multiplier == 3
    assert 1.98 <= epsilon(4, ledger("privacy.epsilon=2").parameters.noise_multiplier) <= 2
    with pytest.raises(UsageError, match="only one"):
        ledger("privacy.sigma=0.5", "privacy.epsilon=2")


def test_an_extrapolation_stands_apart_from_the_models_own():
    larger = Extrapolate(population=6_950_600, cohort_size=204_800, delta=1e-9)
    summary = ledger("privacy.sigma=1e-5").through(2006).summary(larger)
    assert summary["extrapolated"]["epsilon"] == pytest.approx(4.217, rel=0.01)
    assert summary["epsilon"] > 1e6


def test_iid_clients_have_no_epsilon_and_give_their_heirs_none():
    iid = ledger("partition.kind=iid")
    assert (iid.guarantee(4).epsilon, "IID" in str(iid.guarantee(4))) == (None, True)
    assert ledger(earlier=uses(iid, 4)).guarantee(4).epsilon is None
    with pytest.raises(UsageError, match=r"cannot be met.*IID"):
        ledger("partition.kind=iid", "privacy.epsilon=2")


def test_spending_is_composed_through_every_generation_that_shares_a_speaker():
    first, others = uses(ledger(), 3), [f"other{n}" for n in range(40)]
    strangers = ledger(earlier=first, speakers=others)
    assert strangers.guarantee(4).epsilon == epsilon(4)
    third = ledger(earlier=first + uses(strangers, 4, others))
    assert third.guarantee(4).epsilon == pytest.approx(epsilon(7), rel=1e-4)


def test_a_target_covers_the_starting_models_spending_or_is_refused():
    spent = uses(ledger(), 3)
    alone, after = (ledger("privacy.epsilon=9", earlier=earlier) for earlier in ((), spent))
    assert after.parameters.noise_multiplier > alone.parameters.noise_multiplier
    assert 8.91 <= after.guarantee(4).epsilon <= 9
    with pytest.raises(UsageError, match="unreachable"):
        ledger("privacy.epsilon=1", earlier=spent)
    with pytest.raises(UsageError, match="has already spent ε = 3"):
        ledger("privacy.epsilon=3", earlier=uses(ledger("privacy.epsilon=3"), 4))


def test_a_starting_model_with_another_adjacency_withdraws_the_claim():
    found = ledger(earlier=uses(ledger("sampling=fixed"), 3)).guarantee(4).to_json()
    assert (found["epsilon"], "adjacency" in found["reason"]) == (None, True)


def test_a_seed_is_secret_only_if_every_composed_runs_was():
    known, secret = ledger("privacy.secret_seed=false"), ledger()
    for start, expected in ((known, False), (secret, True)):
        heir = ledger(earlier=uses(start, 3))
        assert heir.guarantee(4).secret_seed is expected


def test_an_extension_withdraws_every_smaller_epsilon_first(
    finished, corpus, tmp_path, monkeypatch
):
    out = shutil.copytree(finished[0], tmp_path / "copy")
    fl_jax.report(out)

    def stop(recorder, taken, **options):
        assert f"ε = {rounded_up(epsilon(9))}" in fl_jax.report(out, tmp_path).read_text()
        raise KeyboardInterrupt

    monkeypatch.setattr(Recorder, "record", stop)
    with pytest.raises(KeyboardInterrupt):
        run("lamb_perlayer", small(corpus, out, "rounds=9"))
    assert not any((out / name).exists() for name in ("summary.json", "report.html"))


def test_a_checkpoint_holds_its_ledger_but_no_speakers_name(finished, corpus):
    text = (finished[0] / "checkpoints/2/ledger/metadata").read_text()
    stored = json.loads(text)
    assert stored["rounds"] == 2
    assert from_json(PrivacyParameters, stored["terms"]) == PrivacyParameters(
        40, 6, "poisson", 0.01, 0.61
    )
    assert not any(name in text for name in fl_jax.load_corpus(corpus, "train").speakers)


def test_a_run_from_a_private_model_composes_it_and_draws_other_cohorts(finished, corpus, tmp_path):
    summary = run("lamb_perlayer", small(corpus, tmp_path, f"init_from={finished[0]}"))
    assert summary["privacy"]["epsilon"] == pytest.approx(epsilon(8), rel=1e-4)
    ours, theirs = (lines(out / "metrics.jsonl") for out in (tmp_path, finished[0]))
    assert [line["clients"] for line in ours] != [line["clients"] for line in theirs]


def test_an_extension_past_the_target_is_refused(corpus, tmp_path):
    overrides = small(corpus, tmp_path, "privacy.epsilon=3")
    assert 2.97 <= run("lamb_perlayer", overrides)["privacy"]["epsilon"] <= 3
    with pytest.raises(UsageError, match=r"past privacy\.epsilon=3.*rounds=4"):
        run("lamb_perlayer", [*overrides, "rounds=5"])


def test_the_commands_take_their_settings_from_a_run(finished, capsys):
    def printed(arguments):
        assert main([*arguments.split(), "--run", str(finished[0]), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert printed("privacy") == finished[1]["privacy"]
    assert printed("privacy --rounds 9")["epsilon"] == pytest.approx(epsilon(9))
    (cell,) = printed("plan --populations 40 --cohort-sizes 6")["table"]
    assert cell["epsilon"] == pytest.approx(epsilon(4))
    assert "not the run's own" in printed("privacy --accountant rdp")["caveat"]


def test_a_runs_epsilon_does_not_depend_on_its_log_being_whole(finished, tmp_path):
    copy = shutil.copytree(finished[0], tmp_path / "copy")
    for kept in (1, 0):
        log = (finished[0] / "metrics.jsonl").read_text().splitlines(keepends=True)
        (copy / "metrics.jsonl").write_text("".join(log[4 - kept :]))
        assert StoredRun(copy).privacy()["epsilon"] == epsilon(4)


def test_a_secret_seed_hides_the_minibatches_too(corpus, tmp_path):
    def first_wave(*overrides):
        config = load_config("lamb_perlayer", small(corpus, tmp_path, *overrides))
        cohorts = Experiment.of(config, RunFolder(tmp_path)).cohorts
        return np.concatenate(
            [wave.buffers.frames for wave in cohorts.waves(range(40), 0, WaveCounts())], None
        )

    assert not np.array_equal(first_wave(), first_wave())
    assert np.array_equal(*(first_wave("privacy.secret_seed=false") for _ in range(2)))


def test_what_cannot_be_accounted_for_is_refused_before_training(caplog):
    with pytest.raises(UsageError, match="noise_multiplier"):
        ledger("privacy.sigma=1e-12").check(4, "out")
    ledger().through(4).warn_of_large_deltas(Extrapolate(10_000_000, 100, delta=1e-5))
    assert "not below 1/K = 1e-07" in caplog.text


def test_delta_follows_the_population_unless_it_is_given():
    def delta(population, *overrides):
        config, parameters = (
            load_config("lamb_perlayer", overrides),
            PrivacyParameters(population, 6, "poisson", 1, 1),
        )
        return Ledger.blank(config, parameters, Lineage([], [])).delta

    assert [delta(40), delta(250_000), delta(250_000, "privacy.delta=1e-4")] == [1e-5, 1e-6, 1e-4]
    larger = ledger().through(4).summary(Extrapolate(20_000_000, 100))
    assert larger["extrapolated"]["delta"] == 1e-8


@pytest.mark.parametrize(
    ("stored", "reason"),
    [
        ("the starting model /home/me/run used 3 of these speakers", Reason.STARTING_MODEL),
        (str(Reason.LOOKS_SPLIT), Reason.LOOKS_SPLIT),
    ],
)
def test_stored_words_give_their_reason_and_are_stated_as_they_are(stored, reason):
    found = dataclasses.replace(ledger(), inherited_void=stored).guarantee(4)
    assert found.reason is reason
    assert found.to_json()["reason"] == stored
