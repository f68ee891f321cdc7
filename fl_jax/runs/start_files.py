"""Keeps what a run began with, so that it resumes exactly and another can start from it.

That is its tokenizer or pretrained model, its secret, its canaries, and the recordings behind it.
"""

import contextlib
import dataclasses
import hashlib
import io
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from fl_jax.data.canaries import CanaryPairs
from fl_jax.data.recordings import Recordings
from fl_jax.errors import UsageError
from fl_jax.models.pretrained.checkpoint import Checkpoint, Source
from fl_jax.models.pretrained.hub import is_hub_name
from fl_jax.models.pretrained.reading import is_checkpoint, read_checkpoint, read_without_adapter
from fl_jax.privacy.secrecy import SECRET_BYTES, check_value
from fl_jax.runs.checkpoints import checksum
from fl_jax.runs.files import FORMAT_VERSION, DamagedFile, read_json, write_json, write_whole
from fl_jax.runs.folder import RunFolder
from fl_jax.speech.tokenizer import Characters, Subwords, Tokenizer

_DAMAGED_ARRAYS = (FileNotFoundError, ValueError, EOFError, KeyError, zipfile.BadZipFile)


def save_tokenizer(folder: RunFolder, tokenizer: Tokenizer) -> None:
    content = {"kind": kind_of(tokenizer), "letters": tokenizer.letters}
    if isinstance(tokenizer, Subwords):
        write_whole(folder.subwords, tokenizer.model)
        content["sha256"] = hashlib.sha256(tokenizer.model).hexdigest()
    write_json(folder.tokenizer, content)


def load_tokenizer(folder: RunFolder) -> Tokenizer:
    stored = read_json(folder.tokenizer, "kind", "letters")
    if stored["kind"] == "characters":
        return Characters(stored["letters"])
    try:
        model = folder.subwords.read_bytes()
        tokenizer = Subwords(stored["letters"], model)
    except (FileNotFoundError, ValueError) as error:
        raise DamagedFile(folder.subwords) from error
    sha256 = hashlib.sha256(model).hexdigest()  # A model cut between two pieces still loads.
    if stored.get("sha256", sha256) != sha256:  # Format 1 has no digest.
        raise DamagedFile(folder.subwords)
    return tokenizer


def kind_of(tokenizer: Tokenizer) -> str:
    return "sentencepiece" if isinstance(tokenizer, Subwords) else "characters"


def save_pretrained(folder: RunFolder, start: Checkpoint) -> None:
    """The public weights stay where they are."""
    weights = {n: np.ascontiguousarray(x) for n, x in start.weights.items() if n in start.changed}
    write_whole(folder.pretrained_weights, safetensors.numpy.save(weights))
    documents = {name: start.document(name) for name in start.files if name in start.changed}
    content = {"source": dataclasses.asdict(start.source), "documents": documents}
    write_json(folder.pretrained, content | {"checksum": checksum(weights)})


def load_pretrained(folder: RunFolder, other_places: Iterable[str]) -> Checkpoint:
    """The model that the run began from. Its source may have moved to one of `other_places`."""
    stored = read_json(folder.pretrained, "source", "documents", "checksum")
    try:
        weights = safetensors.numpy.load_file(folder.pretrained_weights)
    except (FileNotFoundError, safetensors.SafetensorError) as error:
        raise DamagedFile(folder.pretrained_weights) from error
    if checksum(weights) != stored["checksum"]:
        raise DamagedFile(folder.pretrained_weights)
    source, problem = Source(**stored["source"]), "is no longer there"
    # Folders first, so that a copy serves where there is no network.
    for place in sorted(dict.fromkeys([source.pinned, *other_places]), key=is_hub_name):
        if is_checkpoint(place):
            # Runs of format 3 took no notice of an adapter beside a model.
            for read in (read_without_adapter, read_checkpoint):
                if (public := read(place)) and public.source.sha256 == source.sha256:
                    return public.with_documents(stored["documents"]).with_weights(weights)
            problem = "has changed since"
    raise UsageError(
        f"{folder.path} began from the pretrained model {source.pinned}, which {problem}.\n"
        "Put it back, or run the experiment again with its new place as init_from."
    )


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
    _write_arrays(folder.canaries, **dataclasses.asdict(canaries))


def load_canaries(folder: RunFolder) -> CanaryPairs:
    """Only those whose digest run.json has: an attack on any others would find nothing."""
    try:
        with np.load(io.BytesIO(folder.canaries.read_bytes())) as stored:
            canaries = CanaryPairs(stored["audio"], stored["texts"], stored["coins"])
    except _DAMAGED_ARRAYS as error:
        raise DamagedFile(folder.canaries) from error
    if canaries.digest != folder.read_record().get("canaries"):
        raise DamagedFile(folder.canaries, "It is not the one that this run wrote: put that back.")
    return canaries


def save_recordings(folder: RunFolder, corpora: Sequence[Recordings]) -> None:
    arrays = {
        f"{number}.{field}": np.asarray(values)
        for number, recordings in enumerate(corpora)
        for field, values in recordings._asdict().items()
    }
    _write_arrays(folder.recordings, count=len(corpora), **arrays)


def add_recordings(folder: RunFolder, corpora: Sequence[Recordings]) -> None:
    before = load_recordings(folder)
    distinct = {(x.corpus, *x.speakers): x for x in (*before, *corpora)}
    if len(distinct) > len(before):
        save_recordings(folder, list(distinct.values()))


def load_recordings(folder: RunFolder) -> list[Recordings]:
    """Empty if the file is missing or damaged."""
    try:
        with np.load(io.BytesIO(folder.recordings.read_bytes())) as stored:
            return [
                Recordings(
                    str(stored[f"{number}.corpus"]),
                    stored[f"{number}.speakers"].tolist(),
                    stored[f"{number}.speaker_index"],
                    stored[f"{number}.digests"],
                )
                for number in range(stored["count"])
            ]
    except _DAMAGED_ARRAYS:
        return []


def _write_arrays(path: Path, **arrays: Any) -> None:
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, format_version=FORMAT_VERSION, **arrays)
    write_whole(path, file.getvalue())
