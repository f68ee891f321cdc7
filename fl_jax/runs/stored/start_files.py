"""Keeps what a run began from: its tokenizer, or its pretrained model's source and changes."""

import dataclasses
import hashlib
from collections.abc import Iterable

import numpy as np
import safetensors.numpy

from fl_jax.errors import UsageError
from fl_jax.models.pretrained.checkpoint import Checkpoint, Source
from fl_jax.models.pretrained.hub import is_hub_name
from fl_jax.models.pretrained.reading import is_checkpoint, read_checkpoint, read_without_adapter
from fl_jax.runs.checkpoints import checksum
from fl_jax.runs.files import DamagedFile, read_json, write_json, write_whole
from fl_jax.runs.folder import RunFolder
from fl_jax.speech.tokenizer import Characters, Subwords, Tokenizer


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


def stored_source(folder: RunFolder) -> Source:
    return Source(**read_json(folder.pretrained, "source")["source"])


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
