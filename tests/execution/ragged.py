"""Ragged clients of the regression problem. A step's shape is its number of examples."""

import jax
import numpy as np

from fl_jax.execution.assemble import assemble, on_devices
from fl_jax.execution.timetable import Job, MicroBatch, Sharing, Timetable, buckets_for
from tests.federated import problem
from tests.federated.problem import flat, make_params

SHAPES, RARE = (8, 16, 24), 40
SHARING = Sharing(lambda job, count: job, exchange_cost=1.0)


class Form:
    cost = staticmethod(float)

    @staticmethod
    def arrays(rows):
        return jax.ShapeDtypeStruct((rows, 3), "float32"), jax.ShapeDtypeStruct((rows,), "float32")


def fill(content, batch):
    batch[0][...], batch[1][...] = content


def make_jobs(seed, clients=11, width=1, longest=60, divided=False):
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
        steps = [as_step(*content, divided and client != 3) for content in contents]
        jobs.append(Job(100 + client, rng.random(), steps))
    return jobs


def as_step(x, y, divided):
    cuts = {24: [8], 16: [8], RARE: [RARE - 8]}.get(len(y), []) if divided else []
    parts = zip(np.split(x, cuts), np.split(y, cuts), strict=True)
    return [MicroBatch(len(part[1]), part, len(part[1]) / len(y)) for part in parts]


def plans_for(jobs, devices, width=1, sharing=None):
    usual = [job for job in jobs if max(job.shapes) <= max(SHAPES)]
    buckets = buckets_for(usual, Form, width, clients=3)._replace(room=100.0)
    return list(Timetable(devices, Form.cost, sharing).plan(jobs, buckets))


def plain_mean_update(jobs, rule):
    start, total = make_params(), 0
    for job in jobs:
        local = dict(start)
        for step in job.steps:
            x, y = map(np.concatenate, zip(*(batch.content for batch in step), strict=True))
            slope = problem.gradient(local, x, y)
            rate = problem.LOCAL_RATE * min(1, problem.LOCAL_CLIP / np.linalg.norm(flat(slope)))
            local = {name: local[name] - rate * slope[name] for name in local}
        update = {name: start[name] - local[name] for name in start}
        total += job.weight * flat(problem.clipped(update, rule))
    return total / 8


def waves_of(algorithm, plans):
    return [on_devices(assemble(plan, Form, fill), algorithm.placement.local) for plan in plans]
