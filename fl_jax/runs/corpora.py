"""Opens an experiment's corpus, and makes the synthetic one when it is missing."""

import dataclasses
import functools
import itertools
import logging
from pathlib import Path
from typing import Any, Self

import numpy as np

from fl_jax.caches import cache_folder
from fl_jax.config.settings import Config, Partition, Splits
from fl_jax.data.corpus import read_report
from fl_jax.data.partition import at_most, set_aside
from fl_jax.data.recordings import twins_in
from fl_jax.data.utterances import Utterances
from fl_jax.data_prep import locks
from fl_jax.data_prep.prepare import prepare
from fl_jax.data_prep.speakers.split_people import (
    are_browsers,
    proofs_of_split_people,
    signs_of_split_people,
)
from fl_jax.progress import progress_bar
from fl_jax.runs.ledger.lineage import Lineage, SpeakerUse
from fl_jax.runs.scored_data import ScoredData
from fl_jax.speech.features.front_end import SAMPLE_RATE
from fl_jax.speech.scores.normalizers import Normalizer, normalizer_for

log = logging.getLogger(__name__)

# Raise it when the synthesiser's output changes, so that no stale copy is used.
_SYNTHETIC_VERSION = 2
_PUBLIC_CLIPS = 4


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A prepared corpus, divided as an experiment says.

    Attributes:
      names: The splits that the experiment asks for.
      train: What this run trains on, which `partition.most_utterances` chose from `unchosen`.
      public: Speech that needs no protection: the public share, or all of a central run's.
      held_out: Those of dev and test that were taken from the training speakers.
      is_unnamed: A training split has no speakers.
      likely_signs: That one person is several training speakers, by their names.
    """

    folder: Path
    names: Splits
    report: dict[str, Any]
    train: Utterances
    public: Utterances | None
    dev: Utterances | None
    test: Utterances
    held_out: dict[str, Utterances]
    is_unnamed: bool
    likely_signs: list[str]
    unchosen: Utterances

    def with_usable(self, settings: Partition, usable: np.ndarray) -> Self:
        """With its choice made among those of `unchosen` that a model can train on."""
        if not settings.most_utterances or usable.all():
            return self
        train = at_most(self.unchosen, settings.most_utterances, settings.seed, usable)
        train.cache_room = self.train.cache_room
        return dataclasses.replace(self, train=train)

    def public_clips(self) -> list[np.ndarray]:
        """A few test clips of real speech, from different speakers of whom none trains."""
        if self.report["synthetic"]:
            return []
        clients = {*self.train.speakers, *self.aliases(self.train.speakers)}
        _, firsts = np.unique(self.test.speaker_index, return_index=True)
        others = (
            i for i, name in zip(firsts, self.test.speakers, strict=True) if name not in clients
        )
        return [self.test.audio(index) for index in itertools.islice(others, _PUBLIC_CLIPS)]

    def aliases(self, speakers: list[str]) -> dict[str, str]:
        """The other names of these speakers: the source's, and those of their own recordings."""
        wanted, merged = set(speakers), self.report["merged_speakers"]
        own = {self._twins[name]: name for name in speakers if name in self._twins}
        twins = {x: own[person] for x, person in self._twins.items() if person in own}
        found = {alias: person for alias, person in merged.items() if person in wanted}
        return found | {alias: person for alias, person in twins.items() if alias not in wanted}

    @functools.cached_property
    def proofs(self) -> list[str]:
        """Certain signs that one person is several training speakers."""
        if self.is_unnamed:
            return []
        return proofs_of_split_people(self.report, self.train.speakers, self._twins)

    def lineage(self, earlier: list[SpeakerUse], config: Config, pretrained: bool) -> Lineage:
        """That of a run which begins on these speakers."""
        speakers, privacy = self.train.speakers, config.privacy
        return Lineage(
            *(speakers, earlier, pretrained, privacy.new_speakers, self.aliases(speakers)),
            looks_split=bool(self.proofs or self.likely_signs),
            unnamed=self.is_unnamed,
            searched=privacy.searched,
            are_browsers=are_browsers(self.report, speakers),
        )

    @property
    def named_splits(self) -> list[str]:
        """Those that its training and dev speakers come from."""
        dev = [self.names.dev] if self.names.dev and "dev" not in self.held_out else []
        return [*self.names.train, *dev]

    @functools.cached_property
    def _twins(self) -> dict[str, str]:
        return twins_in(self.folder, self.named_splits)

    def scored_data(self, config: Config, split: str) -> ScoredData:
        fingerprint, is_held_out = self.report["fingerprint"], split in self.held_out
        return ScoredData.of_run(config, fingerprint, split, self.normalizer.name, is_held_out)

    @functools.cached_property
    def normalizer(self) -> Normalizer:
        return normalizer_for(self.report)

    @property
    def splits(self) -> list[Utterances]:
        """Those that the rounds and the scores read."""
        return [split for split in (self.train, self.dev, self.test) if split]

    @property
    def scored(self) -> dict[str, Utterances]:
        return {role: split for role, split in (("dev", self.dev), ("test", self.test)) if split}

    @property
    def identity(self) -> dict[str, Any]:
        """What a run records of it."""
        return {key: self.report[key] for key in ("kind", "synthetic", "fingerprint")}


