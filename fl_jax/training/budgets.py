"""Measures each layer on the public speakers, and makes clipping budgets of that."""

import dataclasses
from collections.abc import Callable

import numpy as np
from jaxtyping import PyTree

from fl_jax.config.parts import assembly, feeding
from fl_jax.config.settings import Config
from fl_jax.data import partition
from fl_jax.data.utterances import Utterances
from fl_jax.data.waves.cohorts import WaveCounts
from fl_jax.errors import UsageError
from fl_jax.execution.placement import Placement
from fl_jax.federated.diagnostics import Diagnostics
from fl_jax.models.speech_model import SpeechModel
from fl_jax.privacy.clipping import GlobalClip, PerLayerClip
from fl_jax.privacy.plan import PrivacyPlan
from fl_jax.privacy.seeds import Purpose, generator, seed_key
from fl_jax.runs.files import read_json
from fl_jax.runs.stored_run import StoredRun
from fl_jax.training.prefix_cache import PrefixCache
from fl_jax.trees.parts import trained_part

_MOST_SPEAKERS = 256
# A layer that the public speech happens not to move must still be able to learn.
_LEAST_SHARE = 1e-3


@dataclasses.dataclass(frozen=True, eq=False)
class PublicRound:
    """One round of the public speakers' training, from the first weights. It reads no client."""

    config: Config
    public: Utterances | None
    model: SpeechModel
    first_weights: Callable[[], PyTree]
    cache: PrefixCache | None
    placement: Placement

    def diagnose(self) -> dict[str, dict[str, float]]:
        """Each layer's diagnostics."""
        config, public, placement = self.config, self.public, self.placement
        assert public is not None
        if self.cache:
            self.cache.fill({"public speakers": public})
        clients = partition.by_speaker(public)
        everyone = PrivacyPlan(len(clients), len(clients), GlobalClip(config.clipping.bound))
        model = feeding.model_for_training(config, self.model, placement)
        algorithm = assembly.build_algorithm(config, model, placement, everyone)
        state = algorithm.init(model.for_round(self.first_weights()))
        chosen = generator(config.seed, Purpose.SAMPLING).permutation(len(clients))[:_MOST_SPEAKERS]
        cohorts = feeding.build_cohorts(config, public, clients, model, algorithm, config.seed)
        waves = cohorts.waves(placement.own_share(chosen), 0, WaveCounts())
        return Diagnostics(algorithm, rounds=1)(state, waves, seed_key(config.seed, Purpose.ROUNDS))

    def budgets(self, stored: StoredRun | None) -> dict[str, float] | None:
        """For clipping.split=public: C_h ∝ M_h^power, where M_h is the layer's mean gradient norm.

        Under any split, it refuses patterns in clipping.budgets that match nothing.
        """
        settings = self.config.clipping
        trained = trained_part(self.model.weight_shapes, [*self.model.frozen, *self.config.local])
        given = PerLayerClip(1.0, budgets=settings.budgets).layer_bounds(trained)
        if not (settings.measured and self.public and self.placement.is_present):
            return None
        if stored is not None:
            return read_json(stored.folder.budgets, "budgets")["budgets"]
        layers = self.diagnose()
        norms = np.array([layer["gradient_norm"] for layer in layers.values()])
        if not norms.any():
            raise UsageError(
                "clipping.split=public found no finite gradient on the public speakers."
            )
        shares = given * np.maximum((norms / norms.max()) ** settings.power, _LEAST_SHARE)
        bounds = settings.bound * shares / np.linalg.norm(shares)
        return dict(zip(layers, bounds.tolist(), strict=True))
