"""Starts a run from the weights of another."""

from jaxtyping import PyTree

from fl_jax.config.settings import Config
from fl_jax.errors import UsageError
from fl_jax.runs.checkpoints import from_named_leaves, named_leaves
from fl_jax.speech.tokenizer import Subwords, Tokenizer
from fl_jax.training.tokenizers import kind_of
from fl_jax.training.trained import TrainedModel

_NEW_HEAD = "Set new_head=true to keep all of the seed but its head and tokenizer."


def inherited_tokenizer(seed: TrainedModel, config: Config, letters: str) -> Tokenizer:
    """The seed's tokenizer, if it can serve this corpus and these settings."""
    tokenizer, wanted = seed.tokenizer, config.tokenizer
    if odd := sorted(set(letters) ^ set(tokenizer.letters)):
        raise UsageError(
            f"The seed's alphabet and this corpus's differ in {''.join(odd)}.\n{_NEW_HEAD}"
        )
    if wanted.kind not in ("auto", kind_of(tokenizer)):
        raise UsageError(
            f"The seed writes with {kind_of(tokenizer)}, but tokenizer.kind={wanted.kind}.\n"
            + _NEW_HEAD
        )
    if (
        isinstance(tokenizer, Subwords)
        and wanted.kind != "auto"
        and wanted != seed.config.tokenizer
    ):
        raise UsageError(
            "The seed has other subwords than `tokenizer` describes. Set tokenizer.kind=auto to "
            f"use the seed's.\n{_NEW_HEAD}"
        )
    return tokenizer


def check_architecture(seed: TrainedModel, config: Config) -> None:
    def fixed_by_weights(config: Config) -> dict[str, object]:
        model = config.model
        if model.custom:
            return {"custom": model.custom}
        others = ("custom", "heads", "layer_norm", "positions")
        return model.size._asdict() | {key: getattr(model, key) for key in others}

    theirs, ours = fixed_by_weights(seed.config), fixed_by_weights(config)
    if changed := [key for key in theirs if key in ours and theirs[key] != ours[key]]:
        differences = (
            f"model.{key} is {theirs[key]} there and {ours[key]} here" for key in changed
        )
        raise UsageError(
            f"The seed {seed.folder.path} does not fit: {'; '.join(differences)}.\n"
            "Give this run the seed's model settings."
        )


def seeded_weights(seed: TrainedModel, fresh: PyTree, new_head: bool) -> PyTree:
    weights = named_leaves(fresh)
    for name, own in weights.items():
        if new_head and name.startswith("head."):
            continue
        found = seed.weights[name].shape if name in seed.weights else "missing"
        if found != own.shape:
            raise UsageError(
                f"The seed does not fit: {name} is {found} there and {own.shape} here."
            )
        weights[name] = seed.weights[name]
    return from_named_leaves(fresh, weights)
