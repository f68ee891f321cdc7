"""Orbax checkpoints, one folder a round, that open on any number of devices."""

import logging
import shutil
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from jaxtyping import PyTree

from fl_jax.errors import UsageError
from fl_jax.federated.round import ServerState
from fl_jax.trees.layers import dotted, stack_like, unstack

Arrays = dict[str, np.ndarray]

log = logging.getLogger(__name__)


def named_leaves(tree: PyTree) -> PyTree:
    """{"blocks.0.qkv.kernel": leaf, ...}, in the order of the tree's leaves."""
    return {dotted(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def from_named_leaves(like: PyTree, arrays: Arrays) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(like), map(arrays.get, named_leaves(like)))


def saved_rounds(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def read_newest(folder: Path, *parts: str) -> tuple[int, list[Arrays]]:
    """The round and the given parts ("weights", "optimizer") of the newest whole checkpoint."""
    rounds = saved_rounds(folder)
    for number in reversed(rounds):
        try:
            return number, [_read(folder / str(number) / part) for part in parts]
        except (MemoryError, PermissionError):
            raise
        except Exception as error:  # Damage surfaces as any of a dozen errors.
            log.warning("Checkpoint %s is damaged (%.100s).", folder / str(number), repr(error))
    problem = "Every checkpoint in {} is damaged" if rounds else "{} holds no checkpoint yet"
    raise UsageError(f"{problem.format(folder)}. Use another run folder.")


def read_state(folder: Path, like: ServerState) -> ServerState:
    number, (weights, optimizer) = read_newest(folder, "weights", "optimizer")
    plain = unstack(like)
    in_order = [optimizer[str(position)] for position in range(len(optimizer))]
    stored = ServerState(
        from_named_leaves(plain.params, weights),
        jax.tree.unflatten(jax.tree.structure(plain.optimizer_state), in_order),
        np.array(number, np.int32),
    )
    return stack_like(like, stored)


class CheckpointWriter:
    """Saves on a thread. A checkpoint appears whole, and only then are older ones removed."""

    def __init__(self, folder: Path, keep: int, resumed_round: int) -> None:
        self._folder, self._keep = folder.resolve(), keep
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        # Anything past the round that a run resumed from has failed to open.
        for number in saved_rounds(folder):
            if number > resumed_round:
                shutil.rmtree(folder / f"{number}.damaged", ignore_errors=True)
                (folder / str(number)).rename(folder / f"{number}.damaged")

    def save(self, number: int, state: ServerState) -> None:
        self.wait()
        self._pending = self._thread.submit(self._write, number, state)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._thread:
            self.wait()

    def _write(self, number: int, state: ServerState) -> None:
        scratch = self._folder / "incomplete"
        shutil.rmtree(scratch, ignore_errors=True)
        state = unstack(state)
        # By position: the names of optax's state classes are not ours to keep stable.
        optimizer = named_leaves(jax.tree.leaves(state.optimizer_state))
        try:
            _write(scratch / "weights", named_leaves(state.params))
            _write(scratch / "optimizer", optimizer)
        except Exception as error:
            shutil.rmtree(scratch, ignore_errors=True)
            raise UsageError(
                f"Cannot save a checkpoint in {self._folder}: {error!s:.200}\nEarlier ones are "
                "intact. Make room on the disk, then run the same command to resume."
            ) from error
        scratch.rename(self._folder / str(number))
        for old in saved_rounds(self._folder)[: -self._keep]:
            # Renamed first, so that a kill leaves no half of a checkpoint under a round's name.
            shutil.rmtree((self._folder / str(old)).rename(scratch))


def _write(path: Path, arrays: PyTree) -> None:
    arrays = {name: np.asarray(array) for name, array in arrays.items()}
    _checkpointer().save(path, {"checksum": np.array(_checksum(arrays)), "arrays": arrays})


def _read(path: Path) -> Arrays:
    stored = _checkpointer().restore(path.resolve())
    if _checksum(stored["arrays"]) != stored["checksum"]:
        raise ValueError("its checksum is wrong")
    return stored["arrays"]


def _checkpointer() -> ocp.Checkpointer:
    """One that waits for no other process: every process holds the whole state."""
    alone = ocp.options.MultiprocessingOptions(
        primary_host=jax.process_index(), active_processes={jax.process_index()}
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _checksum(arrays: Arrays) -> int:
    """Orbax checks its index but not the arrays' bytes."""
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(np.asarray(arrays[name]).tobytes(), checksum)
    return checksum
