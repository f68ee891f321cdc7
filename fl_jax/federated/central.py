"""Central training on the round's machinery, for baselines and starting models."""

from collections.abc import Sequence

import optax
from jax.sharding import Mesh
from jaxtyping import PyTree

from fl_jax.federated.aggregation import Aggregation
from fl_jax.federated.client import LocalState, LocalTraining, LossFn
from fl_jax.federated.placement import Placement
from fl_jax.federated.round import FederatedAveraging
from fl_jax.privacy.private_sum import PrivateSum
from fl_jax.trees.norms import widen


class _Gradient(LocalTraining):
    """A "client" that reports its gradient: start − end would round a small one away."""

    def update(self, server_params: PyTree, local: LocalState) -> PyTree:
        return widen(optax.tree.get(local.optimizer_state, "trace"))


def central_training(
    loss_fn: LossFn,
    *,
    optimizer: optax.GradientTransformation,
    batches_per_step: int,
    has_aux: bool = False,
    mesh: Mesh | None = None,
    clients_per_chunk: int | None = None,
    freeze: Sequence[str] = (),
) -> FederatedAveraging:
    """Data-parallel training. A round is one step on the mean gradient of a cohort's batches."""
    keep_gradient = optax.chain(optax.trace(decay=1.0), optax.set_to_zero())
    training = _Gradient(loss_fn, keep_gradient, has_aux, proximal=0.0, freeze=tuple(freeze))
    plain_mean = PrivateSum(batches_per_step)
    aggregation = Aggregation(training, plain_mean, Placement.over(mesh), clients_per_chunk)
    return FederatedAveraging(aggregation, optimizer)
