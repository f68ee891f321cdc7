"""One of transformers' models: as it was published, or as runs have tuned it since."""

import dataclasses
import logging
from typing import Any

from jaxtyping import PyTree

from fl_jax.config.parts.assembly import build_pretrained
from fl_jax.config.settings import Config, Model, Pretrained, Tokens
from fl_jax.errors import UsageError
from fl_jax.models.pretrained import families, peft
from fl_jax.models.pretrained.checkpoint import PRIVACY, Checkpoint, understood
from fl_jax.models.pretrained.ctc_head import HEAD, PretrainedCtc, with_blocks, with_new_head
from fl_jax.models.pretrained.hub import is_hub_name
from fl_jax.models.pretrained.listening import with_emitted_blank
from fl_jax.models.pretrained.pretrained_model import Tuning
from fl_jax.models.pretrained.whisper.rules import transcribing
from fl_jax.models.speech_model import SpeechModel
from fl_jax.privacy.seeds import Purpose, generator, seed_key
from fl_jax.runs.corpora import Corpus
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.sources.model_source import ExportFiles, Weights
from fl_jax.runs.start_files import save_pretrained
from fl_jax.speech.augment import SpecAugment

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class PublicModel:
    """`is_tuned` says that a run has trained it, for a language and in a `dtype` that it keeps.

    Attributes:
      unmerged: Of a run's model, the same with its adapters still apart.
    """

    checkpoint: Checkpoint
    is_tuned: bool = False
    dtype: str = "float32"
    unmerged: Checkpoint | None = None
    is_pretrained = True

    @property
    def weights(self) -> Weights:
        return self.checkpoint.weights

    @property
    def digests(self) -> dict[str, str]:
        digest = self.checkpoint.language_sha256
        return {"pretrained.language": digest} if digest else {}

    def prepared(self, config: Config, corpus: Corpus) -> "PublicModel":
        start = prepared_for_run(self.checkpoint, config, corpus.report)
        has_own_head = families.has_head(self.checkpoint) and not config.new_head
        if has_own_head and not self.is_tuned and families.writes_letters(start):
            clips = corpus.public_clips()
            start = with_emitted_blank(start, clips, is_private=config.privacy.noisy)
        return PublicModel(start)

    def for_training(self, config: Config) -> SpeechModel:
        return build_pretrained(config, self.checkpoint)

    def first_weights(self, model: SpeechModel, config: Config) -> PyTree:
        return model.init(seed_key(config.seed, Purpose.INITIAL_WEIGHTS))

    def save(self, folder: RunFolder) -> dict[str, Any]:
        save_pretrained(folder, self.checkpoint)
        return {"pretrained": dataclasses.asdict(self.checkpoint.source)}

    def with_trained(self, weights: Weights) -> "PublicModel":
        shapes = {name: x.shape for name, x in self.weights.items()}
        if any(shapes.get(name) != x.shape for name, x in weights.items()):
            raise UsageError(
                "Its checkpoints do not fit the model that it began from. Put each run's own files "
                "back."
            )
        tuned = self.checkpoint.with_weights(weights)
        return PublicModel(families.without_adapters(tuned), True, self.dtype, unmerged=tuned)

    def with_blank_lowered(self, offset: float) -> "PublicModel":
        model = self.for_inference()
        assert isinstance(model, PretrainedCtc)
        lowered = model.blank_lowered(self.weights, offset)
        return dataclasses.replace(
            self,
            checkpoint=self.checkpoint.with_weights(lowered),
            unmerged=self.unmerged and self.unmerged.with_weights(lowered),
        )

    def in_language(self, language: str, *, is_asked: bool) -> "PublicModel":
        if (self.is_tuned and not is_asked) or not families.known_languages(self.checkpoint):
            return self
        try:
            checkpoint = families.in_language(self.checkpoint, language)
        except families.UnknownLanguage as error:
            if is_asked:
                raise
            log.warning("%s It is left to its own setting; --language gives another.", error)
            return self
        return dataclasses.replace(self, checkpoint=checkpoint)

    def for_inference(self) -> SpeechModel:
        return families.model_of(self.checkpoint, Tuning(selection=None, dtype=self.dtype))

    def for_export(self) -> ExportFiles:
        return ExportFiles(*families.for_transformers(self.checkpoint))

    def as_adapter(self) -> ExportFiles:
        tuned = self.unmerged or self.checkpoint
        settings, tensors = peft.as_adapter(tuned)
        return ExportFiles(settings, families.small_files(tuned), tensors, tuned.source.sha256)

    def ancestor(self) -> dict[str, Any]:
        if of_export := self.checkpoint.document(PRIVACY).get("starting_model"):
            return of_export | {"trained_since": True}
        source = self.checkpoint.source
        name = source.name if is_hub_name(source.name) else "a saved folder"
        return {"name": name, "revision": source.revision, "weights_sha256": source.weights_sha256}


def prepared_for_run(start: Checkpoint, config: Config, corpus: dict[str, Any]) -> Checkpoint:
    """With its depth, head, language and adapters. `corpus` is its report."""
    _check_settings(config)
    rng = generator(config.seed, Purpose.INITIAL_WEIGHTS)
    needs_head = config.new_head or not families.has_head(start)
    if families.is_whisper(start):
        own = config.pretrained
        usable = Pretrained(dropout=own.dropout, language=own.language, augment=own.augment)
        if config.new_head or own != usable:
            raise UsageError(
                "Whisper takes no new_head, and of the keys under `pretrained` only dropout, "
                "augment and language. The others are for CTC models."
            )
        start = transcribing(start)
    elif config.new_head and not families.writes_letters(start):
        raise UsageError(
            "Parakeet takes no new_head: it has 12.5 frames a second, which are too few for "
            "letters. Its own head can be trained."
        )
    try:
        start = families.in_language(start, config.pretrained.language or corpus["language"])
    except families.UnknownLanguage as error:
        if config.pretrained.language or not needs_head:
            raise UsageError(
                f"{error} Set pretrained.language to the code of one that is close, such as en."
            ) from error
    with understood(start):
        if config.pretrained.blocks:
            start = with_blocks(start, config.pretrained.blocks)
        if needs_head:
            start = with_new_head(start, corpus["alphabet"], rng)
    start = start.with_weights(config.lora.factors(families.model_of(start).matrices, rng))
    model = build_pretrained(config, start)
    if not families.is_whisper(start):
        _ = model.tokenizer  # It refuses files that do not say what the tokens mean.
    if config.pretrained.blank_offsets and not isinstance(model, PretrainedCtc):
        raise UsageError("pretrained.blank_offsets is for CTC models. Set it to [].")
    if needs_head and HEAD in model.frozen:
        raise UsageError("The new head would stay random. Add lm_head.* to `train`.")
    return start


def _check_settings(config: Config) -> None:
    if config.tokenizer != Tokens() or config.model.custom:
        raise UsageError(
            f"{config.init_from} has its own network and tokenizer: leave `tokenizer` and "
            "model.custom out."
        )
    if config.shrink_norms != 1:
        raise UsageError(
            f"shrink_norms is for the built-in recogniser, not for {config.init_from}."
        )
    given = config.model
    usable = Model(dtype=given.dtype, remat=given.remat, attention=given.attention)
    if config.model != usable:
        log.warning("A pretrained model ignores `model`, but for dtype, remat and attention.")
    if config.augment != SpecAugment() and not config.pretrained.augment:
        log.warning("A pretrained model ignores `augment` unless pretrained.augment=true.")
