"""The regression problem on a mesh of (clients, model)."""

import json

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import fl_jax
from fl_jax.federated.auditing.canaries import own_round
from tests.execution.against_plain_loop import errors
from tests.federated.problem import make_params

SPECS = {
    "hidden": PartitionSpec(None, "model"),
    "bias": PartitionSpec("model"),
    "out": PartitionSpec("model"),
}
# The round shards these by itself.
FOR_TRIALS = {"a": np.zeros((24, 32), "float32"), "b": np.zeros((16, 8), "float32")}


def grid(clients, model):
    devices = np.reshape(jax.devices()[: clients * model], (clients, model))
    return Mesh(devices, ("clients", "model"))


def sharded_params(mesh):
    def placed(x, spec):
        return jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)

    return jax.tree.map(placed, make_params(width=8), SPECS)


def private_plan(noise=None):
    noise = noise or fl_jax.GaussianNoise(1.0)
    return fl_jax.PrivacyPlan(60, 6, fl_jax.PerLayerClip(0.5), noise, secret=bytes(range(32)))


def is_refuted(mesh, share_of_noise=1):
    """The claim is ε = 2, since so few canaries can prove no more than 3."""

    def plan(z):
        noise, secret = fl_jax.GaussianNoise(z), bytes(range(32))
        return fl_jax.PrivacyPlan(200, 200, fl_jax.PerLayerClip(1.0), noise, secret=secret)

    claim = plan(2.0).guarantee(rounds=1, delta=1e-5).epsilon
    make = own_round(plan(2.0 * share_of_noise), mesh)
    return fl_jax.audit(make, bound=1.0, claimed_epsilon=claim, delta=1e-5, canaries=200).refuted


def check_and_print(clients, model):
    mesh = grid(clients, model)
    fl_jax.check_mechanism(private_plan(), params=FOR_TRIALS, mesh=mesh)
    print(json.dumps(errors(mesh, 1, sharded_params(mesh)) | {"refuted": is_refuted(mesh)}))
