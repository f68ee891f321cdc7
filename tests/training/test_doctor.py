import contextlib
import json
from unittest import mock

import jax
import pytest

from fl_jax.cli.main import main
from fl_jax.config.parts import feeding
from fl_jax.performance import Performance
from fl_jax.privacy.gaussian import draw
from fl_jax.training.doctor import examination
from fl_jax.training.doctor.examination import checks_for, on_one_cpu
from tests.accelerator import as_on_a_gpu


@pytest.mark.usefixtures("fresh_programs")
def test_this_machine_passes_with_an_accelerators_branches(monkeypatch, capsys):
    """Lanes, packed rows, CTC by stretches and fused attention all match the CPU's plain loop."""
    chunking = feeding._chunking

    def as_for_an_accelerator(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(examination.Placement, "performance", Performance())
            return chunking(*arguments)

    @contextlib.contextmanager
    def with_a_cpus_branches():
        with on_one_cpu(), mock.patch("fl_jax.performance._traced_platform", return_value="cpu"):
            yield

    monkeypatch.setattr(feeding, "_chunking", as_for_an_accelerator)
    monkeypatch.setattr("fl_jax.models.fused_attention.widest_head", lambda device: 256)
    monkeypatch.setattr(examination, "on_one_cpu", with_a_cpus_branches)
    with as_on_a_gpu() as kernel:
        assert main(["doctor", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["passed"], found["devices"], len(found["checks"])) == (True, 4, 9)
    assert found["checks"][0]["error"] < 1e-3
    calls = kernel.call_args_list
    assert {call.args[0].shape[-1] for call in calls if "mask" in call.kwargs} == {192}


@pytest.mark.parametrize(
    ("asked", "visible", "status"), [(None, "0", 1), ("cpu", "0", 0), (None, "", 0)]
)
def test_a_cpu_beside_a_gpu_fails_unless_it_was_chosen(monkeypatch, capsys, asked, visible, status):
    jax.devices()  # Once JAX has started, the setting changes nothing for it.
    monkeypatch.setattr(examination, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(examination, "checks_for", lambda placement: [])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    jax.config.update("jax_platforms", asked)
    try:
        assert main(["doctor"]) == status
    finally:
        jax.config.update("jax_platforms", "cpu")
    assert ("fallen back to the CPU" in capsys.readouterr().out) == bool(status)


def test_wrong_noise_a_nan_and_a_crash_are_each_reported_with_status_one(monkeypatch, capsys):
    def some_checks(placement):
        yield next(check for check in checks_for(placement) if check.name == "the noise")
        yield examination.Check("a sum", lambda: float("nan"), 1)
        yield examination.Check("a kernel", lambda: 1 / 0, 1)

    on_the_devices_and_on_the_cpu = iter([0.99, 1.0])

    def too_little(*arguments):
        normal, dither = draw(*arguments)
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
