"""Scores a model on a corpus, and compares two."""

import dataclasses
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fl_jax.data_prep.storage.layout import stored_name
from fl_jax.errors import UsageError
from fl_jax.evaluation.given_hypotheses import in_order_of, read_hypotheses
from fl_jax.evaluation.kept_hypotheses import decoding_inputs, kept_hypotheses, language_told
from fl_jax.evaluation.loaded_model import OnDevices, place
from fl_jax.evaluation.personal import chosen_personalization, personalized
from fl_jax.evaluation.scored_split import ScoredSplit, open_split
from fl_jax.evaluation.transcripts import Transcripts
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.own_files import refuse_to_replace
from fl_jax.runs.sources.model_source import ModelSource
from fl_jax.runs.sources.stored_model import StoredModel
from fl_jax.speech.decoding.beam_search import Beam, chosen_beam
from fl_jax.speech.languages import language_code
from fl_jax.speech.scores.normalizers import STANDARD, normalizer_for
from fl_jax.speech.scores.speaker_errors import paired

log = logging.getLogger(__name__)

# How the hypotheses of each release begin, or what a power cut leaves of them.
_OWN_HYPOTHESES = re.compile(
    rb'\{("id": ".*", )?"speaker": ".*", "reference": ".*", "hypothesis": "|[\0\n]*\Z'
)


def evaluate(
    run: str | Path,
    data: str | Path | None = None,
    split: str | None = None,
    by: str | None = None,
    *,
    normalizer: str = STANDARD,
    language: str | None = None,
    personalize: int | None = None,
    personal_layers: Sequence[str] = (),
    personal_rate: float | None = None,
    personal_epochs: int | None = None,
    **search: Any,
) -> dict[str, Any]:
    """WER and CER in percent: overall, under "speakers", and under "groups".

    A run keeps every hypothesis. Each "interval" is a 95% bootstrap over speakers.

    Args:
      run: A run folder, any other model that `load_model` takes, or another system's transcripts
        as JSON Lines of `id` and `hypothesis`.
      data: A prepared folder. The default is the run's own.
      split: The default is the run's test split, or "test".
      by: A fact about speakers such as "gender", or "speech" for how much they have.
      normalizer: "standard", or "whisper" for the one of Whisper's paper.
      language: The default is the corpus's, or the one that the model was tuned for.
      personalize: Each speaker trains on their first so many utterances, and is scored on the rest.
        The result then has "wer_before" on that rest, the "gain", and its paired "gain_interval".
      personal_layers, personal_rate, personal_epochs: What each speaker trains, and how.
      **search: `beam`, `lm`, `lm_weight` and `word_bonus`, as `load_model` takes them.
    """
    beam = chosen_beam(**search)
    how = chosen_personalization(personalize, personal_layers, personal_rate, personal_epochs)
    system = _System(run, beam, language)
    speech = open_split(system.name, system.run, data, split, normalizer)
    speech.check(by)
    about = speech.description() | {
        "round": system.run.round if system.run else None,
        "beam": beam and dataclasses.asdict(beam) | {"lm": beam.lm and str(beam.lm)},
    }
    if how is not None:
        scores = personalized(*system.placed(speech), speech, how, system.run, by)
        return about | scores | {"hypotheses": None}
    path = system.hypotheses_file(speech)
    transcripts, inputs = system.transcripts(speech, [system.run.folder] if system.run else [])
    saved = _saved(transcripts, inputs, path)
    return about | transcripts.detailed_scores(by) | {"hypotheses": saved}


