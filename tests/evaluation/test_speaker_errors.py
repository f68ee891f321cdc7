import numpy as np
import pytest

from fl_jax.evaluation.transcripts import Transcripts
from fl_jax.speech.scores.speaker_errors import SpeakerErrors, paired


def speakers(errors, words):
    return SpeakerErrors(
        [str(k) for k in range(len(words))], np.array(errors), np.array(words), "standard"
    )


def test_the_interval_resamples_speakers_not_words():
    """100 speakers get all of 50 words wrong, and 400 none: the standard error is √(0.16/500)."""
    found = speakers(np.repeat([50, 0], [100, 400]), np.full(500, 50))
    assert found.interval() == pytest.approx((20 - 3.5, 20 + 3.5), abs=0.4)
    assert speakers([1], [2]).interval() is None


@pytest.mark.parametrize("count", [20, 100])
def test_the_interval_covers_a_known_difference_95_times_in_100(count):
    """Speakers differ in size, in difficulty, and in what the second model costs them."""
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        words, rates = 5 + rng.geometric(1 / 40, count), rng.uniform(0.1, 0.5, count)
        costs = rng.uniform(-0.07, 0.13, count)
        first, second = (speakers(rng.binomial(words, x), words) for x in (rates, rates + costs))
        low, high = paired(first, second)["interval"]
        covered.append(low <= 3 <= high)
    assert np.mean(covered) == pytest.approx(0.95, abs=0.03)


def test_equal_models_gain_nothing_in_the_worst_tenth():
    """Held to the first's worst speakers, the second would seem some 35 points better."""
    rng, words = np.random.default_rng(0), np.full(500, 5)
    first, second = (speakers(rng.binomial(words, 0.3), words) for _ in range(2))
    low, high = paired(first, second, worst_decile=True)["interval"]
    assert -10 < low <= 0 <= high < 10


def test_the_worst_tenth_goes_by_rate_and_is_rounded_up():
    assert speakers([9, 3, 1, *[0] * 8], [100, 4, 1, *[5] * 8]).worst_decile_wer() == 80


def test_different_speech_is_not_paired():
    with pytest.raises(ValueError, match="different speech"):
        paired(speakers([1, 1], [2, 3]), speakers([1, 1], [3, 2]))


def test_speakers_with_equal_speech_stay_in_one_group():
    seconds = dict(zip("abcdefgh", [1, 1, 1, 1, 0.1 + 0.2 + 2.7, 3, 9, 20], strict=True))
    rows = [{"speaker": name, "seconds": own, "facts": {}} for name, own in seconds.items()]
    assert Transcripts(rows).groups("Speech") == {
        "up to 1 s": [*"abcd"],
        "1 to 3 s": [*"ef"],
        "over 3 s": [*"gh"],
    }
