"""Says which clipping suits a starting model, from public speakers alone."""

import dataclasses
import math
from typing import Any

import numpy as np

from fl_jax.federated.diagnostics import imbalance
from fl_jax.training.experiment import Experiment

# On dev in the study of imbalance, `dim` won from 1.6 upwards, and not at 1.1.
LEAST_IMBALANCE_FOR_DIM = 1.5


@dataclasses.dataclass(frozen=True)
class ClippingAdvice:
    imbalance: float
    use: str

    @property
    def settings(self) -> dict[str, Any]:
        if self.use == "global":
            return {"clipping.kind": "global"}
        return {"clipping.kind": "per_layer", "clipping.split": "dim"}


def advise_on_clipping(setup: Experiment) -> ClippingAdvice | None:
    """None without a starting model and public speakers. It reads no client, so it costs no ε."""
    if not (setup.config.init_from and setup.corpus.public):
        return None
    layers = setup.public_round.diagnose().values()
    found = imbalance(*(np.array([x[key] for x in layers]) for key in ("size", "update_norm")))
    if math.isnan(found):
        return None
    return ClippingAdvice(found, "dim" if found >= LEAST_IMBALANCE_FOR_DIM else "global")
