"""Whisper's prompt, and what its generation_config.json asks of a transcript."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from fl_jax.models.pretrained.checkpoint import GENERATION, Checkpoint, require_settings
from fl_jax.models.pretrained.tokenizer_files import added_tokens
from fl_jax.speech.languages import same_language

# In a prompt, the place of the language that the model thinks it hears.
DETECT = -1

_TASKS = ("transcribe", "translate")
_LANGUAGE_TOKEN = re.compile(r"<\|[a-z]{2,3}\|>")
# The English-only models have the languages' tokens too, but never learnt them.
_END_OF_ENGLISH_ONLY = 50256
_TOKEN_KEYS = ("decoder_start_token_id", "eos_token_id", "forced_decoder_ids")
_READ_KEYS = (
    *("language", "task", "suppress_tokens", "begin_suppress_tokens", "max_length"),
    *("max_new_tokens", "no_speech_threshold", "logprob_threshold"),
)
# The keys with which transformers would write other words, and the values with which it does not.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("do_sample", "return_timestamps", "token_healing"), False),
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale"), 1),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "penalty_alpha"), 0),
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "force_words_ids", "constraints")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "stop_strings", "max_time")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers")),
}


@dataclasses.dataclass(frozen=True)
class Rules:
    """For a transcript without timestamps.

    Attributes:
      ends: Any of them ends a text. Training uses the first.
      languages: The tokens among which DETECT chooses.
      never, never_first: Tokens that decoding may not choose.
      positions: The tokens that the decoder has room for, with the prompt.
      most_tokens: Those that decoding may reach, with the prompt.
      no_speech: The token with which the model says that it hears none, if it has one.
      no_speech_threshold, logprob_threshold: A window counts as silent if that token's probability
        is above the first, and its words' mean log-probability is below the second.
    """

    prompt: tuple[int, ...]
    ends: tuple[int, ...]
    languages: tuple[int, ...]
    never: tuple[int, ...]
    never_first: tuple[int, ...]
    positions: int
    most_tokens: int
    no_speech: int | None
    no_speech_threshold: float
    logprob_threshold: float

    @property
    def end(self) -> int:
        return self.ends[0]

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """From the keys of config.json, under those of generation_config.json."""
        given = {key: value for key, value in settings.items() if value is not None}
        prompt, positions = _prompt(given), given["max_target_positions"]
        words = given.get("max_new_tokens", given.get("max_length", positions))
        no_speech = given.get("no_timestamps_token_id", 0) - 1
        is_task = no_speech in given.get("task_to_id", {}).values()
        return cls(
            prompt=prompt,
            ends=tuple(np.ravel(given["eos_token_id"]).tolist()),
            languages=tuple(given.get("lang_to_id", {}).values()),
            never=tuple(given.get("suppress_tokens", ())),
            never_first=tuple(given.get("begin_suppress_tokens", ())),
            positions=positions,
            most_tokens=min(len(prompt) + max(words, 1), positions),
            no_speech=None if no_speech < 0 or is_task else no_speech,
            no_speech_threshold=given.get("no_speech_threshold", 0.6),
            logprob_threshold=given.get("logprob_threshold", -1.0),
        )


def _prompt(settings: Mapping[str, Any]) -> tuple[int, ...]:
    """`language` and `task` win over the older `forced_decoder_ids`."""
    languages, tasks = settings.get("lang_to_id", {}), settings.get("task_to_id", {})
    forced = [token for _, token in settings.get("forced_decoder_ids", ())]
    if languages:
        if "language" in settings or "task" in settings:
            forced = []
        language = next((token for token in forced if token in languages.values()), DETECT)
        if "language" in settings:
            if not (known := same_language(settings["language"], languages)):
                raise ValueError(f"its `language`, {settings['language']!r}, is none that it knows")
            language = languages[known[0]]
        if (task := settings.get("task", "transcribe")) not in _TASKS:
            raise ValueError(f"its `task`, {task!r}, is none of {', '.join(_TASKS)}")
        forced = [language, next((x for x in forced if x in tasks.values()), tasks.get(task))]
    prompt = [settings["decoder_start_token_id"], *forced]
    if (no_timestamps := settings.get("no_timestamps_token_id")) not in prompt:
        prompt.append(no_timestamps)
    return tuple(token for token in prompt if token is not None)


def with_whole_rules(checkpoint: Checkpoint) -> Checkpoint:
    """With a generation_config.json that says all. Older files leave much to the tokenizer's."""
    config = checkpoint.config
    own = checkpoint.document(GENERATION) if GENERATION in checkpoint.files else config
    require_settings(own, **_NEUTRAL)
    if own is config:
        own = {key: config[key] for key in _READ_KEYS if key in config}
    ids = {text: number for number, text in added_tokens(checkpoint).items()}
    found = {key: config.get(key) for key in _TOKEN_KEYS}
    found["no_timestamps_token_id"] = ids.get("<|notimestamps|>")
    if own.get("is_multilingual", config.get("eos_token_id") != _END_OF_ENGLISH_ONLY):
        found["lang_to_id"] = {x: n for x, n in ids.items() if _LANGUAGE_TOKEN.fullmatch(x)}
        found["task_to_id"] = {task: ids[f"<|{task}|>"] for task in _TASKS if f"<|{task}|>" in ids}
        found["is_multilingual"] = bool(found["lang_to_id"])
    missing = {key: x for key, x in found.items() if x and own.get(key) is None}
    # transformers takes these from one file or the other, and never from both.
    unset = {key: None for key in _READ_KEYS if config.get(key) and key not in own}
    return checkpoint.with_documents({GENERATION: own | missing | unset})


def language_tokens(checkpoint: Checkpoint) -> dict[str, int]:
    """By names such as "<|fr|>"."""
    return checkpoint.document(GENERATION).get("lang_to_id") or {}


def language_names(checkpoint: Checkpoint) -> dict[int, str]:
    """Each one's code, by its token."""
    return {token: name.strip("<|>") for name, token in language_tokens(checkpoint).items()}


def in_language(checkpoint: Checkpoint, token: str) -> Checkpoint:
    """One that is told that one of its `language_tokens`. It keeps any `task` of its own."""
    settings = checkpoint.document(GENERATION)
    chosen = {"language": token, "task": settings.get("task") or "transcribe"}
    return checkpoint.with_documents({GENERATION: settings | chosen})


def transcribing(checkpoint: Checkpoint) -> Checkpoint:
    """One that does not translate, since a run teaches it the words that were said."""
    settings = checkpoint.document(GENERATION)
    if settings.get("task") != "translate":
        return checkpoint
    return checkpoint.with_documents({GENERATION: settings | {"task": "transcribe"}})