def open_corpus(config: Config) -> Corpus:
    folder, splits, settings = corpus_folder(config), config.splits, config.partition
    report, train = read_report(folder), Utterances.open(folder, splits.train)
    is_unnamed = not set(splits.train).isdisjoint(report["splits_without_speakers"])
    signs = [] if is_unnamed else signs_of_split(report, train)

    def count_of(share: float, utterances: Utterances) -> int | None:
        return round(share * len(utterances.speakers)) if settings.shares == "by_count" else None

    held_out, share = {}, settings.held_out_share
    count = count_of(share, train)
    for name in ("test", "dev"):
        if getattr(splits, name) == name and name not in report["splits"]:
            held_out[name], train = set_aside(train, share, name, settings.seed, count)
            size = len(held_out[name].speakers)
            log.info(
                "The corpus has no %s split among %s: holding out %d speakers.",
                *(name, ", ".join(report["splits"]), size),
            )
            share /= 1 - share  # The same share of all, from those who are left.

    def scored(role: str, name: str) -> Utterances:
        return (held_out.get(role) or Utterances.open(folder, [name])).for_scoring(name)

    test, dev = scored("test", splits.test), scored("dev", splits.dev) if splits.dev else None
    if seen := set(test.speakers) & set(train.speakers):
        log.warning("%d test speakers are training speakers too, which flatters WER.", len(seen))

    public = None
    if settings.public_share:
        count = count_of(settings.public_share, train)
        public, train = set_aside(train, settings.public_share, "public", settings.seed, count)
    unchosen = train = (public or train) if config.mode == "central" else train
    if most := settings.most_utterances:
        train = at_most(train, most, settings.seed)
    if most and public:
        is_short = public.samples <= config.limits.seconds * SAMPLE_RATE
        public = at_most(public, most, settings.seed, is_short)
    if config.mode == "central":
        public = train
    train.cache_room = config.speed.cache_mb * 2**20
    if dev:
        dev.cache_room = train.cache_room // 8
    corpus = Corpus(
        folder, splits, report, train, public, dev, test, held_out, is_unnamed, signs, unchosen
    )
    if config.privacy.noisy and (found := [*corpus.proofs, *signs]):
        log.warning("One person may be split into several speakers: %s.", "; ".join(found))
    return corpus


def signs_of_split(report: dict[str, Any], train: Utterances) -> list[str]:
    """That one person is several of these speakers. The report's own are for other splits too."""
    counts = dict(zip(train.speakers, np.bincount(train.speaker_index).tolist(), strict=True))
    return signs_of_split_people(report, counts, map(train.id, range(len(train))))


class LastCorpus:
    """`open_corpus` for one run after another. Those that divide a corpus alike share features."""

    def __init__(self) -> None:
        self._last: tuple[object, Corpus] | None = None

    def __call__(self, config: Config) -> Corpus:
        keys = ("data", "synthetic", "splits", "partition", "mode", "limits", "speed")
        division = [getattr(config, key) for key in keys]
        division.append(read_report(corpus_folder(config))["fingerprint"])  # It may be made anew.
        if self._last is None or self._last[0] != division:
            self._last = division, open_corpus(config)
        return self._last[1]


def corpus_folder(config: Config) -> Path:
    if config.data is not None:
        return Path(config.data).expanduser()
    speakers, seed = config.synthetic.speakers, config.synthetic.seed
    cache = cache_folder()
    folder = cache / f"synthetic-v{_SYNTHETIC_VERSION}-speakers{speakers}-seed{seed}"
    if folder.exists():
        return folder
    with locks.held(cache / f"{folder.name}.lock"):
        if not folder.exists():
            log.info("Preparing synthetic speech in %s, once.", folder)
            with progress_bar("synthetic clips") as update:
                prepare("synthetic", folder, progress=update, speakers=speakers, seed=seed)
    return folder
