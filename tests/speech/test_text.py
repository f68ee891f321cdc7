import numpy as np
import pytest

from fl_jax.data_prep.text import ALPHABETS
from fl_jax.speech.ctc import collapse
from fl_jax.speech.error_rates import Errors
from fl_jax.speech.tokenizer import Characters

ENGLISH = Characters(ALPHABETS["en"])


def test_english_has_29_characters_and_the_blank():
    targets = ENGLISH.encode(f"it's well-known {ALPHABETS['en']}")
    assert (ENGLISH.size, set(targets)) == (30, set(range(1, 30)))
    assert targets[0] == targets[-1] == ENGLISH.encode("a b")[2]
    assert ENGLISH.decode(targets) == f"it's well-known {ALPHABETS['en']}"


def test_a_letter_outside_the_alphabet_is_refused():
    with pytest.raises(ValueError, match="'é'"):
        ENGLISH.encode("café")


def test_greedy_decoding_merges_repeats_before_it_drops_blanks():
    assert collapse(np.array([0, 5, 5, 0, 5, 6, 6, 0, 0])) == [5, 5, 6]


def test_wer_is_over_words_not_utterances():
    assert Errors.count(["a b c d", "e"], ["a b c d", "x"]).wer == 20


def test_an_empty_reference_counts_insertions_and_an_empty_hypothesis_deletions():
    errors = Errors.count(["ab cd", "", "ef gh"], ["ab cd", "x", ""])
    assert (errors.wer, errors.cer) == (75, 60)
    assert Errors.count([""], [""]).wer == 0
