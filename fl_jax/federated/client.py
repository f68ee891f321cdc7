"""One client's local training."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from fl_jax.federated.cohort import Cohort
from fl_jax.trees.layers import byte_count
from fl_jax.trees.norms import widen
from fl_jax.trees.parts import trained_part, with_frozen

LossFn = Callable[[PyTree, PyTree, PRNGKeyArray], Any]
# Calls a function with a step's batch. Where that may have several shapes, it is traced for each.
WithBatch = Callable[[Callable[[PyTree], PyTree]], PyTree]


class Broadcast(NamedTuple):
    """What the server sends to every client of a round.

    Attributes:
      bound: The clipping bound, if it adapts.
      keywords: For the `update` of the clients' optimizer.
    """

    params: PyTree
    bound: Array | None
    aggregator_state: PyTree
    key: PRNGKeyArray
    keywords: dict[str, ArrayLike]


class LocalState(NamedTuple):
    """A client between two steps.

    `params` holds only the trained tensors, in float32 at least: in half precision, a small step
    would round to nothing. The loss still gets each in the server's type.
    """

    params: PyTree
    optimizer_state: optax.OptState
    steps: Int[Array, ""]
    loss_sum: Float[Array, ""]
    aux_sum: PyTree


@dataclasses.dataclass(frozen=True)
class LocalTraining:
    """Trains one client. Its methods take a `Cohort` without the client axis."""

    loss_fn: LossFn
    optimizer: optax.GradientTransformation
    has_aux: bool
    proximal: float
    freeze: tuple[str, ...] = ()

    def trained(self, params: PyTree) -> PyTree:
        return trained_part(params, self.freeze)

    def start(self, sent: Broadcast, batch: PyTree) -> LocalState:
        """The server's weights and a fresh optimizer. Any batch will do."""
        _, aux = jax.eval_shape(self._loss, sent.params, batch, sent.key)
        refuse_running_statistics(aux, "the loss's metrics")
        return self.restart(sent, aux)

    def restart(self, sent: Broadcast, aux: PyTree) -> LocalState:
        """`start`, given the shapes of the loss's metrics. That spares tracing the loss."""
        aux_sum = widen(jax.tree.map(jnp.zeros_like, aux))
        own = widen(self.trained(sent.params))
        return LocalState(own, self.optimizer.init(own), jnp.int32(0), jnp.float32(0), aux_sum)

    def train(self, local: LocalState, sent: Broadcast, client: Cohort) -> LocalState:
        """Takes the client's real steps. Masked ones are never visited, so they cost nothing."""
        real_steps_first = jnp.argsort(~client.step_mask, stable=True)

        def step(i: Array, local: LocalState) -> LocalState:
            batch = jax.tree.map(lambda x: x[real_steps_first[i]], client.batches)
            return self.step(local, sent, client, lambda function: function(batch))

        return jax.lax.fori_loop(0, client.step_mask.sum(), step, local)

    def step(
        self, local: LocalState, sent: Broadcast, client: Cohort, with_batch: WithBatch
    ) -> LocalState:
        key = jax.random.fold_in(jax.random.fold_in(sent.key, client.client_ids), local.steps)

        def objective(params: PyTree, batch: PyTree) -> tuple[Array, tuple[Array, PyTree]]:
            loss, aux = self._loss(_for_loss(params, sent.params), batch, key)
            if not self.proximal:
                return loss, (loss, aux)
            start = self.trained(sent.params)
            drift = optax.tree.norm(optax.tree.sub(params, start), squared=True)
            return loss + self.proximal / 2 * drift, (loss, aux)

        gradient = jax.value_and_grad(objective, has_aux=True)
        (value, (loss, aux)), grad = with_batch(functools.partial(gradient, local.params))
        # The keywords serve line searches and Polyak steps; other optimizers ignore them.
        updates, optimizer_state = optax.with_extra_args_support(self.optimizer).update(
            grad,
            local.optimizer_state,
            local.params,
            value=value,
            grad=grad,
            value_fn=lambda params: with_batch(functools.partial(objective, params))[0],
            **sent.keywords,
        )
        return LocalState(
            optax.apply_updates(local.params, updates),
            optimizer_state,
            local.steps + 1,
            local.loss_sum + loss.astype("float32"),
            optax.tree.add(local.aux_sum, widen(aux)),
        )

    def update(self, server_params: PyTree, local: LocalState) -> PyTree:
        """Δ = start − end."""
        return optax.tree.sub(widen(self.trained(server_params)), local.params)

    def shared_bytes(self, params: PyTree) -> int:
        """Those of the frozen weights."""
        return byte_count(params) - byte_count(self.trained(params))

    def working_bytes(self, params: PyTree, batch: PyTree, key: PRNGKeyArray) -> int:
        """An estimate of a step's own memory: what its backward pass keeps, and its weights."""

        def kept(params: PyTree, batch: PyTree) -> PyTree:
            def loss(own: PyTree) -> tuple[Array, PyTree]:
                return self._loss(_for_loss(own, params), batch, key)

            own = widen(self.trained(params))
            _, backward, _ = jax.vjp(loss, own, has_aux=True)
            shared = set(map(id, jax.tree.leaves(params))) - set(map(id, jax.tree.leaves(own)))
            residuals = [x for x in jax.tree.leaves(backward) if id(x) not in shared]
            return residuals, self.optimizer.init(own), [own] * 3

        return byte_count(jax.eval_shape(kept, params, batch))

    def _loss(self, params: PyTree, batch: PyTree, key: PRNGKeyArray) -> tuple[Array, PyTree]:
        result = self.loss_fn(params, batch, key)
        if self.has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise ValueError("with has_aux=True, loss_fn must return (loss, metrics)")
        loss, aux = result if self.has_aux else (result, None)
        if not jax.tree_util.all_leaves([loss]) or jnp.shape(loss) != ():
            raise ValueError(
                "loss_fn must return one scalar, or (scalar, metrics) with has_aux=True. It cannot "
                "return model state, such as BatchNorm's, which would bypass clipping."
            )
        return jnp.asarray(loss), aux


def encoding_key(key: PRNGKeyArray, client: Cohort) -> PRNGKeyArray:
    """The client's key for the aggregator: that of a step which no client reaches."""
    return jax.random.fold_in(jax.random.fold_in(key, client.client_ids), jnp.uint32(2**32 - 1))


def refuse_running_statistics(tree: PyTree, where: str) -> None:
    """Refuses the state that BatchNorm keeps in Flax Linen or NNX."""

    def is_batch_stat(node: object) -> bool:
        return type(node).__name__ == "BatchStat"

    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_batch_stat):
        name = jax.tree_util.keystr(path)
        if jax.tree.leaves(node) and (is_batch_stat(node) or "batch_stats" in name):
            raise ValueError(
                f"{name} in {where} is a BatchNorm running statistic. Such state follows the "
                "clients' data without passing through clipping: use LayerNorm or GroupNorm, or "
                "freeze statistics that came from public data."
            )


def _for_loss(own: PyTree, server_params: PyTree) -> PyTree:
    """All the weights, in the server's types."""

    def cast(server: Array, local: Array) -> Array:
        return local if local.dtype == server.dtype else local.astype(server.dtype)

    return jax.tree.map(cast, server_params, with_frozen(own, server_params))
