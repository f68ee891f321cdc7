"""The server's state as a checkpoint holds it, whatever the round's own arrangement."""

from collections.abc import Callable

import jax
import numpy as np

from fl_jax.federated.server import ServerState
from fl_jax.runs.checkpoints import read_state
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.upgrade import run_folder as upgrade
from fl_jax.training.experiment import Experiment
from fl_jax.trees.parts import with_frozen
from fl_jax.trees.stacks import flat_stacked, flat_unstacked, is_stack


def stored_part(setup: Experiment, state: ServerState) -> ServerState:
    """Without a pretrained model's frozen weights. Any other model is stored nowhere else."""
    if not setup.origin.source.is_pretrained:
        return state
    return setup.algorithm.trained(state)._replace(clients=state.clients)


def for_saving(setup: Experiment, state: ServerState) -> ServerState:
    """A copy on the host, since the next round overwrites the state while it is being written."""
    copy = jax.tree.map(np.array, stored_part(setup, state._replace(clients=None)))
    copy = copy._replace(clients=state.clients)  # A store never changes.
    return _with_buffers(setup, copy, flat_unstacked) if _has_two_orders(copy) else copy


def read_saved(setup: Experiment, folder: RunFolder) -> ServerState:
    """That of the newest whole checkpoint, on the host."""
    state = read_state(folder.checkpoints, stored_part(setup, setup.state_shapes()))
    if _has_two_orders(state) and not upgrade.has_stacked_buffers(
        folder, int(state.round), setup.config, setup.model.frozen
    ):
        return _with_buffers(setup, state, flat_stacked)
    return state


def restored(setup: Experiment, saved: ServerState) -> ServerState:
    """On the devices, with all its weights."""
    if setup.origin.source.is_pretrained:
        whole = setup.model.for_round(setup.first_weights())
        saved = saved._replace(params=with_frozen(saved.params, whole))
    return setup.algorithm.placed(saved)


def _has_two_orders(state: ServerState) -> bool:
    """A checkpoint has the noise's buffers layer by layer, and the round in its leaves' order."""
    is_stacked = any(map(is_stack, jax.tree.leaves(state.params, is_leaf=is_stack)))
    return is_stacked and bool(state.privacy.buffers)


def _with_buffers(setup: Experiment, state: ServerState, reorder: Callable) -> ServerState:
    trained = setup.algorithm.trained(state).params
    buffers = tuple(reorder(trained, buffer) for buffer in state.privacy.buffers)
    return state._replace(privacy=state.privacy._replace(buffers=buffers))
