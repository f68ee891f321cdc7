"""Scores a model on a corpus, and compares two."""

import logging
import os
import re
from pathlib import Path
from typing import Any

from fl_jax.data_prep.storage.layout import stored_name
from fl_jax.errors import UsageError
from fl_jax.inference.loaded_model import LoadedModel, decoder_of
from fl_jax.inference.scored_split import ScoredSplit, open_split
from fl_jax.runs.ownership import refuse_to_replace
from fl_jax.scoring.speaker_errors import paired
from fl_jax.scoring.transcripts import Transcripts
from fl_jax.sources.stored_model import StoredModel

log = logging.getLogger(__name__)

# How the hypotheses of each release begin, or what a power cut leaves of them.
_OWN_HYPOTHESES = re.compile(
    rb'\{("id": ".*", )?"speaker": ".*", "reference": ".*", "hypothesis": "|[\0\n]*\Z'
)


def evaluate(
    run: str | Path, data: str | Path | None = None, split: str | None = None, by: str | None = None
) -> dict[str, Any]:
    """WER and CER in percent: overall, under "speakers", and under "groups".

    A run keeps every hypothesis. Each "interval" is a 95% bootstrap over speakers.

    Args:
      run: A run folder, or any other model that `load_model` takes.
      data: A prepared folder. The default is the run's own.
      split: The default is the run's test split, or "test".
      by: A fact about speakers such as "gender", or "speech" for how much they have.
    """
    stored = StoredModel(run)
    speech = open_split(stored, data, split)
    speech.check(by)
    path = _hypotheses_file(stored, speech)
    transcripts = _transcripts(stored, speech)
    return {
        **speech.description(),
        "round": stored.run.round if stored.run else None,
        **transcripts.detailed_scores(by),
        "hypotheses": _saved(transcripts, path),
    }


def compare(
    first: str | Path,
    second: str | Path,
    data: str | Path | None = None,
    split: str | None = None,
    by: str | None = None,
) -> dict[str, Any]:
    """The "difference" in WER, second minus first, and its paired 95% "interval" over speakers.

    The same stands under "worst_decile", and under "groups" for each group.

    Args:
      first: A run folder, or any other model that `load_model` takes.
      second: Another.
      data: A prepared folder. The default is that of the runs among them.
      split: The default is their test split, or "test".
      by: A fact about speakers such as "gender", or "speech" for how much they have.
    """
    models = [StoredModel(first), StoredModel(second)]
    deciding = [model for model in models if model.run] or models[:1]
    speech, *others = (open_split(model, data, split) for model in deciding)
    if others and others[0].name != speech.name:
        raise UsageError(
            f"{first} is scored on {speech.name}, and {second} on {others[0].name}.\nGive "
            "--data and --split, for speech that neither has trained on."
        )
    speech.check(by)
    paths = [_hypotheses_file(model, speech) for model in models]
    heard = [_transcripts(model, speech) for model in models]
    for transcripts, path in zip(heard, paths, strict=True):
        _saved(transcripts, path)
    one, other = (transcripts.speaker_errors for transcripts in heard)
    found = {
        "models": [str(first), str(second)],
        **speech.description(),
        **paired(one, other),
        "worst_decile": paired(one, other, worst_decile=True),
    }
    if by is not None:
        groups = heard[0].traits.groups(by).items()
        each = {label: paired(one.only(own), other.only(own)) for label, own in groups}
        found |= {"by": by, "groups": each}
    return found


def _transcripts(stored: StoredModel, speech: ScoredSplit) -> Transcripts:
    report = speech.report
    decoder, params = decoder_of(LoadedModel(stored.content(), stored.name, report["language"]))
    if foreign := decoder.model.tokenizer.unwritable(report["alphabet"]):
        log.warning("The model cannot write this corpus's letters %s.", "".join(sorted(foreign)))
    return Transcripts.of(speech.utterances, decoder, params, report)


def _hypotheses_file(stored: StoredModel, speech: ScoredSplit) -> Path | None:
    """Only a run keeps them, and never in place of a user's file."""
    if not (run := stored.run):
        return None
    data = speech.name
    name = stored_name(data.split) if "/" in data.split else data.split
    if data.fingerprint != run.record["corpus"]["fingerprint"]:
        name += f"-{data.fingerprint[:8]}"
    path = run.folder.hypotheses / f"{name}.jsonl"
    if os.access(path, os.R_OK) and not _OWN_HYPOTHESES.match(path.read_bytes()):
        refuse_to_replace([path])
    return path


def _saved(transcripts: Transcripts, path: Path | None) -> str | None:
    try:
        return str(transcripts.save(path)) if path else None
    except OSError as error:  # Somebody else's run can still be scored.
        log.warning("Cannot save the hypotheses: %s", error)
        return None
