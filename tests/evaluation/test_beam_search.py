"""Against a search of every path."""

import collections
import itertools
import math
import tracemalloc

import numpy as np
import pytest
from scipy import special

import fl_jax
from fl_jax.cli.main import main
from fl_jax.evaluation.decoding.decoder import beam_search
from fl_jax.models.ctc_model import CtcTraining
from fl_jax.speech.decoding.beam_search import chosen_beam
from fl_jax.speech.vocabularies import CtcVocabulary

pytest.importorskip("flashlight")

PIECES = [" ", "A", "B", "CH"]
BLANK = len(PIECES)
UNIGRAMS = {
    "<unk>": -2.0,
    "<s>": -99,
    "</s>": -0.7,
    "a": -0.6,
    "ab": -0.9,
    "ch": -1.1,
    "bach": -0.8,
}
BIGRAMS = {("<s>", "ab"): -0.1, ("a", "ch"): -0.05, ("ab", "</s>"): -0.2}
BACK_OFF = -0.3


class Heard(CtcTraining):
    tokenizer = CtcVocabulary(dict(enumerate(PIECES)), BLANK + 1, BLANK)

    def logits(self, params, batch):
        return batch

    def real(self, batch):
        return np.ones(len(batch))


def arpa(path, case=str.lower, ending="\n", gap="\t", title=""):
    def word(text):
        return text if text.startswith("<") else case(text)

    lines = ["\\data\\", f"ngram 1={len(UNIGRAMS)}", f"ngram 2={len(BIGRAMS)}", "", "\\1-grams:"]
    lines += [f"{p}\t{word(x)}\t{BACK_OFF * (x != '</s>')}" for x, p in UNIGRAMS.items()]
    lines += ["", "\\2-grams:", *(f"{p}\t{word(a)} {word(b)}" for (a, b), p in BIGRAMS.items())]
    path.write_bytes(ending.join([title, *lines, "", "\\end\\", ""]).replace("\t", gap).encode())
    return path


def decoder(**options):
    on_device, on_host = beam_search(Heard(), chosen_beam(**options))
    return lambda logits: on_host(np.asarray(on_device(None, logits)))


def log10_of(words):
    total, known = 0, [word if word in UNIGRAMS else "<unk>" for word in words]
    for pair in itertools.pairwise(["<s>", *known, "</s>"]):
        total += BIGRAMS.get(pair, BACK_OFF + UNIGRAMS[pair[1]])
    return total - 1.5 * sum(len(word) for word in words if word not in UNIGRAMS)


def best_of_all_paths(logits, weight, bonus):
    scores, chances = special.softmax(logits, axis=1), collections.Counter()
    for path in itertools.product(range(BLANK + 1), repeat=len(logits)):
        tokens = tuple(token for token, _ in itertools.groupby(path) if token != BLANK)
        chances[tokens] += scores[range(len(path)), path].prod()

    def words(tokens):
        return "".join(PIECES[token] for token in tokens).lower().split()

    def total(tokens):
        language = weight * math.log(10) * log10_of(words(tokens)) + bonus * len(words(tokens))
        return math.log(chances[tokens]) + language

    return " ".join(words(max(chances, key=total)))


@pytest.mark.parametrize("style", [(), (str.upper, "\r\n", "  ", "\ufeffMy model")])
def test_a_wide_beam_finds_the_best_words(style, tmp_path):
    rng, lm = np.random.default_rng(0), arpa(tmp_path / "lm.arpa", *style)
    search, greedy, changed = (
        decoder(beam=2000, lm=lm, lm_weight=0.7, word_bonus=1.5),
        decoder(beam=1),
        0,
    )
    for _ in range(12):
        logits = rng.normal(0, 2, (5, BLANK + 1))
        assert search(logits) == best_of_all_paths(logits, 0.7, 1.5)
        changed += search(logits) != greedy(logits)
    assert changed > 3


def test_a_beam_of_one_is_greedy():
    rng, search = np.random.default_rng(0), decoder(beam=1)
    for frames in (0, 1, 40, 3000):
        logits = rng.normal(0, 1, (frames, BLANK + 1))
        assert search(logits) == Heard().transcript(logits.argmax(axis=1))


def test_a_search_in_stretches_finds_what_one_search_finds(tmp_path, monkeypatch):
    rng, search = np.random.default_rng(0), decoder(beam=200, lm=arpa(tmp_path / "lm.arpa"))
    said = rng.choice(["14304", "124", "21304", "104"], 12)
    logits = 4 * np.eye(BLANK + 1)[[int(x) for x in "04".join(said)]]
    logits += rng.normal(0, 1, logits.shape)
    whole = search(logits)
    monkeypatch.setattr("fl_jax.speech.decoding.beam_search._STRETCH", 7)
    monkeypatch.setattr("fl_jax.speech.decoding.beam_search._LOOK_AHEAD", 15)
    assert search(logits) == whole != decoder(beam=1)(logits)


def test_memory_does_not_grow_with_the_recording(tmp_path, monkeypatch):
    monkeypatch.setattr("fl_jax.speech.decoding.beam_search._STRETCH", 100)
    search, peaks = decoder(beam=8, lm=arpa(tmp_path / "lm.arpa")), []
    phrase = 5 * np.eye(BLANK + 1)[[1, 2, 4, 0]]
    for logits in (np.tile(phrase, (100, 1)), np.tile(phrase, (800, 1))):
        search(logits)  # Compiles, and fills the caches.
        tracemalloc.start()
        search(logits)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]


def test_a_word_that_the_model_lacks_is_written_if_it_is_clear(tmp_path):
    logits = 15 * np.eye(BLANK + 1)[[2, 2, 1, 1, 2, 2, 0, 1]]
    assert decoder(lm=arpa(tmp_path / "lm.arpa"))(logits) == "bab a"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: "one two\n", "has no line"),
        (lambda text: text.replace("-0.9\t", "much\t"), "line 11: this is no 1-gram"),
        (lambda text: text[:-8], "Cannot use the language model"),
    ],
)
def test_a_file_that_is_no_language_model_is_named(spoil, message, tmp_path):
    path = arpa(tmp_path / "lm.arpa")
    path.write_text(spoil(path.read_text()))
    with pytest.raises(ValueError, match=message):
        decoder(lm=path)


def test_a_private_run_says_that_its_epsilon_does_not_cover_the_language_model(
    finished, tmp_path, capsys
):
    run, summary = finished
    assert fl_jax.evaluate(run, beam=1)["word_errors"] == summary["test"]["word_errors"]
    assert main(["evaluate", str(run), "--beam", "2", "--lm", str(arpa(tmp_path / "lm.arpa"))]) == 0
    assert "does not cover the language model" in capsys.readouterr().err
    for wrong in (["--beam", "0"], ["--lm-weight", "1"], ["--lm", str(tmp_path / "absent")]):
        assert main(["evaluate", str(run), *wrong]) == 2
