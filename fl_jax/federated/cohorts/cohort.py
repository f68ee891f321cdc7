"""The data of one round's clients."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from fl_jax.execution.wave import AnyWave, DenseWave, Participant, RaggedBatches, RaggedWave
from fl_jax.privacy.sampling import CohortSampler, SamplerDesign
from fl_jax.trees.jaxprs import is_tracing


class _Batches:
    """A field that may be given `RaggedBatches`, and pads them only if somebody looks."""

    def __get__(self, cohort: "Cohort | None", _: object = None) -> PyTree:
        if cohort is None:
            raise AttributeError  # So the field has no default.
        given = vars(cohort)["batches"]
        return given.padded if isinstance(given, RaggedBatches) else given

    def __set__(self, cohort: "Cohort", batches: PyTree) -> None:
        vars(cohort)["batches"] = batches


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=[
        *("batches", "step_mask", "client_ids", "weights", "examples"),
        *("drawn_for", "reporting", "mean_weight", "mean_examples", "sampler_identity"),
    ],
    meta_fields=["continues", "drawn_by", "doubt"],
    drop_fields=["find_means"],
)
@dataclasses.dataclass(frozen=True)
class Cohort:
    """Every minibatch that some clients train on: a whole cohort, or one wave of a streamed one.

    Attributes:
      batches: A pytree with leaves [clients, steps, ...]. The loss gets one [client, step] of it.
      step_mask: bool [clients, steps]. A masked step changes nothing, whatever its batch holds.
        A client whose steps are all masked is padding.
      client_ids: 32-bit integers [clients], from which each client's randomness derives, and by
        which its memory is found. The default is the client's position in the cohort.
      weights: [clients], from 0 to 1, and applied after clipping. The default is 1.
      examples: [clients]: how many each client has, for `weighting="examples"`. The default is
        `weights`, which may then exceed 1, or else the number of each client's steps.
      continues: In a streamed round, the next wave holds further steps of these same clients.
      drawn_by: The sampler, if known, for the round to check against its plan. The cohort keeps
        its design, but not its secret.
      drawn_for: [clients]: the round that each was drawn for, if known. A round with noise refuses
        a number that it has had before.
      reporting: [clients]: for each, how many clients of that round report, if known. It includes
        those who have no examples, and decides the noise of secure aggregation.
      mean_weight, mean_examples: [clients]: for each, the whole population's mean of `weights`
        and of `examples`. A correction needs the one by which the round weighs.
      find_means: Gives those two, if they have not been found, since that reads every client.
      doubt: Why these clients may not be distinct people. A round with noise refuses them.
      sampler_identity: [clients]: `ClientData`'s word that this sampler drew them for `drawn_for`.
    """

    batches: PyTree = _Batches()
    step_mask: Any  # type: ignore[misc]  # mypy takes `_Batches` for a default.
    _: dataclasses.KW_ONLY
    client_ids: Any = None
    weights: Any = None
    examples: Any = None
    continues: bool = False
    drawn_by: CohortSampler | SamplerDesign | None = dataclasses.field(
        default=None, repr=False, compare=False
    )
    drawn_for: Any = dataclasses.field(default=None, repr=False, compare=False)
    reporting: Any = dataclasses.field(default=None, repr=False, compare=False)
    mean_weight: Any = dataclasses.field(default=None, repr=False, compare=False)
    mean_examples: Any = dataclasses.field(default=None, repr=False, compare=False)
    find_means: Callable[[], tuple[float, float]] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )
    doubt: str | None = dataclasses.field(default=None, repr=False, compare=False)
    sampler_identity: Any = dataclasses.field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if isinstance(self.drawn_by, CohortSampler):
            vars(self).update(drawn_by=self.drawn_by.design)


def as_waves(cohorts: Iterable[Cohort | AnyWave], weighting: str) -> Iterator[AnyWave]:
    """Checks each cohort, and fills in its defaults. Other waves pass as they are."""
    position, unfinished, steps = 0, None, 0
    for cohort in cohorts:
        if not isinstance(cohort, Cohort):
            if unfinished is not None:
                break
            yield cohort
            continue
        mask = _checked_mask(cohort)
        ids = position + np.arange(len(mask)) if cohort.client_ids is None else cohort.client_ids
        ids, steps = _for_each_client("client_ids", ids, mask), steps + mask.sum(axis=1)
        if len(ids) and not jax.dtypes.issubdtype(ids.dtype, np.integer):
            raise ValueError(f"client_ids must be integers; got {ids.dtype}")
        if unfinished is not None and not np.array_equal(ids, unfinished):
            raise ValueError("a wave that continues must be followed by the same client_ids")
        clients = Participant(ids.astype("uint32"), _weights(cohort, steps, weighting))
        if (ragged := _ragged_batches(cohort)) and unfinished is None and not is_tracing():
            yield RaggedWave(ragged, mask, clients)
        else:
            yield DenseWave(cohort.batches, mask, clients, unfinished is None, not cohort.continues)
        if cohort.continues:
            unfinished = ids
        else:
            position, unfinished, steps = position + len(mask), None, 0
    if unfinished is not None:
        raise ValueError("the last wave of a round cannot have continues=True")


def _ragged_batches(cohort: Cohort) -> RaggedBatches | None:
    given = vars(cohort)["batches"]
    return given if isinstance(given, RaggedBatches) else None


def _checked_mask(cohort: Cohort) -> Any:
    if _ragged_batches(cohort):
        return cohort.step_mask
    mask = _array(cohort.step_mask).astype(bool)
    if mask.ndim != 2:
        raise ValueError(f"step_mask must have the shape [clients, steps]; got {mask.shape}")
    for path, leaf in jax.tree.leaves_with_path(cohort.batches):
        if np.shape(leaf)[:2] != mask.shape:
            raise ValueError(
                f"batches{jax.tree_util.keystr(path)} has the shape {np.shape(leaf)}, which "
                f"must begin with step_mask's [clients, steps] = {mask.shape}"
            )
    return mask


def _weights(cohort: Cohort, steps: Any, weighting: str) -> Any:
    by_examples = weighting == "examples"
    given = [cohort.examples, cohort.weights, steps] if by_examples else [cohort.weights]
    chosen = next((x for x in given if x is not None), np.ones(len(steps)))
    with jax.ensure_compile_time_eval():
        weights = _for_each_client("weights", chosen, steps).astype("float32")
        is_above_one = (weights > 1).any()
    # The arguments of a user's jit cannot be read. There the algorithm takes such a weight as 1.
    if not (by_examples or isinstance(is_above_one, jax.core.Tracer)) and is_above_one:
        raise ValueError(
            "weights above 1 would let a client pass the clipping bound. To weigh clients by their "
            'numbers of examples, give `federated_averaging` weighting="examples"; under noise, '
            "use min(1, examples / cap), as `ClientData(weight_cap=...)` does"
        )
    return weights


def _for_each_client(name: str, values: Any, like: Any) -> Any:
    if (values := _array(values)).shape != (len(like),):
        raise ValueError(f"{name} must have the shape ({len(like)},); got {values.shape}")
    return values


def _array(values: Any) -> Any:
    """What is on the host stays there, so that no operation on it is compiled."""
    on_device = any(isinstance(x, jax.Array) for x in jax.tree.leaves(values))
    return jax.numpy.asarray(values) if on_device else np.asarray(values)
