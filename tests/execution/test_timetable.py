"""Whichever device takes which step, and in which wave, the round is the same."""

import collections

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fl_jax
from fl_jax.execution.timetable import SharedPlan, Timetable, WavePlan
from tests.execution.ragged import SHARING, Form, make_jobs, plain_mean_update, plans_for, waves_of
from tests.federated import problem
from tests.federated.problem import KEY, build, flat, make_params, mesh_of


@pytest.mark.parametrize(
    ("devices", "width", "sharing"),
    [(1, 1, None), (4, 1, SHARING), (2, 3, None)],
)
def test_any_timetable_gives_the_plain_loops_round(devices, width, sharing):
    jobs, rule = make_jobs(0, width=width, divided=width == 1), fl_jax.PerLayerClip(0.3)
    algorithm, plans = (
        build(clipping=rule, mesh=mesh_of(devices)),
        plans_for(jobs, devices, width, sharing),
    )
    assert any(isinstance(plan, SharedPlan) for plan in plans) == bool(sharing)
    waves = waves_of(algorithm, plans)
    state, metrics = algorithm.stream_round(algorithm.init(make_params()), waves, KEY)
    assert_allclose(
        flat(make_params()) - flat(state.params), plain_mean_update(jobs, rule), atol=2e-6
    )
    assert (metrics.clients, metrics.steps) == (11, sum(len(job.steps) for job in jobs))


def test_randomness_and_diagnostics_do_not_follow_the_timetable():
    def outcome(devices, width, sharing):
        algorithm = build(problem.noisy_loss, mesh=mesh_of(devices))
        waves = waves_of(algorithm, plans_for(jobs, devices, width, sharing))
        return fl_jax.Diagnostics(algorithm, rounds=1)(algorithm.init(make_params()), waves, KEY)

    jobs = [job for job in make_jobs(1, width=2) if len(set(job.shapes) & {8, 16})]
    first, second = outcome(2, 1, SHARING), outcome(1, 2, None)
    assert first["out"] == pytest.approx(second["out"], rel=1e-4, nan_ok=True)


@pytest.mark.parametrize("seed", range(40))
def test_every_step_is_planned_once_in_order_and_a_client_stays_on_its_device(seed):
    rng = np.random.default_rng(seed)
    devices, width = int(rng.integers(1, 9)), int(rng.choice([1, 1, 2, 5]))
    jobs = make_jobs(
        seed,
        int(rng.integers(1, 40)),
        width,
        longest=int(rng.integers(1, 200)),
        divided=width == 1 and seed % 2,
    )
    taken, homes = collections.defaultdict(list), collections.defaultdict(set)
    for plan in plans_for(jobs, devices, width, SHARING):
        if isinstance(plan, SharedPlan):
            (job,), steps = plan.segment
            taken[job.client_id] += steps
            homes[job.client_id] |= {plan.owner} - {None}
            continue
        for device, segments in enumerate(plan.segments):
            assert sum(sum(segment.shapes) for segment in segments) <= plan.buckets.room
            for chunk, steps in segments:
                assert len(chunk) <= width
                for job in chunk:
                    taken[job.client_id] += [step for step in steps if step < len(job.steps)]
                    homes[job.client_id].add(device)
    assert taken == {job.client_id: list(range(len(job.steps))) for job in jobs}
    assert {len(home) for home in homes.values()} == {1}


def test_sharing_ends_the_wait_for_one_long_client_and_is_not_used_otherwise():
    def busy(plans):
        timetable = Timetable(4, Form.cost)
        work, time = np.sum([timetable.work_and_time(plan) for plan in plans], axis=0)
        return work / (4 * time)

    uneven = make_jobs(2, clients=40, longest=400)
    assert busy(plans_for(uneven, 4)) < 0.5 < 0.9 < busy(plans_for(uneven, 4, sharing=SHARING))
    dear = SHARING._replace(exchange_cost=100.0)
    for jobs, sharing in ((uneven, dear), (make_jobs(2, clients=40, longest=3), SHARING)):
        assert all(isinstance(plan, WavePlan) for plan in plans_for(jobs, 4, sharing=sharing))


@pytest.mark.parametrize("width", [1, 3])
def test_the_planned_steps_are_those_that_the_devices_really_compute(width):
    def counted(params, batch, key):
        jax.debug.callback(lambda x: rows.append(len(x)), batch[0])
        return problem.loss(params, batch, key)

    rows, algorithm = [], build(counted, mesh=mesh_of(2))
    plans = plans_for(make_jobs(3, width=width, longest=9), 2, width)
    problem.movement(algorithm, waves_of(algorithm, plans))
    jax.effects_barrier()
    assert sorted(rows) == sorted(shape for plan in plans for shape in plan.computed())
