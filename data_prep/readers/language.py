"""The language that a source states for its clips."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Mapping

import langcodes

from ..errors import CorpusError
from ..records import Clip, Skipped
from ..speakers.people import is_placeholder

# Of each clip, the first of these facts that says anything counts.
_FACTS = (
    *("locale", "language_code", "lang_code", "source_lang", "lang", "language"),
    *("lang_id", "language_id", "language_name", "target_lang"),
)
_SEPARATOR = re.compile(r"[,;/+&|](?![^(]*\))| and ")
_SAYS_NOTHING = re.compile(r"[\d.\s]*|und", re.IGNORECASE)  # Such as a label's number.


def stated_language(found: Mapping[str, Iterable[Clip | Skipped]]) -> str:
    """Its code. A source that states none is English."""
    first: dict[str, str] = {}
    for clip in (x for clips in found.values() for x in clips if isinstance(x, Clip)):
        for value in _statements(clip):
            if not (codes := _codes(value)):
                raise CorpusError(
                    f"The language of {clip.file} is {value!r}, which is no language's code or "
                    "name. Put it right, or give --language."
                )
            first |= {code: clip.file for code in codes if code not in first}
    if len(first) > 1:
        some = ", ".join(f"{code} for {file}" for code, file in list(first.items())[:3])
        raise CorpusError(
            f"The source states several languages, such as {some}. Prepare each from a source of "
            "its own, or give --language to read every clip as that one."
        )
    return next(iter(first), "en")


def _statements(clip: Clip) -> list[str]:
    """NeMo's `target_lang` is the text's, which may be a translation."""
    facts = dict(clip.facts)
    said = {
        name: value
        for name in _FACTS
        if (value := facts.get(name))
        and not (is_placeholder(value) or _SAYS_NOTHING.fullmatch(value))
    }
    return [said[name] for name in said if name in (next(iter(said)), "target_lang")]


@functools.cache
def _codes(value: str) -> list[str]:
    """Empty unless all of it names languages.

    >>> [_codes(x) for x in ("de_AT", "deu", "Deutsch", "English (US)", "en/fr", "mixed")]
    [['de'], ['de'], ['de'], ['en'], ['en', 'fr'], []]
    """
    codes = []
    for name in _SEPARATOR.split(unicodedata.normalize("NFKC", value).strip("<|> ")):
        tag = re.split(r"[-_(.]", name)[0].strip()
        try:
            language = langcodes.get(tag) if langcodes.tag_is_valid(tag) else langcodes.find(name)
        except LookupError:
            return []
        codes.append(str(language.prefer_macrolanguage().language))
    return codes
