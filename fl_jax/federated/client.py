"""One client's local training."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from fl_jax.execution.for_each_client import WithBatch
from fl_jax.execution.wave import Client
from fl_jax.federated.model_state import refuse_running_statistics
from fl_jax.trees.layers import byte_count
from fl_jax.trees.norms import widen
from fl_jax.trees.parts import trained_part, with_frozen

LossFn = Callable[[PyTree, PyTree, PRNGKeyArray], Any]


class Broadcast(NamedTuple):
    """What the server sends to every client of a round.

    Attributes:
      bound: The clipping bound, if it adapts.
      rate: Keywords for the `update` of the clients' optimizer.
    """

    params: PyTree
    bound: Array | None
    aggregator: PyTree
    key: PRNGKeyArray
    rate: dict[str, ArrayLike]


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
    """Trains one client."""

    loss_fn: LossFn
    optimizer: optax.GradientTransformation
    has_aux: bool
    proximal: float
    freeze: tuple[str, ...] = ()

    def trained(self, params: PyTree) -> PyTree:
        return trained_part(params, self.freeze)

    def start(self, sent: Broadcast, example: PyTree) -> LocalState:
        """The server's weights and a fresh optimizer."""
        _, aux = self._cached_loss.eval_shape(sent.params, example, sent.key)
        refuse_running_statistics(aux, "the loss's metrics")
        aux_sum = widen(jax.tree.map(jnp.zeros_like, aux))
        own = widen(self.trained(sent.params))
        return LocalState(own, self.optimizer.init(own), jnp.int32(0), jnp.float32(0), aux_sum)

    def step(
        self, sent: Broadcast, local: LocalState, client: Client, with_batch: WithBatch
    ) -> LocalState:
        key = jax.random.fold_in(jax.random.fold_in(sent.key, client.id), local.steps)

        def objective(params: PyTree, batch: PyTree, share: ArrayLike) -> PyTree:
            loss, aux = self._loss(_for_loss(params, sent.params), batch, key)
            return share * (loss + self._pull(params, sent)), (share * loss, aux)

        def value_and_grad(params: PyTree) -> PyTree:
            gradient = jax.value_and_grad(objective, has_aux=True)
            return with_batch(functools.partial(gradient, params))

        def value_fn(params: PyTree) -> Array:
            """Made from its own gradient: JAX cannot differentiate a loop of varying length."""
            (value, _), grad = value_and_grad(point := jax.lax.stop_gradient(params))
            return value + optax.tree.vdot(grad, optax.tree.sub(params, point))

        (value, (loss, aux)), grad = value_and_grad(local.params)
        # The keywords serve line searches and Polyak steps; other optimizers ignore them.
        updates, optimizer_state = optax.with_extra_args_support(self.optimizer).update(
            grad,
            local.optimizer_state,
            local.params,
            value=value,
            grad=grad,
            value_fn=value_fn,
            **sent.rate,
        )
        return LocalState(
            optax.apply_updates(local.params, updates),
            optimizer_state,
            local.steps + 1,
            local.loss_sum + loss.astype("float32"),
            optax.tree.add(local.aux_sum, widen(aux)),
        )

    def update(self, sent: Broadcast, local: LocalState) -> PyTree:
        """Δ = start − end."""
        return optax.tree.sub(widen(self.trained(sent.params)), local.params)

    def memory(self, sent: Broadcast, example: PyTree) -> tuple[Callable[[], int], int]:
        """A step's own: what its backward pass keeps, and its weights. Then the frozen weights."""

        def kept(params: PyTree, batch: PyTree, key: PRNGKeyArray) -> PyTree:
            def loss(own: PyTree) -> tuple[Array, PyTree]:
                return self._loss(_for_loss(own, params), batch, key)

            own = widen(self.trained(params))
            _, backward, _ = jax.vjp(loss, own, has_aux=True)
            shared = set(map(id, jax.tree.leaves(params))) - set(map(id, jax.tree.leaves(own)))
            residuals = [x for x in jax.tree.leaves(backward) if id(x) not in shared]
            return residuals, self.optimizer.init(own), [own] * 3

        frozen = byte_count(sent.params) - byte_count(self.trained(sent.params))
        return lambda: byte_count(jax.eval_shape(kept, sent.params, example, sent.key)), frozen

    def _pull(self, params: PyTree, sent: Broadcast) -> ArrayLike:
        """FedProx's term."""
        if not self.proximal:
            return 0
        drift = optax.tree.sub(params, self.trained(sent.params))
        return self.proximal / 2 * optax.tree.norm(drift, squared=True)

    @functools.cached_property
    def _cached_loss(self) -> Any:
        """For its shapes, which several programs need: jit traces it only once."""
        return jax.jit(lambda *arguments: self._loss(*arguments))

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


class LocalGradient(LocalTraining):
    """For central training: a "client" that reports its gradient, which start − end would round."""

    def update(self, sent: Broadcast, local: LocalState) -> PyTree:
        return widen(optax.tree.get(local.optimizer_state, "trace"))


def encoding_key(key: PRNGKeyArray, client: Client) -> PRNGKeyArray:
    """The client's key for the aggregator: that of a step which no client reaches."""
    return jax.random.fold_in(jax.random.fold_in(key, client.id), jnp.uint32(2**32 - 1))


def _for_loss(own: PyTree, server_params: PyTree) -> PyTree:
    """All the weights, in the server's types."""

    def cast(server: Array, local: Array) -> Array:
        return local if local.dtype == server.dtype else local.astype(server.dtype)

    return jax.tree.map(cast, server_params, with_frozen(own, server_params))
