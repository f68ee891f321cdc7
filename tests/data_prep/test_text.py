import re
import unicodedata

import numpy as np
import pytest

from fl_jax.data_prep.errors import CorpusError
from fl_jax.data_prep.transcripts.alphabets import ALPHABETS, choose_alphabet
from fl_jax.data_prep.transcripts.text import rules_for


def normalise(text, language):
    return rules_for(choose_alphabet(language, None), language)(text)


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
        ("en", "yes,no.maybe;so:on(then)now_here", "yes no maybe so on then now here"),
        ("en", "a<unk>b [loud noise] c {breath} ++um++ %HESITATION", "a b c"),
        ("en", "colo[u]r of [T]he[noise]end if x<y and y>z", "colour of the end if x y and y z"),
        ("en", "the(2) sea's(12) edge(s)", "the sea's edge s"),
        ("en", "IGNORE_TIME_SEGMENT_IN_SCORING", ""),
        ("en", "it 's so , we do n't know 'em", "it's so we don't know em"),
        ("fr", "l' homme qu' il voit", "l'homme qu'il voit"),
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


SCRIPTS = [
    ("es", "A-Z, Ñ", "¡Añejo café!", "añejo cafe"),
    ("ru", "а-яё", "Ёлка, OK: по-моему", "ёлка по-моему"),
    ("hi", "ह ि न ् द ी", "हिन्दी।", "हिन्दी"),
    ("bn", "\u0980-\u09e3", "আমি বাংলা।", "আমি বাংলা"),
    ("tr", "a-zçğıöşü", "ILIK İnce", "ılık ince"),
    ("ca", "a-zàç·", "Col·legi · vell", "col·legi vell"),
    ("ca", "a-z", "col·legi", "collegi"),
    ("el", "α-ωό", "ΣΟΦΌΣ, ναι", "σοφός ναι"),
    ("fa", "\u0621-\u06cc\u200c", "می\u200cروم، تو", "می\u200cروم تو"),
]


@pytest.mark.parametrize(("language", "typed", "text", "expected"), SCRIPTS)
def test_a_users_own_alphabet(language, typed, text, expected):
    assert rules_for(choose_alphabet(language, typed), language)(text) == expected


@pytest.mark.parametrize(
    ("language", "typed"), [("en", None), ("fr", None), *(x[:2] for x in SCRIPTS)]
)
def test_a_second_pass_changes_nothing(language, typed):
    alphabet, rng = choose_alphabet(language, typed), np.random.default_rng(0)
    awkward = [*" .,'’-·<>[]5Iİ\u0301\u200c\xad", " 's", "n't", "do ", "l' ", "u.s."]
    for _ in range(1000):
        text = "".join(rng.choice([*rng.choice(list(alphabet), 8), *awkward], 10))
        once = rules_for(alphabet, language)(text)
        assert rules_for(alphabet, language)(once) == once, text


@pytest.mark.parametrize("language", ALPHABETS)
def test_nothing_joins_two_words(language):
    symbols = [x for x in map(chr, range(0x3100)) if unicodedata.category(x)[0] in "PSZN"]
    between = [x for x in symbols if x not in "'’‘´`′-‐‑[{<"] + ["<unk>", "[noise]", "--"]
    rng = np.random.default_rng(0)
    for first in between:
        gap = first + "".join(between[i] for i in rng.integers(len(between), size=rng.integers(3)))
        assert normalise(f"left{gap}right", language) == "left right", gap


@pytest.mark.parametrize("typed", ["", "a-z0-9", "z-a"])
def test_an_alphabet_of_other_things_than_letters_is_refused(typed):
    with pytest.raises(CorpusError, match="--alphabet"):
        choose_alphabet("xx", typed)
