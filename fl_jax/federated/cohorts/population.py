"""A user's clients, each a pytree of arrays [examples, ...], read by whole arrays."""

import functools
import math
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from fl_jax import ragged

# A device's share of the clients who are read at a time.
CLIENTS_AT_ONCE = 256
# The place of no example.
PADDING = -1
# To copy so much of a client takes as long as to visit it in Python.
_MOST_JOINED_BYTES = 32 * 2**10


class Examples:
    """Those of some clients. Small clients are joined end to end, and large ones stay as they are.

    Attributes:
      counts: Of each client's examples.
    """

    def __init__(self, example: PyTree, columns: list[list[Any]], counts: np.ndarray) -> None:
        self.example, self.counts, self._columns = example, counts, columns
        size = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(example))
        self._is_large = counts * size > _MOST_JOINED_BYTES

    def take(self, owners: np.ndarray, places: np.ndarray) -> PyTree:
        """The example at each place of each owner's, in their shape. PADDING gives zeros."""
        shape, owners, places = places.shape, owners.ravel(), places.ravel()
        (real,) = np.nonzero(places != PADDING)
        is_large = self._is_large[owners[real]]
        small, large = real[~is_large], real[is_large]
        rows = np.zeros(len(places), int)
        rows[small] = (
            1 + ragged.starts(self.counts * ~self._is_large)[owners[small]] + places[small]
        )
        leaves = [joined.take(rows, axis=0) for joined in self._joined]
        if len(large):
            by_owner = ragged.Groups.by_owner(owners[large], len(self.counts))
            for owner in np.flatnonzero(by_owner.counts):
                own = large[by_owner[owner]]
                for leaf, column in zip(leaves, self._columns, strict=True):
                    leaf[own] = np.asarray(column[owner])[places[own]]
        shaped = (leaf.reshape(shape + leaf.shape[1:]) for leaf in leaves)
        return jax.tree.unflatten(jax.tree.structure(self.example), shaped)

    @functools.cached_property
    def _joined(self) -> list[np.ndarray]:
        """For each leaf: an example of zeros, and then those of the small clients."""
        small = np.flatnonzero(~self._is_large).tolist()
        return [
            np.concatenate([np.zeros((1, *x.shape), x.dtype), *map(column.__getitem__, small)])
            for x, column in zip(jax.tree.leaves(self.example), self._columns, strict=True)
        ]


class Population:
    """Reads a client only when it is asked for, so `clients` may load each on demand."""

    def __init__(self, clients: Sequence[PyTree]) -> None:
        self.clients = clients
        self._first: tuple[int, PyTree] | None = None

    @property
    def is_in_memory(self) -> bool:
        return type(self.clients) in (list, tuple)

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """Of every client's examples. This reads them all."""
        return np.concatenate([examples.counts for _, examples in self.in_blocks(CLIENTS_AT_ONCE)])

    def in_blocks(self, size: int) -> Iterator[tuple[np.ndarray, Examples]]:
        """Everybody's ids and examples, so many clients at a time."""
        for first in range(0, len(self.clients), size):
            ids = np.arange(first, min(first + size, len(self.clients)))
            yield ids, self.read(ids)

    def read(self, ids: np.ndarray) -> Examples:
        clients = list(map(self.clients.__getitem__, ids.tolist()))
        if self._first is None:
            first, client = (int(ids[0]), clients[0]) if clients else (0, self.clients[0])
            self._first = first, _example_of(first, client)
        first, example = self._first
        if examples := _if_alike(clients, example):
            return examples
        for index, client in zip(ids, clients, strict=True):
            if (own := _example_of(index, client)) != example:
                break
        raise ValueError(f"client {index} has examples {own}, but client {first} has {example}")


def _if_alike(clients: list[PyTree], example: PyTree) -> Examples | None:
    """None unless all have such examples. Every loop over the clients runs in C."""
    structure: object
    leaves, structure = jax.tree.flatten(clients)
    if structure != jax.tree.structure([example] * len(clients)):
        return None
    expected = jax.tree.leaves(example)
    columns, counts = [leaves[n :: len(expected)] for n in range(len(expected))], []
    for column, like in zip(columns, expected, strict=True):
        try:
            shapes = np.array(list(map(attrgetter("shape"), column)), int)
            shapes = shapes.reshape(len(column), 1 + like.ndim)
        except (AttributeError, ValueError):  # Something is no array, or has other axes.
            return None
        if set(map(attrgetter("dtype"), column)) - {like.dtype}:
            return None
        counts.append(shapes[:, 0])
        if (shapes[:, 1:] != like.shape).any() or (counts[-1] != counts[0]).any():
            return None
    return Examples(example, columns, counts[0])


def _example_of(index: int, client: PyTree) -> PyTree:
    """The shapes and types of one of its examples."""
    lengths = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(client)}
    if len(lengths) != 1 or lengths == {()}:
        raise ValueError(f"client {index} must hold arrays [examples, ...] of equal length")
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), client)
