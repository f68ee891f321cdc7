"""Ragged clients of the regression problem. A step's shape is its number of examples."""

from typing import NamedTuple

import jax
import numpy as np

from fl_jax.execution.assemble import assemble
from fl_jax.execution.timetable import Timetable, buckets_for
from fl_jax.execution.turns import ChunkKind, Jobs
from tests.federated import problem
from tests.federated.problem import flat, make_params

SHAPES, RARE = (8, 16, 24), 40


class Job(NamedTuple):
    """Each step is a list of micro-batches (x, y)."""

    client_id: int
    weight: float
    steps: list

    @property
    def shapes(self):
        return [len(y) for step in self.steps for _, y in step]


class Form:
    cost = staticmethod(float)

    @staticmethod
    def arrays(rows):
        return jax.ShapeDtypeStruct((rows, 3), "float32"), jax.ShapeDtypeStruct((rows,), "float32")


def fill(jobs, placed, buffers):
    for leaf, (buffer, offsets) in enumerate(zip(buffers, placed.offsets, strict=True)):
        for batch, device, offset in zip(placed.batch, placed.device, offsets, strict=True):
            values = jobs.contents[batch][leaf].ravel()
            buffer[device, offset : offset + len(values)] = values
    return buffers


def lanes(rows):
    return 48 // rows


def make_jobs(seed, clients=11, alike=False, longest=60, divided=False):
    """With `alike`, all the steps of a client have one shape."""
    rng, jobs = np.random.default_rng(seed), []
    for client in range(clients):
        steps = longest if client == 3 else rng.integers(1, 7)
        shapes = rng.choice(SHAPES, steps).tolist()
        if client == 3 or alike:
            shapes = shapes[:1] * steps
        if client == 5:
            shapes = [RARE] * steps if alike else [shapes[0], RARE, *shapes]
        contents = [
            (rng.normal(size=(n, 3)), rng.normal(size=n) * (client % 3 + 0.1)) for n in shapes
        ]
        steps = [as_step(*content, divided and client != 3) for content in contents]
        jobs.append(Job(100 + client, rng.random(), steps))
    return jobs


def as_step(x, y, divided):
    cuts = {24: [8], 16: [8], RARE: [RARE - 8]}.get(len(y), []) if divided else []
    return list(zip(np.split(x, cuts), np.split(y, cuts), strict=True))


def as_arrays(jobs, kind):
    rows = [
        (batch, job.client_id, job.weight, number, len(batch[1]), sum(len(y) for _, y in step))
        for job in jobs
        for number, step in enumerate(job.steps)
        for batch in step
    ]
    contents, *columns = zip(*rows, strict=True)
    client, weight, step, size, in_step = map(np.array, columns)
    shapes, shape = np.unique(size, return_inverse=True)
    return Jobs(kind, tuple(shapes.tolist()), contents, client, weight, step, shape, size / in_step)


def plans_for(jobs, devices, width=1, lanes=None):
    kind = ChunkKind(width, lanes)
    usual = as_arrays([job for job in jobs if max(job.shapes) <= max(SHAPES)], kind)
    buckets = buckets_for([usual], Form, clients=3)._replace(room=100.0)
    return list(Timetable(devices, Form.cost).outlines(as_arrays(jobs, kind), buckets))


def plain_mean_update(jobs, rule, start=None):
    start, total = start or make_params(), 0
    for job in jobs:
        local = dict(start)
        for step in job.steps:
            x, y = map(np.concatenate, zip(*step, strict=True))
            slope = problem.gradient(local, x, y)
            rate = problem.LOCAL_RATE * min(1, problem.LOCAL_CLIP / np.linalg.norm(flat(slope)))
            local = {name: local[name] - rate * slope[name] for name in local}
        update = {name: start[name] - local[name] for name in start}
        total += job.weight * flat(problem.clipped(update, rule))
    return total / 8


def waves_of(algorithm, plans):
    return [algorithm.placement.local.shard(assemble(plan, Form, fill)) for plan in plans]
