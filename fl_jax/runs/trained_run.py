"""A finished or running experiment, with its newest weights."""

import dataclasses
import functools
import logging
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

from fl_jax.errors import users_mistake
from fl_jax.execution.client_store import ClientStore, read_store
from fl_jax.runs.checkpoints import clients_path, read_newest
from fl_jax.runs.files import DamagedFile, read_json
from fl_jax.runs.ledger.lineage import SpeakerUse
from fl_jax.runs.sources.model_source import ModelSource, Weights
from fl_jax.runs.sources.public_model import PublicModel
from fl_jax.runs.stored_run import StoredRun

log = logging.getLogger(__name__)


class TrainedRun(StoredRun):
    """`weights` are those of its newest whole checkpoint."""

    def __init__(self, run: str | Path) -> None:
        super().__init__(run)
        found = read_newest(self.folder.checkpoints, "weights", clients=self._held_open)
        self.round, (self.weights, self._memories_file) = found
        if self.round < self.config.rounds:
            log.warning("%s is at round %d of %d.", run, self.round, self.config.rounds)

    @functools.cached_property
    def model(self) -> ModelSource:
        """The whole of it, with any adapters merged, and the blank's offset that dev chose."""
        return self._model_with(self.weights)

    def personal_models(self, speakers: Iterable[str]) -> dict[str, Callable[[], ModelSource]]:
        """For those of them who have trained local layers in this run."""
        if not (self.config.local and self.ledger.speakers_are_clients):
            return {}
        wanted = set(speakers)
        clients = {name: n for n, name in enumerate(self.lineage.speakers) if name in wanted}
        store = self._memories if clients else {}

        def model_of(client: int) -> ModelSource:
            memory = store[client].items()
            own = {
                name.removeprefix("local."): x for name, x in memory if name.startswith("local.")
            }
            return self._model_with(self.weights | own)

        return {name: functools.partial(model_of, n) for name, n in clients.items() if n in store}

    def _held_open(self, path: Path) -> IO[bytes] | None:
        """A run that goes on may remove the memories before they are needed."""
        if not (self.config.local and path.exists()):
            return None
        file = path.open("rb")
        weakref.finalize(self, file.close)
        return file

    @functools.cached_property
    def _memories(self) -> ClientStore:
        return read_store(clients_path(self.folder.checkpoints, self.round), self._memories_file)

    @functools.cached_property
    def _start(self) -> ModelSource:
        return self.start(self.config.init_from)

    def _model_with(self, weights: Weights) -> ModelSource:
        start = self._start
        with users_mistake(f"{self.folder.path}: "):
            model = start.with_trained(weights)
        if isinstance(model, PublicModel) and self.blank_offset:
            return model.with_blank_lowered(self.blank_offset)
        return model

    @functools.cached_property
    def blank_offset(self) -> float:
        """Dev chooses it at the end of a run. Until then it is the first of the run's offsets."""
        if not (offsets := self.config.pretrained.blank_offsets):
            return 0
        if self.folder.decoding.exists():
            chosen = read_json(self.folder.decoding, "round", "blank_offset")
            return chosen["blank_offset"] if chosen["round"] == self.round else offsets[0]
        if self.folder.summary.exists():
            raise DamagedFile(self.folder.decoding, "Running the experiment writes it again.")
        return offsets[0]

    def speaker_uses(self, rounds: int | None = None) -> list[SpeakerUse]:
        """What a run inherits that starts from these weights, or from those after `rounds`."""
        name = str(self.folder.path.resolve())
        own = self.ledger.uses_of(
            self.lineage.speakers, name, self.round if rounds is None else rounds
        )
        if self.ledger.contradiction:
            log.warning("%s counts as not private: %s.", name, self.ledger.contradiction)
        chosen = [dataclasses.replace(use, run=name) for use in self.uses_of_choice]
        return [*self.lineage.earlier, *chosen, *map(self.lineage.described, own)]
