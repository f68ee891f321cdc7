"""Ragged clients of the regression problem. A step's shape is its number of examples."""

import collections

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fl_jax
from fl_jax.federated.menus import menu_for
from fl_jax.federated.ragged import assemble, on_devices
from fl_jax.federated.timetable import Booking, Job, SharedBooking, Sharing, Timetable
from tests.federated import problem
from tests.federated.problem import KEY, build, flat, make_params, mesh_of

SHAPES, RARE = (8, 16, 24), 40
SHARING = Sharing(lambda job, count: job, exchange_cost=1.0)


class Form:
    cost = staticmethod(float)

    @staticmethod
    def arrays(rows):
        return jax.ShapeDtypeStruct((rows, 3), "float32"), jax.ShapeDtypeStruct((rows,), "float32")


def fill(content, batch):
    batch[0][...], batch[1][...] = content


def make_jobs(seed, clients=11, width=1, longest=60):
    rng, jobs = np.random.default_rng(seed), []
    for client in range(clients):
        steps = longest if client == 3 else rng.integers(1, 7)
        shapes = rng.choice(SHAPES, steps).tolist()
        if client == 3 or width > 1:
            shapes = shapes[:1] * steps
        if client == 5:
            shapes = [RARE] * steps if width > 1 else [shapes[0], RARE, *shapes]
        contents = [
            (rng.normal(size=(n, 3)), rng.normal(size=n) * (client % 3 + 0.1)) for n in shapes
        ]
        jobs.append(Job(100 + client, rng.random(), shapes, contents))
    return jobs


def book(jobs, devices, width=1, sharing=None):
    usual = [job for job in jobs if RARE not in job.shapes]
    menu = menu_for(usual, Form, width, clients=3)._replace(room=100.0)
    return list(Timetable(devices, Form.cost, sharing).book(jobs, menu))


def plain_mean_update(jobs, rule):
    start, total = make_params(), 0
    for job in jobs:
        local = dict(start)
        for x, y in job.contents:
            slope = problem.gradient(local, x, y)
            rate = problem.LOCAL_RATE * min(1, problem.LOCAL_CLIP / np.linalg.norm(flat(slope)))
            local = {name: local[name] - rate * slope[name] for name in local}
        update = {name: start[name] - local[name] for name in start}
        total += job.weight * flat(problem.clipped(update, rule))
    return total / 8


def waves_of(algorithm, bookings):
    return [on_devices(assemble(b, Form, fill), algorithm.aggregation.placement) for b in bookings]


@pytest.mark.parametrize(
    ("devices", "width", "sharing"),
    [(1, 1, None), (2, 1, SHARING), (4, 1, SHARING), (2, 3, None)],
)
def test_any_timetable_gives_the_plain_loops_round(devices, width, sharing):
    jobs, rule = make_jobs(0, width=width), fl_jax.PerLayerClip(0.3)
    algorithm, bookings = (
        build(clipping=rule, mesh=mesh_of(devices)),
        book(jobs, devices, width, sharing),
    )
    assert any(isinstance(booking, SharedBooking) for booking in bookings) == bool(sharing)
    waves = waves_of(algorithm, bookings)
    state, metrics = algorithm.stream_round(algorithm.init(make_params()), waves, KEY)
    assert_allclose(
        flat(make_params()) - flat(state.params), plain_mean_update(jobs, rule), atol=2e-6
    )
    assert (metrics.clients, metrics.steps) == (11, sum(len(job.shapes) for job in jobs))


def test_randomness_and_diagnostics_do_not_follow_the_timetable():
    def outcome(devices, width, sharing):
        algorithm = build(problem.noisy_loss, mesh=mesh_of(devices))
        waves = waves_of(algorithm, book(jobs, devices, width, sharing))
        return fl_jax.Diagnostics(algorithm, rounds=1)(algorithm.init(make_params()), waves, KEY)

    jobs = [job for job in make_jobs(1, width=2) if len(set(job.shapes) & {8, 16})]
    first, second = outcome(2, 1, SHARING), outcome(1, 2, None)
    assert first["out"] == pytest.approx(second["out"], rel=1e-4, nan_ok=True)


@pytest.mark.parametrize("seed", range(40))
def test_every_step_is_booked_once_in_order_and_a_client_stays_on_its_device(seed):
    rng = np.random.default_rng(seed)
    devices, width = int(rng.integers(1, 9)), int(rng.choice([1, 1, 2, 5]))
    jobs = make_jobs(seed, int(rng.integers(1, 40)), width, longest=int(rng.integers(1, 200)))
    taken, homes = collections.defaultdict(list), collections.defaultdict(set)
    for booking in book(jobs, devices, width, SHARING):
        if isinstance(booking, SharedBooking):
            (job,), steps = booking.stint
            taken[job.client_id] += steps
            homes[job.client_id] |= {booking.heir} - {None}
            continue
        for device, stints in enumerate(booking.stints):
            assert sum(sum(stint.shapes) for stint in stints) <= booking.menu.room
            for chunk, steps in stints:
                assert len(chunk) <= width
                for job in chunk:
                    taken[job.client_id] += [step for step in steps if step < len(job.shapes)]
                    homes[job.client_id].add(device)
    assert taken == {job.client_id: list(range(len(job.shapes))) for job in jobs}
    assert {len(home) for home in homes.values()} == {1}


def test_sharing_ends_the_wait_for_one_long_client_and_is_not_used_otherwise():
    def busy(bookings):
        timetable = Timetable(4, Form.cost)
        work, time = np.sum([timetable.work_and_time(booking) for booking in bookings], axis=0)
        return work / (4 * time)

    uneven = make_jobs(2, clients=40, longest=400)
    assert busy(book(uneven, 4)) < 0.5 < 0.9 < busy(book(uneven, 4, sharing=SHARING))
    dear = SHARING._replace(exchange_cost=100.0)
    for jobs, sharing in ((uneven, dear), (make_jobs(2, clients=40, longest=3), SHARING)):
        assert all(isinstance(booking, Booking) for booking in book(jobs, 4, sharing=sharing))


@pytest.mark.parametrize("width", [1, 3])
def test_the_booked_steps_are_those_that_the_devices_really_compute(width):
    def counted(params, batch, key):
        jax.debug.callback(lambda x: rows.append(len(x)), batch[0])
        return problem.loss(params, batch, key)

    rows, algorithm = [], build(counted, mesh=mesh_of(2))
    bookings = book(make_jobs(3, width=width, longest=9), 2, width)
    problem.movement(algorithm, waves_of(algorithm, bookings))
    jax.effects_barrier()
    assert sorted(rows) == sorted(shape for booking in bookings for shape in booking.computed())
