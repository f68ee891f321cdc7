"""Reads a checkpoint from a folder or the hub, with any adapter of PEFT's merged into its base."""

import dataclasses
import hashlib
import json
import logging
from pathlib import Path

import numpy as np
import safetensors

from fl_jax.errors import UsageError
from fl_jax.models.pretrained import hub, mms, peft
from fl_jax.models.pretrained.checkpoint import (
    CONFIG,
    EXPORT_KEY,
    OWN_TYPE,
    PRIVACY,
    SMALL_FILES,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    VOCABULARY,
    WEIGHTS,
    WHISPER_EMBEDDING,
    Checkpoint,
    Source,
    parsed,
    read_tensors,
    understood,
)
from fl_jax.models.pretrained.ctc_head import HEAD, HEAD_BIAS
from fl_jax.models.pretrained.families import FAMILIES
from fl_jax.models.pretrained.tokenizer_files import ctc_ids, ctc_token, vocabularies_by_language

log = logging.getLogger(__name__)

_INDEX = f"{WEIGHTS}.index.json"
_SHARDS = "model-*-of-*.safetensors"
_DOWNLOADED = [*SMALL_FILES, WEIGHTS, _INDEX, _SHARDS, peft.CONFIG, peft.WEIGHTS]
_NEWER_SPELLINGS = {
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
    ".base_layer.": ".",
}


def is_checkpoint(place: str | Path) -> bool:
    folder = Path(place).expanduser()
    return hub.is_hub_name(place) or any((folder / x).exists() for x in (CONFIG, peft.CONFIG))


def read_checkpoint(model: str | Path) -> Checkpoint:
    """`model` is a folder or hf:ORG/NAME[@REVISION]. No code in it is ever run."""
    folder, name, revision = _locate(model)
    if (folder / peft.CONFIG).exists():
        return _read_adapter(folder, name, revision)
    return _read_whole(folder, name, revision)


def read_without_adapter(model: str | Path) -> Checkpoint | None:
    """The whole model that lies beside an adapter, if one does."""
    folder, name, revision = _locate(model)
    has_both = _is_whole(folder) and (folder / peft.CONFIG).exists()
    return _read_whole(folder, name, revision) if has_both else None


def _is_whole(folder: Path) -> bool:
    return (folder / CONFIG).exists() and any((folder / x).exists() for x in (WEIGHTS, _INDEX))


def _locate(model: str | Path) -> tuple[Path, str, str | None]:
    """The folder, the model's name, and its commit."""
    if not hub.is_hub_name(model):
        folder = Path(model).expanduser().resolve()
        _check_config(folder, str(folder))
        return folder, str(folder), None
    name = hub.PREFIX + str(model)[len(hub.PREFIX) :].strip().partition("@")[0]
    folder = hub.download(str(model), _DOWNLOADED, lambda at: _check_config(at, name))
    return folder, name, folder.name


def _read_whole(folder: Path, name: str, revision: str | None) -> Checkpoint:
    files = _read_files(folder, SMALL_FILES)
    weights, of_weights = _read_weights(_weight_files(folder, name))
    source = Source(name, revision, _sha256(files, of_weights), of_weights)
    return Checkpoint(source, files, weights, altered=_altered(name, files, of_weights))


def _altered(name: str, files: dict[str, bytes], *weights_sha256: str) -> str | None:
    stated = parsed(files.get(PRIVACY, b"{}"), f"{name}: {PRIVACY}").get("weights_sha256")
    return None if stated in (None, *weights_sha256) else name


