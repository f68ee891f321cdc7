"""What each kind of model is taught to write, and that it scores 0% by writing it."""

import string

import numpy as np
import pytest
import tokenizers

from fl_jax.data_prep.transcripts.text import TextRules
from fl_jax.speech.scores.normalizers import normalizer_for
from fl_jax.speech.tokenizer import Characters, Written
from fl_jax.speech.vocabularies import CtcVocabulary, WhisperPieces

LATIN = string.ascii_lowercase
# Each language's alphabet, and words as transcripts have them.
LANGUAGES = {
    "en": (LATIN, "It’s well-known U.S.A. 'tis dogs' Café do n't the(2) colo[u]r so\u00adon I"),
    "fr": (LATIN + "éèœ", "L’œuf l' été Élève peut-être señor qu'il"),
    "it": (LATIN + "àè", "un po' ‘d’accordo’ 'sto Città È dell' acqua"),
    "mt": (LATIN + "ħġż", "Il-bieb ta' ma' 'il Ħobż ġo 'iva'"),
    "tr": (LATIN + "ıçş", "ILIK İnce Ankara'da çiş"),
    "ca": (LATIN + "·à", "Col·legi l'aigua demà"),
    "ru": ("абвгдезийклмнорстщяё", "Ещё́ за́мок мой кто-то ЁЛКА"),
    "el": ("αβγδεικλμνοσςάόή", "ΟΔΟΣ οδός καλή σ'"),
    "ar": ("ابتكمدرسةلأ", "كَتَبَ مَدْرَسَةٌ كـتـاب أَب الْبَاب"),
    "he": ("אבגדהוילםמצרשת", "שָׁלוֹם ג'ורג' צה\"ל בֵּית־אָב ג׳"),
    "hi": ("कतबिाहैंड़", "किताब हैं बड़ा क\u200dि"),
    "th": ("สวัดี", "สวัสดี ดี"),
    "zh": ("你好世界", "你好 世界 好"),
}
BETWEEN = [" ", " ", " ", ", ", ". ", "? ", " — ", " [noise] ", " <unk> ", '" ', "،", "。"]


def ctc(symbols):
    return CtcVocabulary(dict(enumerate(symbols, start=1)), len(symbols) + 1, blank=0)


def whisper(never="", never_first=()):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces = tokenizers.ByteLevelBPETokenizer({x: n for n, x in enumerate(alphabet)}, [])
    return WhisperPieces(
        tokenizers.Tokenizer.from_str(pieces.to_str()),
        len(alphabet),
        list(map(alphabet.index, never)),
        never_first,
    )


def taught(coder, transcript, language="en", alphabet=LATIN):
    written = Written(TextRules(alphabet, language)(transcript), transcript, language)
    return coder.decode(coder.encode(coder.target(written)))


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_model_that_writes_its_targets_has_no_errors(language):
    alphabet, words = LANGUAGES[language]
    scored = normalizer_for({"language": language, "alphabet": alphabet, "format_version": 3}).apply
    capitals = "".join(set(alphabet.upper()) - set(alphabet)) + "İ" * (language == "tr")
    without_digits = [Characters(alphabet), ctc(f" '{alphabet}")]
    with_digits = [ctc(f" '-.,?%{string.digits}{alphabet}{capitals}"), whisper(":")]
    rng = np.random.default_rng(0)
    for coders, numbers in (
        (without_digits, []),
        (
            [ctc(f" '{string.digits}{alphabet}")],
            ["50", "５０", "٥٠", *["1,500"] * (language == "en")],
        ),
        (with_digits, ["50", "1.5", "-3", "7%", "10:30"]),
    ):
        for _ in range(150):
            chosen = rng.choice([*words.split(), *numbers], 5)
            transcript = "".join(word + rng.choice(BETWEEN) for word in chosen)
            for coder in coders:
                heard = taught(coder, transcript, language, alphabet)
                assert scored(heard) == scored(transcript), (transcript, heard)


@pytest.mark.parametrize(
    ("coder", "expected"),
    [
        (Characters(LATIN), "dr lee's well-known difference of years"),
        (ctc(f" '{LATIN.upper()}"), "dr lee's well known difference of years"),
        (ctc(f" '{LATIN}{string.digits}"), "dr lee's well known difference of 50 years"),
        (ctc(f" '.-{string.ascii_letters}"), "Dr. Lee's well-known difference of years."),
        (whisper(), "Dr. Lee’s well-known difference, of 50 years."),
    ],
)
def test_a_target_lacks_only_what_the_model_cannot_write(coder, expected):
    said = "{BREATH} Dr. Lee’s well-known difference, of(2) 50 years [noise]."
    assert taught(coder, said) == expected


@pytest.mark.parametrize("coder", [whisper(), ctc(f" '{string.ascii_letters}")])
def test_a_transcript_in_capitals_alone_teaches_no_capitals(coder):
    assert taught(coder, "IT'S BY THE SEA <sil>") == "it's by the sea"
    assert taught(coder, "HELLO laughs THERE") == "hello laughs there"
    assert taught(coder, "The BBC") == "The BBC"


@pytest.mark.parametrize(
    ("transcript", "expected"),
    [
        ("Meet at 10:30 (sharp).", "Meet at 10 30 sharp ."),
        ("NHKのニュース", "NHKのニュース"),
        ('"צה"ל"', "צה״ל"),
        ("DIE STRAßE", "die straße"),
        ("[noise], Yes (%HESITATION)", "Yes"),
        ("你好[噪音]世界", "你好 世界"),
    ],
)
def test_whisper_is_taught_nothing_that_it_may_not_write(transcript, expected):
    assert taught(whisper(never=':()"'), transcript) == expected


def test_whisper_is_not_taught_to_begin_with_a_space_alone():
    space = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()).index("Ġ")
    assert whisper().encode("你好")[0] == space
    assert space not in whisper(never_first=[space]).encode("你好")


def test_capitals_that_are_other_letters_stay_apart():
    """As in Buckwalter's spelling of Arabic."""
    vocabulary = ctc(" HShrsbyl")
    assert vocabulary.decode([3, 8, 9, 1, 6, 8, 9]) == "Syl syl"
