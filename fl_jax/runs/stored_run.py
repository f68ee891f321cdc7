"""A run as its folder records it, without or with its weights, wherever that folder now lies."""

import dataclasses
import functools
import hashlib
import io
import logging
import math
import os
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from fl_jax.config.files import load_config
from fl_jax.config.settings import Config
from fl_jax.config.values import from_yaml, to_settings
from fl_jax.errors import UsageError, users_mistake
from fl_jax.execution.client_store import ClientStore, read_store
from fl_jax.models.pretrained.hub import is_hub_name
from fl_jax.runs.checkpoints import clients_path, read_newest
from fl_jax.runs.files import DamagedFile, read_json
from fl_jax.runs.folder import UNNAMED_NORMALIZER, RunFolder
from fl_jax.runs.ledger import ledger_files
from fl_jax.runs.ledger.ledger import Ledger
from fl_jax.runs.ledger.lineage import Lineage, SpeakerUse
from fl_jax.runs.scored_data import ScoredData
from fl_jax.runs.seals import file_digest, inputs_digest
from fl_jax.runs.sources.model_source import ModelSource, Weights
from fl_jax.runs.sources.own_model import OwnModel
from fl_jax.runs.sources.public_model import PublicModel
from fl_jax.runs.start_files import load_pretrained, load_tokenizer
from fl_jax.runs.upgrade import documents, format1

log = logging.getLogger(__name__)


class StoredRun:
    """Users edit config.yaml, so the settings come from run.json and every ε from the ledger."""

    def __init__(self, path: str | Path) -> None:
        self.folder = RunFolder(path)
        self.record = documents.record(self.folder)

    @functools.cached_property
    def recorded(self) -> Config:
        """The settings with which the run last began or resumed."""
        return from_yaml("\n".join(self.record["config"]), f"{self.folder.record}: ")

    @functools.cached_property
    def config(self) -> Config:
        """`recorded`, with `data` and `extrapolate` as config.yaml has them, and moved paths."""
        config, path = self.recorded, self.folder.config
        if path.exists() and path.read_text("utf-8", "replace") != "\n".join(self.record["config"]):
            try:
                edited = load_config(path)
            except UsageError as error:
                log.warning("Using the settings in %s. %s", self.folder.record, error)
            else:
                data = edited.data or config.data
                config = dataclasses.replace(config, data=data, extrapolate=edited.extrapolate)
        return self.with_paths_followed(config)

    def with_paths_followed(self, config: Config) -> Config:
        """A recorded path that is gone is looked for as if it had moved with the run."""
        recorded, moved = self.recorded.paths.values(), {}
        for key, path in config.paths.items():
            is_gone = key != "out" and path in recorded and not Path(path).exists()
            if is_gone and Path(self.moved_along(path)).exists():
                moved[key] = self.moved_along(path)
        return config.with_settings(moved)

    def has_its_own_out(self, given: Config) -> bool:
        """Whether `given` has the `out` that the run wrote, though it may have moved since."""
        if "config" in self.folder.read_record():
            return given.out == self.recorded.out
        return format1.has_its_own_out(self.folder, given, self.config.data != self.recorded.data)

    def moved_along(self, path: str) -> str:
        from_run = os.path.relpath(path, str(self.recorded.out))
        return str((self.folder.path.resolve() / from_run).resolve())

    def scored_data(self, split: str) -> ScoredData:
        fingerprint = self.record["corpus"]["fingerprint"]
        is_held_out = split in documents.held_out(self.record, self.config)
        return ScoredData.of_run(self.config, fingerprint, split, self.normalizer, is_held_out)

    @functools.cached_property
    def normalizer(self) -> str:
        """That of the run's scores."""
        summary = self.folder.read_summary()
        return (summary["test"] if summary else self.record).get("normalizer", UNNAMED_NORMALIZER)

    def start(self, init_from: str | None) -> ModelSource:
        """The model at round 0, or for our own recogniser just its settings and tokenizer.

        A pretrained model's folder that has moved is looked for at `init_from`, too.
        """
        if "pretrained" not in self.record:
            described_by = (self.config.tokenizer, self.recorded.tokenizer)
            return OwnModel(self.config.model, load_tokenizer(self.folder), {}, described_by)
        source = read_json(self.folder.pretrained, "source")["source"]
        places = [self.moved_along(source["name"]), init_from]
        folders = [place for place in places if place and not is_hub_name(place)]
        return PublicModel(load_pretrained(self.folder, folders), dtype=self.config.model.dtype)

    @functools.cached_property
    def lineage(self) -> Lineage:
        return ledger_files.read_stored(self.folder)[1]

    @functools.cached_property
    def ledger(self) -> Ledger:
        """With every round that has been written out so far."""
        return ledger_files.read_ledger(self.folder, self.recorded)

    @property
    def uses_of_choice(self) -> tuple[SpeakerUse, ...]:
        """Whose speech made a study choose it, or a model behind it."""
        return self.ledger.choice.uses if self.ledger.choice else ()

    def require_consistent(self) -> None:
        if reason := self.ledger.contradiction:
            raise UsageError(
                f"{self.folder.path}: {reason}.\nPut that back as it was. If rounds were taken "
                "both before and after a change, the run has no ε."
            )

    def privacy(self) -> dict[str, Any]:
        """The guarantee of all that the run has written so far."""
        self.require_consistent()
        if not self.ledger.rounds_counted:
            raise UsageError(f"{self.folder.path} has not taken a round yet.")
        self.ledger.warn_of_large_deltas(self.config.extrapolate)
        return self.ledger.summary(self.config.extrapolate)

    def accounting_settings(self) -> dict[str, Any]:
        """The run's settings, under the names that `privacy_guarantee` gives them."""
        self.require_consistent()
        ledger, parameters = self.ledger, self.ledger.parameters
        found = {
            "population": len(self.lineage.speakers) + self.recorded.canaries.speakers,
            "cohort_size": parameters.cohort_size,
            "rounds": max(self.recorded.rounds, ledger.rounds),
            "delta": ledger.delta,
            "sampling": parameters.sampling,
            "accountant": ledger.accountant,
            "noise": parameters.correlation.kind,
            "separation": parameters.separation,
        }
        if parameters.correlation.bits:
            found["bits"] = parameters.correlation.bits
        if parameters.noise_multiplier:
            found["sigma"] = parameters.sigma
        return found

    def settings_as_taken(self) -> dict[str, Any]:
        """Every dotted key. Where the ledger knows a value, that is the ledger's."""
        settings = to_settings(self.recorded)
        ledger, parameters = self.ledger, self.ledger.parameters
        z, sigma = parameters.noise_multiplier, parameters.sigma
        noise = self.recorded.privacy
        if noise.sigma is not None and not math.isclose(noise.sigma, sigma):
            settings["privacy.sigma"] = sigma
        elif noise.noise_multiplier is not None or noise.noisy != bool(z):
            settings["privacy.noise_multiplier"] = z
        if not z:
            return settings
        return settings | {
            "cohort_size": parameters.cohort_size,
            "sampling": parameters.sampling,
            "partition.kind": "speaker" if ledger.speakers_are_clients else "iid",
            "privacy.epsilon": ledger.target,
            "privacy.delta": ledger.delta,
            "privacy.accountant": ledger.accountant,
            "privacy.secret_seed": ledger.secret_seed,
        }


