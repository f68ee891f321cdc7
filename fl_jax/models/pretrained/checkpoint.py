"""A model as transformers saves it: JSON files and safetensors."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors
import safetensors.numpy

from fl_jax.errors import UsageError
from fl_jax.models.pretrained import hub

CONFIG, GENERATION, PRIVACY = "config.json", "generation_config.json", "privacy.json"
WEIGHTS, SUBWORDS = "model.safetensors", "tokenizer.model"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "normalizer.json",
)
OWN_TYPE = "fl_jax_recognizer"
MODEL_TYPES = ("wav2vec2", "hubert", "whisper")

_PREPROCESSOR, _PROCESSOR = "preprocessor_config.json", "processor_config.json"
_FILES = (CONFIG, GENERATION, PRIVACY, _PREPROCESSOR, _PROCESSOR, *TOKENIZER_FILES)
# What transformers puts before the names in the body of a model that has a head.
_BODIES = ("wav2vec2.", "hubert.", "model.")
_NEWER_SPELLINGS = {
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a checkpoint came from: hf:ORG/NAME with its commit, or a folder.

    Attributes:
      sha256: Of all that was read from there.
      weights_sha256: Of model.safetensors, or of its shards end to end.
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
    """

    source: Source
    files: Mapping[str, bytes]
    weights: Mapping[str, np.ndarray]
    changed: frozenset[str] = frozenset()

    @property
    def config(self) -> dict[str, Any]:
        return self.document(CONFIG)

    @property
    def preprocessor(self) -> dict[str, Any]:
        return self.document(_PROCESSOR).get("feature_extractor") or self.document(_PREPROCESSOR)

    def document(self, name: str) -> dict[str, Any]:
        """A JSON file's contents; nothing if there is no such file."""
        return _parsed(self.files.get(name, b"{}"), f"{self.source.name}: {name}")

    def with_weights(self, weights: Mapping[str, np.ndarray]) -> Self:
        changed = self.changed | set(weights)
        return dataclasses.replace(self, weights={**self.weights, **weights}, changed=changed)

    def with_documents(self, documents: Mapping[str, dict[str, Any]]) -> Self:
        files = {name: json.dumps(x, indent=2).encode() + b"\n" for name, x in documents.items()}
        changed = self.changed | set(files)
        return dataclasses.replace(self, files={**self.files, **files}, changed=changed)


def read_checkpoint(model: str | Path) -> Checkpoint:
    """`model` is a folder or hf:ORG/NAME[@REVISION]. No code in it is ever run."""
    if hub.is_hub_name(model):
        name = hub.PREFIX + str(model)[len(hub.PREFIX) :].strip().partition("@")[0]
        folder = hub.download(str(model), [*_FILES, SUBWORDS], lambda at: _check_config(at, name))
        revision = folder.name
    else:
        folder, revision = Path(model).expanduser().resolve(), None
        name = str(folder)
        _check_config(folder, name)
    paths = (folder / file for file in (*_FILES, SUBWORDS))
    files = {path.name: path.read_bytes() for path in paths if path.is_file()}
    weights, of_weights = _read_weights(folder, name)
    of_all = hashlib.sha256(b"".join([*files.values(), of_weights.encode()])).hexdigest()
    return Checkpoint(Source(name, revision, of_all, of_weights), files, weights)


def _check_config(folder: Path, name: str) -> None:
    config = _parsed((folder / CONFIG).read_bytes(), f"{name}: {CONFIG}")
    if config.get("auto_map"):
        raise UsageError(f"{name} needs remote code (`auto_map`), which fl-jax never runs.")
    if (kind := config.get("model_type")) not in (*MODEL_TYPES, OWN_TYPE):
        raise UsageError(
            f"{name} is a model of type {kind!r}. The supported types are {', '.join(MODEL_TYPES)}."
        )
    if config.get("quantization_config"):
        raise UsageError(f"{name} is quantized. Use the model that it was made from.")


def _read_weights(folder: Path, name: str) -> tuple[dict[str, np.ndarray], str]:
    """The weights, and the SHA-256 of their files."""
    shards, index = [WEIGHTS], folder / f"{WEIGHTS}.index.json"
    if not (folder / WEIGHTS).exists():
        if not index.exists():
            raise UsageError(
                f"{name} has no {WEIGHTS}. Pickled weights such as pytorch_model.bin can run code, "
                "and are refused: save the model again with transformers' save_pretrained."
            )
        listed = _parsed(index.read_bytes(), str(index)).get("weight_map", {})
        shards = sorted({Path(shard).name for shard in listed.values()})
    weights: dict[str, np.ndarray] = {}
    digest = hashlib.sha256()
    for shard in shards:
        try:
            stored = safetensors.numpy.load_file(folder / shard)
        except (safetensors.SafetensorError, FileNotFoundError) as error:
            raise UsageError(
                f"{(folder / shard).resolve()} is missing, cut short or damaged. Delete it, and "
                "download or copy it again."
            ) from error
        weights |= {_plain_name(key): x.astype(np.float32, copy=False) for key, x in stored.items()}
        with (folder / shard).open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return weights, digest.hexdigest()


def _plain_name(name: str) -> str:
    for newer, older in _NEWER_SPELLINGS.items():
        name = name.replace(newer, older)
    return name.partition(".")[2] if name.startswith(_BODIES) else name


def _parsed(text: bytes, where: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise UsageError(f"{where} is cut short or damaged. Download or copy it again.")
    return content
