"""A finished or running experiment, with its newest weights."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fl_jax.config.settings import Model, Tokens
from fl_jax.errors import UsageError
from fl_jax.models import adapters
from fl_jax.models.pretrained.checkpoint import Checkpoint
from fl_jax.models.pretrained.families import without_adapters
from fl_jax.runs.checkpoints import read_newest
from fl_jax.runs.lineage import SpeakerUse
from fl_jax.runs.tokenizer_files import load_tokenizer
from fl_jax.speech.tokenizer import Tokenizer
from fl_jax.training.stored_run import StoredRun

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class OwnModel:
    """The paper's recogniser or a user's own. `described_by` are settings of its tokenizer."""

    settings: Model
    tokenizer: Tokenizer
    weights: Mapping[str, np.ndarray]
    described_by: tuple[Tokens, ...] = ()


class TrainedRun(StoredRun):
    """`weights` are those of its newest whole checkpoint."""

    def __init__(self, run: str | Path) -> None:
        super().__init__(run)
        self.round, (self.weights,) = read_newest(self.folder.checkpoints, "weights")
        if self.round < self.config.rounds:
            log.warning("%s is at round %d of %d.", run, self.round, self.config.rounds)

    @functools.cached_property
    def model(self) -> OwnModel | Checkpoint:
        """The whole of it, with any adapters merged."""
        if not self.is_pretrained:
            tokenizer, weights = load_tokenizer(self.folder), adapters.merged(self.weights)
            described_by = (self.config.tokenizer, self.recorded.tokenizer)
            return OwnModel(self.config.model, tokenizer, weights, described_by)
        start = self.pretrained_start(self.config.init_from)
        shapes = {name: x.shape for name, x in start.weights.items()}
        if any(shapes.get(name) != x.shape for name, x in self.weights.items()):
            raise UsageError(
                f"The checkpoints in {self.folder.path} do not fit the model that it began from. "
                "Put each run's own files back."
            )
        return without_adapters(start.with_weights(self.weights))

    def speaker_uses(self, rounds: int | None = None) -> list[SpeakerUse]:
        """What a run inherits that starts from these weights, or from those after `rounds`."""
        name = str(self.folder.path.resolve())
        own = self.ledger.uses_of(
            self.lineage.speakers, name, self.round if rounds is None else rounds
        )
        if self.ledger.contradiction:
            log.warning("%s counts as not private: %s.", name, self.ledger.contradiction)
        return [*self.lineage.earlier, *map(self.lineage.described, own)]
