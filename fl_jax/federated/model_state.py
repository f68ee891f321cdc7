"""A model's state other than its weights. Only what stays on a client can follow its data."""

import contextlib
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath
from jaxtyping import Array, PyTree

from fl_jax.errors import UsageError
from fl_jax.trees.layers import dotted, layer_names, matching, named_leaves
from fl_jax.trees.parts import trained_part

# In a plain dict, only their names show BatchNorm's statistics: Flax's, and PyTorch's.
_STATISTICS = ({"mean", "var", "scale"}, {"mean", "var", "bias"}, {"running_mean", "running_var"})

_SPLIT = (
    "Split an Equinox model with `params, rest = eqx.partition(model, eqx.is_inexact_array)`, and "
    "begin the loss with `model = eqx.combine(params, rest)`."
)
# Equinox's classes whose arrays `eqx.partition` takes for weights.
_NO_WEIGHTS = {
    "Dropout": "Give Dropout a Python number, as in `eqx.nn.Dropout(float(rate))`.",
    "StateIndex": "Build the model with `model, state = eqx.nn.make_with_state(Model)(...)`.",
}
_KEEP_STATE = (
    "It would follow the clients' data unclipped. Name the whole State in `freeze` if it came from "
    'public data. Or name it in `local`, pass it as `optax.tree.cast(state, "float32")`, and let '
    "the loss read `optax.tree.cast_like(floats, state)`."
)


def require_trainable(params: PyTree, freeze: Sequence[str], local: Sequence[str] = ()) -> None:
    if not jax.tree.leaves(params):
        raise ValueError("params holds no arrays")
    for path, node in jax.tree.leaves_with_path(params, is_leaf=_is_random_state):
        if _is_random_state(node):
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} is a Flax random state, which would draw one "
                "mask for every client and step. Build the layer without `rngs`, and call it with "
                "the loss's key, as in `dropout(x, rngs=nnx.Rngs(key))`."
            )
    _require_arrays(params, freeze)
    trained = trained_part(params, freeze)
    names, own = layer_names(params), set[str]()
    for pattern in local:
        if not (found := set(matching(pattern, names)).intersection(layer_names(trained))):
            raise UsageError(f"The local layers {pattern!r} are all frozen, so none would train.")
        own |= found
    if own.issuperset(layer_names(trained)):
        raise UsageError("`local` matches every trained layer, which leaves the server nothing.")
    _require_equinox_weights(trained, own)
    _refuse_statistics([name for name in _running_statistics(trained) if name not in own], "params")
    for path, leaf in jax.tree.leaves_with_path(trained):
        if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} is {jnp.result_type(leaf)}. Every leaf must "
                "be a trainable float, or be named in `freeze`: other state would bypass clipping."
            )


def _require_arrays(params: PyTree, freeze: Sequence[str]) -> None:
    """A Python number may be a weight, but in an Equinox module it is a setting, such as a rate."""
    others = {path: x for path, x in jax.tree.leaves_with_path(params) if not hasattr(x, "dtype")}
    settings = [path for path, _ in _leaves_inside(params, "Module") if path in others]
    refused = [path for path, x in others.items() if not isinstance(x, numbers.Number)]
    if not refused:
        # A frozen number reaches the loss as an array, on which a flag's `if` would fail.
        trained = named_leaves(trained_part(params, freeze))
        refused = [x for x in settings if dotted(x) in trained or isinstance(others[x], bool)]
    if refused:
        remedy = _SPLIT if refused[0] in settings else "Let the loss refer to it directly."
        raise ValueError(f"params{jax.tree_util.keystr(refused[0])} is no array. {remedy}")


def _require_equinox_weights(trained: PyTree, local: set[str]) -> None:
    for kind, remedy in _NO_WEIGHTS.items():
        for path, _ in _leaves_inside(trained, kind):
            raise ValueError(f"params{jax.tree_util.keystr(path)} would be trained. {remedy}")
    for path, leaf in _leaves_inside(trained, "State"):
        if dotted(path) not in local or not jnp.issubdtype(leaf.dtype, jnp.floating):
            raise ValueError(f"The layer {dotted(path)} is in an Equinox State. {_KEEP_STATE}")


