"""Orbax checkpoints, one folder a round, that open on any number of devices."""

import contextlib
import dataclasses
import errno
import logging
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jaxtyping import PyTree
from orbax.checkpoint._src.serialization import tensorstore_utils

from fl_jax.data_prep.locks import require_still_held
from fl_jax.data_prep.paths import plainly_named
from fl_jax.errors import UsageError, writing
from fl_jax.execution.client_store import ClientStore, DamagedStore
from fl_jax.federated.server import ServerState
from fl_jax.trees.layers import from_named_leaves, named_leaves
from fl_jax.trees.stacks import stack_like, unstack

Arrays = dict[str, np.ndarray]

# The fields of the state that a checkpoint's "optimizer" holds, in this order.
_KEPT = tuple(field for field in ServerState._fields if field not in ("params", "round", "clients"))
_MEMORIES = "memories.zip"
_UNFINISHED = "incomplete"
# What a lost file or a wrong offset gives. The system's other errors say nothing of a checkpoint.
_SIGNS_OF_DAMAGE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EINVAL)

log = logging.getLogger(__name__)

# TensorStore's usual locks are the system's, which many clusters' disks lack, and Orbax has no
# setting for that. A lock file that a kill leaves behind goes with its unfinished checkpoint.
tensorstore_utils._DEFAULT_OCDBT_TS_CONTEXT["file_io_locking"] = {"mode": "lockfile"}


def saved_rounds(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def ledger_path(folder: Path, number: int) -> Path:
    return folder / str(number) / "ledger" / "metadata"


def clients_path(folder: Path, number: int) -> Path:
    return folder / str(number) / "clients" / _MEMORIES


def read_newest(
    folder: Path, *parts: str, clients: Callable[[Path], Any] | None = None
) -> tuple[int, list[Any]]:
    """The round and the given parts ("weights", "optimizer") of the newest whole checkpoint.

    What `clients` makes of the file of its memories follows those parts.
    """
    rounds = saved_rounds(folder)
    for number in reversed(rounds):
        path = folder / str(number)
        try:
            memories = [clients(clients_path(folder, number))] if clients else []
            return number, [_read(path / part) for part in parts] + memories
        except Exception as error:  # Damage surfaces as any of a dozen errors.
            if saved_rounds(folder)[-1:] > rounds[-1:]:  # A run that goes on has replaced it.
                return read_newest(folder, *parts, clients=clients)
            if isinstance(error, MemoryError | UsageError) and not isinstance(error, DamagedStore):
                raise
            if (code := _system_code(error)) and code not in _SIGNS_OF_DAMAGE:
                raise UsageError(
                    f"Cannot read {path}: {os.strerror(code)}. Put that right, and try again."
                ) from error
            log.warning("Checkpoint %s is damaged (%.100s).", path, repr(error))
    if not rounds:
        raise UsageError(f"{folder} holds no checkpoint yet. Wait for one, or use another run.")
    raise UsageError(f"Every checkpoint in {folder} is damaged. Restore one, or use another run.")


def read_state(folder: Path, like: ServerState) -> ServerState:
    load = None if like.clients is None else like.clients.load
    number, found = read_newest(folder, "weights", "optimizer", clients=load)
    (weights, optimizer, *clients), like = found, like._replace(clients=None)
    # Up to format 4, each buffer of correlated noise was one vector. It is returned as that.
    flat = like._replace(privacy=like.privacy._replace(buffers=(0,) * len(like.privacy.buffers)))
    if len(optimizer) == len(jax.tree.leaves(_kept(unstack(flat)))):
        like = flat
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


class CheckpointWriter(contextlib.ExitStack):
    """Saves on a thread. A checkpoint appears whole, and only then are older ones removed."""

    def __init__(self, folder: Path, keep: int, resumed_round: int) -> None:
        super().__init__()
        self._folder, self._keep = folder.resolve(), keep
        self._pending: Future[None] | None = None
        self._remove_unfinished()
        with self._explained():  # So that a place which cannot keep a checkpoint costs no round.
            self._folder.mkdir(exist_ok=True)
            _read(_save(self._folder, trial=_to_save({"trial": np.arange(8)})) / "trial")
        # Anything past the round that a run resumed from has failed to open.
        for number in saved_rounds(folder):
            if number > resumed_round:
                shutil.rmtree(folder / f"{number}.damaged", ignore_errors=True)
                (folder / str(number)).rename(folder / f"{number}.damaged")
        self._thread = self.enter_context(ThreadPoolExecutor(1, "checkpoint"))
        self.callback(self.wait)

    def save(self, number: int, state: ServerState, ledger: dict[str, Any]) -> None:
        self.wait()
        self._pending = self._thread.submit(self._write, number, state, ledger)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _write(self, number: int, state: ServerState, ledger: dict[str, Any]) -> None:
        memories = {} if state.clients is None else {"clients": _Clients(state.clients)}
        state = unstack(state._replace(clients=None))
        # By position: the names of optax's state classes are not ours to keep stable.
        optimizer = named_leaves(jax.tree.leaves(_kept(state)))
        parts = {"weights": _to_save(named_leaves(state.params)), "optimizer": _to_save(optimizer)}
        with self._explained():
            saved = _save(self._folder, **parts, ledger=ocp.args.JsonSave(ledger), **memories)
            require_still_held()
            saved.rename(self._folder / str(number))
            for older in saved_rounds(self._folder)[: -self._keep]:
                shutil.rmtree(self._folder / str(older))

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Around a save, of which nothing is left unless it succeeds."""
        logging.getLogger("absl").addFilter(_has_no_traceback)
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:
            then = ". Earlier checkpoints are intact, and the same command resumes"
            if code := _system_code(error):
                with writing(f"a checkpoint in {self._folder}", then):
                    raise OSError(code, os.strerror(code)) from error
            raise UsageError(
                f"Cannot keep a checkpoint in {self._folder}: {error!s:.200}\nEarlier ones are "
                "intact. Try the same command again, or with the run on another file system."
            ) from error
        finally:
            logging.getLogger("absl").removeFilter(_has_no_traceback)
            self._remove_unfinished()

    def _remove_unfinished(self) -> None:
        require_still_held()  # Or they would be its successor's.
        for pattern in ("*.orbax-checkpoint-tmp*", f"{_UNFINISHED}*"):
            for path in self._folder.glob(pattern):
                shutil.rmtree(path, ignore_errors=True)


def _system_code(error: BaseException | None) -> int | None:
    """The errno behind an error, if any. TensorStore gives it only as text."""
    if error is None:
        return None
    stated = re.search(r"os_error_code='(\d+)'", str(error))
    code = int(stated[1]) if stated else getattr(error, "errno", None)
    return code or _system_code(error.__cause__)


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads logs the error that the save then raises."""
    return not record.exc_info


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


def _alone() -> ocp.options.MultiprocessingOptions:
    """Waits for no other process: every process holds the whole state."""
    own = jax.process_index()
    return ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})


