import pytest

from tests.small_runs import SMALL


@pytest.fixture
def study(corpus, tmp_path, monkeypatch):
    """Writes a study, and returns the arguments of a sweep of it."""
    monkeypatch.setattr("fl_jax.studies.sweep.report", lambda out: out)

    def write(text, *overrides):
        (tmp_path / "study.yaml").write_text(text)
        given = [*SMALL, "rounds=1", f"data={corpus}", f"out={tmp_path}/out", *overrides]
        return tmp_path / "study.yaml", given

    return write