@contextlib.contextmanager
def explained_state() -> Iterator[None]:
    """Around the loss. Equinox tells a constant from an array on the mesh, and does not say so."""
    try:
        yield
    except ValueError as error:
        if not str(error).startswith("Old and new values have different structures"):
            raise
        raise ValueError(
            "In a round, Equinox sets only a State that is among the params, as in `(params, "
            'state)`, and never to a constant. So build BatchNorm with `mode="batch"`. '
            f"Equinox said: {error}"
        ) from error


def metrics_and_new_values(aux: PyTree, local: PyTree) -> tuple[PyTree, dict[str, Array]]:
    """What the loss returns under the name of one of the `local` layers is no metric."""
    if not (given := named_leaves(local)):
        return aux, {}
    new_values = {}
    for name, value in named_leaves(aux).items():
        # A layer that comes back as it was given must keep its optimizer's step.
        if name in given and value is not given[name]:
            if jnp.shape(value) != jnp.shape(given[name]):
                raise ValueError(f"the loss gives the local layer {name} another shape")
            new_values[name] = value
    metrics = jax.tree.map_with_path(lambda path, x: None if dotted(path) in given else x, aux)
    return metrics, new_values


def require_kept_statistics(
    trained: PyTree, metrics: PyTree, new_values: Mapping[str, Array]
) -> None:
    """Refuses local statistics that the loss never changes, and others that it returns."""
    if missing := [name for name in _running_statistics(trained) if name not in new_values]:
        raise ValueError(
            f"the local statistic {missing[0]} of BatchNorm would never change. Set has_aux=True, "
            "and return the new statistics beside the loss, under their names in params"
        )
    _refuse_statistics(_running_statistics(metrics, in_plain_dicts=False), "the loss's metrics")


def _running_statistics(tree: PyTree, *, in_plain_dicts: bool = True) -> list[str]:
    """The names of the state that BatchNorm keeps."""

    def is_plain_norm(node: object) -> bool:
        return in_plain_dicts and _names_statistics(node)

    def is_state(node: object) -> bool:
        return _is_a(node, "flax", "BatchStat") or _is_a(node, "equinox", "State")

    found = []
    nodes = jax.tree.leaves_with_path(tree, lambda x: is_state(x) or is_plain_norm(x))
    for path, node in nodes:
        if is_plain_norm(node):
            node = {key: x for key, x in node.items() if str(key).endswith(("mean", "var"))}
        elif not (is_state(node) or "batch_stats" in dotted(path)):
            continue
        found += [dotted((*path, *inner)) for inner, _ in jax.tree.leaves_with_path(node)]
    return found


def _refuse_statistics(names: Sequence[str], where: str) -> None:
    if names:
        raise ValueError(
            f"{names[0]}, in {where}, is one of BatchNorm's running statistics. Such state follows "
            "the clients' data without passing through clipping: name it in `local`, use LayerNorm "
            "or GroupNorm, or freeze statistics that came from public data."
        )


def _names_statistics(node: object) -> bool:
    if not isinstance(node, Mapping):
        return False
    present = {name for name, value in node.items() if jax.tree.leaves(value)}
    return any(names <= present for names in _STATISTICS)


def _is_random_state(node: object) -> bool:
    return _is_a(node, "flax", "RngState")


def _leaves_inside(tree: PyTree, kind: str) -> Iterator[tuple[KeyPath, Any]]:
    """Of the nodes of that class of Equinox's."""
    for path, node in jax.tree.leaves_with_path(tree, lambda x: _is_a(x, "equinox", kind)):
        if _is_a(node, "equinox", kind):
            yield from ((path + inner, leaf) for inner, leaf in jax.tree.leaves_with_path(node))


def _is_a(node: object, library: str, kind: str) -> bool:
    """By name, so that the round need import neither Flax nor Equinox."""
    bases = type(node).__mro__
    return any(base.__name__ == kind and base.__module__.startswith(library) for base in bases)
