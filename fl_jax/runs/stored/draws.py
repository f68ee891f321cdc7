"""Keeps what a run draws once, so that it resumes exactly: its secret and its canaries."""

import contextlib
import dataclasses
import io
import zipfile

import numpy as np

from fl_jax.data.canaries import CanaryPairs
from fl_jax.errors import UsageError
from fl_jax.privacy.secrecy import SECRET_BYTES, check_value
from fl_jax.runs.files import FORMAT_VERSION, DamagedFile, write_whole
from fl_jax.runs.folder import RunFolder


def read_secret(folder: RunFolder) -> bytes | None:
    """None if it is missing or cut short. Only a run that has rounds to take needs it."""
    secret = folder.secret.read_bytes() if folder.secret.is_file() else b""
    return secret if len(secret) == SECRET_BYTES else None


def require_own_secret(folder: RunFolder, check: str | None) -> None:
    """`check` is the ledger's, or None if the run has not used a secret yet."""
    secret = read_secret(folder)
    if check is None and secret is None and folder.secret.exists():
        raise UsageError(f"{folder.secret} must hold {SECRET_BYTES} random bytes. Move it away.")
    if check is not None and (secret is None or check_value(secret) != check):
        raise DamagedFile(
            folder.secret,
            "The run needs its own secret to go on: restore it from a copy.\nWithout it, the run "
            "can still be scored and exported, and a new one can start from it with init_from.",
        )


def save_secret(folder: RunFolder, secret: bytes) -> None:
    if not folder.secret.exists():
        write_whole(folder.secret, secret)
        with contextlib.suppress(OSError):
            folder.secret.chmod(0o600)  # For copies of the folder, which may be open to others.


def save_canaries(folder: RunFolder, canaries: CanaryPairs) -> None:
    arrays, file = dataclasses.asdict(canaries), io.BytesIO()
    np.savez(file, allow_pickle=False, format_version=FORMAT_VERSION, **arrays)
    write_whole(folder.canaries, file.getvalue())


def load_canaries(folder: RunFolder) -> CanaryPairs:
    """Only those whose digest run.json has: an attack on any others would find nothing."""
    try:
        with np.load(io.BytesIO(folder.canaries.read_bytes())) as stored:
            canaries = CanaryPairs(stored["audio"], stored["texts"], stored["coins"])
    except (FileNotFoundError, ValueError, EOFError, KeyError, zipfile.BadZipFile) as error:
        raise DamagedFile(folder.canaries) from error
    if canaries.digest != folder.read_record().get("canaries"):
        raise DamagedFile(folder.canaries, "It is not the one that this run wrote: put that back.")
    return canaries
