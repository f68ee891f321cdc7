"""Keeps a tokenizer in the run folder."""

import hashlib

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
