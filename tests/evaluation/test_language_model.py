"""Against a sum over every sequence of units, in a bigram model that is written out here."""

import base64
import gzip
import itertools
import math
import string
import zlib

import numpy as np
import pytest

from fl_jax.errors import UsageError

TextScorer = pytest.importorskip("fl_jax.speech.decoding.language_model").TextScorer

LATIN = [" ", *string.ascii_lowercase]
# What KenLM's `build_binary trie` makes of the bigrams of "ab" and "Ab", compressed.
BINARY = """
eNrLzU0sUMjJVcgoKSmw0tfPzkhNTMtMzUnRS87P1U/OT0lVSMsvyk0sUShLLSrOzM9TMOViQIAGeyCxnxFI/AcCkAgjVIYJ
TB6wZ4KKgTArVI4TyQQWKF1Qp7jXsq2U4cfF4H+bWvclceV8/1hb/CDbeF7TqeaUgGKEjgUHQRYjuWE/AwrAym9gRpNnQ1WE
4iZkIKl/98fJUwu/u/8InhxflFFYf2i+1OfCx0ufi988d3z+n5WFtW9+r/zOiKzFpjQv247BptiOITGJwUYfSDsmMQAASlJO
TA==
"""


def bigrams(path, units):
    """Every pair has a seeded log₁₀ probability, and <unk> has next to none."""
    rng = np.random.default_rng(0)
    pairs = itertools.product(["<s>", *units], [*units, "</s>"])
    chances = {pair: round(rng.uniform(-1.5, -0.1), 3) for pair in pairs}
    lines = ["\\data\\", f"ngram 1={len(units) + 3}", f"ngram 2={len(chances)}", "\\1-grams:"]
    lines += ["-20 <unk>", *(f"-1 {x}" for x in ["<s>", "</s>", *units]), "\\2-grams:"]
    lines += [f"{p} {a} {b}" for (a, b), p in chances.items()]
    path.write_text("\n".join([*lines, "\\end\\", ""]), encoding="utf-8")
    return chances


def scored(path, pieces, written, weight=1.0, bonus=0.0):
    scorer = TextScorer(path, pieces, weight, bonus)
    state, total = scorer.start(False), 0.0
    for piece in written:
        state, score = scorer.score(state, pieces.index(piece))
        total += score
    return total + scorer.finish(state)[1]


def joined(mark="\0"):
    return lambda units: "".join(units).replace(mark, " ")


@pytest.mark.parametrize(
    ("units", "join", "pieces", "written"),
    [
        *((f"a b {x}", joined(x), LATIN, "ab  a ") for x in ("|", "<space>", "_", "▁", "#")),
        ("A B |", lambda x: joined("|")(x).lower(), [" ab", "a", " "], [" ab", " ", "a"]),
        ("▁a ▁ab b a ▁", joined("▁"), LATIN, "ab a"),
        ("Ġa Ġab b a", joined("Ġ"), LATIN, "ab a"),
        ("a@@ ab b a", lambda x: " ".join(x).replace("@@ ", ""), LATIN, "ab a"),
        ("a ab</w> b</w> a</w>", lambda x: joined("</w>")(x) * x[-1].endswith(">"), LATIN, "ab a"),
        ("a ab ##b ##a", lambda x: " ".join(["", *x]).replace(" ##", ""), LATIN, "ab a "),
        ("Green green Hill HILL", lambda x: " ".join(x).lower(), LATIN, "green hill green"),
        ("Syl syl", " ".join, [*LATIN, "S"], "Syl syl"),
        ("SYL LYS", lambda x: " ".join(x).replace("SYL", "Syl"), [*LATIN, "S"], "Syl Syl"),
        ("ILIK İKİ", lambda x: "ılık" * (x == ("ILIK",)), list("ıilk"), "ılık"),
        ("我 在 家", joined(), list("我在家"), "我在家"),
        ("我 在 家 在家 我在 ok", joined(), list("我在家ok"), "我在家ok我"),
        ("กิน น้ำ กินน้ำ", joined(), list("กิน้ำ"), "กินน้ำกิน"),
    ],
)
def test_a_text_has_the_probability_of_all_its_readings(units, join, pieces, written, tmp_path):
    units, text = units.split(), " ".join("".join(written).split())
    chances = bigrams(tmp_path / "lm.arpa", units)
    every = (x for n in range(1, 7) for x in itertools.product(units, repeat=n))
    readings = [x for x in every if join(x).removeprefix(" ").removesuffix(" ") == text]
    each = [sum(map(chances.get, itertools.pairwise(["<s>", *x, "</s>"]))) for x in readings]
    expected = math.log(sum(10**x for x in each))
    assert scored(tmp_path / "lm.arpa", pieces, written) == pytest.approx(expected, abs=1e-4)


