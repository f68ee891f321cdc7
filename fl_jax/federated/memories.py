"""The host's part in a round whose clients have a memory: the store, and the checks on it."""

import copy
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import ArrayLike, PyTree

from fl_jax.execution.client_store import Changes, ClientStore
from fl_jax.execution.for_each_client import Executor
from fl_jax.execution.wave import AnyWave
from fl_jax.federated.algorithm import Algorithm
from fl_jax.federated.client import Broadcast, Remembered
from fl_jax.federated.cohorts.cohort import Cohort
from fl_jax.federated.metrics import Tally
from fl_jax.federated.server import ServerState
from fl_jax.trees.jaxprs import is_tracing
from fl_jax.trees.layers import byte_count

_EXCHANGED_BYTES = 16 * 2**20
_FORGET = "To let the clients forget, give `next_phase` the state `state._replace(clients=None)`"
_OTHER_PEOPLE = (
    "these memories are of another plan's clients, and one that reached another person would let "
    "its owner move a sum twice. If each id means the same person as before, call "
    f"`next_phase(state, same_clients=True)`. {_FORGET}"
)
_WITHOUT_NOISE = "a training without noise"


class Memories:
    def __init__(self, algorithm: Algorithm, is_multi_process: bool) -> None:
        self._algorithm, self._is_multi_process = algorithm, is_multi_process
        # Each round needs its shapes, and jit traces it only once.
        self._first_memory = jax.jit(lambda params: algorithm.first_memory(params))

    def empty_store(self, params: PyTree) -> ClientStore | None:
        """None if clients remember nothing."""
        algorithm = self._algorithm
        if not (algorithm.training.local or algorithm.training.correction or algorithm.codec):
            return None
        like = jax.eval_shape(self._first_memory, params)
        return ClientStore(like, algorithm.population) if jax.tree.leaves(like) else None

    def carried_on(
        self, fresh: ServerState, earlier: ServerState, owner: str | None, same_clients: bool
    ) -> ServerState:
        """`fresh`, with the memories of an earlier phase if it has a use for any."""
        empty = self.empty_store(fresh.params)
        if empty is None or not earlier.clients:
            return fresh._replace(clients=empty)
        _require_alike(earlier.clients, empty)
        if owner and earlier.clients.owner != owner and not same_clients:
            raise ValueError(_OTHER_PEOPLE)
        return fresh._replace(
            clients=self.owned(earlier.clients, owner), correction=earlier.correction
        )

    def owned(self, store: ClientStore, owner: str | None) -> ClientStore:
        """`owner` stands for the private training whose clients these are, if there is one."""
        store = copy.copy(store)
        store.owner = owner or _WITHOUT_NOISE
        return store

    def mean_weight(self, stated: ArrayLike | None, by_device: Tally) -> np.ndarray:
        """The population's. Only a round of everybody, or one without weights, shows it."""
        if stated is not None:
            return np.asarray(stated or 1, np.float32)
        counted = int(by_device.clients.sum() - by_device.non_finite.sum())
        mean = float(by_device.weight.sum()) / counted if counted else 1
        if mean != 1 and by_device.clients.sum() != self._algorithm.population:
            name = "mean_examples" if self._algorithm.weighting == "examples" else "mean_weight"
            raise ValueError(
                "a correction weighs its messages against the whole population's weight, which "
                f"this cohort does not show. Give the Cohort `{name}`, as `ClientData` does"
            )
        return np.asarray(mean or 1, np.float32)

    def checked(
        self, state: ServerState, cohorts: Iterable[Cohort | AnyWave], owner: str | None
    ) -> Iterable[Cohort | AnyWave]:
        """Refuses a state, and then cohorts, with which a client could get the wrong memory."""
        empty = self.empty_store(state.params)
        if (state.clients is None) != (empty is None):
            raise ValueError(
                "this state's `clients` do not go with this algorithm. Save and restore the whole "
                "state, and use `next_phase` to go on with another algorithm"
            )
        if state.clients is None or empty is None:
            return cohorts
        _require_alike(state.clients, empty)
        # One that was read from a file has no owner, and a training may resume with a new plan.
        if owner and state.clients and state.clients.owner not in (None, owner):
            raise ValueError(_OTHER_PEOPLE)
        if is_tracing():
            raise ValueError(
                "the host reads and writes the clients' memories in each round, so this round "
                "cannot go inside `jax.jit` or `lax.scan`. Call it from a Python loop"
            )
        return _identified(cohorts, empty.population)

    def train(
        self, executor: Executor, sent: Broadcast, waves: Iterable[AnyWave], store: ClientStore
    ) -> tuple[PyTree, ClientStore]:
        """The sums of this process's devices, and the store after the round."""
        changes = Changes(store)
        totals = executor(sent, waves, store, lambda kept: changes.write(*jax.device_get(kept)))
        if self._is_multi_process:
            _exchange(changes)
        last = max(changes.alone(), default=0)
        # A correction's mean over the population would be wrong with more clients than that.
        if self._algorithm.training.correction and store.population and last >= store.population:
            raise ValueError(f"client {last} lies beyond the population of {store.population}")
        return totals, changes.applied()


def _require_alike(store: ClientStore, empty: ClientStore) -> None:
    if store.population != empty.population:
        # A memory that went to another client would let its owner move a sum twice.
        raise ValueError(
            f"these memories are of a population of {store.population}, and in one of "
            f"{empty.population} an id may mean another person. {_FORGET}"
        )
    if store.like != empty.like:
        raise ValueError(f"the clients remember other things than this algorithm needs. {_FORGET}")


def _identified(
    cohorts: Iterable[Cohort | AnyWave], population: int | None
) -> Iterator[Cohort | AnyWave]:
    """A memory is found by its client's id. A place in the cohort will do only if all are there."""
    by_place = 0
    for cohort in cohorts:
        if isinstance(cohort, Cohort) and cohort.client_ids is None and not cohort.continues:
            by_place += len(cohort.step_mask)
        yield cohort
    if by_place not in (0, population):
        raise ValueError(
            "clients with a memory need `client_ids`, unless the cohort is the whole `population`"
        )


def _exchange(changes: Changes) -> None:
    """Any process may get a client next, so each keeps all the memories. All have to call it."""
    own = changes.alone()
    ids = np.array(list(own), np.uint32)
    most = int(multihost_utils.process_allgather(np.int32(len(ids))).max())
    # Few sizes, since each is compiled.
    at_once = min(max(_EXCHANGED_BYTES // byte_count(own.like), 1), 1 << most.bit_length())
    others = np.arange(jax.process_count()) != jax.process_index()
    for first in range(0, most, at_once):
        part, real = np.zeros(at_once, np.uint32), np.arange(first, first + at_once) < len(ids)
        part[real] = ids[first : first + at_once]
        theirs = multihost_utils.process_allgather(Remembered(part, *own.read(part, real)))
        changes.write(theirs.id, theirs.is_new & others[:, None], theirs.memory)
