"""The server's state: at round 0, and as a checkpoint holds it."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import PyTree

from fl_jax.config.settings import Config
from fl_jax.errors import UsageError
from fl_jax.federated.round import FederatedAveraging
from fl_jax.federated.server import ServerState
from fl_jax.models.speech_model import SpeechModel
from fl_jax.privacy.noise import by_leaf
from fl_jax.runs.checkpoints import read_state
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.upgrade.documents import has_stacked_buffers
from fl_jax.trees.parts import with_frozen
from fl_jax.trees.stacks import stack_like, unstack


@dataclasses.dataclass(frozen=True, eq=False)
class ServerStates:
    """Makes one experiment's states, and takes them to and from its checkpoints."""

    algorithm: FederatedAveraging
    model: SpeechModel
    is_pretrained: bool
    first_weights: Callable[[], PyTree]

    def initial(self) -> ServerState:
        state = self._of(self.first_weights())
        types = (x.dtype for x in jax.tree.leaves(state))
        if any(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) for dtype in types):
            raise UsageError(
                "The server's state holds a typed random key, which a checkpoint cannot. "
                "Keep `jax.random.key_data` of it instead."
            )
        return state

    def shapes(self) -> ServerState:
        """A state of zeros that takes no memory."""
        weights = self.model.weight_shapes
        shapes = jax.eval_shape(lambda x: self._of(x)._replace(clients=None), weights)
        zeros = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), shapes)
        return zeros._replace(clients=self.algorithm.memories.empty_store(shapes.params))

    def stored_part(self, state: ServerState) -> ServerState:
        """Without a pretrained model's frozen weights. Any other model is stored nowhere else."""
        if not self.is_pretrained:
            return state
        return self.algorithm.trained(state)._replace(clients=state.clients)

    def for_saving(self, state: ServerState) -> ServerState:
        """A copy on the host, since the next round overwrites the state while it is written."""
        copy = jax.tree.map(np.array, self.stored_part(state._replace(clients=None)))
        return copy._replace(clients=state.clients)  # A store never changes.

    def read_saved(self, folder: RunFolder, config: Config) -> ServerState:
        """That of the newest whole checkpoint, on the host."""
        state = read_state(folder.checkpoints, self.stored_part(self.shapes()))
        if not any(isinstance(buffer, np.ndarray) for buffer in state.privacy.buffers):
            return state
        like = (self.algorithm.trained(state).params, state.privacy.bound)
        if has_stacked_buffers(folder, int(state.round), config, self.model.frozen):
            buffers = by_leaf(state.privacy.buffers, like)
        else:
            buffers = tuple(
                stack_like(like, x) for x in by_leaf(state.privacy.buffers, unstack(like))
            )
        return state._replace(privacy=state.privacy._replace(buffers=buffers))

    def restored(self, saved: ServerState) -> ServerState:
        """On the devices, with all its weights."""
        if self.is_pretrained:
            whole = self.model.for_round(self.first_weights())
            saved = saved._replace(params=with_frozen(saved.params, whole))
        return self.algorithm.placed(saved)

    def _of(self, params: PyTree) -> ServerState:
        state = self.algorithm.init(self.model.for_round(params))
        # The plan's secret follows the first weights already, and a checkpoint has no digest.
        return state._replace(first_weights=None, last_cohort=None)
