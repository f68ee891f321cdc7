"""The paper's recogniser, or a user's own: from random weights, a run or an export."""

import dataclasses
from pathlib import Path
from typing import Any, Self

from jaxtyping import PyTree

from fl_jax.config.parts import assembly
from fl_jax.config.settings import Config, Model, Pretrained, Tokens
from fl_jax.config.values import build_config
from fl_jax.data_prep.transcripts.text import TextRules
from fl_jax.errors import UsageError, users_mistake
from fl_jax.models import adapters
from fl_jax.models.pretrained.checkpoint import OWN_TYPE, SUBWORDS, Checkpoint, understood
from fl_jax.models.recognizer.architecture import Architecture
from fl_jax.models.recognizer.model import with_norms_shrunk
from fl_jax.models.speech_model import SpeechModel
from fl_jax.privacy.seeds import Purpose, seed_key
from fl_jax.runs.corpora import Corpus
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.sources.model_source import ExportFiles, ModelSource, Weights
from fl_jax.runs.start_files import kind_of, save_tokenizer
from fl_jax.speech.tokenizer import Characters, Subwords, Tokenizer
from fl_jax.trees.layers import from_named_leaves, named_leaves

_NEW_HEAD = "Set new_head=true to keep all of the starting model but its head and tokenizer."
# An export has only these: `custom` would import whatever the file names.
_EXPORTED_KEYS = [field.name for field in dataclasses.fields(Architecture)]


@dataclasses.dataclass(frozen=True, eq=False)
class OwnModel:
    """Without `weights` it is random. `described_by` are settings of its tokenizer."""

    settings: Model
    tokenizer: Tokenizer
    weights: Weights = dataclasses.field(default_factory=dict)
    described_by: tuple[Tokens, ...] = ()
    is_pretrained = False

    @property
    def digests(self) -> dict[str, str]:
        return {}

    @classmethod
    def random(cls, config: Config, corpus: Corpus) -> Self:
        _refuse_pretrained_keys(config)
        if config.shrink_norms != 1:
            raise UsageError("shrink_norms rescales a starting model: give one as init_from.")
        return cls(config.model, new_tokenizer(config.tokenizer, corpus))

    @classmethod
    def from_export(cls, export: Checkpoint) -> Self:
        with understood(export):
            config, origin = export.config, f"{export.source.name}: "
            given = ((origin, f"model.{key}", config["model"][key]) for key in _EXPORTED_KEYS)
            settings = build_config(given).model
            tokenizer: Tokenizer = Characters(config["letters"])
            if config["tokenizer"] == "sentencepiece":
                tokenizer = Subwords(config["letters"], export.files[SUBWORDS])
        return cls(settings, tokenizer, export.weights)

    def prepared(self, config: Config, corpus: Corpus) -> "OwnModel":
        _refuse_pretrained_keys(config)
        _check_architecture(self, str(config.init_from), config.model)
        if config.new_head:
            tokenizer = new_tokenizer(config.tokenizer, corpus)
        else:
            tokenizer = _inherited_tokenizer(self, config.tokenizer, corpus.report["alphabet"])
        return OwnModel(config.model, tokenizer).starting_from(self, config)

    def starting_from(self, start: ModelSource, config: Config) -> "OwnModel":
        """With this tokenizer, and the weights that a run takes over from `start`."""
        weights, model = start.weights, config.model
        if config.shrink_norms != 1:
            if model.custom or model.layer_norm != "pre":
                raise UsageError(
                    "shrink_norms needs the built-in recogniser, with model.layer_norm=pre."
                )
            weights = with_norms_shrunk(weights, config.shrink_norms)
        return dataclasses.replace(self, weights=weights)

    def for_training(self, config: Config) -> SpeechModel:
        model = assembly.build_model(config, self.tokenizer)
        if config.new_head and (config.train or config.lora.rank) and "head.kernel" in model.frozen:
            raise UsageError("The new head would stay random. Add head.* to `train`.")
        return model

    def first_weights(self, model: SpeechModel, config: Config) -> PyTree:
        fresh = model.init(seed_key(config.seed, Purpose.INITIAL_WEIGHTS))
        weights = named_leaves(fresh)
        for name, own in weights.items() if self.weights else ():
            if adapters.is_factor(name) or (config.new_head and name.startswith("head.")):
                continue
            found = self.weights[name].shape if name in self.weights else "missing"
            if found != own.shape:
                raise UsageError(
                    f"The starting model does not fit: {name} is {found} there and "
                    f"{own.shape} here."
                )
            weights[name] = self.weights[name]
        return from_named_leaves(fresh, weights)

    def save(self, folder: RunFolder) -> dict[str, Any]:
        save_tokenizer(folder, self.tokenizer)
        return {}

    def with_trained(self, weights: Weights) -> "OwnModel":
        return dataclasses.replace(self, weights=adapters.merged(weights))

    def in_language(self, language: str, *, is_asked: bool) -> "OwnModel":
        return self

    def for_inference(self) -> SpeechModel:
        model = assembly.build_model(Config(model=self.settings), self.tokenizer)
        shapes = {name: x.shape for name, x in named_leaves(model.weight_shapes).items()}
        if shapes != {name: x.shape for name, x in self.weights.items()}:
            raise UsageError(
                "Its weights do not fit its settings of `model` and its tokenizer. Put those back "
                "as they were."
            )
        return model

    def for_export(self) -> ExportFiles:
        if self.settings.custom:
            raise UsageError(
                "A run with model.custom cannot be exported: to open it would run the code that it "
                "names. Its weights are in the run's newest checkpoint."
            )
        config = {
            "model_type": OWN_TYPE,
            "model": {key: getattr(self.settings, key) for key in _EXPORTED_KEYS},
            "tokenizer": kind_of(self.tokenizer),
            "letters": self.tokenizer.letters,
        }
        files = {SUBWORDS: self.tokenizer.model} if isinstance(self.tokenizer, Subwords) else {}
        return ExportFiles(config, files, self.weights)

    def as_adapter(self) -> ExportFiles:
        raise UsageError("PEFT adapts only transformers' models. Export this without --adapter.")

    def ancestor(self) -> dict[str, Any]:
        return {"name": "random weights"}


