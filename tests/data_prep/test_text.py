import re
import unicodedata

import numpy as np
import pytest

from fl_jax.data_prep.alphabets import choose_alphabet
from fl_jax.data_prep.errors import CorpusError
from fl_jax.data_prep.text import ALPHABETS, normalise, spell


@pytest.mark.parametrize("form", ["NFC", "NFD"])
@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        ("en", "  Hello,\tWORLD!\n", "hello world"),
        ("en", "Don’t re‑enter O'Neil's", "don't re-enter o'neil's"),
        ("en", "‘Tis the dogs’ 'bone'", "tis the dogs bone"),
        ("en", "up–down—left - right--back", "up down left right back"),
        ("en", "either/or, pre- and post-war", "either or pre and post-war"),
        ("en", "the U.S.A. (maybe)", "the usa maybe"),
        ("en", "Naïve Łódź Maß ﬁn İz", "naive lodz mass fin iz"),
        ("en", "Москва", "moskva"),
        ("en", "pay 5 € ™ 🙂 so\u00adon", "pay soon"),
        ("en", "?! - ' _", ""),
        ("fr", "« L’ŒUF d'Éloïse », señor", "l'œuf d'éloïse senor"),
        ("de", "„GROẞE Füße“ im Café", "große füße im cafe"),
    ],
)
def test_examples(language, text, expected, form):
    assert normalise(unicodedata.normalize(form, text), language) == expected


@pytest.mark.parametrize("language", ALPHABETS)
def test_any_text_becomes_words_of_the_alphabet_and_then_stays(language):
    letters = f"[{ALPHABETS[language]}]+"
    word = f"{letters}(['-]{letters})*"
    rng = np.random.default_rng(0)
    for codes in rng.integers(0, rng.choice([0x80, 0x400, 0xD000], (300, 20))):
        text = normalise("".join(map(chr, codes)), language)
        assert re.fullmatch(f"({word}( {word})*)?", text)
        assert normalise(text, language) == text


def test_an_unknown_language_names_the_known_ones():
    with pytest.raises(CorpusError, match="en, fr, de"):
        normalise("hola", "es")


@pytest.mark.parametrize(
    ("typed", "text", "expected"),
    [
        ("A-Z, Ñ", "¡Añejo café!", "añejo cafe"),
        ("а-яё", "Ёлка, OK: по-моему", "ёлка по-моему"),
        ("ह ि न ् द ी", "हिन्दी।", "हिन्दी"),
    ],
)
def test_a_users_own_alphabet(typed, text, expected):
    assert spell(text, choose_alphabet("xx", typed)) == expected


@pytest.mark.parametrize("typed", ["", "a-z0-9", "z-a"])
def test_an_alphabet_of_other_things_than_letters_is_refused(typed):
    with pytest.raises(CorpusError, match="--alphabet"):
        choose_alphabet("xx", typed)