def compare(
    first: str | Path,
    second: str | Path,
    data: str | Path | None = None,
    split: str | None = None,
    by: str | None = None,
    *,
    normalizer: str = STANDARD,
) -> dict[str, Any]:
    """The "difference" in WER, second minus first, and its paired 95% "interval" over speakers.

    The same stands under "worst_decile", and under "groups" for each group.

    Args:
      first: Whatever `evaluate` takes.
      second: Another.
      data: A prepared folder. The default is that of the runs among them.
      split: The default is their test split, or "test".
      by: A fact about speakers such as "gender", or "speech" for how much they have.
      normalizer: As for `evaluate`. It serves both.
    """
    systems = [_System(first), _System(second)]
    deciding = [system for system in systems if system.run] or systems[:1]
    speech, *others = (open_split(x.name, x.run, data, split, normalizer) for x in deciding)
    if others and others[0].name != speech.name:
        raise UsageError(
            f"{first} is scored on {speech.name}, and {second} on {others[0].name}.\nGive "
            "--data and --split, for speech that neither has trained on."
        )
    speech.check(by)
    paths = {system: system.hypotheses_file(speech) for system in systems}
    runs, found_by = [system.run.folder for system in systems if system.run], {}
    # A file first, whose faults should not wait for a model's minutes.
    for system in sorted(systems, key=lambda system: not system.is_file):
        found_by[system], inputs = system.transcripts(speech, runs)
        _saved(found_by[system], inputs, paths[system])
    both = [found_by[system] for system in systems]
    one, other = (transcripts.speaker_errors for transcripts in both)
    found = {
        "models": [str(first), str(second)],
        **speech.description(),
        **paired(one, other),
        "worst_decile": paired(one, other, worst_decile=True),
    }
    if by is not None:
        groups = both[0].groups(by).items()
        each = {label: paired(one.only(own), other.only(own)) for label, own in groups}
        found |= {"by": by, "groups": each}
    return found


class _System:
    """A model with its way of decoding, or a file of another system's hypotheses."""

    def __init__(
        self, name: str | Path, beam: Beam | None = None, language: str | None = None
    ) -> None:
        self.name, self._beam, self._language = str(name), beam, language
        self.is_file = Path(name).expanduser().is_file()
        if self.is_file and (beam or language):
            raise UsageError(f"{name} holds finished transcripts: leave out how to decode.")
        self._stored = None if self.is_file else StoredModel(name)
        self.run = self._stored.run if self._stored else None

    def transcripts(
        self, speech: ScoredSplit, runs: Sequence[RunFolder]
    ) -> tuple[Transcripts, str | None]:
        """With the inputs of their decoding. A model decodes only what none of `runs` holds."""
        utterances = speech.utterances
        if self._stored is None:
            ids = list(map(utterances.id, range(len(utterances))))
            given = read_hypotheses(Path(self.name).expanduser())
            return speech.transcripts(in_order_of(ids, given, self.name)), None
        content, placed = self.placed(speech)
        language = self._language or speech.report["language"]
        told = language_told(content, language, is_asked=bool(self._language))
        inputs = decoding_inputs(self._stored, utterances, told, self._beam) if runs else None
        hypotheses = kept_hypotheses(runs, inputs) or placed.hypotheses(
            utterances, self.run, label=f"{self.name} on {speech.name.split}"
        )
        return speech.transcripts(hypotheses), inputs

    def placed(self, speech: ScoredSplit) -> tuple[ModelSource, OnDevices]:
        if self._stored is None:
            raise UsageError(f"{self.name} holds finished transcripts, and no model to train.")
        report = speech.report
        content, placed = place(self._stored, self._beam, self._language, report["language"])
        if foreign := placed.decoder.model.tokenizer.unwritable(report["alphabet"]):
            log.warning(
                "The model cannot write this corpus's letters %s.", "".join(sorted(foreign))
            )
        return content, placed

    def hypotheses_file(self, speech: ScoredSplit) -> Path | None:
        """Only a run keeps them: never in place of a user's file, or of those behind its report."""
        if not (run := self.run):
            return None
        data, splits = speech.name, run.config.splits
        is_own = data.fingerprint == run.record["corpus"]["fingerprint"]
        is_finished = run.folder.summary.exists()
        is_reported = is_own and is_finished and data.split in (splits.dev, splits.test)
        usual = run.normalizer if is_reported else normalizer_for(speech.report).name
        parts = [
            stored_name(data.split) if "/" in data.split else data.split,
            not is_own and data.fingerprint[:8],
            data.normalizer != usual and data.normalizer,
            self._language and stored_name(language_code(self._language)),
            self._beam and ("lm" if self._beam.lm else "beam"),
        ]
        path = run.folder.hypotheses / f"{'-'.join(x for x in parts if isinstance(x, str))}.jsonl"
        if os.access(path, os.R_OK) and not _OWN_HYPOTHESES.match(path.read_bytes()):
            refuse_to_replace([path])
        return path


def _saved(transcripts: Transcripts, inputs: str | None, path: Path | None) -> str | None:
    try:
        return str(transcripts.save(path, inputs)) if path else None
    except OSError as error:  # Somebody else's run can still be scored.
        log.warning("Cannot save the hypotheses: %s", error)
        return None
