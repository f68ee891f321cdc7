import json

import jax
import pytest

from fl_jax.bench.doctor import checks, examination
from fl_jax.cli.main import main
from fl_jax.privacy.gaussian import draw


@pytest.mark.slow
def test_this_machine_passes(monkeypatch, capsys):
    monkeypatch.setattr(examination.Placement, "matmul_rate", lambda placement, dtype: 1e9)
    assert main(["doctor", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["passed"], found["devices"], len(found["checks"])) == (True, 4, 5)
    assert found["checks"][0]["error"] < 1e-3


def test_wrong_noise_a_nan_and_a_crash_are_each_reported_with_status_one(monkeypatch, capsys):
    def some_checks(placement):
        yield next(check for check in checks.checks_for(placement) if check.name == "the noise")
        yield checks.Check("a sum", lambda: float("nan"), 1)
        yield checks.Check("a kernel", lambda: 1 / 0, 1)

    on_the_devices_and_on_the_cpu = iter([0.99, 1.0])

    def too_little(key, count):
        normal, dither = draw(key, count)
        return next(on_the_devices_and_on_the_cpu) * normal, dither

    monkeypatch.setattr("fl_jax.privacy.gaussian.draw", too_little)
    monkeypatch.setattr(examination, "checks_for", some_checks)
    monkeypatch.setattr(examination.Placement, "matmul_rate", lambda placement, dtype: 2e12)
    assert main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert "FAILED the noise: off by 1.0e-02" in output
    assert "FAILED a sum: the result holds NaN" in output
    assert "FAILED a kernel: ZeroDivisionError" in output
    assert f"jax {jax.__version__}" in output


def test_a_backend_that_does_not_start_still_gives_a_summary(monkeypatch, capsys):
    def no_driver(devices):
        raise RuntimeError("no driver")

    monkeypatch.setattr(examination.Placement, "on_first", no_driver)
    assert main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert "FAILED starting the devices: RuntimeError: no driver" in output
    assert f"jax {jax.__version__}" in output
