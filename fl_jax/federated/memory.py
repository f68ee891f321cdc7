"""What a client remembers between its rounds."""

from typing import Any, NamedTuple

from jaxtyping import PyTree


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
