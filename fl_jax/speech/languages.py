"""Languages, by any usual code or name."""

import contextlib
import functools
from collections.abc import Collection

import langcodes

# Whisper and most corpora call written Norwegian "no", and MMS calls it "nob".
_SAME = {"nb": "no", "tl": "fil"}


@functools.cache
def language_code(language: str) -> str:
    """Its shortest code, without a region or a script. What is no language stays, in lower case.

    >>> [language_code(x) for x in ("fr-CA", "fre", "French", "<|fr|>", "cmn-script_simplified")]
    ['fr', 'fr', 'fr', 'fr', 'zh']
    """
    typed = language.strip("<|> ").lower()
    code = typed.replace("_", "-").partition("-")[0]
    if not langcodes.tag_is_valid(code):
        with contextlib.suppress(LookupError):
            code = str(langcodes.find(typed).language)
    if langcodes.tag_is_valid(code):
        code = str(langcodes.get(code).prefer_macrolanguage().language)
    return _SAME.get(code, code)


def same_language(language: str, among: Collection[str]) -> list[str]:
    """Those of a model's names for languages that it may mean. Its very own name wins.

    >>> same_language("Mandarin", ["<|en|>", "<|zh|>", "<|yue|>"])
    ['<|zh|>']
    """
    exact = [name for name in among if name.strip("<|>").lower() == language.strip("<|> ").lower()]
    return exact or [name for name in among if language_code(name) == language_code(language)]
