"""A finished or running experiment's model: scoring it, and transcribing with it."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import PyTree

from fl_jax.config.files import load_config
from fl_jax.data.utterances import Utterances
from fl_jax.data_prep.audio import read_audio
from fl_jax.data_prep.corpus import read_report
from fl_jax.federated.placement import replicate
from fl_jax.runs.checkpoints import from_named_leaves, read_newest
from fl_jax.runs.folder import RunFolder
from fl_jax.speech.features import log_mel
from fl_jax.training import assembly
from fl_jax.training.compile_cache import use_compile_cache
from fl_jax.training.corpora import corpus_folder, open_corpus
from fl_jax.training.decoding import Decoder
from fl_jax.training.evaluation import Transcripts
from fl_jax.training.tokenizers import load_tokenizer

log = logging.getLogger(__name__)

_FILES_AT_ONCE = 256


class TrainedModel:
    """The newest whole checkpoint of a run, with its settings and tokenizer."""

    def __init__(self, run: str | Path) -> None:
        self.folder = RunFolder(run)
        self.record = self.folder.read_record()
        self.config = load_config(self.folder.config)
        self.tokenizer = load_tokenizer(self.folder)
        self.round, (self.weights,) = read_newest(self.folder.checkpoints, "weights")
        if self.round < self.config.rounds:
            log.warning("%s is at round %d of %d.", run, self.round, self.config.rounds)

    @functools.cached_property
    def on_devices(self) -> tuple[Decoder, PyTree]:
        use_compile_cache()
        mesh = assembly.build_mesh(None)
        task = assembly.build_task(self.config, self.tokenizer.size)
        params = from_named_leaves(task.weight_shapes, self.weights)
        params = assembly.working_form(self.config, task, params)
        return Decoder(task, self.tokenizer, mesh), replicate(params, mesh)


def evaluate(
    run: str | Path, data: str | Path | None = None, split: str | None = None
) -> dict[str, Any]:
    """WER and CER in percent, overall and under "speakers". Saves every hypothesis in the run.

    Args:
      run: A run folder.
      data: A prepared folder. The default is the run's own.
      split: The default is the run's test split.
    """
    model = TrainedModel(run)
    config = model.config if data is None else dataclasses.replace(model.config, data=str(data))
    folder, split = corpus_folder(config), split or config.splits.test
    report = read_report(folder)
    is_own = report["fingerprint"] == model.record["corpus"]["fingerprint"]
    held_out = open_corpus(config).held_out if is_own and split not in report["splits"] else {}
    utterances = held_out.get(split) or Utterances.open(folder, [split])
    if foreign := set(report["alphabet"]) - set(model.tokenizer.letters):
        log.warning("The model cannot write this corpus's letters %s.", "".join(sorted(foreign)))
    transcripts = Transcripts.of(utterances, *model.on_devices)
    name = split if is_own else f"{split}-{report['fingerprint'][:8]}"
    try:
        saved = str(transcripts.save(model.folder.hypotheses / f"{name}.jsonl"))
    except OSError as error:  # Somebody else's run can still be scored.
        log.warning("Cannot save the hypotheses: %s", error)
        saved = None
    return {
        "split": split,
        "synthetic": report["synthetic"],
        "round": model.round,
        **transcripts.scores(),
        "speakers": transcripts.scores_by_speaker(),
        "hypotheses": saved,
    }


def transcribe(run: str | Path, files: Sequence[str | Path] | str | Path) -> list[str]:
    """One transcript for each audio file, of any length, sample rate and channel count."""
    files = [files] if isinstance(files, str | Path) else list(files)
    decoder, params = TrainedModel(run).on_devices

    def heard(group: list[str | Path]) -> list[str]:
        features = {i: log_mel(read_audio(file)).astype(np.float16) for i, file in enumerate(group)}
        return decoder(params, [len(x) for x in features.values()], lambda _: features)

    starts = range(0, len(files), _FILES_AT_ONCE)
    return [text for start in starts for text in heard(files[start : start + _FILES_AT_ONCE])]
