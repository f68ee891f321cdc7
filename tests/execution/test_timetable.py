"""Whichever device takes which step, and in which wave, the round is the same."""

import collections

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import fl_jax
from tests.execution.ragged import (
    lanes,
    make_jobs,
    plain_mean_update,
    plans_for,
    waves_of,
)
from tests.federated import problem
from tests.federated.problem import KEY, build, flat, make_params, mesh_of


@pytest.mark.parametrize(
    ("devices", "width", "lanes"), [(1, 1, None), (4, 1, None), (2, 3, None), (2, 4, lanes)]
)
def test_any_timetable_gives_the_plain_loops_round(devices, width, lanes):
    alike, rule = width > 1 and not lanes, fl_jax.PerLayerClip(0.3)
    jobs, algorithm = (
        make_jobs(0, 11, alike, divided=not alike),
        build(clipping=rule, mesh=mesh_of(devices)),
    )
    plans = plans_for(jobs, devices, width, lanes)
    waves = waves_of(algorithm, plans)
    state, metrics = algorithm.stream_round(algorithm.init(make_params()), waves, KEY)
    assert_allclose(
        flat(make_params()) - flat(state.params), plain_mean_update(jobs, rule), atol=2e-6
    )
    assert (metrics.clients, metrics.steps) == (11, sum(len(job.steps) for job in jobs))


def test_randomness_and_diagnostics_do_not_follow_the_timetable():
    def outcome(*timetable):
        algorithm = build(problem.noisy_loss, mesh=mesh_of(timetable[0]))
        waves = waves_of(algorithm, plans_for(jobs, *timetable))
        return fl_jax.Diagnostics(algorithm, rounds=1)(algorithm.init(make_params()), waves, KEY)

    jobs = [job for job in make_jobs(1, alike=True) if len(set(job.shapes) & {8, 16})]
    first, *others = outcome(2, 1), outcome(1, 2), outcome(1, 3, lanes)
    for other in others:
        assert first["out"] == pytest.approx(other["out"], rel=1e-4, nan_ok=True)


def test_a_line_search_and_a_diverged_neighbour_work_in_shared_lanes():
    def movement(*timetable):
        search = optax.scale_by_backtracking_linesearch(max_backtracking_steps=4)
        optimizer = optax.chain(optax.sgd(1.0), search)
        algorithm = build(client_optimizer=optimizer, mesh=mesh_of(1))
        return problem.movement(algorithm, waves_of(algorithm, plans_for(jobs, 1, *timetable)))

    jobs = make_jobs(4, clients=5, longest=3, divided=True)
    jobs[1].steps[0][0][0][:] = np.nan
    assert_allclose(movement(3, lanes), movement(1), atol=1e-5, equal_nan=False)


def test_a_client_of_a_rare_shape_takes_one_wave_and_not_one_for_each_step():
    jobs = make_jobs(0, alike=True, longest=1)
    jobs[5] = jobs[5]._replace(steps=jobs[5].steps[:1] * 2)
    assert sum(plan.buckets.shapes == (40,) for plan in plans_for(jobs, 2, width=2)) == 1


@pytest.mark.parametrize("seed", range(40))
def test_every_step_is_planned_once_in_order_and_a_client_stays_on_its_device(seed):
    rng = np.random.default_rng(seed)
    devices, width = int(rng.integers(1, 9)), int(rng.choice([1, 1, 2, 5]))
    own_lanes = lanes if width > 1 and seed % 2 else None
    clients, longest = map(int, rng.integers(1, (40, 200)))
    jobs = make_jobs(seed, clients, width > 1 and not own_lanes, longest, divided=seed % 2)
    taken, homes = collections.defaultdict(list), collections.defaultdict(set)
    for plan in plans_for(jobs, devices, width, own_lanes):
        for device, turns in enumerate(plan.turns):
            shapes = np.array(plan.jobs.shapes)[turns.shape]
            computed = shapes * (lanes(shapes) / width if own_lanes else 1)
            assert computed.sum() <= plan.buckets.room + 1e-9
            for batch in turns.batches:
                taken[plan.jobs.client[batch]].append(plan.jobs.step[batch])
                homes[plan.jobs.client[batch]].add(device)
    assert taken == {
        job.client_id: [number for number, step in enumerate(job.steps) for _ in step]
        for job in jobs
    }
    assert {len(home) for home in homes.values()} == {1}


@pytest.mark.parametrize(("width", "lanes"), [(1, None), (3, None), (3, lanes)])
def test_the_planned_steps_are_those_that_the_devices_really_compute(width, lanes):
    def counted(params, batch, key):
        jax.debug.callback(lambda x: rows.append(len(x)), batch[0])
        return problem.loss(params, batch, key)

    rows, algorithm = [], build(counted, mesh=mesh_of(2))
    plans = plans_for(make_jobs(3, alike=width > 1, longest=9), 2, width, lanes)
    problem.movement(algorithm, waves_of(algorithm, plans))
    jax.effects_barrier()
    planned = (collections.Counter(plan.computed()) for plan in plans)
    assert collections.Counter(rows) == sum(planned, collections.Counter())
