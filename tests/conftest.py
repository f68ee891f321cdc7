import copy
import csv
import dataclasses
import logging
import os
import random
import types

import jax
import numpy as np
import pytest
import soundfile

import fl_jax
from fl_jax.data_prep.prepare import prepare
from fl_jax.data_prep.readers import synthetic
from fl_jax.models.recognizer.model import RecognizerModel
from fl_jax.training import assembly
from tests.small_runs import small, with_secret

# Tests compile much and run little. The programs that they start inherit this.
QUICK_TO_COMPILE = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
]
if jax.__version_info__ < (0, 11):  # Later versions abort on this flag.
    QUICK_TO_COMPILE.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_TO_COMPILE))
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_numpy_rank_promotion", "raise")

_ALGORITHMS = {}


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps the tests, and the programs that they start, out of the user's cache."""
    base = tmp_path_factory.getbasetemp()
    shared_by_workers = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["XDG_CACHE_HOME"] = str(shared_by_workers / "cache")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus") / "synthetic"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(synthetic, "HELD_OUT_SPEAKERS", 20)
        prepare("synthetic", folder, speakers=40)
    return folder


@pytest.fixture(scope="session")
def finished(corpus, tmp_path_factory):
    """A small private run's folder, and its summary. Tests that change it take a copy."""
    out = with_secret(tmp_path_factory.mktemp("run"))
    return out, fl_jax.run("lamb_perlayer", small(corpus, out, "diagnostics.every=2"))


@pytest.fixture(scope="session")
def make_corpus(tmp_path_factory):
    """Prepares rows of (split, speaker, text, seconds), whose audio is noise."""

    def make(rows, **options):
        folder, rng = tmp_path_factory.mktemp("manifest"), np.random.default_rng(0)
        with (folder / "rows.csv").open("w", encoding="utf-8") as file:
            csv.writer(file).writerow(["audio", "split", "speaker", "text"])
            for number, (*cells, seconds) in enumerate(rows):
                soundfile.write(
                    folder / f"{number}.wav", rng.normal(0, 0.1, int(16000 * seconds)), 16000
                )
                csv.writer(file).writerow([f"{number}.wav", *cells])
        prepare("manifest", folder / "prepared", source=folder / "rows.csv", **options)
        return folder / "prepared"

    return make


@pytest.fixture(scope="module")
def rounds_reused():
    """For tests of a run's files. To trace the same round again is most of a small run's time."""
    build = assembly.build_algorithm

    def reused(config, model, placement, plan):
        if (
            config.server.decay != "none"
            or config.lora.rank
            or not isinstance(model, RecognizerModel)
        ):
            return build(config, model, placement, plan)
        sections = (config.mode, config.model, config.augment, config.client, config.server)
        more = (config.aggregator, config.speed, model.frozen, model.tokenizer.size)
        key = repr((*sections, *more, placement, plan))
        if key not in _ALGORITHMS:
            _ALGORITHMS[key] = build(config, model, placement, plan)
        # The secret is no part of what is compiled.
        algorithm = copy.copy(_ALGORITHMS[key])
        if algorithm._noise_keys:
            algorithm._noise_keys = dataclasses.replace(algorithm._noise_keys, secret=plan.secret)
        return algorithm

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(assembly, "build_algorithm", reused)
        yield


@pytest.fixture
def compilations():
    """The functions that have been compiled during this test."""
    names = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True)
def _plain_logging():
    """The command line takes the package's log over, for good."""
    yield
    log = logging.getLogger("fl_jax")
    log.handlers, log.propagate = [], True


@pytest.fixture(autouse=True)
def _no_report_of_each_run(monkeypatch):
    """Drawing takes as long as a small run. Session fixtures and subprocesses still do it."""
    monkeypatch.setattr("fl_jax.reports.reported_run.report", lambda out: out)


@pytest.fixture(autouse=True)
def _seeded_entropy(monkeypatch):
    """Each new secret differs, but a test gets the same ones every time, so it never flakes."""
    entropy = types.SimpleNamespace(token_bytes=random.Random(0).randbytes)
    monkeypatch.setattr("fl_jax.privacy.secrecy.secrets", entropy)
