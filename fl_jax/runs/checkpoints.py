"""Orbax checkpoints, one folder a round, that open on any number of devices."""

import dataclasses
import errno
import logging
import shutil
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from jaxtyping import PyTree

from fl_jax.errors import UsageError
from fl_jax.execution.client_store import ClientStore
from fl_jax.federated.server import ServerState
from fl_jax.trees.layers import from_named_leaves, named_leaves
from fl_jax.trees.stacks import stack_like, unstack

Arrays = dict[str, np.ndarray]

# The fields of the state that a checkpoint's "optimizer" holds, in this order.
_KEPT = tuple(field for field in ServerState._fields if field not in ("params", "round", "clients"))
_MEMORIES = "memories.zip"

log = logging.getLogger(__name__)


def saved_rounds(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def ledger_path(folder: Path, number: int) -> Path:
    return folder / str(number) / "ledger" / "metadata"


def clients_path(folder: Path, number: int) -> Path:
    return folder / str(number) / "clients" / _MEMORIES


def read_newest(
    folder: Path, *parts: str, clients: ClientStore | None = None
) -> tuple[int, list[Any]]:
    """The round and the given parts ("weights", "optimizer") of the newest whole checkpoint.

    Given a store of the kind that it has, its `clients` follow those parts.
    """
    rounds = saved_rounds(folder)
    for number in reversed(rounds):
        try:
            found: list[Any] = [_read(folder / str(number) / part) for part in parts]
            if clients is not None:
                found.append(clients.load(clients_path(folder, number)))
            return number, found
        except (MemoryError, PermissionError):
            raise
        except Exception as error:  # Damage surfaces as any of a dozen errors.
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            log.warning("Checkpoint %s is damaged (%.100s).", folder / str(number), repr(error))
    problem = "Every checkpoint in {} is damaged" if rounds else "{} holds no checkpoint yet"
    raise UsageError(f"{problem.format(folder)}. Use another run folder.")


def read_state(folder: Path, like: ServerState) -> ServerState:
    number, found = read_newest(folder, "weights", "optimizer", clients=like.clients)
    (weights, optimizer, *clients), like = found, like._replace(clients=None)
    plain = unstack(like)
    shapes = {name: np.shape(leaf) for name, leaf in named_leaves(plain.params).items()}
    is_same_model = shapes == {name: array.shape for name, array in weights.items()}
    if not is_same_model or len(optimizer) != len(jax.tree.leaves(_kept(plain))):
        raise UsageError(
            f"{folder / str(number)} holds another model or optimizer than the settings `model`, "
            "`freeze` and `server` describe. Put them back as they were, or choose another `out`."
        )
    in_order = [optimizer[str(position)] for position in range(len(optimizer))]
    kept = jax.tree.unflatten(jax.tree.structure(_kept(plain)), in_order)
    stored = plain._replace(
        params=from_named_leaves(plain.params, weights),
        round=np.array(number, np.int32),
        **dict(zip(_KEPT, kept, strict=True)),
    )
    return stack_like(like, stored)._replace(clients=clients[0] if clients else None)


def _kept(state: ServerState) -> tuple[PyTree, ...]:
    return tuple(getattr(state, field) for field in _KEPT)


class CheckpointWriter:
    """Saves on a thread. A checkpoint appears whole, and only then are older ones removed."""

    def __init__(self, folder: Path, keep: int, resumed_round: int) -> None:
        self._folder = folder.resolve()
        self._folder.mkdir(exist_ok=True)
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        # Anything past the round that a run resumed from has failed to open.
        for number in saved_rounds(folder):
            if number > resumed_round:
                shutil.rmtree(folder / f"{number}.damaged", ignore_errors=True)
                (folder / str(number)).rename(folder / f"{number}.damaged")
        self._remove_unfinished()
        self._manager = _Manager(self._folder, options=_manager_options(keep))

    def save(self, number: int, state: ServerState, ledger: dict[str, Any]) -> None:
        self.wait()
        self._pending = self._thread.submit(self._write, number, state, ledger)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._manager, self._thread:
            self.wait()

    def _write(self, number: int, state: ServerState, ledger: dict[str, Any]) -> None:
        memories = {} if state.clients is None else {"clients": _Clients(state.clients)}
        state = unstack(state._replace(clients=None))
        # By position: the names of optax's state classes are not ours to keep stable.
        optimizer = named_leaves(jax.tree.leaves(_kept(state)))
        parts = ocp.args.Composite(
            weights=_to_save(named_leaves(state.params)),
            optimizer=_to_save(optimizer),
            ledger=ocp.args.JsonSave(ledger),
            **memories,
        )
        try:
            self._manager.save(number, args=parts, force=True)
        except Exception as error:
            self._remove_unfinished()
            raise UsageError(
                f"Cannot save a checkpoint in {self._folder}: {error!s:.200}\nEarlier ones are "
                "intact. Make room on the disk, then run the same command to resume."
            ) from error

    def _remove_unfinished(self) -> None:
        """By name, since Orbax's own clean-up also removes any whose metadata it does not know."""
        for path in (*self._folder.glob("*.orbax-checkpoint-tmp*"), self._folder / "incomplete"):
            shutil.rmtree(path, ignore_errors=True)


class _ClientsHandler(ocp.CheckpointHandler):
    """So the memories appear together with their weights, or not at all."""

    def save(self, directory: Any, args: "_Clients") -> None:
        args.store.save(Path(directory) / _MEMORIES)

    def restore(self, directory: Any, args: "_Clients") -> ClientStore:
        return args.store.load(Path(directory) / _MEMORIES)


@ocp.args.register_with_handler(_ClientsHandler, for_save=True, for_restore=True)
@dataclasses.dataclass
class _Clients(ocp.args.CheckpointArgs):
    store: ClientStore


class _Manager(ocp.CheckpointManager):
    def reached_preemption(self, step: int) -> bool:
        """The run watches for signals itself, and only one of its processes gets here."""
        return False


def _manager_options(keep: int) -> ocp.CheckpointManagerOptions:
    return ocp.CheckpointManagerOptions(
        preservation_policy=ocp.checkpoint_managers.LatestN(keep),
        # Orbax's own threads wait for every process. The writer's thread takes their place.
        enable_async_checkpointing=False,
        multiprocessing_options=_alone(),
        create=False,
        save_root_metadata=False,
        lightweight_initialize=True,
    )


def _alone() -> ocp.options.MultiprocessingOptions:
    """Waits for no other process: every process holds the whole state."""
    own = jax.process_index()
    return ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})


def _to_save(arrays: PyTree) -> ocp.args.PyTreeSave:
    arrays = {name: np.asarray(array) for name, array in arrays.items()}
    return ocp.args.PyTreeSave({"checksum": np.array(checksum(arrays)), "arrays": arrays})


def _read(path: Path) -> Arrays:
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=_alone())
    stored = ocp.Checkpointer(handler, multiprocessing_options=_alone()).restore(path.resolve())
    if checksum(stored["arrays"]) != stored["checksum"]:
        raise ValueError("its checksum is wrong")
    return stored["arrays"]


def checksum(arrays: Arrays) -> int:
    """Orbax checks its index but not the arrays' bytes."""
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(np.asarray(arrays[name]).tobytes(), checksum)
    return checksum
