import json
import shutil
import string
from pathlib import Path

import numpy as np
import pytest

import fl_jax
from fl_jax.speech.scores.error_rates import error_rates
from fl_jax.speech.scores.normalizers import normalizer_for

LATIN, HEBREW = string.ascii_lowercase, "אבגדהוזחטיךכלםמןנסעףפץצקרשת"


def normalizer(language, alphabet=LATIN, kind="standard", **more):
    report = {"language": language, "alphabet": alphabet, "format_version": 3}
    return normalizer_for(report | more, kind).apply


@pytest.mark.parametrize(
    ("language", "alphabet", "one", "other"),
    [
        ("en", LATIN, "A well-known road.", "a well known road"),
        ("en", LATIN, "'It’s $1,500,' she said—[cough] U.S.A.!", "it's $ 1500 she said usa"),
        ("English", LATIN, "the café, do n't", "THE CAFE DON'T"),
        ("en", LATIN, "pages 5-10, at 15%", "pages ５ 10 at 15 %"),
        ("it", LATIN, "L' uomo disse: ‘d’accordo’.", "l'uomo disse d'accordo"),
        ("tr", LATIN + "ı", "ILIK İnce", "ılık ince"),
        ("he", HEBREW, "ג'ורג' צה\"ל", "ג׳ורג׳ צה״ל"),
        ("en", LATIN, "the(2) sea", "the sea"),
        ("ar", "كتبا", "كَتَبَ كـتـاب", "كتب كتاب"),
        ("he", HEBREW, "שָׁלוֹם", "שלום"),
        ("zh", "你好世界", "你好，世界。", "你好世界"),
        ("ja", "かとが", "か・と、か\u3099", "かと が"),
        ("th", "สวัดี", "สวัสดี, ดี!", "สวัสดีดี"),
    ],
)
def test_punctuation_case_and_spacing_are_no_errors(language, alphabet, one, other):
    rules = normalizer(language, alphabet)
    assert rules(one) == rules(other) != ""


@pytest.mark.parametrize(
    ("language", "alphabet", "one", "other"),
    [
        *(
            ("en", LATIN, "pay 15", f"pay {other}")
            for other in (
                "50",
                "",
                "1.5",
                "1 5",
                "-15",
                "(-15)",
                ".15",
                "$15",
                "15%",
                "15th",
                "15½",
            )
        ),
        ("en", LATIN, "it's", "its"),
        ("en", LATIN, "-$5", "$5"),
        ("en", LATIN, "see [15]", "see [50]"),
        ("it", LATIN, "un po' di", "un po di"),
        ("af", LATIN, "dit is 'n boek", "dit is n boek"),
        ("he", HEBREW, "ג׳ורג׳", "ג׳ורג"),
        ("ca", LATIN, "col·legi", "collegi"),
        ("moh", LATIN + ":", "wa:", "wa"),
        ("hi", "कतबिा", "किताब", "कतब"),
        ("de", LATIN + "äß", "Maße", "Masse"),
        ("zh", "你好", "你好", "你好 hello"),
    ],
)
def test_numbers_and_spelling_are_errors(language, alphabet, one, other):
    rules = normalizer(language, alphabet)
    assert rules(one) != rules(other)


@pytest.mark.parametrize("language", ["en", "it", "he", "zh"])
def test_no_digit_is_ever_lost_and_only_spaces_part_the_words(language):
    rules, rng = normalizer(language), np.random.default_rng(0)
    for _ in range(300):
        text = "".join(rng.choice(list("0123 ab.,'’-:$%()/·好ג\u200c\n"), 12))
        assert list(filter(str.isdigit, rules(text))) == list(filter(str.isdigit, text)), text
        assert rules(text) == " ".join(rules(text).split())


def test_in_a_script_without_spaces_each_character_counts_once():
    rules = normalizer("zh", "你好世界是")
    errors = error_rates([rules("你好，世界。")], [rules("你好是界")])
    assert (errors["words"], errors["characters"], errors["wer"], errors["cer"]) == (4, 4, 25, 25)


def test_whispers_normalizers_are_transformers():
    theirs = pytest.importorskip("transformers.models.whisper.english_normalizer")
    english, basic = theirs.EnglishTextNormalizer({"colour": "color"}), theirs.BasicTextNormalizer()
    for text in ["Mr. Smith's twenty-one colour TVs, um, won't cost $5.50!", "one hundred & TEN"]:
        assert normalizer("eng", kind="whisper")(text) == english(text).strip()
        assert normalizer("fr", kind="whisper")(text) == basic(text).strip()


def test_an_older_corpus_is_not_blamed_for_what_it_has_lost():
    lossy = normalizer("en", format_version=2, dropped_characters={"5": 1})
    assert lossy("Pay 15, Zoë-Ann 好") == lossy("pay zoe-ann hao") == "pay zoe ann hao"
    whole = normalizer("en", kind="whisper", format_version=2, dropped_characters={".": 9})
    assert whole("Pay 15.") == whole("pay fifteen") != whole("Pay 50.")


def test_a_corpus_keeps_each_transcript_as_it_came(make_corpus):
    (utterance,) = fl_jax.load_corpus(make_corpus([("test", "a", "Pay 15, Zoë!", 0.1)]), "test")
    assert (utterance.transcript, utterance.text) == ("Pay 15, Zoë!", "pay zoe")


def test_a_released_runs_scores_stay_apart_until_it_is_scored_again(tmp_path, monkeypatch):
    stored = Path(__file__).parents[1] / "released" / "stored" / "ad02207"
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "stored"))
    shutil.copytree("finished", "again")
    kept = Path("finished/hypotheses/test.jsonl").read_bytes()
    assert fl_jax.evaluate("finished")["normalizer"] == "standard-2-stored"
    assert Path("finished/hypotheses/test.jsonl").read_bytes() == kept

    fl_jax.run("again/config.yaml")
    assert (
        json.loads(Path("again/summary.json").read_text())["test"]["normalizer"]
        == "standard-2-stored"
    )
    page = fl_jax.report(["finished", "again"], "page").read_text()
    assert "training normalizer" in page
    assert "standard-2-stored normalizer" in page
    assert "Against" not in page