def _to_save(arrays: PyTree) -> ocp.args.PyTreeSave:
    arrays = {name: np.asarray(array) for name, array in arrays.items()}
    return ocp.args.PyTreeSave({"checksum": np.array(checksum(arrays)), "arrays": arrays})


def _save(folder: Path, **parts: ocp.args.CheckpointArgs) -> Path:
    """Under a name of its own, which neither a reader nor another writer takes."""
    name = f"{_UNFINISHED}-{uuid.uuid4().hex}"
    # Orbax's own threads wait for every process. The writer's thread takes their place.
    in_turn = ocp.options.AsyncOptions(create_directories_asynchronously=False)
    options = ocp.CompositeOptions(multiprocessing_options=_alone(), async_options=in_turn)
    handler = ocp.CompositeCheckpointHandler(composite_options=options)
    with plainly_named(folder) as plain:
        checkpointer = ocp.Checkpointer(handler, multiprocessing_options=_alone())
        checkpointer.save(plain / name, args=ocp.args.Composite(**parts))
    return folder / name


def _read(path: Path) -> Arrays:
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=_alone())
    with plainly_named(path) as plain:
        stored = ocp.Checkpointer(handler, multiprocessing_options=_alone()).restore(plain)
    if checksum(stored["arrays"]) != stored["checksum"]:
        raise ValueError("its checksum is wrong")
    return stored["arrays"]


def checksum(arrays: Arrays) -> int:
    """Orbax checks its index but not the arrays' bytes."""
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(np.asarray(arrays[name]).tobytes(), checksum)
    return checksum
