"""One client: its local training, and what it remembers between its rounds."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from fl_jax.execution.batches import WithBatch
from fl_jax.execution.wave import Participant
from fl_jax.federated.correction import Correction
from fl_jax.federated.model_state import (
    explained_state,
    metrics_and_new_values,
    require_kept_statistics,
)
from fl_jax.privacy.private_sum import Terms
from fl_jax.trees.carried import in_types_of
from fl_jax.trees.jaxprs import working_bytes
from fl_jax.trees.layers import byte_count, named_leaves
from fl_jax.trees.norms import widen
from fl_jax.trees.parts import part_like, trained_part, with_frozen, with_layers, without
from fl_jax.trees.stacks import stack_like, unstack

LossFn = Callable[[PyTree, PyTree, PRNGKeyArray], Any]


class Broadcast(NamedTuple):
    """What the server sends to every client of a round.

    Attributes:
      terms: Those of the round's private sum.
      rate: Keywords for the `update` of the clients' optimizer.
      round: How many rounds came before.
      aggregator, correction: The server's state of each.
    """

    params: PyTree
    terms: Terms
    aggregator: PyTree
    key: PRNGKeyArray
    rate: dict[str, ArrayLike]
    correction: PyTree = None
    round: ArrayLike = 0

    def step_key(self, client: Participant, step: Array) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.fold_in(self.key, client.id), step)

    def encoding_key(self, client: Participant) -> PRNGKeyArray:
        """For the aggregator: that of a step which no client reaches."""
        return self.step_key(client, jnp.uint32(2**32 - 1))

    def rounding_key(self, client: Participant) -> PRNGKeyArray:
        """Another such key, for secure aggregation."""
        return self.step_key(client, jnp.uint32(2**32 - 2))


class Memory(NamedTuple):
    """What one client keeps between its rounds. What a training has no use for is None.

    Attributes:
      local: Its own copy of each local layer, by name.
      correction: What a `Correction` keeps, such as SCAFFOLD's cᵢ.
      aggregator: What an `Aggregator` keeps, such as the part that it has not sent yet.
    """

    local: dict[str, Any] | None = None
    correction: PyTree = None
    aggregator: PyTree = None


class Remembered(NamedTuple):
    """A client's memory after a round. Unless it `is_new`, the client keeps what it had."""

    id: Any
    is_new: Any
    memory: Memory


class LocalState(NamedTuple):
    """A client between two steps.

    `params` holds only the trained tensors, in float32 at least: in half precision, a small step
    would round to nothing. The loss still gets each in the server's type. `memory` is what the
    client came with, less the local layers, which are among `params`.
    """

    params: PyTree
    optimizer_state: optax.OptState
    steps: Int[Array, ""]
    loss_sum: Float[Array, ""]
    aux_sum: PyTree
    gradient_sum: PyTree = None
    memory: Memory = Memory()


