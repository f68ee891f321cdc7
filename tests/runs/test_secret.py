"""A run's secret: it is its own, it resumes the run exactly, and it stands in no other file."""

import base64
import json
import os
import shutil
import subprocess
import sys
import types
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fl_jax
from fl_jax.cli.main import main
from fl_jax.config.files import load_config, shipped_names
from fl_jax.runs.folder import RunFolder
from fl_jax.training.circumstances import _installation, circumstances
from fl_jax.training.experiment import Experiment
from tests.small_runs import SECRET, small, weights, with_secret

# Clients learn nothing and the server takes one plain step, so two runs differ by their noise.
NOISE_ALONE = ["rounds=1", "client.learning_rate=0", "server.optimizer=sgd", "splits.dev=null"]
SPREAD = 2**0.5 * 0.03 * 0.61 * 0.01 / 6


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy", ignore=shutil.ignore_patterns("export*"))


def test_runs_share_noise_only_with_the_same_secret_and_the_same_settings(corpus, tmp_path):
    def trained(out, *overrides):
        fl_jax.run("lamb_perlayer", small(corpus, out, *NOISE_ALONE, *overrides))
        return weights(out)

    first = trained(with_secret(tmp_path / "first"))
    assert_array_equal(first, trained(with_secret(tmp_path / "same")))
    others = [
        trained(tmp_path / "default"),
        trained(with_secret(tmp_path / "changed"), "limits.tokens=399"),
    ]
    for other in others:
        assert np.std(other - first) == pytest.approx(SPREAD, rel=0.05)
    assert np.std(trained(tmp_path / "again") - others[0]) == pytest.approx(SPREAD, rel=0.05)


@pytest.mark.parametrize("setting", ["privacy.secret_seed=false", "privacy.noise_multiplier=0"])
def test_a_known_seed_or_no_noise_repeats_from_the_seed(corpus, tmp_path, setting):
    for out in ("a", "b"):
        fl_jax.run("lamb_perlayer", small(corpus, tmp_path / out, "rounds=1", setting))
    assert_array_equal(weights(tmp_path / "a"), weights(tmp_path / "b"))
    assert not (tmp_path / "a/secret").exists()


def test_a_known_seed_says_so_and_its_export_has_no_epsilon(corpus, tmp_path, capsys):
    run, export = tmp_path / "run", tmp_path / "export"
    assert main(["run", "lamb_perlayer", *small(corpus, run, "privacy.secret_seed=false")]) == 0
    assert main(["privacy", "--run", str(run)]) == 0
    printed = capsys.readouterr()
    stated = [line for line in (printed.out + printed.err).splitlines() if "ε" in line]
    assert (len(stated), all("known seed" in line for line in stated)) == (3, True)
    assert main(["export", str(run), "--out", str(export)]) == 0
    privacy = json.loads((export / "privacy.json").read_text())
    assert (privacy["epsilon"], "known seed" in privacy["reason"]) == (None, True)
    assert "has no ε" in (export / "README.md").read_text()
    with pytest.raises(fl_jax.UsageError, match="secret_seed was False"):
        fl_jax.run("lamb_perlayer", small(corpus, run, "privacy.secret_seed=true"))


def test_rounds_that_are_taken_again_cost_nothing(corpus, tmp_path):
    overrides = small(corpus, tmp_path, "privacy.epsilon=3")
    privacy, unbroken = fl_jax.run("lamb_perlayer", overrides)["privacy"], weights(tmp_path)
    for lost in (["4"], ["4", "2"]):
        for name in lost:  # As if killed before that save.
            shutil.rmtree(tmp_path / "checkpoints" / name)
        assert fl_jax.run("lamb_perlayer", overrides)["privacy"] == privacy
        assert_array_equal(weights(tmp_path), unbroken)
    assert (privacy["rounds_counted"], privacy["epsilon"] <= 3) == (4, True)


@pytest.mark.parametrize("content", [None, b"", bytes(32), SECRET[:-1], SECRET[::-1]])
def test_without_its_secret_a_run_cannot_go_on(finished, copy, corpus, content):
    (copy / "secret").unlink()
    if content is not None:
        (copy / "secret").write_bytes(content)
    with pytest.raises(fl_jax.UsageError, match=r"secret is (missing|damaged)"):
        fl_jax.run("lamb_perlayer", small(corpus, copy, "rounds=5"))
    assert (copy / "summary.json").exists()


def test_without_its_secret_a_run_is_still_scored_and_exported(finished, copy, corpus, tmp_path):
    (copy / "secret").unlink()
    assert fl_jax.run("lamb_perlayer", small(corpus, copy))["test"] == finished[1]["test"]
    assert main(["export", str(copy), "--out", str(tmp_path / "export")]) == 0
    privacy = json.loads((tmp_path / "export/privacy.json").read_text())
    assert privacy["epsilon"] == finished[1]["privacy"]["epsilon"]
    assert not (copy / "secret").exists()


def test_a_run_never_goes_back_behind_its_export(copy, corpus, tmp_path):
    assert main(["export", str(copy), "--out", str(tmp_path / "export")]) == 0
    shutil.rmtree(copy / "checkpoints/4")
    with pytest.raises(fl_jax.UsageError, match=r"Round 4 of .* was exported"):
        fl_jax.run("lamb_perlayer", small(corpus, copy))


