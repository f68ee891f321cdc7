"""A model's state other than its weights. Only what stays on a client can follow its data."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from fl_jax.errors import UsageError
from fl_jax.trees.layers import dotted, layer_names, matching, named_leaves
from fl_jax.trees.parts import trained_part

# In a plain dict, only their names show BatchNorm's statistics: Flax's, and PyTorch's.
_STATISTICS = ({"mean", "var", "scale"}, {"mean", "var", "bias"}, {"running_mean", "running_var"})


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
    trained = trained_part(params, freeze)
    names, own = layer_names(params), set[str]()
    for pattern in local:
        if not (found := set(matching(pattern, names)).intersection(layer_names(trained))):
            raise UsageError(f"The local layers {pattern!r} are all frozen, so none would train.")
        own |= found
    if own.issuperset(layer_names(trained)):
        raise UsageError("`local` matches every trained layer, which leaves the server nothing.")
    _refuse_statistics([name for name in _running_statistics(trained) if name not in own], "params")
    for path, leaf in jax.tree.leaves_with_path(trained):
        if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} is {jnp.result_type(leaf)}. Every leaf must "
                "be a trainable float, or be named in `freeze`: other state would bypass clipping."
            )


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

    found = []
    nodes = jax.tree.leaves_with_path(tree, lambda x: _is_flax(x, "BatchStat") or is_plain_norm(x))
    for path, node in nodes:
        if is_plain_norm(node):
            node = {key: x for key, x in node.items() if str(key).endswith(("mean", "var"))}
        elif not (_is_flax(node, "BatchStat") or "batch_stats" in dotted(path)):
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
    return _is_flax(node, "RngState")


def _is_flax(node: object, kind: str) -> bool:
    """By name, so that the round need not import Flax."""
    return any(base.__name__ == kind for base in type(node).__mro__)
