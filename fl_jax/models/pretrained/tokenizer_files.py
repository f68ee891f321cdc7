"""Reads the tokenizers that transformers saves, whose versions keep things in different files."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import tokenizers

from fl_jax.errors import UsageError
from fl_jax.models.pretrained.checkpoint import TOKENIZER_CONFIG, VOCABULARY, Checkpoint
from fl_jax.speech.vocabularies import CtcVocabulary, WordPieces

CTC_MARKS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}

_CTC_CLASSES = (None, "Wav2Vec2CTCTokenizer", "Wav2Vec2Tokenizer")
_LOOKS_LIKE_A_MARK = re.compile(r"<.+>|\[.+\]")
_LISTS_OF_MARKS = ("additional_special_tokens", "extra_special_tokens")


def added_tokens(checkpoint: Checkpoint) -> dict[int, str]:
    """Those beyond the vocabulary proper."""
    found = {x["id"]: x for x in checkpoint.document("tokenizer.json").get("added_tokens", ())}
    found |= {number: text for text, number in checkpoint.document("added_tokens.json").items()}
    found |= checkpoint.document(TOKENIZER_CONFIG).get("added_tokens_decoder", {})
    return {int(number): _text(token) for number, token in found.items()}


def ctc_token(checkpoint: Checkpoint, role: str) -> str:
    """The token with a role such as "pad_token"."""
    usual = CTC_MARKS | {"word_delimiter_token": "|"}
    return _text(_settings(checkpoint).get(role) or usual[role])


def vocabularies_by_language(checkpoint: Checkpoint) -> dict[str, dict[str, int]]:
    """MMS has them. Other models have one vocabulary, and none here."""
    return {name: x for name, x in checkpoint.document(VOCABULARY).items() if isinstance(x, dict)}


def ctc_ids(checkpoint: Checkpoint) -> dict[str, int]:
    """Every token's number. Raises a UsageError if the files do not say what the tokens mean."""
    name = checkpoint.source.name
    settings = _settings(checkpoint)
    ids = checkpoint.document(VOCABULARY)
    if (kind := settings.get("tokenizer_class")) not in _CTC_CLASSES:
        raise UsageError(
            f"{name} has the tokenizer_class {kind}, which is not supported. Train it with "
            "new_head=true."
        )
    if not ids:
        raise UsageError(
            f"{name} has no {VOCABULARY}, so its tokens mean nothing. Save the processor beside "
            "it, or train it with new_head=true."
        )
    if by_language := vocabularies_by_language(checkpoint):
        if settings.get("target_lang") not in by_language:
            raise UsageError(f"{name} knows several languages, and names none. Give --language.")
        ids = by_language[settings["target_lang"]]
    taken = set(ids.values())
    return {text: n for n, text in added_tokens(checkpoint).items() if n not in taken} | ids


def ctc_vocabulary(checkpoint: Checkpoint) -> CtcVocabulary:
    """Marks such as <unk> write nothing, and are left out."""
    marks = _listed_marks(checkpoint) | {ctc_token(checkpoint, role) for role in CTC_MARKS}
    ids, boundary = ctc_ids(checkpoint), ctc_token(checkpoint, "word_delimiter_token")
    texts = {n: x for x, n in ids.items() if not (x in marks or _LOOKS_LIKE_A_MARK.fullmatch(x))}
    if boundary in ids:
        texts[ids[boundary]] = _settings(checkpoint).get("replace_word_delimiter_char", " ")
    size, blank = checkpoint.config["vocab_size"], checkpoint.config.get("pad_token_id", 0)
    # The blank that the loss used, unless a config was left with a letter's number there.
    if blank is None or blank in texts:
        blank = ids[ctc_token(checkpoint, "pad_token")]
    is_lowered = bool(checkpoint.document(TOKENIZER_CONFIG).get("do_lower_case"))
    return CtcVocabulary({n: x for n, x in texts.items() if n < size}, size, blank, is_lowered)


def word_pieces(checkpoint: Checkpoint, blank: int) -> WordPieces:
    with _tokenizer_errors(checkpoint):
        pieces = tokenizers.Tokenizer.from_buffer(checkpoint.files["tokenizer.json"])
    pieces.no_padding()
    pieces.no_truncation()
    return WordPieces(pieces, checkpoint.config["vocab_size"], blank)


def whisper_pieces(checkpoint: Checkpoint) -> Any:
    """A tokenizer of the library `tokenizers`, with every added token at its own number."""
    files, added, marks = checkpoint.files, added_tokens(checkpoint), _listed_marks(checkpoint)
    with _tokenizer_errors(checkpoint):
        if "tokenizer.json" in files:
            pieces = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        else:
            lines = files["merges.txt"].decode().splitlines()
            merges = [tuple(x.split(" ")) for x in lines if x and not x.startswith("#version")]
            pieces = tokenizers.ByteLevelBPETokenizer(json.loads(files[VOCABULARY]), merges)
    # The library numbers new tokens itself, so gaps are filled. Old files list no timestamps.
    end = min(max(added, default=0) + 1, checkpoint.config["vocab_size"])
    later = (added.get(number, f"<|{number}|>") for number in range(pieces.get_vocab_size(), end))
    pieces.add_tokens([tokenizers.AddedToken(text, special=text in marks) for text in later])
    return pieces


@contextlib.contextmanager
def _tokenizer_errors(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # tokenizers raises nothing narrower.
        raise UsageError(
            f"The tokenizer of {checkpoint.source.name} is missing or damaged. Save the processor "
            "beside it."
        ) from error


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Files of older versions let the map of special tokens win."""
    own = checkpoint.document(TOKENIZER_CONFIG)
    marks = checkpoint.document("special_tokens_map.json")
    return marks | own if "added_tokens_decoder" in own else own | marks


def _listed_marks(checkpoint: Checkpoint) -> set[str]:
    settings = _settings(checkpoint)
    flagged = [x for x in settings.get("added_tokens_decoder", {}).values() if x.get("special")]
    listed = [x for key in _LISTS_OF_MARKS for x in settings.get(key) or ()]
    return set(map(_text, flagged + listed))


def _text(token: str | dict[str, Any]) -> str:
    return token["content"] if isinstance(token, dict) else token
