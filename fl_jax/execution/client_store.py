"""What clients remember from round to round. It lies in a file, and a round reads only its own."""

import collections
import dataclasses
import functools
import json
import math
import tempfile
import threading
import weakref
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from fl_jax.caches import OR_ANOTHER_CACHE, cache_folder
from fl_jax.errors import UsageError, writing
from fl_jax.trees.layers import byte_count, named_leaves

_FORMAT_VERSION = 1
_BYTES_KEPT_IN_RAM = 64 * 2**20


class DamagedStore(UsageError):
    """A file that `ClientStore.save` did not write, or that has changed since."""


class _RowFile:
    """Rows of one size, in a file without a name, so that no kill leaves it behind."""

    def __init__(self, row_bytes: int) -> None:
        try:
            folder = str(cache_folder())
        except OSError:
            folder = tempfile.gettempdir()  # The second choice, since it is often in RAM.
        self._place = f"the clients' memories in {folder}"
        self._file = tempfile.SpooledTemporaryFile(_BYTES_KEPT_IN_RAM, dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._row_bytes, self._rows, self._lock = row_bytes, 0, threading.Lock()
        self.unused = list[int]()

    def write(self, parts: Sequence[np.ndarray]) -> "_Row":
        with self._lock, writing(self._place, OR_ANOTHER_CACHE):
            number = self.unused.pop() if self.unused else self._rows
            self._file.seek(number * self._row_bytes)
            for part in parts:
                self._file.write(_bytes_of(np.ascontiguousarray(part)))
            self._file.flush()
            self._rows = max(self._rows, number + 1)
        return _Row(self, number)

    def read(self, row: "_Row", into: Sequence[np.ndarray], skip: int = 0) -> None:
        with self._lock:
            self._file.seek(row.number * self._row_bytes + skip)
            for part in into:
                self._file.readinto(_bytes_of(part))


class _Row:
    """It is never overwritten while any store has it, so an earlier state stays as it was."""

    __slots__ = ("file", "number")

    def __init__(self, file: _RowFile, number: int) -> None:
        self.file, self.number = file, number

    def __del__(self) -> None:
        self.file.unused.append(self.number)


@dataclasses.dataclass(frozen=True)
class _Owner:
    """A store's owner in its pytree's structure, where it counts in no comparison and no pickle."""

    name: str | None = dataclasses.field(default=None, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Owner, ()


@jax.tree_util.register_pytree_node_class
class ClientStore(Mapping[int, PyTree]):
    """Each client's memory, by its id. A client who has never trained has none.

    It never changes: a round returns a new one, which shares the other clients' memories. As a
    pytree it has the ids, and an array [clients, ...] for each leaf of a memory. Those are read
    only when NumPy asks for them, and cannot pass through `jax.jit`.
    """

    # Tells whose clients these are, while the store stays in the process that made it.
    owner: str | None = None

    def __init__(self, like: PyTree, population: int | None = None) -> None:
        """An empty one, for memories like `like`. Its ids hold for that `population` alone."""
        self.population = population
        self.like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
        self._as_leaves: Sequence[Any] | None = None

    def __getitem__(self, client: int) -> PyTree:
        if int(client) not in self._rows:
            raise KeyError(client)
        return jax.tree.map(lambda x: x[0], self.read(np.array([client]))[1])

    def __contains__(self, client: object) -> bool:
        return client in self._rows

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self._rows))

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"ClientStore({len(self):,} clients, {byte_count(self.like):,} bytes each)"

    def read(self, ids: np.ndarray, wanted: Any = True) -> tuple[np.ndarray, PyTree]:
        """Whether each has a memory, and the memories, with zeros for the others."""
        memories = jax.tree.map(lambda x: np.zeros(ids.shape + x.shape, x.dtype), self.like)
        leaves, is_known = jax.tree.leaves(memories), np.zeros(ids.shape, bool)
        for place in map(tuple, np.argwhere(np.broadcast_to(wanted, ids.shape))):
            if row := self._rows.get(int(ids[place])):
                row.file.read(row, [leaf[(*place, ...)] for leaf in leaves])
                is_known[place] = True
        return is_known, memories

    def save(self, path: str | Path) -> None:
        """Writes one file, a client at a time."""
        layout = [[name, x.shape, x.dtype.name] for name, x in named_leaves(self.like).items()]
        index = {"format_version": _FORMAT_VERSION, "leaves": layout, "ids": list(self)}
        index["population"] = self.population
        whole = np.empty(byte_count(self.like), np.uint8)
        with zipfile.ZipFile(_local(path), "w") as archive:
            archive.writestr("index.json", json.dumps(index))
            with archive.open("memories", "w", force_zip64=True) as memories:
                for row in map(self._rows.__getitem__, self):
                    row.file.read(row, [whole])
                    memories.write(whole.data)

    def load(self, path: str | Path) -> Self:
        """A store of this kind, with the memories that `save` wrote."""
        saved, store = read_store(path), type(self)(self.like, self.population)
        is_alike = list(saved.like.items()) == list(named_leaves(self.like).items())
        if not is_alike or saved.population != self.population:
            raise UsageError(f"{path} holds the memories of another model, method or population.")
        store._file, store._rows = saved._file, saved._rows
        return store

    def tree_flatten(self) -> tuple[Sequence[Any], Any]:
        shapes, structure = jax.tree.flatten(self.like)
        leaves = self._as_leaves or (
            np.array(list(self), np.uint32),
            *(MemoriesNotForJit(self, number, shapes) for number in range(len(shapes))),
        )
        return leaves, (tuple(shapes), structure, self.population, _Owner(self.owner))

    @classmethod
    def tree_unflatten(cls, layout: Any, leaves: Sequence[Any]) -> Self:
        """JAX may pass anything as the leaves, so they are not read until they are needed."""
        shapes, structure, population, *owner = layout  # Pickles from 0.3.0 have none.
        store = cls(jax.tree.unflatten(structure, shapes), population)
        store._as_leaves, store.owner = tuple(leaves), owner[0].name if owner else None
        return store

    def __copy__(self) -> Self:
        store = type(self)(self.like, self.population)
        store._file, store._rows, store.owner = self._file, self._rows, self.owner
        return store

    def __deepcopy__(self, _: object) -> Self:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        leaves, layout = self.tree_flatten()
        return self.tree_unflatten, (layout, list(map(np.asarray, leaves)))

    @functools.cached_property
    def _file(self) -> _RowFile:
        return _RowFile(byte_count(self.like))

    @functools.cached_property
    def _rows(self) -> dict[int, _Row]:
        if self._as_leaves is None:
            return {}
        ids, *columns = self._as_leaves
        if all(isinstance(column, MemoriesNotForJit) for column in columns):
            return columns[0].store._rows
        pairs = zip(columns, jax.tree.leaves(self.like), strict=True)
        columns = [np.asarray(x, like.dtype).reshape(len(ids), *like.shape) for x, like in pairs]
        each = enumerate(np.asarray(ids).tolist())
        return {client: self._file.write([x[n] for x in columns]) for n, client in each}


