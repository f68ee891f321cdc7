"""The one executor against a plain loop, and proof that the checks would see a fault in it."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest

import fl_jax
from fl_jax.execution.for_each_client import Executor
from fl_jax.trees.axes import take
from tests.execution.against_plain_loop import errors
from tests.execution.loopback import run_two
from tests.federated.problem import mesh_of
from tests.small_runs import small

# Its arguments: this process's devices and, for one of two processes, an address and its index.
SCRIPT = """
import json, sys, jax
from fl_jax.execution import processes
jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
if sys.argv[2:]:
    processes.join(coordinator=sys.argv[2], count=2, index=int(sys.argv[3]))
from tests.execution.against_plain_loop import errors
print(json.dumps({"devices": jax.device_count(), "errors": errors(width=1)}))
"""
PROGRAM = ["-c", SCRIPT]
ROUNDING = 2e-6


@pytest.mark.parametrize("devices", [1, 2, 4])
def test_dense_and_ragged_clients_give_the_plain_loops_round(devices):
    assert max(errors(mesh_of(devices)).values()) < ROUNDING


def test_on_eight_devices():
    found = json.loads(subprocess.check_output([sys.executable, *PROGRAM, "8"]))
    assert (found["devices"], max(found["errors"].values()) < ROUNDING) == (8, True)


def test_in_two_processes():
    for out, messages, status in run_two(lambda address, index: [*PROGRAM, "2", address, index]):
        assert status == 0, messages
        found = json.loads(out)
        assert (found["devices"], max(found["errors"].values()) < ROUNDING) == (4, True)


def clients_are_mixed_before_clipping(monkeypatch):
    take_steps = Executor._take_steps

    def mixed(*arguments):
        states = take_steps(*arguments)
        halfway = jax.tree.map(lambda x: (x + jnp.roll(x, 1, axis=0)) / 2, states.params)
        return states._replace(params=halfway)

    monkeypatch.setattr(Executor, "_take_steps", mixed)


def a_client_is_added_twice(monkeypatch):
    finish = Executor._finish_chunk

    def twice(self, shared, states, segment):
        summed, kept = finish(self, shared, states, segment)
        first = states if len(segment.clients.id) == 1 else take(states)
        alone = segment._replace(clients=take(segment.clients, slice(1)))
        again, _ = finish(self, shared, first, alone)
        return summed._replace(update=optax.tree.add(summed.update, again.update)), kept

    monkeypatch.setattr(Executor, "_finish_chunk", twice)


def a_wave_is_dropped(monkeypatch):
    call = Executor.__call__
    monkeypatch.setattr(
        Executor, "__call__", lambda self, shared, waves: call(self, shared, list(waves)[:-1])
    )


BEYOND_THE_BOUND = [clients_are_mixed_before_clipping, a_client_is_added_twice]


@pytest.mark.parametrize("plant", [*BEYOND_THE_BOUND, a_wave_is_dropped])
def test_the_plain_loop_shows_a_planted_fault(plant, monkeypatch):
    plant(monkeypatch)
    assert min(errors(mesh_of(1)).values()) > 100 * ROUNDING


@pytest.mark.parametrize("plant", BEYOND_THE_BOUND)
def test_check_mechanism_shows_a_fault_that_voids_epsilon(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match="bound is"):
        fl_jax.check_mechanism(fl_jax.PrivacyPlan(100, 10, fl_jax.GlobalClip(0.1)))


@pytest.mark.usefixtures("fresh_programs")
def test_a_run_takes_its_steps_in_that_executor(corpus, tmp_path, monkeypatch):
    def planted(*arguments):
        raise ZeroDivisionError

    monkeypatch.setattr(Executor, "_take_steps", planted)
    with pytest.raises(ZeroDivisionError):
        fl_jax.run("lamb_perlayer", small(corpus, tmp_path))
