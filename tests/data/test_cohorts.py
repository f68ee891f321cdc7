import collections

import numpy as np
import pytest

import fl_jax
from fl_jax.data import partition
from fl_jax.data.cohorts import SpeechCohorts, WaveCounts
from fl_jax.data.corpus import Split
from fl_jax.data.planner import Planner
from fl_jax.data.shapes import ShapeLadder
from fl_jax.data.utterances import Utterances
from fl_jax.errors import UsageError
from fl_jax.federated.cohorts.schedule import LocalSchedule
from fl_jax.speech.batch import SEPARATOR
from fl_jax.speech.log_mel import log_mel
from tests.data.waves import batches_by_client, steps_of
from tests.models.clips import TOKENIZER, make_model


def make_cohorts(corpus, schedule, cache_bytes=0, more_clients=(), width=1, **settings):
    utterances = Utterances.open(corpus, ["train"])
    utterances.cache_room = cache_bytes
    clients = [*partition.by_speaker(utterances), *more_clients]
    planner = Planner(utterances, clients, schedule, 0, **settings)
    ladder = ShapeLadder(make_model(width=64), planner, rungs=11)
    return SpeechCohorts(
        planner,
        ladder,
        lambda shape: width,
        devices=2,
        clients_per_device=4,
        one_by_one=False,
        may_share=False,
    )


def unpacked(waves):
    """Each client's (text, features), read back from the arrays."""
    found = collections.defaultdict(list)
    for client, batches in batches_by_client(waves).items():
        for features, frames, _, labels in (row for b in batches for row in zip(*b, strict=True)):
            start, texts = 0, np.split(labels, np.flatnonzero(labels == SEPARATOR))
            for count, part in zip(frames[frames > 0], texts, strict=False):
                text = TOKENIZER.decode(part[part > 0])
                found[client].append((text, features[start : start + count].tobytes()))
                start += 3 * (-(-count // 3) + 1)
    return found


@pytest.mark.parametrize(
    ("size", "in_seconds", "width"), [(1, False, 1), (3, False, 3), (2.5, True, 1)]
)
def test_waves_hold_each_clients_own_utterances_and_nothing_else(corpus, size, in_seconds, width):
    cohorts = make_cohorts(
        corpus, LocalSchedule(size, epochs=3), width=width, in_seconds=in_seconds
    )
    counts, split = WaveCounts(), fl_jax.load_corpus(corpus, "train")
    waves = list(cohorts.waves(range(40), 0, counts))
    found = unpacked(waves)
    for client, speaker in enumerate(split.speakers):
        own = [split[i] for i in np.flatnonzero(split.speaker_index == client)]
        assert {u.speaker for u in own} == {speaker}
        expected = [(u.text, log_mel(u.audio).astype("float16").tobytes()) for u in own]
        assert sorted(found[client]) == sorted(expected * 3)
    computed = sum(batch.features.size // 80 for wave in waves for *_, batch in steps_of(wave))
    assert (counts.computed_frames, counts.left_out) == (computed, 0)


def test_only_the_cohorts_audio_is_read_and_only_once(corpus, monkeypatch):
    read, audio = [], Split.audio
    monkeypatch.setattr(Split, "audio", lambda self, i: read.extend(i) or audio(self, i))
    cohorts = make_cohorts(corpus, LocalSchedule(2, epochs=2), cache_bytes=2**26)
    for round_number in range(2):
        list(cohorts.waves([3, 7], round_number, WaveCounts()))
    owners = fl_jax.load_corpus(corpus, "train").speaker_index
    assert sorted(read) == list(np.flatnonzero(np.isin(owners, [3, 7])))


def test_limits_leave_long_utterances_out_of_training(corpus):
    split, counts = fl_jax.load_corpus(corpus, "train"), WaveCounts()
    cohorts = make_cohorts(corpus, LocalSchedule(2, epochs=1), max_seconds=0.8, max_tokens=9)
    found = unpacked(cohorts.waves(range(40), 0, counts))
    short, few_tokens = split.samples <= 12_800, split.text_lengths <= 7
    assert sum(map(len, found.values())) == (short & few_tokens).sum()
    assert counts.left_out == (short & ~few_tokens).sum() > 0
    with pytest.raises(UsageError, match=r"limits\.seconds"):
        make_cohorts(corpus, LocalSchedule(2, epochs=1), max_seconds=0.01)


def test_weights_follow_the_amount_of_speech_up_to_the_cap(corpus):
    counts = np.bincount(fl_jax.load_corpus(corpus, "train").speaker_index)
    cohorts = make_cohorts(corpus, LocalSchedule(2, steps=1), weight_cap=4)
    for wave in cohorts.waves(range(40), 0, WaveCounts()):
        ids, weights = (x[wave.segments.stop > 0] for x in wave.segments.clients)
        assert np.array_equal(weights, np.minimum(counts[ids] / 4, 1))


def test_a_speaker_of_many_hours_sets_nobody_elses_padding_or_memory(corpus):
    talkative = np.tile(np.arange(len(fl_jax.load_corpus(corpus, "train"))), 10)
    cohorts = make_cohorts(corpus, LocalSchedule(2, epochs=1), more_clients=[talkative])
    waves = list(cohorts.waves(range(41), 0, WaveCounts()))
    assert max(wave.buffers.features.nbytes for wave in waves) < 2 * 9 * 2**20
    assert len(unpacked(waves)[40]) == len(talkative)
