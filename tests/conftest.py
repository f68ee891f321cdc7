import csv
import gc
import logging
import os
import random
import types

import jax
import numpy as np
import pytest
import soundfile

import fl_jax
from fl_jax.data_prep.audio import encoding
from fl_jax.data_prep.prepare import prepare
from fl_jax.data_prep.readers import synthetic
from fl_jax.execution.programs import forget_programs
from fl_jax.privacy import secrecy
from fl_jax.privacy.accounting.mechanism import Correlation
from fl_jax.training import run as reported_run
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

# Tracing makes millions of objects, and little garbage that only the collector can free.
gc.set_threshold(200_000, 50, 50)

# Each new secret differs, but a test, a shared fixture or a module's constant gets the same ones
# every time and in any order, so that none flakes.
ENTROPY = random.Random()
secrecy.secrets = types.SimpleNamespace(token_bytes=ENTROPY.randbytes)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps the tests, and the programs that they start, out of the user's cache."""
    base = tmp_path_factory.getbasetemp()
    shared_by_workers = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["XDG_CACHE_HOME"] = str(shared_by_workers / "cache")
    # With no limit on its size, JAX need not list the whole cache each time that it adds a program.
    for name, value in {
        "jax_compilation_cache_dir": str(shared_by_workers / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0.1,
    }.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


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
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reported_run, "report", fl_jax.report)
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
        with pytest.MonkeyPatch.context() as patch:
            # JAX has started here, so this process should not fork.
            patch.setattr(encoding, "_LEAST_FILES_FOR_PROCESSES", len(rows) + 1)
            prepare("manifest", folder / "prepared", source=folder / "rows.csv", **options)
        return folder / "prepared"

    return make


@pytest.fixture(scope="session", autouse=True)
def _quick_runs():
    """Runs skip what takes longer than their training."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reported_run, "report", _page_without_figures)
        # Or a secret's cohorts would change with each commit, and each machine.
        patch.setattr("fl_jax.training.circumstances._installation", lambda: None)
        # Or what a command prints would depend on the machine's load.
        patch.setattr("fl_jax.progress._SHORTEST_PAUSE", 3600)
        yield


def _page_without_figures(out):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fl_jax.evaluation.reports.page._plots", lambda groups: ())
        return fl_jax.report(out)


@pytest.fixture
def fresh_programs():
    """For a test that changes what a trace sees: it takes no kept program, and leaves none."""
    forget_programs()
    yield
    forget_programs()


@pytest.fixture(scope="module")
def any_blt():
    """The search for the best BLT takes ten seconds, and a test of a run's files needs only one."""
    blt = Correlation("blt", (0.9, 0.5), (0.2, 0.3))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fl_jax.privacy.accounting.factorization.best_blt", lambda *_: blt)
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
def _seeded_entropy():
    ENTROPY.seed(0)


class _SeededBeforeTests:
    """A plugin, since a session's fixtures would not reach this folder's own hooks."""

    def pytest_collectstart(self, collector):
        ENTROPY.seed(collector.name)

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef):
        if fixturedef.scope != "function":
            ENTROPY.seed(fixturedef.argname)


def pytest_configure(config):
    config.pluginmanager.register(_SeededBeforeTests())