@dataclasses.dataclass(frozen=True)
class LocalTraining:
    """Trains one client.

    Attributes:
      freeze, local: Patterns of the layers that nobody trains, and of those that stay on a client.
      clip_norm: Of each gradient, before the correction.
      schedule: From the round's number to a factor on each step.
    """

    loss_fn: LossFn
    optimizer: optax.GradientTransformation
    has_aux: bool
    proximal: float
    freeze: tuple[str, ...] = ()
    local: tuple[str, ...] = ()
    correction: Correction | None = None
    clip_norm: float | None = None
    schedule: optax.Schedule | None = None

    def trained(self, params: PyTree) -> PyTree:
        """The layers that a client trains."""
        return trained_part(params, self.freeze)

    def shared(self, params: PyTree) -> PyTree:
        """Those of them that the server trains too."""
        return trained_part(params, self.freeze + self.local)

    def start(self, sent: Broadcast, example: PyTree, memory: Memory) -> LocalState:
        """A newcomer has the server's weights. Every client has a fresh optimizer."""
        _, (aux, new_values) = self._cached_loss.eval_shape(sent.params, example, sent.key)
        require_kept_statistics(self.trained(sent.params), aux, new_values)
        aux_sum = widen(jax.tree.map(jnp.zeros_like, aux))
        own = widen(self.trained(sent.params))
        state = LocalState(own, self.optimizer.init(own), jnp.int32(0), jnp.float32(0), aux_sum)
        zeros = self.correction and optax.tree.zeros_like(widen(self.shared(sent.params)))
        return state._replace(gradient_sum=zeros, memory=memory._replace(local=None))

    def first_memory(self, params: PyTree) -> Memory:
        weights, correction = unstack(widen(self.shared(params))), self.correction
        return Memory(
            self.local_layers(params, widen(self.trained(params))),
            correction and jax.tree.map(jnp.asarray, correction.init_client(weights)),
        )

    def local_layers(self, params: PyTree, own: PyTree) -> dict[str, Array] | None:
        """By name, from a client's `own` trained weights."""
        return named_leaves(unstack(without(own, self.shared(params)))) if self.local else None

    def recall(self, sent: Broadcast, state: LocalState, memory: Memory) -> LocalState:
        if memory.local is not None:
            own = self._with_local_layers(sent, state.params, memory.local)
            state = state._replace(params=own, optimizer_state=self.optimizer.init(own))
        return state._replace(memory=memory._replace(local=None))

    def step(
        self, sent: Broadcast, state: LocalState, client: Participant, with_batch: WithBatch
    ) -> LocalState:
        def objective(params: PyTree, key: PRNGKeyArray, batch: PyTree, share: ArrayLike) -> PyTree:
            loss, (aux, new_values) = self._loss(_for_loss(params, sent.params), batch, key)
            reported = (share * loss, aux, optax.tree.scale(share, new_values))
            return share * (loss + self._pull(params, sent)), reported

        def value_and_grad(params: PyTree) -> PyTree:
            key = sent.step_key(client, state.steps)
            return with_batch(jax.value_and_grad(objective, has_aux=True), params, key)

        def value_fn(params: PyTree) -> Array:
            """Made from its own gradient: JAX cannot differentiate a loop of varying length."""
            (value, _), grad = value_and_grad(point := jax.lax.stop_gradient(params))
            return value + optax.tree.vdot(grad, optax.tree.sub(params, point))

        (value, (loss, aux, new_values)), grad = value_and_grad(state.params)
        if self.clip_norm is not None:
            grad = optax.projections.projection_l2_ball(grad, self.clip_norm)
        if self.correction is not None:
            plain = part_like(state.gradient_sum, grad)
            state = state._replace(gradient_sum=optax.tree.add(state.gradient_sum, plain))
            corrected = self.correction.correct(
                unstack(plain), sent.correction, state.memory.correction
            )
            grad = with_frozen(stack_like(plain, corrected), grad)
        # The keywords serve line searches and Polyak steps; other optimizers ignore them.
        updates, optimizer_state = optax.with_extra_args_support(self.optimizer).update(
            grad,
            state.optimizer_state,
            state.params,
            value=value,
            grad=grad,
            value_fn=value_fn,
            **sent.rate,
        )
        if self.schedule is not None:
            updates = optax.tree.scale(self.schedule(sent.round), updates)
        own = optax.apply_updates(state.params, updates)
        return state._replace(
            params=self._with_local_layers(sent, own, new_values) if new_values else own,
            optimizer_state=optimizer_state,
            steps=state.steps + 1,
            loss_sum=state.loss_sum + loss.astype("float32"),
            aux_sum=optax.tree.add(state.aux_sum, widen(aux)),
        )

    def update(self, sent: Broadcast, state: LocalState) -> PyTree:
        """Δ = start − end."""
        start = widen(self.shared(sent.params))
        return optax.tree.sub(start, part_like(start, state.params))

    def message(self, sent: Broadcast, state: LocalState) -> tuple[PyTree, PyTree]:
        """What the correction sends, and what it remembers."""
        if self.correction is None:
            return None, None
        mean = optax.tree.scale(1 / jnp.maximum(state.steps, 1), state.gradient_sum)
        message, memory = self.correction.finish(
            unstack(mean), sent.correction, state.memory.correction
        )
        return message, in_types_of(state.memory.correction, memory, "A correction's memory")

    def message_bytes(self, weights: PyTree) -> int:
        if (correction := self.correction) is None:
            return 0

        def message(layers: PyTree) -> PyTree:
            return correction.finish(
                layers, correction.init(layers), correction.init_client(layers)
            )[0]

        return byte_count(jax.eval_shape(lambda x: message(unstack(x)), weights))

    def footprint(self, sent: Broadcast, example: PyTree) -> tuple[Callable[[], int], int]:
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
        return lambda: working_bytes(kept, sent.params, example, sent.key), frozen

    def _with_local_layers(self, sent: Broadcast, own: PyTree, layers: dict[str, Array]) -> PyTree:
        before = without(own, self.shared(sent.params))
        return with_frozen(optax.tree.cast_like(with_layers(before, layers), before), own)

    def _pull(self, params: PyTree, sent: Broadcast) -> ArrayLike:
        """FedProx's term."""
        if not self.proximal:
            return 0
        start = self.shared(sent.params)
        drift = optax.tree.sub(part_like(start, params), start)
        return self.proximal / 2 * optax.tree.norm(drift, squared=True)

    @functools.cached_property
    def _cached_loss(self) -> Any:
        """For its shapes, which several programs need: jit traces it only once."""
        return jax.jit(lambda *arguments: self._loss(*arguments))

    def _loss(self, params: PyTree, batch: PyTree, key: PRNGKeyArray) -> tuple[Array, PyTree]:
        """The loss, and then its metrics and the new values that it gives to local layers."""
        # First, since an Equinox State cannot be read once the loss has changed it.
        own = without(self.trained(params), self.shared(params)) if self.local else None
        with explained_state():
            result = self.loss_fn(params, batch, key)
        if self.has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise ValueError("with has_aux=True, loss_fn must return (loss, metrics)")
        loss, aux = result if self.has_aux else (result, None)
        if not jax.tree_util.all_leaves([loss]) or jnp.shape(loss) != ():
            raise ValueError(
                "loss_fn must return one scalar, or (scalar, metrics) with has_aux=True. Model "
                "state, such as BatchNorm's, would bypass clipping unless `local` names it."
            )
        return jnp.asarray(loss), metrics_and_new_values(aux, own)


class LocalGradient(LocalTraining):
    """For central training: a "client" that reports its gradient, which start − end would round."""

    def update(self, sent: Broadcast, state: LocalState) -> PyTree:
        return widen(optax.tree.get(state.optimizer_state, "trace"))


def _for_loss(own: PyTree, server_params: PyTree) -> PyTree:
    """All the weights, in the server's types."""

    def cast(server: Array, x: Array) -> Array:
        return x if x.dtype == server.dtype else x.astype(server.dtype)

    return jax.tree.map(cast, server_params, with_frozen(own, server_params))
