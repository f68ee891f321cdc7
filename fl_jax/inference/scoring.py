"""Scores a model on a corpus, and transcribes files with it."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fl_jax.data.corpus import read_report
from fl_jax.data.utterances import Utterances
from fl_jax.errors import UsageError
from fl_jax.inference.loaded_model import LoadedModel, decoder_of, load_model
from fl_jax.training.corpora import corpus_folder, open_corpus
from fl_jax.training.evaluation import Transcripts
from fl_jax.training.stored_model import StoredModel
from fl_jax.training.trained_run import TrainedRun

log = logging.getLogger(__name__)

_FILES_AT_ONCE = 256


def evaluate(
    run: str | Path, data: str | Path | None = None, split: str | None = None
) -> dict[str, Any]:
    """WER and CER in percent, overall and under "speakers". A run keeps every hypothesis.

    Args:
      run: A run folder, or any other model that `load_model` takes.
      data: A prepared folder. The default is the run's own.
      split: The default is the run's test split, or "test".
    """
    stored = StoredModel(run)
    split = split or (stored.run.config.splits.test if stored.run else "test")
    if stored.run:
        report, utterances = _corpus_of_run(stored.run, data, split)
    elif data is None:
        raise UsageError(f"{run} is not a run, so it has no corpus of its own. Give one as --data.")
    else:
        folder = Path(data).expanduser()
        report, utterances = read_report(folder), Utterances.open(folder, [split])
    decoder, params = decoder_of(LoadedModel(stored, report["language"]))
    if foreign := decoder.model.tokenizer.unwritable(report["alphabet"]):
        log.warning("The model cannot write this corpus's letters %s.", "".join(sorted(foreign)))
    transcripts = Transcripts.of(utterances, decoder, params, report)
    return {
        "split": split,
        "synthetic": report["synthetic"],
        "round": stored.run.round if stored.run else None,
        **transcripts.scores(),
        "speakers": transcripts.scores_by_speaker(),
        "hypotheses": _saved(transcripts, stored.run, split, report) if stored.run else None,
    }


def transcribe(run: str | Path, files: Sequence[str | Path] | str | Path) -> list[str]:
    """One transcript for each audio file, of any length, sample rate and channel count."""
    from fl_jax.data_prep.cutting import read_audio  # Nothing else here needs FFmpeg loaded.

    files = [files] if isinstance(files, str | Path) else list(files)
    model, heard = load_model(run), []
    for start in range(0, len(files), _FILES_AT_ONCE):
        heard += model.transcribe(map(read_audio, files[start : start + _FILES_AT_ONCE]))
    return heard


def _corpus_of_run(
    run: TrainedRun, data: str | Path | None, split: str
) -> tuple[dict[str, Any], Utterances]:
    """The corpus's report, and the split, which the run may have held out itself."""
    config = run.config if data is None else dataclasses.replace(run.config, data=str(data))
    folder, name = corpus_folder(config), run.folder.path
    if data is None and not folder.exists():
        raise UsageError(
            f"The corpus of {name} is no longer at {folder}. Give its place as --data."
        )
    report = read_report(folder)
    is_own = _is_own(run, report)
    if data is None and not is_own:
        log.warning("%s now holds another corpus than the one that %s trained on.", folder, name)
    held_out = open_corpus(config).held_out if is_own and split not in report["splits"] else {}
    return report, held_out.get(split) or Utterances.open(folder, [split])


def _saved(
    transcripts: Transcripts, run: TrainedRun, split: str, report: dict[str, Any]
) -> str | None:
    name = split if _is_own(run, report) else f"{split}-{report['fingerprint'][:8]}"
    try:
        return str(transcripts.save(run.folder.hypotheses / f"{name}.jsonl"))
    except OSError as error:  # Somebody else's run can still be scored.
        log.warning("Cannot save the hypotheses: %s", error)
        return None


def _is_own(run: TrainedRun, report: dict[str, Any]) -> bool:
    return report["fingerprint"] == run.record["corpus"]["fingerprint"]
