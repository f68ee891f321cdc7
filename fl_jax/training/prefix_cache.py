"""Keeps the output of a pretrained model's frozen prefix on disk, so that it is computed once."""

import contextlib
import logging
import shutil
from collections.abc import Mapping, Sequence
from typing import Self

from rich.filesize import decimal

from fl_jax.caches import cache_folder, cache_path
from fl_jax.config.settings import Config
from fl_jax.data.utterances import Utterances
from fl_jax.evaluation.decoding.batching import RowMapper
from fl_jax.execution.placement import SHARE_OF_LIMIT, Placement
from fl_jax.models.pretrained.families import Pretrained
from fl_jax.models.speech_model import SpeechModel
from fl_jax.progress import progress_bar
from fl_jax.runs.corpora import Corpus
from fl_jax.speech.features.stored_features import StoredFeatures

log = logging.getLogger(__name__)

# Raise it when a prefix's output or its file changes, so that no stale copy is used.
_VERSION = 3
# About what a host reads, checks and sends, from a quick local disk.
_BYTES_A_SECOND = 3e9


class PrefixCache:
    """One folder for each corpus and prefix, which any number of runs may fill and read.

    Attributes:
      rest: The model that reads from it.
    """

    def __init__(self, model: Pretrained, fingerprint: str, placement: Placement) -> None:
        self._model, self._placement = model, placement
        self._root = cache_path() / "prefixes"
        name = f"v{_VERSION}-{fingerprint[:16]}-{model.prefix_digest()[:16]}"
        self.rest = model.after_prefix(self._root / name)
        assert isinstance(self.rest.front_end, StoredFeatures)
        self._stored = self.rest.front_end
        self._prefix = RowMapper(model.prefix, model, placement, is_private=True)
        self._sound: set[str] = set()
        self._has_said_where = False

    @classmethod
    def if_it_helps(
        cls, model: SpeechModel, corpus: Corpus, config: Config, placement: Placement
    ) -> Self | None:
        most_bytes = 1e9 * config.speed.disk_cache_gb
        if not (isinstance(model, Pretrained) and model.prefix_stages and most_bytes):
            return None
        cache = cls(model, corpus.report["fingerprint"], placement)
        if not (placement.performance.always_cache_prefix or cache.saves_time(config.model.dtype)):
            log.info("These devices compute the frozen layers sooner than they could be read.")
            return None
        return cache if cache.has_room(corpus.splits, most_bytes) else None

    def saves_time(self, dtype: str) -> bool:
        """A host reads while its devices compute, but it may not keep up with many quick ones."""
        positions, local = self._model.row_lengths.at_once_on_cpu, self._placement.local
        rate = SHARE_OF_LIMIT * local.matmul_rate(dtype)
        without_cache = self._model.step_operations(1, positions) / rate
        reading = positions * self._stored.channels * self._stored.dtype.itemsize / _BYTES_A_SECOND
        return all(self._placement.gather(bool(reading < without_cache)))

    def has_room(self, splits: Sequence[Utterances], most_bytes: float) -> bool:
        """On every process. Where it has none, a warning says so."""
        needed = sum(int(self._stored.byte_count(split.samples).sum()) for split in splits)
        to_write = sum(
            int(self._stored.byte_count(split.samples[self.missing(split)]).sum())
            for split in splits
        )
        free = 0
        with contextlib.suppress(OSError):
            cache_folder()
            self._root.mkdir(mode=0o700, exist_ok=True)
            free = shutil.disk_usage(self._root).free
        if all(self._placement.gather(needed <= most_bytes and to_write <= free)):
            return True
        log.warning(
            "The frozen layers will be computed at every step: their output takes %s, "
            "speed.disk_cache_gb allows %s, and %s has %s free.",
            decimal(needed),
            decimal(int(most_bytes)),
            self._root,
            decimal(free),
        )
        return False

    def fill(self, splits: Mapping[str, Utterances]) -> None:
        """Every utterance, so that the files do not show whom a run has sampled."""
        for name, split in splits.items():
            own = self._placement.own_share(range(len(split)))
            self._compute(name, split, [index for index in self.missing(split) if index in own])
            self._placement.gather(None)
            self._compute(name, split, self.missing(split))  # Each may have a disk of its own.

    def missing(self, split: Utterances) -> list[int]:
        """Those with no sound file. One that has passed its checksum is not read again here."""
        places = [split.place(index) for index in range(len(split))]
        self._sound.update(x for x in places if x not in self._sound and self._stored.is_sound(x))
        return [index for index, place in enumerate(places) if place not in self._sound]

    def _compute(self, name: str, split: Utterances, indices: list[int]) -> None:
        if not indices:
            return
        if not self._has_said_where:
            log.info("Keeping the frozen layers' output in %s.", self._root)
            self._has_said_where = True
        front_end = self._model.front_end
        frames = {index: int(front_end.frame_count(split.samples[index])) for index in indices}
        params = self._placement.local.place(self._model.for_round(self._model.prefix_weights()))
        outputs = self._prefix(params, frames, lambda some: split.features(front_end, some))
        with progress_bar(f"frozen layers on {name}") as update:
            for done, (index, features) in enumerate(outputs, start=1):
                self._stored.write(split.place(index), features)
                update(done, len(indices))
