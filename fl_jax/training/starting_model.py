"""Starts a run from the weights of another."""

from jaxtyping import PyTree

from fl_jax.config.settings import Model, Tokens
from fl_jax.errors import UsageError
from fl_jax.models.adapters import is_factor
from fl_jax.runs.tokenizer_files import kind_of
from fl_jax.speech.tokenizer import Subwords, Tokenizer
from fl_jax.training.trained_run import OwnModel
from fl_jax.trees.layers import from_named_leaves, named_leaves

_NEW_HEAD = "Set new_head=true to keep all of the starting model but its head and tokenizer."


def inherited_tokenizer(start: OwnModel, wanted: Tokens, letters: str) -> Tokenizer:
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


def check_architecture(start: OwnModel, name: str, settings: Model) -> None:
    def fixed_by_weights(model: Model) -> dict[str, object]:
        if model.custom:
            return {"custom": model.custom}
        others = ("custom", "heads", "layer_norm", "positions")
        return model.size._asdict() | {key: getattr(model, key) for key in others}

    theirs, ours = fixed_by_weights(start.settings), fixed_by_weights(settings)
    if changed := [key for key in theirs if key in ours and theirs[key] != ours[key]]:
        differences = (
            f"model.{key} is {theirs[key]} there and {ours[key]} here" for key in changed
        )
        raise UsageError(
            f"The starting model {name} does not fit: {'; '.join(differences)}.\n"
            "Give this run the same settings of `model`."
        )


def starting_weights(start: OwnModel, fresh: PyTree, new_head: bool) -> PyTree:
    weights = named_leaves(fresh)
    for name, own in weights.items():
        if is_factor(name) or (new_head and name.startswith("head.")):
            continue
        found = start.weights[name].shape if name in start.weights else "missing"
        if found != own.shape:
            raise UsageError(
                f"The starting model does not fit: {name} is {found} there and {own.shape} here."
            )
        weights[name] = start.weights[name]
    return from_named_leaves(fresh, weights)
