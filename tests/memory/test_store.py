import pickle
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fl_jax import ClientStore
from fl_jax.execution import client_store
from fl_jax.execution.client_store import Changes

LIKE = {"a": np.zeros((2, 3), jnp.bfloat16), "b": np.int32(0), "c": np.zeros(5, "f")}


def written(store, values):
    """Each client's memory is full of its value."""
    numbers, changes = np.array(list(values.values())), Changes(store)
    memories = jax.tree.map(lambda x: np.add.outer(numbers, x).astype(x.dtype), LIKE)
    changes.write(np.array(list(values)), np.ones(len(values), bool), memories)
    return changes.applied()


def assert_holds(store, values):
    assert list(store) == sorted(values)
    for client, value in values.items():
        for found, like in zip(*map(jax.tree.leaves, (store[client], LIKE)), strict=True):
            assert_array_equal(found, np.full_like(like, value), strict=True)


def test_every_store_stays_as_a_dict_would_and_rows_that_none_has_are_used_again(monkeypatch):
    monkeypatch.setattr(client_store, "_BYTES_KEPT_IN_RAM", 100)
    rng, kept = np.random.default_rng(0), [(ClientStore(LIKE), {})]
    for _ in range(200):
        store, values = kept[rng.integers(len(kept))]
        new = {int(client): rng.integers(100) for client in rng.choice(10, 3, replace=False)}
        kept = [*kept[-2:], (written(store, new), values | new)]
        for each in kept:
            assert_holds(*each)
    assert kept[-1][0]._file._rows < 30


@pytest.mark.parametrize("values", [{}, {4_000_000_000: 1, 7: 2}])
@pytest.mark.parametrize("way", ["file", "pickle", "device_get", "identity"])
def test_it_comes_back_whole(way, values, tmp_path):
    store = written(ClientStore(LIKE), values) if values else ClientStore(LIKE)
    store.save(tmp_path / "store")
    copy = {
        "file": lambda: ClientStore(LIKE).load(tmp_path / "store"),
        "pickle": lambda: pickle.loads(pickle.dumps(store)),
        "device_get": lambda: jax.device_get(store),
        "identity": lambda: jax.block_until_ready(jax.tree.map(lambda x: x, store)),
    }[way]()
    assert_holds(written(copy, {1: 9}), values | {1: 9})
    assert 2 not in copy


def test_a_file_that_is_damaged_or_anothers_is_refused(tmp_path):
    written(ClientStore(LIKE), {0: 77}).save(path := tmp_path / "store")
    with pytest.raises(ValueError, match="another model"):
        ClientStore(LIKE | {"c": np.zeros(6, "f")}).load(path)
    with zipfile.ZipFile(path) as archive:
        row = archive.read("memories")
    path.write_bytes(path.read_bytes().replace(row, bytes(len(row))))
    with pytest.raises(ValueError, match="damaged"):
        ClientStore(LIKE).load(path)