def test_the_secret_is_in_no_other_file_and_no_message(corpus, tmp_path):
    run, export, cache = tmp_path / "run", tmp_path / "export", tmp_path / "cache"
    commands = [
        ["run", "lamb_perlayer", *small(corpus, run, "rounds=1", "devices=1", "splits.dev=null")],
        ["export", str(run), "--out", str(export)],
        ["privacy", "--run", str(run), "--json"],
    ]
    script = f"from fl_jax.cli.main import main; assert not any(map(main, {commands!r}))"
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, check=True, umask=0o22
    )
    files = [x for x in tmp_path.rglob("*") if x.is_file() and x != run / "secret"]
    programs = [zlib.decompress(x.read_bytes()) for x in files if x.name.endswith("-cache")]
    everything = b"".join([done.stdout, done.stderr, *programs, *(x.read_bytes() for x in files)])
    assert programs
    assert (run / "report.html") in files
    assert b"seed" not in done.stdout.replace(b'"secret_seed": true', b"") + done.stderr

    setup = Experiment.of(load_config(run / "config.yaml"), RunFolder(run))
    assert setup.keys.secret == (run / "secret").read_bytes()
    noise_key = setup.algorithm.noise_keys.of_round(setup.states.shapes(), setup.keys.key)
    noise_key = jax.random.key_data(noise_key).tobytes()
    for secret in (setup.keys.secret, setup.plan.secret, noise_key):
        texts = [secret.hex()[:16], secret.hex()[:16].upper(), repr(secret)[2:-1]]
        texts += [str(int.from_bytes(secret)), str(list(secret))[1:-1]]
        for form in (secret[:8], base64.b64encode(secret)[:16], *map(str.encode, texts)):
            assert form not in everything

    modes = [
        path.stat().st_mode & 0o777 for path in (run, run / "secret", cache / "fl-jax", export)
    ]
    assert modes == [0o700, 0o600, 0o700, 0o755]


@pytest.mark.parametrize("name", shipped_names())
def test_no_shipped_experiment_has_a_known_seed_or_a_delta_of_one_over_k(name):
    privacy = load_config(name, ["data=null", "init_from=start"]).privacy
    assert privacy.secret_seed is not False
    for population in (1, 10, 9_999, 10_001, 100_000, 100_001, 3 * 10**9):
        assert 0 < privacy.delta_for(population) < 1 / population


@pytest.mark.parametrize("change", ["speed.shapes=2", "devices=1", "version", "weights"])
def test_a_copy_whose_sums_may_differ_shares_no_noise(corpus, tmp_path, monkeypatch, change):
    monkeypatch.setattr("fl_jax.training.circumstances._installation", _installation)

    def noise_key(*overrides, nudge=0):
        given = small(corpus, with_secret(tmp_path / "run"), "clipping.kind=fl_jax:GlobalClip")
        config = load_config("lamb_perlayer", [*given, *overrides])
        setup = Experiment.of(config, RunFolder(config.out))
        state = setup.states.shapes()
        state = state._replace(params=jax.tree.map(lambda x: x + nudge, state.params))
        key = setup.algorithm.noise_keys.of_round(state, setup.keys.after(state, setup.algorithm))
        return jax.random.key_data(key).tolist()

    first = noise_key()
    assert first == noise_key("rounds=9", "checkpoint.every=1", "speed.cache_mb=1")
    if change == "version":
        monkeypatch.setattr("importlib.metadata.version", lambda _: "99")
    assert first != noise_key(*[change] * ("=" in change), nudge=1e-30 * (change == "weights"))


def test_on_an_accelerator_each_start_has_noise_of_its_own(corpus, tmp_path, monkeypatch):
    config = load_config("lamb_perlayer", small(corpus, with_secret(tmp_path)))
    assert circumstances(config, types.SimpleNamespace(is_cpu=False)) is None
    monkeypatch.setattr("fl_jax.training.keys.circumstances", lambda *_: None)
    assert len({Experiment.of(config, RunFolder(tmp_path)).plan.secret for _ in range(2)}) == 2


@pytest.mark.parametrize(
    "key",
    [
        *("model.custom", "clipping.kind", "aggregator.kind"),
        *("client.optimizer", "client.correction", "server.optimizer"),
    ],
)
def test_nothing_vouches_for_the_sums_of_a_users_part(key):
    def found(name):
        given = ["data=null", "privacy.noise_multiplier=null", f"{key}={name}"]
        cpu = types.SimpleNamespace(is_cpu=True, replicas=1, devices_per_client=1)
        return circumstances(load_config("lamb_perlayer", given), cpu)

    assert [found(name) for name in ("mine:part", "optax_extras.mine:part")] == [None, None]
    assert all(map(found, ["optax.contrib:part", "fl_jax:Part"]))


def test_the_script_finds_parts_in_the_working_directory_and_shares_no_noise(corpus, tmp_path):
    (tmp_path / "mine.py").write_text("from optax import sgd\nfrom fl_jax import TopK")
    own = ["client.optimizer=mine:sgd", "aggregator.kind=mine:TopK", "aggregator.options.share=0.5"]
    # Unlike `python -m`, a script does not have the working directory in its path.
    script = Path(sys.executable).with_name("fl-jax")
    outs = [with_secret(tmp_path / name) for name in ("one", "other")]
    for out in outs:
        command = [script, "run", "lamb_perlayer", *small(corpus, out, *NOISE_ALONE, *own)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
    assert np.std(weights(outs[0]) - weights(outs[1])) == pytest.approx(SPREAD, rel=0.05)
