"""Whisper's safeguards: against loops, against silence, and in cutting long audio."""

import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal

from fl_jax.models.pretrained.layers import Context
from fl_jax.models.pretrained.whisper.generation import Sound, greedy, kind_of_sound
from fl_jax.models.pretrained.whisper.rules import Rules
from fl_jax.speech.features.whisper_mel import WhisperMel

END, START, NO_SPEECH, PLAIN = 12, 13, 14, 15
RULES = Rules.of(
    {
        "decoder_start_token_id": START,
        "eos_token_id": END,
        "no_timestamps_token_id": PLAIN,
        "suppress_tokens": [START, NO_SPEECH, PLAIN],
        "max_target_positions": 70,
    }
)


def decoded(tables, is_steady=False, rules=RULES):
    """By a network whose logits are a row of each clip's own table, chosen by the latest token."""
    memory = np.zeros((1, len(tables), 1, 1))
    block = SimpleNamespace(
        encoder_attn=SimpleNamespace(memory=lambda audio: (memory, memory)),
        step=lambda x, position, past, *_: (x, past),
    )
    network = SimpleNamespace(
        decoder=SimpleNamespace(layers=[block], embed=lambda tokens, *_: tokens),
        logits=lambda latest: jnp.asarray(tables, "float32")[np.arange(len(tables)), latest],
    )
    context = Context(None, jnp.ones((len(tables), 1), bool))
    tokens = jax.jit(lambda: greedy(network, rules, jnp.zeros(1), context, np.array([is_steady])))()
    return [[token for token in row if token != END] for row in tokens.tolist()]


def plain_loop(table):
    tokens, barred, loops = [], None, 0
    while len(tokens) < 68 and loops < 3:
        allowed = [token for token in range(END + 1) if token != barred]
        best, barred = max(allowed, key=table[[PLAIN, *tokens][-1]].__getitem__), None
        if best == END:
            break
        tokens.append(best)
        for period in range(1, 18):
            tail = tokens[-(span := max(4 * period, 24)) :]
            if len(tail) == span and tail[period:] == tail[:-period]:
                tokens, barred, loops = tokens[: period - span], tail[0], loops + 1
                break
    return tokens, loops


def test_each_row_leaves_its_loops_as_it_would_alone():
    tables = np.random.default_rng(0).normal(size=(40, 16, 16))
    tables[:, START, NO_SPEECH] = -9
    expected, loops = zip(*map(plain_loop, tables), strict=True)
    assert decoded(tables) == list(expected)
    assert set(loops) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("doubt", "sureness", "is_steady", "expected"),
    [
        (0.9, 0.1, False, []),
        (0.9, 9, False, [3]),
        (0.4, 0.1, False, [3]),
        (0.4, 9, True, []),
        (0.1, 0.1, True, [3]),
    ],
)
def test_words_go_if_the_model_doubts_that_there_is_speech(doubt, sureness, is_steady, expected):
    table = np.zeros((16, 16))
    table[PLAIN, 3] = table[3, END] = sureness
    table[START, NO_SPEECH] = np.log(15 * doubt / (1 - doubt))
    assert decoded(table[None], is_steady) == [expected]
    if not expected:
        assert decoded(table[None], rules=dataclasses.replace(RULES, no_speech_threshold=1)) == [
            [3]
        ]


def test_noise_and_hum_are_steady_and_syllables_are_not():
    rng, time = np.random.default_rng(0), np.arange(80_000) / 16_000
    white = rng.normal(0, 0.01, len(time))
    clips = {
        Sound.NONE: [np.zeros(100), white / 300],
        Sound.STEADY: [
            white,
            scipy.signal.lfilter([1], [1, -0.97], white[:30_000]),
            white / 30 + 0.1 * np.sin(2 * np.pi * 60 * time),
        ],
        Sound.CHANGING: [
            white[:4000],
            *(white * (1 + 4 * (abs(time - 2) < 0.15)) / x for x in (1, 30)),
        ],
    }
    for kind, own in clips.items():
        features = np.stack([WhisperMel(80, 600)(clip) for clip in own])
        assert kind_of_sound(features).tolist() == [kind] * len(own)


@pytest.mark.parametrize("seconds", [30, 30.01, 47.9, 60, 72, 600])
def test_long_audio_is_cut_between_words_into_pieces_that_fit(seconds):
    rng, is_word = np.random.default_rng(0), []
    while len(is_word) < seconds * 100:  # A word has a gap of 60 ms, and a pause lasts 200.
        is_word += [1] * rng.integers(9, 150) + [0.5] * 6 + [1] * 9 + [0] * 20
    is_word = np.repeat(is_word, 160)[: int(seconds * 16_000)]
    audio = rng.normal(size=len(is_word)) * np.where(is_word == 1, 0.1, 0.01) + 0.2
    cuts = WhisperMel(80, 3000).cuts(audio)
    assert not is_word[cuts].any()
    assert np.diff([0, *cuts, len(audio)]).max() <= 30 * 16_000
    assert bool(cuts) == (seconds > 30)