def test_letters_alone_leave_spaces_to_the_recogniser(tmp_path):
    chances = bigrams(tmp_path / "lm.arpa", "ab")
    expected = math.log(10) * (chances["<s>", "a"] + chances["a", "b"] + chances["b", "</s>"])
    for text in ("ab", "a b"):
        assert scored(tmp_path / "lm.arpa", LATIN, text, bonus=1) == pytest.approx(expected)


@pytest.mark.parametrize("units", ["ab 我在家", "a b |", "▁ab b", "a@@ b", "ab ##b"])
def test_any_text_can_be_written_and_its_words_are_counted(units, tmp_path):
    bigrams(tmp_path / "lm.arpa", units.split())
    text = f" ax我在b {'z' * 120}  我"
    assert scored(tmp_path / "lm.arpa", [*LATIN, *"我在家"], text, weight=0, bonus=1) == 6


@pytest.mark.parametrize(
    ("units", "what"),
    [
        ("B L UW K EH T AH |", "phonemes"),
        ("b l u k ɛ t ə", "phonemes"),
        (" ".join([*string.ascii_lowercase, "aI", "tS", "eI", "dZ"]), "phonemes"),
        ("7 12 301", "numbers"),
        ("синий чайник", "mostly in characters"),
    ],
)
def test_other_units_are_refused_by_name(units, what, tmp_path):
    bigrams(tmp_path / "lm.arpa", units.split())
    with pytest.raises(UsageError, match=rf"lm\.arpa: its units \(.*\) are {what}"):
        TextScorer(tmp_path / "lm.arpa", LATIN, 1, 1)


def test_a_gzipped_model_of_too_high_an_order_is_read_up_to_the_sixth(tmp_path):
    lines = ["\\data\\", "ngram 1=4", *(f"ngram {n}=1" for n in range(2, 9)), "\\1-grams:"]
    lines += [f"-1 {x}" for x in ("<unk>", "<s>", "</s>", "a")]
    for n in range(2, 9):
        lines += [f"\\{n}-grams:", f"-{n} {'a ' * n}{'-1' * (n == 6)}"]
    (tmp_path / "lm.gz").write_bytes(gzip.compress("\n".join([*lines, "\\end\\", ""]).encode()))
    expected = -math.log(10) * (1 + 2 + 3 + 4 + 5 + 6 + 6 + 1)
    assert scored(tmp_path / "lm.gz", LATIN, "a" * 7) == pytest.approx(expected)


def test_a_binary_file_scores_as_its_arpa_file_or_is_named(tmp_path):
    arpa, binary = tmp_path / "lm.arpa", tmp_path / "lm.bin"
    bigrams(arpa, ["ab", "Ab"])
    binary.write_bytes(content := zlib.decompress(base64.b64decode(BINARY)))
    assert scored(binary, LATIN, "ab ab c") == pytest.approx(scored(arpa, LATIN, "ab ab c"))
    for length in (20, 150, len(content) - 20):
        binary.write_bytes(content[:length])
        with pytest.raises(UsageError, match=r"lm\.bin is a binary KenLM file that is cut short"):
            TextScorer(binary, LATIN, 1, 1)
