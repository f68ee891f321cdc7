"""What a client remembers, and its way from the devices into the store."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from fl_jax.execution.client_store import Changes, ClientStore
from fl_jax.trees.layers import byte_count

_EXCHANGED_BYTES = 16 * 2**20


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


def write(changes: Changes, remembered: Remembered) -> None:
    changes.write(*jax.device_get(remembered))


def with_all_processes(changes: Changes) -> ClientStore:
    """Any process may get a client next, so each keeps all the memories. All have to call it."""
    own = changes.alone()
    ids, at_once = np.array(list(own), np.uint32), max(_EXCHANGED_BYTES // byte_count(own.like), 1)
    most = int(multihost_utils.process_allgather(np.int32(len(ids))).max())
    # A power of two, since each size is compiled.
    at_once = min(at_once, 1 << most.bit_length())
    for first in range(0, most, at_once):
        part = np.zeros(at_once, np.uint32)
        real = np.arange(first, first + at_once) < len(ids)
        part[real] = ids[first : first + at_once]
        theirs = multihost_utils.process_allgather(Remembered(part, *own.read(part, real)))
        others = np.arange(jax.process_count()) != jax.process_index()
        changes.write(theirs.id, theirs.is_new & others[:, None], theirs.memory)
    return changes.applied()
