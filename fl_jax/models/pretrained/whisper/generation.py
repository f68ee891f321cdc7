"""Whisper's prompt, and greedy decoding with a cache of keys and values."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from fl_jax.models.pretrained.layers import Context
from fl_jax.models.pretrained.whisper.network import Memory, Whisper

# In a prompt, the place of the language that the model thinks it hears.
DETECT = -1


@dataclasses.dataclass(frozen=True)
class Rules:
    """What generation_config.json asks of a transcript without timestamps.

    Attributes:
      languages: The tokens among which DETECT chooses.
      never, never_first: Tokens that decoding may not choose.
      most_tokens: With the prompt.
    """

    prompt: tuple[int, ...]
    end: int
    languages: tuple[int, ...]
    never: tuple[int, ...]
    never_first: tuple[int, ...]
    most_tokens: int

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        languages = settings.get("lang_to_id") or {}
        forced = [token for _, token in settings.get("forced_decoder_ids") or ()]
        if languages:
            usual = forced[0] if forced and forced[0] in languages.values() else DETECT
            language = languages.get(language_token(settings.get("language") or ""), usual)
            forced = [language, (settings.get("task_to_id") or {}).get("transcribe")]
        prompt = [settings["decoder_start_token_id"], *forced]
        if (no_timestamps := settings.get("no_timestamps_token_id")) not in prompt:
            prompt.append(no_timestamps)
        return cls(
            prompt=tuple(token for token in prompt if token is not None),
            end=int(np.ravel(settings["eos_token_id"])[0]),
            languages=tuple(languages.values()),
            never=tuple(settings.get("suppress_tokens") or ()),
            never_first=tuple(settings.get("begin_suppress_tokens") or ()),
            most_tokens=settings["max_target_positions"],
        )


def language_token(language: str) -> str:
    """
    >>> language_token("en-GB"), language_token("<|fr|>")
    ('<|en|>', '<|fr|>')
    """
    return f"<|{language.strip('<|>').lower().replace('_', '-').partition('-')[0]}|>"


class _Progress(NamedTuple):
    position: Array
    tokens: Int[Array, "rows length"]
    finished: Bool[Array, " rows"]
    past: list[Memory]


def greedy(
    network: Whisper, rules: Rules, audio: Array, context: Context
) -> Int[Array, "rows length"]:
    """The tokens after the prompt, and then `end` to the end of the row."""
    rows, prompted, blocks = len(audio), len(rules.prompt), network.decoder.layers
    memories = [block.encoder_attn.memory(audio) for block in blocks]

    def write_next(done: _Progress) -> _Progress:
        latest = jax.lax.dynamic_slice_in_dim(done.tokens, done.position, 1, axis=1)
        x, past = network.decoder.embed(latest, done.position, audio.dtype), []
        for block, own, memory in zip(blocks, done.past, memories, strict=True):
            x, own = block.step(x, done.position, own, memory, context)
            past.append(own)
        position = done.position + 1
        token = _choose(network.logits(x[:, 0]), rules, position, done.tokens[:, position])
        token = jnp.where(done.finished, rules.end, token)
        finished = done.finished | ((token == rules.end) & (position >= prompted))
        return _Progress(position, done.tokens.at[:, position].set(token), finished, past)

    def goes_on(done: _Progress) -> Array:
        return (done.position + 1 < rules.most_tokens) & ~done.finished.all()

    row = np.array([*rules.prompt, *[rules.end] * (rules.most_tokens - prompted)], np.int32)
    heads, _, _, width = memories[0][0].shape
    nothing = jnp.zeros((heads, rows, rules.most_tokens, width), audio.dtype)
    start = _Progress(
        position=jnp.int32(0),
        tokens=jnp.tile(row, (rows, 1)),
        finished=context.frames == 0,
        past=[(nothing, nothing)] * len(blocks),
    )
    return jax.lax.while_loop(goes_on, write_next, start).tokens[:, prompted:]


def _choose(logits: Array, rules: Rules, position: Array, given: Array) -> Array:
    """The token at `position`. Within the prompt, that is the one `given`."""

    def among(tokens: tuple[int, ...]) -> np.ndarray:
        return np.isin(np.arange(logits.shape[1]), tokens)[None]

    in_prompt = position < len(rules.prompt)
    barred = among(rules.never) | (among(rules.never_first) & (position == len(rules.prompt)))
    barred = jnp.where(in_prompt, ~among(rules.languages), barred)
    best = jnp.where(barred, -jnp.inf, logits).argmax(axis=-1).astype(given.dtype)
    return jnp.where(in_prompt & (given != DETECT), given, best)
