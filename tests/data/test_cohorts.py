import collections

import jax
import numpy as np
import pytest
from scipy import stats

import fl_jax
from fl_jax.data import partition
from fl_jax.data.corpus import Split
from fl_jax.data.utterances import Utterances
from fl_jax.data.waves.batcher import Batcher
from fl_jax.data.waves.cohorts import SpeechCohorts, WaveCounts
from fl_jax.data.waves.jobs import Chunking
from fl_jax.data.waves.shapes import ShapeLadder
from fl_jax.errors import UsageError
from fl_jax.execution.placement import Placement
from fl_jax.federated.cohorts.schedule import LocalSchedule
from fl_jax.ragged import Groups
from fl_jax.speech.batch import SEPARATOR
from fl_jax.speech.features.log_mel import log_mel
from tests.data.waves import batches_by_client, steps_of
from tests.models.clips import TOKENIZER, make_model


def make_cohorts(corpus, schedule, cache_bytes=0, more=(), width=1, options=(), **settings):
    """`more` holds the utterances of one more client."""
    utterances = Utterances.open(corpus, ["train"])
    utterances.cache_room = cache_bytes
    own = partition.by_speaker(utterances)
    firsts, counts = np.append(own.firsts, len(own.members)), np.append(own.counts, len(more))
    clients = Groups(np.append(own.members, more).astype(int), firsts, counts)
    batcher = Batcher(utterances, clients, schedule, 0, **settings)
    return SpeechCohorts(
        batcher,
        ShapeLadder(make_model(width=64), batcher, rungs=11),
        Chunking(lambda shape: width, sentence_width=width, lanes=lambda shape: 2),
        devices=2,
        clients_per_device=4,
        **dict(options),
    )


@pytest.fixture(scope="module")
def sentences(make_corpus):
    rng = np.random.default_rng(0)
    texts = (" ".join(rng.choice(["yes", "no", "up"], 2)) for _ in range(99))
    rows = [("train", f"{n % 9}", next(texts), rng.uniform(0.7, 1 + n % 9)) for n in range(40)]
    return make_corpus(rows)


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
    ("speech", "size", "in_seconds", "width", "room"),
    [
        ("corpus", 1, False, 1, None),
        ("corpus", 3, False, 3, 2**30),
        ("corpus", 2.5, True, 1, None),
        ("sentences", 4, False, 1, 1000),
        ("sentences", 4, False, 3, None),
        ("sentences", 11, True, 1, 2**30),
        ("sentences", 11, True, 4, 1000),
    ],
)
def test_waves_hold_each_clients_own_utterances_and_nothing_else(
    request, speech, size, in_seconds, width, room
):
    """Given `room`, the devices lay the features out, and keep them if they fit in it."""
    corpus, schedule = request.getfixturevalue(speech), LocalSchedule(size, epochs=3)
    options = {"pooled_on": Placement.on_first(2), "room_on_device": room} if room else {}
    cohorts = make_cohorts(corpus, schedule, width=width, options=options, in_seconds=in_seconds)
    assert bool(cohorts.bytes_on_device) == (room == 2**30)
    counts, split = WaveCounts(), fl_jax.load_corpus(corpus, "train")
    list(cohorts.waves([0], 0, WaveCounts()))
    waves = jax.device_get(list(cohorts.waves(range(len(split.speakers)), 0, counts)))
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


def test_a_usable_utterance_is_found_however_seldom_it_is_drawn(make_corpus, monkeypatch):
    """The sample gives up after four clients here, so that a small corpus shows it."""
    monkeypatch.setattr("fl_jax.data.waves.cohorts._LEAST_SAMPLED_CLIENTS", 4)
    monkeypatch.setattr("fl_jax.data.waves.cohorts._LEAST_SAMPLED_STEPS", 4)
    corpus = make_corpus([("train", "ann", "yes no up", 1.0)] * 39 + [("train", "ann", "no", 1.0)])
    schedule = LocalSchedule(1, steps=1)
    cohorts, counts = make_cohorts(corpus, schedule, max_tokens=5), WaveCounts()
    for round_number in range(200):
        list(cohorts.plans([0], round_number, counts))
    assert 0 < counts.utterances < counts.left_out
    with pytest.raises(UsageError, match="No training utterance is usable"):
        make_cohorts(corpus, schedule, max_tokens=1)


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
    cohorts = make_cohorts(corpus, LocalSchedule(2, epochs=1), more=talkative)
    waves = list(cohorts.waves(range(41), 0, WaveCounts()))
    assert max(wave.buffers.features.nbytes for wave in waves) < 2 * 9 * 2**20
    assert len(unpacked(waves)[40]) == len(talkative)


def test_devices_that_keep_the_speech_are_sent_none_again(corpus, monkeypatch):
    options = {"pooled_on": Placement.on_first(2), "room_on_device": 2**30}
    cohorts = make_cohorts(corpus, LocalSchedule(2, steps=2), options=options)
    for round_number in range(2):
        list(cohorts.waves([0], round_number, WaveCounts()))
    monkeypatch.delattr(Split, "audio")
    monkeypatch.delattr(jax, "device_put")
    assert len(unpacked(cohorts.waves(range(40), 1, WaveCounts()))) == 40


def test_a_few_steps_of_a_large_client_reach_all_its_utterances_alike(corpus):
    everything = np.tile(np.arange(100), 5)
    batcher = make_cohorts(corpus, LocalSchedule(2, steps=1), more=everything).batcher
    drawn = np.concatenate(
        [batcher.batches(np.array([3, 40]), n).examples[-2:] for n in range(600)]
    )
    assert stats.chisquare(np.bincount(drawn, minlength=100)).pvalue > 0.001
