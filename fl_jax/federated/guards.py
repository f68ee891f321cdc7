"""Catches uses of a round that would make its ε false without any error."""

import hashlib
import warnings
import weakref

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from fl_jax.federated.cohort import Cohort
from fl_jax.federated.server import ServerState
from fl_jax.privacy.plan import PrivacyPlan

# Both span algorithms, since a second phase is often built anew with another optimizer.
_fresh_counters: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()
_first_weights_by_key: dict[bytes, bytes] = {}

_SAMPLED_WEIGHTS = 64


def check_sampler(
    cohort: Cohort, plan: PrivacyPlan | None, cohort_size: float, is_noisy: bool
) -> None:
    """Refuses a cohort that is known not to be the plan's."""
    if (sampler := cohort.drawn_by) is None:
        return
    if plan is not None and sampler != plan.sampler(sampler.seed):
        raise ValueError(
            f"this cohort was drawn by {type(sampler).__name__}({sampler.population}, "
            f"{sampler.cohort_size}, sampling={sampler.sampling!r}, "
            f"separation={sampler.separation}, drop_out={sampler.drop_out}), which the plan does "
            "not account for: use plan.sampler(seed)"
        )
    if is_noisy and sampler.cohort_size != cohort_size:
        warnings.warn(
            f"The sampler draws {sampler.cohort_size} clients and the round divides by "
            f"{cohort_size}, so the sampler's σ_DP is not the round's. A PrivacyPlan sets both.",
            stacklevel=4,
        )


def warn_of_wrong_turn(cohort: Cohort, state: ServerState) -> None:
    """A separation holds only if round t takes its clients from the group of round t."""
    groups = 1 if cohort.drawn_by is None else cohort.drawn_by.groups
    if groups == 1 or cohort.drawn_for is None or isinstance(state.round, jax.core.Tracer):
        return
    if (cohort.drawn_for - int(state.round)) % groups:
        warnings.warn(
            "This cohort was drawn for another round than the state's, which can break the "
            "separation that ε rests on. Draw it for `int(state.round)`.",
            stacklevel=4,
        )


def note_fresh(state: ServerState) -> None:
    """Remembers that `state` is at round 0: to read its count later would stall the devices."""
    if not isinstance(state.round, jax.core.Tracer):
        _fresh_counters[id(state.round)] = state.round


def warn_of_replay(state: ServerState, key: PRNGKeyArray) -> None:
    """Warns where a key begins a second training from other weights, and so repeats its noise."""
    leaves = jax.tree.leaves(state.params)
    if id(state.round) not in _fresh_counters or any(
        isinstance(x, jax.core.Tracer) for x in (key, *leaves)
    ):
        return
    with jax.ensure_compile_time_eval():
        key_bytes = np.asarray(jax.random.key_data(key)).tobytes()
    weights = [x for x in leaves if jax.numpy.issubdtype(jax.numpy.result_type(x), np.floating)]
    samples = (np.asarray(x).ravel()[:: np.size(x) // _SAMPLED_WEIGHTS + 1] for x in weights)
    digest = hashlib.sha256(b"".join(sample.tobytes() for sample in samples)).digest()
    if _first_weights_by_key.setdefault(key_bytes, digest) != digest:
        warnings.warn(
            "This key has already begun a private training from other weights. `init` restarts "
            "the round count, so the same noise is added again, and no ε holds for the two "
            "together. To go on from trained weights, use `algorithm.next_phase(state)`. For an "
            "unrelated training, use another key.",
            stacklevel=4,
        )
