"""How far rounds on some devices are from the plain loop's."""

import jax
import numpy as np

import fl_jax
from tests.execution.ragged import make_jobs, plain_mean_update, plans_for, waves_of
from tests.federated import problem
from tests.federated.problem import make_params

RULE = fl_jax.PerLayerClip(0.11)


def errors(mesh=None, width=2, params=None):
    """The largest error of a dense round, a dense stream and a ragged one."""
    algorithm = problem.build(clipping=RULE, mesh=mesh, clients_per_chunk=width)
    own, params = slice(jax.process_index(), None, jax.process_count()), params or make_params()
    start = jax.device_get(params)
    cohort, jobs = problem.make_cohort(19, client_ids=np.arange(19)), make_jobs(0, alike=width > 1)
    dense = problem.flat(problem.mean_update(start, cohort, RULE))
    waves = [problem.select(cohort, part[own]) for part in np.split(np.arange(19), [6])]
    plans = plans_for(jobs[own], algorithm.placement.local.replicas, width)
    found_and_expected = {
        "round": (cohort, dense),
        "stream": (waves, dense),
        "ragged": (waves_of(algorithm, plans), plain_mean_update(jobs, RULE, start)),
    }
    return {
        name: float(np.abs(problem.movement(algorithm, clients, params) - expected).max())
        for name, (clients, expected) in found_and_expected.items()
    }
