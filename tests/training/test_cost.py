import inspect

import jax
import numpy as np
import pytest

from fl_jax import Cohort, FederatedAveraging
from fl_jax.cli.main import main
from fl_jax.config.parts import assembly
from fl_jax.execution.placement import Placement
from fl_jax.federated.cohorts.cohort import as_waves
from fl_jax.speech.batch import Batch, Shape
from fl_jax.training.bench.workloads import TOKENIZER, WORKLOADS, plan_of
from fl_jax.training.dry_run.costs import dry_run
from tests.small_runs import small


def test_operations_match_the_compilers_count():
    workload = WORKLOADS["small"]
    config = workload.config(["model.width=256", "model.blocks=2"])
    model = assembly.build_model(config, TOKENIZER)
    batch = Batch.outline(Shape(8, 32, 1, 6), model.front_end)
    step = jax.jit(jax.grad(model.loss, has_aux=True)).lower(model.weight_shapes, batch, None)
    found = model.step_operations(rows=8, positions=32)
    assert found == pytest.approx(step.cost_analysis()["flops"], rel=0.02)


def test_a_dry_run_foretells_the_run_and_writes_nothing(finished, corpus, tmp_path):
    found, summary = dry_run("lamb_perlayer", small(corpus, tmp_path / "run")), finished[1]
    assert list(tmp_path.iterdir()) == []
    assert (found["parameters"], found["privacy"]) == (summary["parameters"], summary["privacy"])
    weights = found["bytes_per_client"]
    assert weights == 4 * summary["parameters"]
    assert 5 * weights < found["memory_bytes_per_device"]  # Two moments, a client's, and the sum.
    stored = sum(path.stat().st_size for path in (finished[0] / "checkpoints").rglob("d/*"))
    assert stored < found["disk_bytes"] < 2 * stored


def test_a_dry_runs_time_is_that_of_its_tried_steps(corpus, tmp_path, monkeypatch):
    def clock(function, number):
        """A server's step of 3 s, 2 s for a client's start and finish, and 1 s for a step."""
        _, _, wave, _ = inspect.getclosurevars(function).nonlocals["inputs"]
        assert function().round == 1
        steps = int(wave.step_mask[0].sum())
        return 3 + 2 * (steps > 0) + steps

    monkeypatch.setattr(Placement, "matmul_rate", lambda *_: 1e12)
    monkeypatch.setattr("fl_jax.training.dry_run.compiled_round.timeit.timeit", clock)
    found = dry_run(
        "lamb_perlayer", small(corpus, tmp_path, "sampling=fixed", "client.batch_size=1")
    )
    assert found["shapes"] == 1
    assert found["seconds"] == pytest.approx(4 * (3 + 3 * (2 + 2)))


def test_running_out_of_memory_names_what_to_lower(corpus, tmp_path, monkeypatch, capsys):
    def too_large(*arguments, **options):
        return jax.jit(lambda x: jax.numpy.arange(2**25)[:, None] + x)(np.ones((1, 2**22), "f"))

    monkeypatch.setattr(FederatedAveraging, "stream_round", too_large)
    assert main(["run", "lamb_perlayer", *small(corpus, tmp_path)]) == 2
    assert "lower speed.clients_per_chunk" in capsys.readouterr().err
    assert main(["run", "lamb_perlayer", *small(corpus, tmp_path, "client.batch_size=1")]) == 2
    assert "Out of memory" in capsys.readouterr().err  # Not "another experiment".


def test_a_model_that_cannot_fit_the_machine_is_refused_before_it_is_made(monkeypatch, capsys):
    monkeypatch.setattr("os.sysconf", lambda name: 2**15)  # A gibibyte in all.
    assert main(["bench", "paper"]) == 2
    assert "this machine has 1.1 GB" in capsys.readouterr().err


def lowered_paper_round(platform, *overrides):
    workload = WORKLOADS["paper"]
    config = workload.config(["client.batch_size=1", *overrides])
    model = assembly.build_model(config, TOKENIZER)
    algorithm = assembly.build_algorithm(config, model, Placement.on_first(4), plan_of(config))
    state = jax.eval_shape(
        lambda params: algorithm.init(model.for_round(params)),
        model.weight_shapes,
    )
    step = Batch.outline(Shape(1, 500, 1, 210), model.front_end)
    steps = jax.tree.map(lambda x: np.zeros((4, 10, *x.shape), x.dtype), step)
    cohort = Cohort(steps, np.ones((4, 10), bool))
    (wave,), key = as_waves([cohort], "equal"), jax.random.key(0)
    traced = jax.jit(algorithm._jitted_round).trace(state, wave, key, key)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def test_the_papers_round_does_not_grow_with_depth():
    shallow = lowered_paper_round("cuda", "model.blocks=6")
    assert lowered_paper_round("cuda", "model.blocks=18").count("\n") == shallow.count("\n")
