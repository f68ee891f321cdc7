"""Finds hypotheses that a run has stored, so that no model decodes the same speech twice.

They are kept as the model wrote them, and are normalised and scored anew each time.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path

from fl_jax.caches import cache_folder, cache_path
from fl_jax.data.utterances import Utterances
from fl_jax.execution.placement import Placement
from fl_jax.runs.files import read_json, read_lines, write_json
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.seals import file_digest, inputs_digest, seal, sealed
from fl_jax.runs.sources.model_source import ModelSource
from fl_jax.runs.sources.public_model import PublicModel
from fl_jax.runs.sources.stored_model import StoredModel
from fl_jax.speech.decoding.beam_search import Beam


def decoding_inputs(
    stored: StoredModel, speech: Utterances, told: object = None, beam: Beam | None = None
) -> str | None:
    """A digest of all that the hypotheses depend on. None for a model that has a user's code.

    Args:
      told: What `language_told` gives.
    """
    model = stored.run.fingerprint if stored.run else stored.digest
    if model is None:
        return None
    search = beam and dataclasses.asdict(beam) | {"lm": beam.lm and file_digest(beam.lm)}
    return inputs_digest(model, told, speech.digest(), search)


def language_told(content: ModelSource, language: str, *, is_asked: bool) -> object:
    """For a model that has been through `in_language`: what may have changed it. Else None."""
    is_deaf = not isinstance(content, PublicModel) or (content.is_tuned and not is_asked)
    return None if is_deaf else [language, content.digests]


def kept_hypotheses(runs: Iterable[RunFolder], inputs: str | None) -> list[str] | None:
    """From any of these runs: those of its own model, or of the one that it began from."""
    for run in runs:
        for path in (*run.hypotheses.glob("*.jsonl"), *run.start_hypotheses.values()):
            if found := sealed(path, inputs, raw_hypotheses):
                return found
    return None


def shared_between_runs(
    inputs: str | None, decode: Callable[[], list[str]], placement: Placement
) -> list[str]:
    """Through the user's cache, since a public model takes minutes. Every process must call it."""
    path = cache_path() / "transcripts" / f"{inputs}.json"
    found = sealed(path, inputs, lambda path: read_json(path, "hypotheses")["hypotheses"])
    if (found := placement.gather(found)[0]) is None:
        found = decode()
        if placement.is_writer:
            with contextlib.suppress(OSError):
                cache_folder()
                write_json(path, {"hypotheses": found})
                seal(path, inputs, found)
    return found


def raw_hypotheses(path: Path) -> list[str]:
    return [x["raw_hypothesis"] for x in read_lines(path, "hypothesis") if "raw_hypothesis" in x]
