"""Disks without locks, and disks whose locks hold within one node only."""

import errno
import fcntl
import signal
import subprocess
import sys

import numpy as np
import pytest
from orbax.checkpoint._src.serialization.tensorstore_utils import get_ts_context

from fl_jax import UsageError
from fl_jax.data_prep import locks
from fl_jax.federated.server import ServerState
from fl_jax.runs import checkpoints
from fl_jax.runs.folder import RunFolder

LEASE = {"_LEASE_SECONDS": 1.0, "_SECONDS_BETWEEN_TOUCHES": 0.05, "_SECONDS_BETWEEN_TRIES": 0.02}
# It holds the folder, and tries to write to it when it gets a line.
ON_ANOTHER_NODE = f"""
import fcntl, socket, sys
fcntl.flock, socket.gethostname = lambda *_: None, lambda: "another-node"
from fl_jax.data_prep import locks
from fl_jax.runs.folder import RunFolder
vars(locks).update({LEASE})
with (folder := RunFolder(sys.argv[1])).claimed():
    print(flush=True)
    input()
    folder.log_round({{"round": 1}}, {{}}, {{}}, durable=False)
"""


def no_locks(code):
    def flock(*_):
        raise OSError(code, "no locks")

    return flock


def test_a_live_run_keeps_its_folder_and_one_that_lost_it_writes_nothing(tmp_path, monkeypatch):
    for name, seconds in LEASE.items():
        monkeypatch.setattr(locks, name, seconds)
    folder, pipes = RunFolder(tmp_path), dict.fromkeys(("stdin", "stdout", "stderr"), -1)
    with subprocess.Popen([sys.executable, "-c", ON_ANOTHER_NODE, tmp_path], **pipes) as other:
        try:
            other.stdout.readline()
            for flock in (fcntl.flock, *map(no_locks, (errno.ENOSYS, errno.ENOLCK))):
                monkeypatch.setattr(fcntl, "flock", flock)
                assert folder.is_claimed()
                with pytest.raises(UsageError, match="Another run"), folder.claimed():
                    pass
            other.send_signal(signal.SIGSTOP)  # To others, that is as if it had been killed.
            with folder.claimed():
                other.send_signal(signal.SIGCONT)
                assert b"has taken over" in other.communicate(b"\n")[1]
                assert not folder.metrics.exists()
                folder.log_round({"round": 1}, {}, {}, durable=False)
        finally:
            other.kill()
    assert not folder.is_claimed()


def test_a_save_during_which_the_folder_is_lost_leaves_the_successors_checkpoints(
    tmp_path, monkeypatch
):
    folder, save = RunFolder(tmp_path), checkpoints._save
    successors = ["7", "8", "incomplete-9"]

    def overtaken(*arguments, **parts):
        (tmp_path / ".lock.lease").unlink()
        for name in successors:
            (folder.checkpoints / name).mkdir()
        return save(*arguments, **parts)

    with folder.claimed(), checkpoints.CheckpointWriter(folder.checkpoints, 2, 0) as writer:
        monkeypatch.setattr(checkpoints, "_save", overtaken)
        writer.save(10, ServerState({"w": np.ones(3)}, (), np.int32(10)), {})
        with pytest.raises(locks.LockLost):
            writer.wait()
    assert checkpoints.saved_rounds(folder.checkpoints) == [7, 8]
    assert all((folder.checkpoints / name).exists() for name in successors)


def test_checkpoints_take_none_of_the_systems_locks():
    assert get_ts_context()["file_io_locking"].to_json()["mode"] == "lockfile"
