"""A model as transformers saves it: JSON files and safetensors."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import DTypeLike

from fl_jax.errors import BadValue, UsageError

CONFIG, GENERATION, PRIVACY = "config.json", "generation_config.json", "privacy.json"
WEIGHTS, SUBWORDS = "model.safetensors", "tokenizer.model"
_ALIGNMENT = 64  # In bytes, as XLA wants it.
TOKENIZER_CONFIG, VOCABULARY = "tokenizer_config.json", "vocab.json"
PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"
TOKENIZER_FILES = (
    "tokenizer.json",
    TOKENIZER_CONFIG,
    VOCABULARY,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "normalizer.json",
)
SMALL_FILES = (CONFIG, GENERATION, PRIVACY, PREPROCESSOR, PROCESSOR, *TOKENIZER_FILES, SUBWORDS)
OWN_TYPE = "fl_jax_recognizer"
WHISPER_EMBEDDING, WHISPER_OUTPUT = "decoder.embed_tokens.weight", "proj_out.weight"  # Often tied.
# In an export's config.json, where it outlives a privacy.json that was left behind.
EXPORT_KEY = "fl_jax_export"


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a checkpoint came from: hf:ORG/NAME with its commit, or a folder.

    Attributes:
      sha256: Of all that was read from there.
      weights_sha256: Of model.safetensors, of its shards end to end, or of an adapter's weights.
    """

    name: str
    revision: str | None
    sha256: str
    weights_sha256: str

    @property
    def pinned(self) -> str:
        """A name that a later commit does not change."""
        return f"{self.name}@{self.revision}" if self.revision else self.name


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    """The files and the weights of `source`. `changed` names those of either that differ since.

    Weights are float32, and have transformers' names and layouts, less the name of the body.

    Attributes:
      language_sha256: Of the file that was read for a language, which `source` does not cover.
      altered: The export, this or its base, whose weights lack the SHA-256 that it states.
    """

    source: Source
    files: Mapping[str, bytes]
    weights: Mapping[str, np.ndarray]
    changed: frozenset[str] = frozenset()
    language_sha256: str | None = None
    altered: str | None = None

    @property
    def config(self) -> dict[str, Any]:
        return self.document(CONFIG)

    @property
    def encoder_config(self) -> dict[str, Any]:
        """Parakeet keeps these settings apart from its head's."""
        config = self.config
        return config.get("encoder_config") or config

    @property
    def preprocessor(self) -> dict[str, Any]:
        return self.document(PROCESSOR).get("feature_extractor") or self.document(PREPROCESSOR)

    def document(self, name: str) -> dict[str, Any]:
        """A JSON file's contents; nothing if there is no such file."""
        return parsed(self.files.get(name, b"{}"), f"{self.source.name}: {name}")

    def with_weights(self, weights: Mapping[str, np.ndarray]) -> Self:
        changed = self.changed | set(weights)
        return dataclasses.replace(self, weights={**self.weights, **weights}, changed=changed)

    def with_documents(self, documents: Mapping[str, dict[str, Any]]) -> Self:
        files = {name: json.dumps(x, indent=2).encode() + b"\n" for name, x in documents.items()}
        changed = self.changed | set(files)
        return dataclasses.replace(self, files={**self.files, **files}, changed=changed)


@contextlib.contextmanager
def understood(checkpoint: Checkpoint) -> Iterator[None]:
    """Around code that reads a checkpoint's settings, which anybody may have written."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        if isinstance(error, UsageError) and not isinstance(error, BadValue):
            raise
        problem = f"its files lack {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"Cannot use {checkpoint.source.name}: {problem}.") from error


def require_settings(settings: Mapping[str, Any], **supported: Any) -> None:
    """Each of these keys must have that value, or none."""
    for key, value in supported.items():
        if (found := settings.get(key)) not in (value, None, [], {}):
            only = "which is not supported" if value is None else f"and only {value!r} is supported"
            raise ValueError(f"its `{key}` is {found!r:.60}, {only}")


def read_tensors(paths: Sequence[Path]) -> tuple[dict[str, np.ndarray], str]:
    """The weights in these safetensors, and the SHA-256 of the files end to end."""
    weights: dict[str, np.ndarray] = {}
    digest = hashlib.sha256()
    for path in paths:
        try:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
            _check_hubs_copy(path, digest.hexdigest())
            stored = safetensors.numpy.load_file(path)
        except (safetensors.SafetensorError, FileNotFoundError) as error:
            raise _damaged(path) from error
        weights |= {key: shareable(stored.pop(key), np.float32) for key in list(stored)}
    return weights, digest.hexdigest()


def shareable(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """A copy that is aligned so that CPU devices use it in place, and keep none of their own."""
    size = array.size * np.dtype(dtype).itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    copy = room[-room.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _check_hubs_copy(path: Path, known_sha256: str) -> None:
    """Its cache names a large file by its SHA-256. `known_sha256` may save computing that."""
    blob = path.readlink() if path.is_symlink() else Path()
    if blob.parent.name == "blobs" and len(blob.name) == 64 and blob.name != known_sha256:
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != blob.name:
                raise _damaged(path)


def _damaged(path: Path) -> UsageError:
    return UsageError(
        f"{path.resolve()} is missing, cut short or damaged. Move it away, and download or copy "
        "it again."
    )


def parsed(text: bytes, where: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise UsageError(f"{where} is cut short or damaged. Download or copy it again.")
    return content
