"""Keeps the output of a pretrained model's frozen prefix on disk, so that it is computed once."""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import platformdirs
from rich.filesize import decimal

from fl_jax.data.utterances import Utterances
from fl_jax.federated.placement import Placement
from fl_jax.models.pretrained.families import Pretrained
from fl_jax.speech.stored_features import StoredFeatures
from fl_jax.training.progress import progress_bar
from fl_jax.training.rows import RowMapper

log = logging.getLogger(__name__)

# Raise it when a prefix's output changes, so that no stale copy is used.
_VERSION = 1


class PrefixCache:
    """One folder for each corpus and prefix, which any number of runs may fill and read.

    Attributes:
      rest: The model that reads from it.
    """

    def __init__(self, model: Pretrained, fingerprint: str, placement: Placement) -> None:
        self._model, self._placement = model, placement
        self._root = platformdirs.user_cache_path("fl-jax") / "prefixes"
        name = f"v{_VERSION}-{fingerprint[:16]}-{model.prefix_digest()[:16]}"
        self.rest = model.after_prefix(self._root / name)
        assert isinstance(self.rest.front_end, StoredFeatures)
        self._stored = self.rest.front_end
        self._prefix = RowMapper(model.prefix, model, placement)

    def has_room(self, splits: Sequence[Utterances], most_bytes: float) -> bool:
        """On every process. Where it has none, a warning says so."""
        needed = sum(int(self._stored.byte_count(split.samples).sum()) for split in splits)
        to_write = sum(
            int(self._stored.byte_count(split.samples[self.missing(split)]).sum())
            for split in splits
        )
        free = 0
        with contextlib.suppress(OSError):
            # The features tell much of the speech, so they are their owner's alone.
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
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

    def fill(self, splits: Iterable[Utterances]) -> None:
        """Every utterance, so that the files do not show whom a run has sampled."""
        for split in splits:
            own = self._placement.own_share(range(len(split)))
            self._compute(split, [index for index in self.missing(split) if index in own])
            self._placement.gather(None)
            self._compute(split, self.missing(split))  # Processes may have disks of their own.

    def missing(self, split: Utterances) -> list[int]:
        sizes = self._stored.byte_count(split.samples)
        paths = (self._stored.path(split.place(index)) for index in range(len(split)))
        return [i for i, x in enumerate(paths) if not x.exists() or x.stat().st_size != sizes[i]]

    def _compute(self, split: Utterances, indices: list[int]) -> None:
        if not indices:
            return
        log.info("Keeping the frozen layers' output in %s, once.", self._stored.folder)
        front_end = self._model.front_end
        frames = {index: int(front_end.frame_count(split.samples[index])) for index in indices}
        params = self._placement.local.replicate(self._model.prefix_weights())
        outputs = self._prefix(params, frames, lambda some: split.features(front_end, some))
        with progress_bar("utterances") as update:
            for done, (index, rows) in enumerate(outputs, start=1):
                features = np.concatenate([row.output[: row.positions] for row in rows])
                _write(self._stored.path(split.place(index)), features)
                update(done, len(indices))


def _write(path: Path, features: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_suffix(f".{os.uname().nodename}-{os.getpid()}")
    scratch.write_bytes(features.tobytes())
    scratch.replace(path)
