"""Greedy decoding with a cache of keys and values, and safeguards against silence and loops."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from fl_jax.models.pretrained.attention import Memory
from fl_jax.models.pretrained.layers import Context
from fl_jax.models.pretrained.whisper.network import Whisper
from fl_jax.models.pretrained.whisper.rules import DETECT, Rules

# A loop is one phrase at least this often in a row, over at least this many tokens.
_LOOP_REPEATS, _LOOP_TOKENS = 4, 24
# After so many, a row ends.
_MOST_LOOPS = 3
_NO_TOKEN = -1
# The feature of a tone about 75 dB below full scale.
_FAINTEST = -0.3
# Speech rises and falls by more than this, which is 8 dB, between blocks of frames and bands.
_LEAST_CHANGE, _BLOCK_FRAMES, _BLOCK_BANDS = 0.2, 10, 16
_BLOCKS_TO_JUDGE = 5


class Sound(enum.IntEnum):
    NONE = 0
    STEADY = 1
    CHANGING = 2


class _Rows(NamedTuple):
    """What each row has written.

    Attributes:
      settled: How many of its tokens stand, the prompt's too. The rest are `end`.
      barred: The token that may not come next, since it began a loop.
      no_speech: The model's probability that there is none.
    """

    tokens: Int[Array, "rows length"]
    log_probabilities: Float[Array, "rows length"]
    settled: Int[Array, " rows"]
    ended: Bool[Array, " rows"]
    barred: Int[Array, " rows"]
    loops: Int[Array, " rows"]
    no_speech: Float[Array, " rows"]


_Progress = tuple[Array, _Rows, list[Memory]]  # The position to read next, the rows, the cache.


def greedy(
    network: Whisper, rules: Rules, audio: Array, context: Context, is_steady: Bool[Array, " rows"]
) -> Int[Array, "rows length"]:
    """The tokens after the prompt, and then `end` to the end of the row.

    A row is empty if the model doubts that there is speech, and is unsure of its words. For a sound
    that `is_steady`, half that doubt is enough.
    """
    rows, prompted = _written(network, rules, audio, context), len(rules.prompt)
    mean = rows.log_probabilities.sum(axis=1) / jnp.maximum(rows.settled - prompted, 1)
    is_silent = (rows.no_speech > rules.no_speech_threshold) & (mean < rules.logprob_threshold)
    is_silent |= is_steady & (rows.no_speech > rules.no_speech_threshold / 2)
    return jnp.where(is_silent[:, None], rules.end, rows.tokens[:, prompted:])


def _written(network: Whisper, rules: Rules, audio: Array, context: Context) -> _Rows:
    """When one row goes back, all do. The others then read again what they have settled on."""
    blocks = network.decoder.layers
    memories = [block.encoder_attn.memory(audio) for block in blocks]

    def advance(progress: _Progress) -> _Progress:
        position, rows, before = progress
        latest = jax.lax.dynamic_slice_in_dim(rows.tokens, position, 1, axis=1)
        x, past = network.decoder.embed(latest, position, audio.dtype), []
        for block, own, memory in zip(blocks, before, memories, strict=True):
            x, own = block.step(x, position, own, memory, context)
            past.append(own)
        logits = network.logits(x[:, 0])
        if rules.no_speech is not None:
            chance = jax.nn.softmax(logits)[:, rules.no_speech]
            rows = rows._replace(no_speech=jnp.where(position == 0, chance, rows.no_speech))
        rows = _out_of_loops(_with_next(rows, logits, rules, position + 1), rules)
        furthest_behind = jnp.where(rows.ended, rules.most_tokens, rows.settled).min()
        return jnp.minimum(position + 1, furthest_behind - 1), rows, past

    heads, count, _, width = memories[0][0].shape
    empty = jnp.zeros((heads, count, rules.most_tokens, width), audio.dtype)
    start = jnp.int32(0), _prompted(rules, context.real.any(axis=1)), [(empty, empty)] * len(blocks)
    return jax.lax.while_loop(lambda progress: ~progress[1].ended.all(), advance, start)[1]


def _prompted(rules: Rules, has_sound: Bool[Array, " rows"]) -> _Rows:
    count, prompted = len(has_sound), len(rules.prompt)
    row = np.array([*rules.prompt, *[rules.end] * (rules.most_tokens - prompted)], np.int32)
    return _Rows(
        tokens=jnp.tile(row, (count, 1)),
        log_probabilities=jnp.zeros((count, len(row)), jnp.float32),
        settled=jnp.full(count, prompted, jnp.int32),
        ended=~has_sound,
        barred=jnp.full(count, _NO_TOKEN, jnp.int32),
        loops=jnp.zeros(count, jnp.int32),
        no_speech=jnp.zeros(count, jnp.float32),
    )


def _with_next(rows: _Rows, logits: Array, rules: Rules, place: Array) -> _Rows:
    """With the best token at `place`, in the rows that have come so far, and in place of DETECT."""
    numbers, prompted = np.arange(logits.shape[1])[None], len(rules.prompt)
    barred = np.isin(numbers, rules.never) | (numbers == rows.barred[:, None])
    barred |= np.isin(numbers, rules.never_first) & (place == prompted)
    barred = jnp.where(place < prompted, ~np.isin(numbers, rules.languages), barred)
    scores = jax.nn.log_softmax(jnp.where(barred, -jnp.inf, logits))
    best = scores.argmax(axis=1).astype(jnp.int32)
    is_end = jnp.isin(best, np.array(rules.ends))
    writes, given = (rows.settled == place) & ~rows.ended, rows.tokens[:, place]
    token = jnp.where(writes | (given == DETECT), jnp.where(is_end, rules.end, best), given)
    chance = jnp.where(writes, scores.max(axis=1), rows.log_probabilities[:, place])
    return rows._replace(
        tokens=rows.tokens.at[:, place].set(token),
        log_probabilities=rows.log_probabilities.at[:, place].set(chance),
        settled=rows.settled + writes,
        ended=rows.ended | (writes & (is_end | (place + 1 == rules.most_tokens))),
        barred=jnp.where(writes, _NO_TOKEN, rows.barred),
    )


def _out_of_loops(rows: _Rows, rules: Rules) -> _Rows:
    """A row that ends in a loop keeps the phrase once, and must go on from there in another way."""
    places = np.arange(rules.most_tokens)[None]
    periods = np.arange(1, rules.most_tokens // _LOOP_REPEATS + 2)
    earlier = places - periods[:, None]  # [periods, places]
    differs = rows.tokens[:, None] != rows.tokens[:, np.maximum(earlier, 0)]
    differs |= (earlier < len(rules.prompt))[None]
    differs &= places[None] < rows.settled[:, None, None]
    # For each row and period, where the tokens begin that only repeat.
    repeating = jnp.where(differs, places[None], 0).max(axis=2) + 1
    span = rows.settled[:, None] - repeating + periods[None]
    is_loop = span >= np.maximum(_LOOP_REPEATS * periods, _LOOP_TOKENS)[None]
    is_loop &= repeating < rows.settled[:, None]
    loops = is_loop.any(axis=1)
    settled = jnp.where(is_loop, repeating, rows.settled[:, None]).min(axis=1).astype(jnp.int32)
    is_kept = places < settled[:, None]
    first_repeated = jnp.take_along_axis(rows.tokens, settled[:, None], axis=1, mode="clip")[:, 0]
    return rows._replace(
        tokens=jnp.where(is_kept, rows.tokens, rules.end),
        log_probabilities=jnp.where(is_kept, rows.log_probabilities, 0),
        settled=settled,
        ended=jnp.where(loops, rows.loops + 1 == _MOST_LOOPS, rows.ended),
        barred=jnp.where(loops, first_repeated, rows.barred),
        loops=rows.loops + loops,
    )


def kind_of_sound(features: Float[Array, "rows frames bands"]) -> Int[Array, " rows"]:
    """What a window's log-mels show of speech. Whisper's own test passes half of all room noise."""
    rows, frames, bands = features.shape
    blocks = features[:, : frames - frames % _BLOCK_FRAMES, : bands - bands % _BLOCK_BANDS]
    blocks = blocks.reshape(rows, -1, _BLOCK_FRAMES, bands // _BLOCK_BANDS, _BLOCK_BANDS)
    # Padding has the window's floor in every band. A sound clicks where it begins and ends.
    is_padding = (blocks.max(axis=(3, 4)) == features.min(axis=(1, 2))[:, None, None]).any(axis=2)
    beside = jnp.pad(is_padding, [(0, 0), (1, 1)], constant_values=True)
    is_judged = ~(is_padding | beside[:, :-2] | beside[:, 2:])[..., None]
    levels = blocks.mean(axis=(2, 4))
    highest = jnp.where(is_judged, levels, -jnp.inf).max(axis=1)
    lowest = jnp.where(is_judged, levels, jnp.inf).min(axis=1)
    is_steady = (highest - lowest).max(axis=1) < _LEAST_CHANGE
    is_steady &= is_judged.sum(axis=(1, 2)) >= _BLOCKS_TO_JUDGE
    kind = jnp.where(is_steady, Sound.STEADY.value, Sound.CHANGING.value)
    return jnp.where(features.max(axis=(1, 2)) > _FAINTEST, kind, Sound.NONE.value)
