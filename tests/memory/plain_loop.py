"""Rounds of clients with a memory, beside a float64 loop that keeps them in a dict."""

import jax
import numpy as np
import optax

import fl_jax
from fl_jax.federated.guards import Census
from tests.execution import ragged
from tests.federated import problem
from tests.federated.problem import KEY, LOCAL_RATE, flat, make_params

POPULATION, COHORT_SIZE, ROUNDS, KEPT = 200, 8, 4, 5
METHODS = {
    "scaffold": {"correction": fl_jax.Scaffold(), "client_clip_norm": 2.0},
    "local": {"local": ["bias"]},
    "top_k": {"aggregator": fl_jax.TopK(KEPT / 25), "clipping": fl_jax.GlobalClip(0.2)},
}
METHODS["all"] = METHODS["scaffold"] | METHODS["local"] | {"aggregator": fl_jax.TopK(KEPT / 20)}


class PlainLoop:
    def __init__(
        self, correction=None, local=(), aggregator=None, clipping=None, client_clip_norm=np.inf
    ):
        self.longest = client_clip_norm
        self.corrects, self.local, self.compresses = bool(correction), local, bool(aggregator)
        self.rule, self.x = clipping, {name: x.astype(float) for name, x in make_params().items()}
        self.shared = [name for name in sorted(self.x) if name not in local]
        self.zeros = {name: 0 * self.x[name] for name in self.shared}
        self.c, self.own, self.c_i, self.unsent = self.zeros, {}, {}, {}

    def round(self, clients, mean_weight):
        """`clients` has (id, weight, batches) for each."""
        total, change = dict(self.zeros), dict(self.zeros)
        for client, weight, batches in clients:
            y, c_i = self.x | self.own.get(client, {}), self.c_i.get(client, self.zeros)
            for batch in batches:
                g = problem.gradient(y, *batch)
                g = {n: x * min(1, self.longest / np.linalg.norm(flat(g))) for n, x in g.items()}
                g |= {name: g[name] - c_i[name] + self.c[name] for name in self.shared}
                y = {name: y[name] - LOCAL_RATE * g[name] for name in y}
            if not (batches and np.isfinite(flat(y)).all()):
                continue
            self.own[client] = {name: y[name] for name in self.local}
            update = {name: self.x[name] - y[name] for name in self.shared}
            if self.corrects:  # Option II, as the paper writes it.
                moved = {n: update[n] / (len(batches) * LOCAL_RATE) - self.c[n] for n in update}
                self.c_i[client] = {name: c_i[name] + moved[name] for name in update}
                change = {name: change[name] + weight * moved[name] for name in update}
            update = problem.clipped(update, self.rule)
            if self.compresses:
                owed = {n: update[n] + self.unsent.get(client, self.zeros)[n] for n in update}
                least = np.sort(abs(flat(owed)))[-KEPT]
                update = {name: x * (abs(x) >= least) for name, x in owed.items()}
                self.unsent[client] = {name: owed[name] - update[name] for name in owed}
                update = problem.clipped(update, self.rule)
            total = {name: total[name] + weight * update[name] for name in total}
        self.x |= {name: self.x[name] - total[name] / COHORT_SIZE for name in total}
        self.c = {name: self.c[name] + change[name] / (POPULATION * mean_weight) for name in change}

    def memory(self, client):
        return self.own[client], self.c_i.get(client), self.unsent.get(client)


def build(method, **options):
    plain = {"client_optimizer": optax.sgd(LOCAL_RATE), "population": POPULATION}
    return problem.build(**plain | METHODS[method] | options)


def dense_cohort(number):
    """Seven of twelve clients. One drops out, and in the third round one diverges."""
    ids = np.random.default_rng(number).choice(12, 7, replace=False)
    cohort = problem.make_cohort(seed=number, client_ids=ids)
    cohort.step_mask[number] = False
    cohort.batches[1][-1] *= np.nan if number == 2 else 1
    each = enumerate(zip(ids.tolist(), cohort.step_mask, strict=True))
    return cohort, [
        (client, 1, [[x[n, step] for x in cohort.batches] for step in np.flatnonzero(mask)])
        for n, (client, mask) in each
    ]


def error(method, form, **options):
    """The largest difference, in the weights and in all that is remembered."""
    algorithm, loop = build(method, **options), PlainLoop(**METHODS[method])
    state, own = (
        algorithm.init(make_params()),
        slice(jax.process_index(), None, jax.process_count()),
    )
    for number in range(ROUNDS):
        (cohort, clients), mean_weight = dense_cohort(number), 1
        if form == "round":
            state, _ = algorithm.round(state, cohort, KEY)
        elif form == "stream":
            waves = [problem.select(cohort, part[own]) for part in np.split(np.arange(7), [3])]
            state, _ = algorithm.stream_round(state, waves, KEY)
        else:
            jobs = [
                job for job in ragged.make_jobs(number, longest=30) if job.client_id != 107 + number
            ]
            plans = ragged.plans_for(jobs[own], algorithm.placement.local.size, 1)
            waves = [Census(mean_weight=(mean_weight := 0.5)), *ragged.waves_of(algorithm, plans)]
            state, _ = algorithm.stream_round(state, waves, KEY)
            clients = [(x.client_id, x.weight, [step[0] for step in x.steps]) for x in jobs]
        loop.round(clients, mean_weight)
    assert list(state.clients) == sorted(loop.own)
    found = (state.params, state.correction, [state.clients[client] for client in loop.own])
    expected = (loop.x, loop.c if loop.corrects else None, list(map(loop.memory, loop.own)))
    return float(np.abs(flat(found) - flat(expected)).max())
