import logging
import os

import jax
import pytest

from fl_jax.data_prep.prepare import prepare
from fl_jax.data_prep.readers import synthetic

# Tests compile much and run little. The programs that they start inherit this.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_numpy_rank_promotion", "raise")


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
    monkeypatch.setattr("fl_jax.analysis.reported_run.report", lambda out: out)
