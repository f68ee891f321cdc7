"""Federated learning with user-level differential privacy, in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from fl_jax.federated.client_data import ClientData
from fl_jax.federated.cohort import Cohort
from fl_jax.federated.metrics import RoundMetrics
from fl_jax.federated.round import FederatedAveraging, ServerState, federated_averaging
from fl_jax.federated.sampling import CohortSampler
from fl_jax.federated.sharding import use_cpu_cores
from fl_jax.privacy.clipping import Clipping, GlobalClip, PerLayerClip
from fl_jax.privacy.noise import GaussianNoise

if TYPE_CHECKING:
    from fl_jax.data_prep.corpus import load_corpus
    from fl_jax.privacy.accounting import Guarantee, privacy_guarantee

# Imported on first use, so that the round needs only JAX and optax.
_LAZY = {
    "Guarantee": "fl_jax.privacy.accounting",
    "load_corpus": "fl_jax.data_prep.corpus",
    "privacy_guarantee": "fl_jax.privacy.accounting",
}

__all__ = [
    "ClientData",
    "Clipping",
    "Cohort",
    "CohortSampler",
    "FederatedAveraging",
    "GaussianNoise",
    "GlobalClip",
    "Guarantee",
    "PerLayerClip",
    "RoundMetrics",
    "ServerState",
    "federated_averaging",
    "load_corpus",
    "privacy_guarantee",
    "use_cpu_cores",
]


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
