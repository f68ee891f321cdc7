import collections

import pytest
from scipy import stats

from fl_jax.data.partition import at_most, set_aside
from fl_jax.data.utterances import Utterances


def test_a_cap_keeps_random_utterances_of_each_speaker_whoever_else_is_there(corpus):
    def kept(utterances, seed=0):
        capped = at_most(utterances, 2, seed)
        return {(capped.speakers[s], capped.place(i)) for i, s in enumerate(capped.speaker_index)}

    everyone = Utterances.open(corpus, ["train"])
    before = collections.Counter(everyone.speakers[s] for s in everyone.speaker_index)
    after = collections.Counter(speaker for speaker, _ in kept(everyone))
    assert after == {speaker: min(count, 2) for speaker, count in before.items()}
    assert kept(everyone, seed=1) != kept(everyone)
    others = {pair for pair in kept(everyone) if pair[0] != everyone.speakers[0]}
    assert kept(everyone.subset(everyone.speaker_index > 0)) == others


@pytest.mark.parametrize("share", [0.001, 0.15, 0.4])
def test_no_speakers_part_depends_on_a_client(corpus, share):
    everyone = Utterances.open(corpus, ["train"])
    aside, clients = set_aside(everyone, share, "public", seed=0)
    assert 1 <= len(aside.speakers) <= stats.binom(40, share).ppf(0.999) + 1
    for gone in clients.speakers:
        others = everyone.subset(everyone.speaker_index != everyone.speakers.index(gone))
        assert set_aside(others, share, "public", seed=0)[0].speakers == aside.speakers
