"""Which of a manifest's columns holds what, under the names that other tools give them."""

import functools
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ...errors import CorpusError
from .lines import Record
from .tables import Required, column_name

log = logging.getLogger(__name__)

# Each role's usual names, and then those that count only where none of these is there.
_NAMES = {
    "audio": (
        ("audio",),
        ("audio_filepath", "wav", "file_name"),
        ("audio_file", "audio_path", "wav_filename", "filename", "file", "path"),
    ),
    "text": (
        ("text", "transcription", "transcript", "sentence", "wrd", "words"),
        ("normalized_text", "raw_text", "raw_transcription"),
    ),
    "speaker": (("speaker", "speaker_id", "spk_id", "client_id"), ("spk", "spkid", "speakerid")),
}
_FIRST_THAT_IS_THERE = {
    "id": ("id", "utterance_id", "utt_id", "segment_id", "audio_id"),
    "split": ("split",),
    "start": ("offset", "start", "start_time", "begin", "begin_time"),
    "end": ("end", "end_time", "stop_time"),
    "stop": ("stop",),
    "duration": ("duration", "dur"),
    "channel": ("channel", "channel_selector"),
}

_IN_SECONDS = re.compile(r"_?[(\[]s(ec(ond)?s?)?[)\]]$|_s(ec(ond)?s?)?$")  # start_sec, Start (s)
_USUAL_FACTS = ("gender", "sex", "age", "accent", "language", "lang", "locale")
_SPEAKER_NAMES = sum(_NAMES["speaker"], ())
AUDIO_NAMES = frozenset(sum(_NAMES["audio"], ()))


class Columns(NamedTuple):
    """The column of each role that has one, and those that have none."""

    of: dict[str, str]
    others: list[str]


class ColumnFinder:
    """`chosen` has the user's own column for any of audio, text and speaker."""

    def __init__(self, chosen: Mapping[str, str | None]) -> None:
        self._chosen = {role: column_name(name) for role, name in chosen.items() if name}
        self._among = functools.cache(self._find_among)
        self._beside_text = set(_USUAL_FACTS)
        self._without_text: dict[str, str] = {}  # Each with the first row that has it.

    @property
    def required(self) -> Required:
        """What marks a table's header. Speakers do too, for clips that have no transcripts."""
        speakers = (self._chosen["speaker"],) if "speaker" in self._chosen else _SPEAKER_NAMES
        usual = {"audio": sum(_NAMES["audio"], ()), "text": sum(_NAMES["text"], ()) + speakers}
        unchosen = {role: names for role, names in usual.items() if role not in self._chosen}
        return unchosen | {name: (name,) for name in self._chosen.values()}

    def of_row(self, record: Record, path: Path) -> Columns:
        """Raises ValueError, with the cause and the remedy."""
        columns = self._among(tuple(record.values))
        if "text" in columns.of:
            self._beside_text.update(columns.others)
        else:
            words = (name for name in columns.others if isinstance(record.values[name], str))
            self._without_text = (
                dict.fromkeys(words, f"{path}, {record.place}") | self._without_text
            )
        return columns

    def require_no_missed_text(self) -> None:
        """After all rows. A column that comes only in place of the text may well be the text."""
        if doubtful := [name for name in self._without_text if name not in self._beside_text]:
            raise CorpusError(
                f"{self._without_text[doubtful[0]]}: there is no key text. Give --text-column one "
                f"of: {', '.join(doubtful)}. If the clips have no transcripts, add an empty `text`."
            )

    def _find_among(self, names: tuple[str, ...]) -> Columns:
        roles = {role: self._column(role, names) for role in _NAMES}
        plain = {_IN_SECONDS.sub("", name): name for name in sorted(names, key=len)[::-1]}
        for role, usual in _FIRST_THAT_IS_THERE.items():
            roles[role] = next((plain[name] for name in usual if name in plain), None)
        if roles["stop"] not in (None, "stop"):  # Only SpeechBrain's own counts samples.
            roles["end"], roles["stop"] = roles["stop"], None
        of = {role: name for role, name in roles.items() if name}
        taken = {*of.values(), *sum(_NAMES["audio"] + _NAMES["text"], ())}
        return Columns(of, [name for name in names if name and name not in taken])

    def _column(self, role: str, names: Sequence[str]) -> str | None:
        flag = f"--{role}-column"
        tiers = [(self._chosen[role],)] if role in self._chosen else _NAMES[role]
        found = next(filter(None, ([x for x in tier if x in names] for tier in tiers)), [])
        if not found and (role == "audio" or role in self._chosen):
            wanted = self._chosen.get(role, role)
            raise ValueError(f"there is no key {wanted}. Give {flag} one of: {', '.join(names)}")
        if len(found) > 1:
            ambiguity = f"{' and '.join(found)} could each be the {role}"
            # fl-jax's own three names leave little doubt, and have always been read.
            if role not in found or not set(_NAMES) <= set(names):
                raise ValueError(f"{ambiguity}. Choose one with {flag}")
            log.warning("The columns %s. Taking %s; %s chooses another.", ambiguity, role, flag)
        return found[0] if found else None