def _read_adapter(folder: Path, name: str, revision: str | None) -> Checkpoint:
    """The files beside an adapter, such as a tokenizer's, replace those of its base."""
    own = _read_files(folder, (*SMALL_FILES, peft.CONFIG))
    if not (folder / peft.WEIGHTS).exists():
        raise _no_weights(name, peft.WEIGHTS, "adapter_model.bin")
    tensors, of_weights = _read_weights([folder / peft.WEIGHTS])
    with safetensors.safe_open(folder / peft.WEIGHTS, "np") as file:
        notes = file.metadata() or {}
    settings = parsed(own[peft.CONFIG], f"{name}: {peft.CONFIG}")
    base = _read_base(folder, name, settings, may_be_folder=revision is None)
    if notes.get(peft.BASE_KEY, base.source.sha256) != base.source.sha256:
        raise UsageError(
            f"{name} was trained on another model than {base.source.pinned} now is. Put that back, "
            f"or give its place as base_model_name_or_path in {peft.CONFIG}."
        )
    # The adapter goes on top of the layers of the language that its tokenizer names.
    tokenizer = parsed(own.get(TOKENIZER_CONFIG, b"{}"), f"{name}: {TOKENIZER_CONFIG}")
    if (language := tokenizer.get("target_lang")) in vocabularies_by_language(base):
        base = mms.in_language(base, language)
    has_tokenizer = not own.keys().isdisjoint(("tokenizer.json", VOCABULARY))
    files = {k: x for k, x in base.files.items() if not (has_tokenizer and k in TOKENIZER_FILES)}
    source = Source(name, revision, _sha256(own, of_weights + base.source.sha256), of_weights)
    # Where an adapter and its base share a folder, the record may be of either.
    altered = _altered(name, own, of_weights, base.source.weights_sha256)
    if base.source.name != name:
        altered = altered or base.altered
    adapted = Checkpoint(source, files | own, base.weights, altered=altered)
    with understood(adapted):
        weights, config = peft.merged(adapted, settings, tensors), adapted.config
        if (head := weights.get(HEAD, weights.get(WHISPER_EMBEDDING))) is not None:
            config["vocab_size"] = len(head)  # An adapter may bring one for other tokens.
        if HEAD_BIAS in tensors and adapted.document(VOCABULARY) != base.document(VOCABULARY):
            config["pad_token_id"] = ctc_ids(adapted)[ctc_token(adapted, "pad_token")]
        if EXPORT_KEY in notes or peft.OWN_MARK in (settings.get("target_modules") or ()):
            config[EXPORT_KEY] = int(notes.get(EXPORT_KEY, 1))
    files = {**adapted.files, CONFIG: json.dumps(config).encode()}
    return dataclasses.replace(adapted, files=files, weights=weights)


def _read_base(folder: Path, name: str, settings: dict, may_be_folder: bool) -> Checkpoint:
    # As in transformers. On the hub, such weights usually have the adapter in them already.
    if may_be_folder and _is_whole(folder):
        return _read_whole(folder, name, None)
    base, revision = str(settings.get("base_model_name_or_path") or ""), settings.get("revision")
    places = [Path(base).expanduser(), folder / base] if base and may_be_folder else []
    if found := [place for place in places if (place / CONFIG).exists()]:
        return _read_whole(*_locate(found[0].resolve()))
    if base.count("/") != 1 or base.startswith(("/", ".", "~")):
        raise UsageError(
            f"{name} adapts the model {base!r}, which is not there. Give its folder or its name on "
            f"the hub as base_model_name_or_path in {peft.CONFIG}."
        )
    log.info("%s adapts %s%s.", name, hub.PREFIX, base)
    return _read_whole(*_locate(hub.PREFIX + base + (f"@{revision}" if revision else "")))


def _read_weights(paths: list[Path]) -> tuple[dict[str, np.ndarray], str]:
    def plain(name: str) -> str:
        for newer, older in _NEWER_SPELLINGS.items():
            name = name.replace(newer, older)
        name = name.removeprefix(peft.WRAPPER)
        return name.partition(".")[2] if name.startswith(bodies) else name

    bodies = tuple(f"{family.body}." for family in FAMILIES.values() if family.body)
    tensors, sha256 = read_tensors(paths)
    return {plain(name): x for name, x in tensors.items()}, sha256


def _read_files(folder: Path, names: tuple[str, ...]) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}


def _sha256(files: dict[str, bytes], of_weights: str) -> str:
    return hashlib.sha256(b"".join([*files.values(), of_weights.encode()])).hexdigest()


def _check_config(folder: Path, name: str) -> None:
    if not (folder / CONFIG).exists():  # An adapter, whose base is checked in its turn.
        return
    config = parsed((folder / CONFIG).read_bytes(), f"{name}: {CONFIG}")
    if config.get("auto_map"):
        raise UsageError(f"{name} needs remote code (`auto_map`), which fl-jax never runs.")
    if (kind := config.get("model_type")) not in (*FAMILIES, OWN_TYPE):
        raise UsageError(
            f"{name} is a model of type {kind!r}. The supported types are {', '.join(FAMILIES)}."
        )
    if config.get("quantization_config"):
        raise UsageError(f"{name} is quantized. Use the model that it was made from.")


def _weight_files(folder: Path, name: str) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (folder / _INDEX).exists():
        raise _no_weights(name, WEIGHTS, "pytorch_model.bin")
    listed = parsed((folder / _INDEX).read_bytes(), str(folder / _INDEX)).get("weight_map", {})
    return [folder / shard for shard in sorted({Path(shard).name for shard in listed.values()})]


def _no_weights(name: str, wanted: str, usual: str) -> UsageError:
    if not (hub.is_hub_name(name) or any(Path(name).glob("*.bin"))):
        return UsageError(f"{name} has no {wanted}. Download or copy the whole model again.")
    return UsageError(
        f"{name} has no {wanted}. Pickled weights such as {usual} can run code, and are refused: "
        "save the model again with save_pretrained."
    )
