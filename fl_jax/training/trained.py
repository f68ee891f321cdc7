"""A finished or running experiment's model: scoring it, and transcribing with it."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxtyping import PyTree

from fl_jax.data.corpus import read_report
from fl_jax.data.utterances import Utterances
from fl_jax.data_prep.audio import read_audio
from fl_jax.errors import UsageError
from fl_jax.federated.placement import Placement
from fl_jax.runs.checkpoints import read_newest
from fl_jax.runs.lineage import SpeakerUse
from fl_jax.runs.tokenizer_files import load_tokenizer
from fl_jax.training import assembly
from fl_jax.training.compile_cache import use_compile_cache
from fl_jax.training.corpora import corpus_folder, open_corpus
from fl_jax.training.decoding import Decoder
from fl_jax.training.evaluation import Transcripts
from fl_jax.training.stored_run import StoredRun
from fl_jax.trees.layers import from_named_leaves, named_leaves

log = logging.getLogger(__name__)

_FILES_AT_ONCE = 256


class TrainedModel(StoredRun):
    """A run with its tokenizer, and the weights of its newest whole checkpoint."""

    def __init__(self, run: str | Path) -> None:
        super().__init__(run)
        self.tokenizer = load_tokenizer(self.folder)
        self.round, (self.weights,) = read_newest(self.folder.checkpoints, "weights")
        if self.round < self.config.rounds:
            log.warning("%s is at round %d of %d.", run, self.round, self.config.rounds)

    def speaker_uses(self) -> list[SpeakerUse]:
        """What a run that starts from these weights inherits."""
        name = str(self.folder.path.resolve())
        own = self.ledger.use_of(self.lineage.speakers, name, self.round)
        if self.ledger.contradiction:
            log.warning("%s counts as not private: %s.", name, self.ledger.contradiction)
        return [*self.lineage.earlier, own]

    @functools.cached_property
    def on_devices(self) -> tuple[Decoder, PyTree]:
        use_compile_cache()
        placement = Placement.on_first(None)
        model = assembly.build_model(self.config, self.tokenizer, placement)
        shapes = {name: x.shape for name, x in named_leaves(model.weight_shapes).items()}
        if shapes != {name: x.shape for name, x in self.weights.items()}:
            raise UsageError(
                f"The weights in {self.folder.path} do not fit its settings of `model` and its "
                "tokenizer. Put those back as they were."
            )
        params = model.for_round(from_named_leaves(model.weight_shapes, self.weights))
        return Decoder(model, placement), placement.replicate(params)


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
    if data is None and not folder.exists():
        raise UsageError(f"The corpus of {run} is no longer at {folder}. Give its place as --data.")
    report = read_report(folder)
    is_own = report["fingerprint"] == model.record["corpus"]["fingerprint"]
    if data is None and not is_own:
        log.warning("%s now holds another corpus than the one that %s trained on.", folder, run)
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
        features = {i: decoder.front_end(read_audio(file)) for i, file in enumerate(group)}
        return decoder(params, [len(x) for x in features.values()], lambda _: features)

    starts = range(0, len(files), _FILES_AT_ONCE)
    return [text for start in starts for text in heard(files[start : start + _FILES_AT_ONCE])]
