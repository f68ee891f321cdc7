import numpy as np
import pytest

from fl_jax.data_prep.transcripts.alphabets import ALPHABETS
from fl_jax.speech.ctc import collapse
from fl_jax.speech.scores.error_rates import error_rates
from fl_jax.speech.tokenizer import Characters, Subwords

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
    assert collapse(np.array([0, 5, 5, 0, 5, 6, 6, 0, 0]), blank=0) == [5, 5, 6]


def test_wer_is_over_words_not_utterances():
    assert error_rates(["a b c d", "e"], ["a b c d", "x"])["wer"] == 20


def test_an_empty_reference_counts_insertions_and_an_empty_hypothesis_deletions():
    errors = error_rates(["ab cd", "", "ef gh"], ["ab cd", "x", ""])
    assert (errors["wer"], errors["cer"]) == (75, 60)
    assert error_rates([""], [""])["wer"] == 0


SENTENCES = ["the cat sat on the mat", "the dog sat on the cat"]


def test_subwords_keep_clear_of_the_blank_and_within_the_head():
    subwords = Subwords.train(ALPHABETS["de"], SENTENCES, pieces=40)
    text = f"the cat's {ALPHABETS['de']} well-fed"
    targets = subwords.encode(text)
    assert subwords.size == 41
    assert 0 < targets.min() <= targets.max() < 41
    assert len(targets) <= len(text) + 2
    assert subwords.decode([0, 1, *targets, 0]) == text


def test_too_many_pieces_for_the_text_names_the_most_that_work():
    with pytest.raises(ValueError, match=r"the most is \d+") as refusal:
        Subwords.train(ALPHABETS["en"], SENTENCES, pieces=5000)
    most = int(str(refusal.value).split()[-1])
    assert Subwords.train(ALPHABETS["en"], SENTENCES, most).size == most + 1
    with pytest.raises(ValueError, match="too many"):
        Subwords.train(ALPHABETS["en"], SENTENCES, most + 1)


def test_too_few_pieces_or_a_model_of_other_letters_is_refused():
    with pytest.raises(ValueError, match="the least is 30"):
        Subwords.train(ALPHABETS["en"], SENTENCES, pieces=29)
    with pytest.raises(ValueError, match="ßäöü"):
        Subwords(ALPHABETS["de"], Subwords.train(ALPHABETS["en"], SENTENCES, 30).model)