class Changes:
    """The memories that one round writes."""

    def __init__(self, before: ClientStore) -> None:
        self._before, self._rows = before, dict[int, _Row]()

    def write(self, ids: np.ndarray, is_new: np.ndarray, memories: PyTree) -> None:
        leaves = jax.tree.leaves(memories)
        for place in map(tuple, np.argwhere(is_new)):
            if (client := int(ids[place])) in self._rows:
                raise ValueError(f"client {client} came twice in one round, and has one memory")
            self._rows[client] = self._before._file.write([leaf[place] for leaf in leaves])

    def applied(self) -> ClientStore:
        return self._store_of(self._before._rows | self._rows)

    def alone(self) -> ClientStore:
        return self._store_of(dict(self._rows))

    def _store_of(self, rows: dict[int, _Row]) -> ClientStore:
        store = ClientStore(self._before.like, self._before.population)
        store._file, store._rows = self._before._file, rows
        return store


class MemoriesNotForJit:
    """One leaf of all the memories, as an array [clients, ...] that is read on demand."""

    def __init__(self, store: ClientStore, number: int, shapes: Sequence[Any]) -> None:
        self.store, self._skip = store, byte_count(shapes[:number])
        self.shape, self.dtype = (len(store), *shapes[number].shape), shapes[number].dtype
        self.size = math.prod(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = np.empty(self.shape, self.dtype)
        for number, row in enumerate(map(self.store._rows.__getitem__, self.store)):
            row.file.read(row, [values[number, ...]], self._skip)
        return values.astype(dtype or self.dtype, copy=False)


def read_store(path: str | Path, opened: IO[bytes] | None = None) -> ClientStore:
    """What `save` wrote, with each memory as {dotted name: array}. ZIP's checksum finds damage."""
    source = opened or _local(path)
    try:
        with zipfile.ZipFile(source) as archive, archive.open("memories") as memories:
            index = json.loads(archive.read("index.json"))
            if index["format_version"] > _FORMAT_VERSION:
                raise UsageError(f"{path} has a newer format. Upgrade fl-jax.")
            store = ClientStore(
                collections.OrderedDict(
                    (name, jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)))
                    for name, shape, dtype in index["leaves"]
                ),
                index["population"],
            )
            size = byte_count(store.like)
            for client in index["ids"]:
                whole = np.frombuffer(memories.read(size), np.uint8, size)
                store._rows[client] = store._file.write([whole])
    except (zipfile.BadZipFile, KeyError, EOFError) as error:
        raise DamagedStore(f"{path} is damaged, or holds no clients' memories.") from error
    return store


def _local(path: str | Path) -> str | Path:
    if ":/" in str(path) and not Path(path).parent.is_dir():
        raise UsageError(f"{path} is a URL. Give the path of a local file.")
    return path


def _bytes_of(contiguous: np.ndarray) -> memoryview:
    return contiguous.reshape(-1).view(np.uint8).data