class TrainedRun(StoredRun):
    """A finished or running one. `weights` are those of its newest whole checkpoint."""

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

    @functools.cached_property
    def fingerprint(self) -> str | None:
        """Of all that its models are made from. None where a user's code is among that."""
        if self.config.model.custom:
            return None
        folder, digest = self.folder, hashlib.sha256()
        for name in sorted(self.weights):
            digest.update(name.encode())
            digest.update(np.ravel(self.weights[name]).view(np.uint8).data)
        owners = None
        if self._memories_file:
            self._memories_file.seek(0)
            digest.update(hashlib.file_digest(self._memories_file, "sha256").digest())
            owners = self.ledger.speakers_are_clients and self.lineage.speakers
        # Each of these states the digests of the larger files that go with it.
        start = [file_digest(path) for path in (folder.tokenizer, folder.pretrained)]
        settings = dataclasses.asdict(self.config.model)
        return inputs_digest(digest.hexdigest(), owners, start, settings, self.blank_offset)

    def personal_models(self, speakers: Iterable[str]) -> dict[str, Callable[[], ModelSource]]:
        """For those of them who have trained local layers in this run."""
        if not (self.config.local and self.ledger.speakers_are_clients):
            return {}
        wanted = set(speakers)
        clients = {name: n for n, name in enumerate(self.lineage.speakers) if name in wanted}
        store = self._memories if clients else {}

        def model_of(client: int) -> ModelSource:
            memory = store[client].items()
            own = {key.removeprefix("local."): x for key, x in memory if key.startswith("local.")}
            return self._model_with(self.weights | own)

        return {name: functools.partial(model_of, n) for name, n in clients.items() if n in store}

    def _held_open(self, path: Path) -> io.BufferedReader | None:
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
        name, rounds = str(self.folder.path.resolve()), self.round if rounds is None else rounds
        own = self.ledger.uses_of(self.lineage.speakers, name, rounds)
        if self.ledger.contradiction:
            log.warning("%s counts as not private: %s.", name, self.ledger.contradiction)
        chosen = [dataclasses.replace(use, run=name) for use in self.uses_of_choice]
        return [*self.lineage.earlier, *chosen, *map(self.lineage.described, own)]
