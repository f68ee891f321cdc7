import collections
import dataclasses
import itertools

import numpy as np
import pytest

from fl_jax.data.corpus import load_corpus, read_report
from fl_jax.data_prep.audio import encoding
from fl_jax.data_prep.prepare import prepare
from fl_jax.data_prep.readers import synthetic
from fl_jax.data_prep.synthetic.synthesiser import Take, Voice, speak

VOICE = Voice(
    pitch_hz=100,
    formant_scale=1,
    word_seconds=0.35,
    breathiness=0.02,
    tilt_db_per_octave=0,
    peak=0.5,
    noise_db=-60,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("synthetic")
    prepare("synthetic", out, speakers=5)
    return out


def test_held_out_speakers_are_unseen_and_say_enough(folder):
    assert read_report(folder)["synthetic"] is True
    train, dev, test = (load_corpus(folder, name) for name in ("train", "dev", "test"))
    assert len(train.speakers) == 5
    assert len({*train.speakers, *dev.speakers, *test.speakers}) == 5 + 350 + 350
    for split in (dev, test):
        texts = [split.text(i).split() for i in range(len(split))]
        assert {len(words) for words in texts} == {1, 2, 3}
        assert 1500 < sum(map(len, texts)) < 2500
        assert len(set().union(*texts)) == 10


def test_utterances_are_short_but_long_enough_for_ctc(folder):
    split = load_corpus(folder, "dev")
    assert split.samples.max() <= 1.4 * 16000
    for i, samples in enumerate(split.samples):
        target = f" {split.text(i)} "
        repeats = sum(a == b for a, b in itertools.pairwise(target))
        feature_frames = (samples - 400) // 160 + 1
        assert feature_frames // 3 >= len(target) + repeats


def test_how_much_speakers_say_is_heavy_tailed():
    clips = synthetic.read(speakers=1500).splits["train"]
    counts = np.array(list(collections.Counter(clip.speaker for clip in clips).values()))
    assert np.median(counts) <= 2
    assert 2.7 < counts.mean() < 3.5
    assert 25 <= counts.max() <= 30


def test_only_the_seed_changes_the_held_out_splits(monkeypatch, tmp_path):
    def sample(threads, **options):
        monkeypatch.setattr(encoding, "_usable_cores", lambda: threads)
        splits = synthetic.read(**options).splits
        clips = [*splits["dev"][3:40], *splits["test"][-20:]]
        with encoding.encoder(clips, tmp_path, lambda *_: None) as encode:
            return [encoded.digest for encoded in encode(clips)]

    reference = sample(threads=1, speakers=1)
    assert sample(threads=4, speakers=40) == reference
    assert not set(sample(threads=1, speakers=1, seed=1)) & set(reference)


def vowel_of_two(**voice):
    take = Take(["two"], dataclasses.replace(VOICE, **voice))
    return speak([take], np.random.default_rng(0))[0][3000:5000]


@pytest.mark.parametrize("pitch_hz", [90, 150, 240])
def test_a_vowel_has_the_voices_pitch(pitch_hz):
    vowel = vowel_of_two(pitch_hz=pitch_hz)
    lags = np.arange(50, 220)
    period = lags[np.argmax([vowel[lag:] @ vowel[:-lag] for lag in lags])]
    assert 16000 / period == pytest.approx(pitch_hz, rel=0.15)


@pytest.mark.parametrize("scale", [0.85, 1.3])
def test_formants_follow_the_length_of_the_tract(scale):
    spectrum = np.abs(np.fft.rfft(vowel_of_two(formant_scale=scale) * np.hanning(2000), 16000))
    second_formant_hz = 600 + spectrum[600:1600].argmax()
    assert second_formant_hz == pytest.approx(900 * scale, abs=80)


def coarse_spectrogram(audio):
    """Log energy in 8 stretches of time and 12 bands, less each band's mean."""
    frames = np.lib.stride_tricks.sliding_window_view(audio, 400)[::160] * np.hanning(400)
    edges = np.geomspace(4, 200, 13).astype(int)[:-1]
    bands = np.log(np.add.reduceat(np.abs(np.fft.rfft(frames)) ** 2, edges, axis=1))
    return np.concatenate([part.mean(0) - bands.mean(0) for part in np.array_split(bands, 8)])


def test_words_can_be_told_apart_across_speakers(folder):
    def single_words(name):
        split = load_corpus(folder, name)
        chosen = [i for i in range(len(split)) if " " not in split.text(i)]
        features = np.array([coarse_spectrogram(audio) for audio in split.audio(chosen)])
        return features, np.array([split.text(i) for i in chosen])

    (known, known_words), (unseen, words) = single_words("dev"), single_words("test")
    nearest = np.linalg.norm(unseen[:, None] - known, axis=-1).argmin(axis=1)
    assert np.mean(known_words[nearest] == words) > 0.95
