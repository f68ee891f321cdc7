import collections

from fl_jax.data.partition import at_most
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
