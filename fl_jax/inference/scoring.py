"""Scores a model on a corpus, compares two, and transcribes files."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fl_jax.errors import UsageError
from fl_jax.inference.loaded_model import LoadedModel, decoder_of, load_model
from fl_jax.inference.scored_split import ScoredSplit, open_split
from fl_jax.speech.speaker_errors import paired
from fl_jax.training.evaluation import Transcripts
from fl_jax.training.stored_model import StoredModel

log = logging.getLogger(__name__)

_FILES_AT_ONCE = 256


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
    transcripts = _transcripts(stored, speech)
    return {
        **speech.description(),
        "round": stored.run.round if stored.run else None,
        **transcripts.detailed_scores(by),
        "hypotheses": _saved(transcripts, stored, speech),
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
    heard = [_transcripts(model, speech) for model in models]
    for transcripts, model in zip(heard, models, strict=True):
        _saved(transcripts, model, speech)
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


def transcribe(run: str | Path, files: Sequence[str | Path] | str | Path) -> list[str]:
    """One transcript for each audio file, of any length, sample rate and channel count."""
    from fl_jax.data_prep.cutting import read_audio  # Nothing else here needs FFmpeg loaded.

    files = [files] if isinstance(files, str | Path) else list(files)
    model, heard = load_model(run), []
    for start in range(0, len(files), _FILES_AT_ONCE):
        heard += model.transcribe(map(read_audio, files[start : start + _FILES_AT_ONCE]))
    return heard


def _transcripts(stored: StoredModel, speech: ScoredSplit) -> Transcripts:
    report = speech.report
    decoder, params = decoder_of(LoadedModel(stored, report["language"]))
    if foreign := decoder.model.tokenizer.unwritable(report["alphabet"]):
        log.warning("The model cannot write this corpus's letters %s.", "".join(sorted(foreign)))
    return Transcripts.of(speech.utterances, decoder, params, report)


def _saved(transcripts: Transcripts, stored: StoredModel, speech: ScoredSplit) -> str | None:
    if not (run := stored.run):
        return None
    data = speech.name
    is_own = data.fingerprint == run.record["corpus"]["fingerprint"]
    name = data.split if is_own else f"{data.split}-{data.fingerprint[:8]}"
    try:
        return str(transcripts.save(run.folder.hypotheses / f"{name}.jsonl"))
    except OSError as error:  # Somebody else's run can still be scored.
        log.warning("Cannot save the hypotheses: %s", error)
        return None