def _refuse_pretrained_keys(config: Config) -> None:
    if config.pretrained != Pretrained():
        raise UsageError("The keys under `pretrained` need such a model as init_from.")


def new_tokenizer(settings: Tokens, corpus: Corpus) -> Tokenizer:
    """A vocabulary is part of the model, and carries no noise: it is never fitted on clients."""
    letters = corpus.report["alphabet"]
    if settings.kind != "sentencepiece":
        return Characters(letters)
    if settings.model is not None:
        with users_mistake(f"tokenizer.model={settings.model}: "):
            return Subwords(letters, Path(settings.model).expanduser().read_bytes())
    if settings.text is not None:
        with users_mistake(f"tokenizer.text={settings.text} must be UTF-8: "):
            lines = Path(settings.text).expanduser().read_text("utf-8-sig").splitlines()
        sentences = list(map(TextRules(letters, corpus.report["language"]), lines))
    elif corpus.public is not None and corpus.public.has_transcript().any():
        sentences = [corpus.public.text(index) for index in range(len(corpus.public))]
    else:
        raise UsageError(
            "Subwords need public text, since the clients' own would leak. Set tokenizer.text, "
            "tokenizer.model or partition.public_share."
        )
    with users_mistake("tokenizer.pieces: "):
        return Subwords.train(letters, sentences, settings.pieces)


def _inherited_tokenizer(start: OwnModel, wanted: Tokens, letters: str) -> Tokenizer:
    """The starting model's tokenizer, if it can serve this corpus and these settings."""
    tokenizer = start.tokenizer
    if odd := sorted(set(letters) ^ set(tokenizer.letters)):
        raise UsageError(
            f"The starting model's alphabet and this corpus's differ in {''.join(odd)}.\n"
            + _NEW_HEAD
        )
    if wanted.kind not in ("auto", kind_of(tokenizer)):
        raise UsageError(
            f"The starting model writes with {kind_of(tokenizer)}, but "
            f"tokenizer.kind={wanted.kind}.\n{_NEW_HEAD}"
        )
    is_described = wanted.kind == "auto" or wanted in start.described_by
    if isinstance(tokenizer, Subwords) and not is_described:
        raise UsageError(
            "The starting model has other subwords than `tokenizer` describes. Set "
            f"tokenizer.kind=auto to use those.\n{_NEW_HEAD}"
        )
    return tokenizer


def _check_architecture(start: OwnModel, name: str, settings: Model) -> None:
    def fixed_by_weights(model: Model) -> dict[str, object]:
        if model.custom:
            return {"custom": model.custom}
        others = ("custom", "heads", "layer_norm", "positions")
        return model.size._asdict() | {key: getattr(model, key) for key in others}

    theirs, ours = fixed_by_weights(start.settings), fixed_by_weights(settings)
    if changed := [key for key in theirs if key in ours and theirs[key] != ours[key]]:
        differences = (f"model.{x} is {theirs[x]} there and {ours[x]} here" for x in changed)
        raise UsageError(
            f"The starting model {name} does not fit: {'; '.join(differences)}.\n"
            "Give this run the same settings of `model`."
        )
