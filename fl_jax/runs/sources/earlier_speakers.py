"""Finds a run's speakers among those whom its starting model has heard, under any name."""

import contextlib
import dataclasses
from collections.abc import Sequence

from fl_jax.config.settings import Config
from fl_jax.data.corpus import read_report
from fl_jax.data.recordings import Recordings, recordings_in, same_speakers
from fl_jax.data_prep.errors import CorpusError
from fl_jax.runs.corpora import Corpus, corpus_folder
from fl_jax.runs.ledger.lineage import SpeakerUse
from fl_jax.runs.start_files import load_recordings
from fl_jax.runs.stored_run import StoredRun

OFFSET = "the blank's offset"


def recordings_behind(run: StoredRun, corpus: Corpus) -> list[Recordings]:
    """As the run's folder has them, or else its own corpus, if that is still to be found."""
    if stored := load_recordings(run.folder):
        return stored
    fingerprint, config = run.record["corpus"]["fingerprint"], run.config
    if run.record["corpus"]["synthetic"]:
        return [Recordings.of_nobody(fingerprint, run.lineage.speakers)]
    for folder in (corpus.folder, corpus_folder(config)):
        with contextlib.suppress(CorpusError):
            if read_report(folder)["fingerprint"] == fingerprint:
                return [recordings_in(folder, config.splits.train)]
    return []


def recognised(
    uses: Sequence[SpeakerUse], recordings: Sequence[Recordings], corpus: Corpus, config: Config
) -> list[SpeakerUse]:
    """`uses`, each with the names that its speakers have in `corpus`.

    Where neither names nor recordings can show that it heard only others, it may have heard anyone.
    """
    clients = set(corpus.train.speakers)
    own_names = clients.union(corpus.aliases(corpus.train.speakers))
    splits, dev = corpus.train_splits, set[str]()
    if _dev_chooses(config) and corpus.dev:
        dev = set(corpus.dev.speakers)
        splits = (
            splits if config.splits.dev in corpus.held_out else [*splits, str(config.splits.dev)]
        )
    splits = list(dict.fromkeys(splits))
    pairs = sorted(
        set[tuple[str, str]]().union(*(same_speakers(corpus.folder, splits, x) for x in recordings))
    )

    def recognise(use: SpeakerUse) -> SpeakerUse:
        if use.speakers is None:
            return use
        names = set(use.speakers)
        shared = {(ours, theirs) for ours, theirs in pairs if theirs in names and ours in clients}
        in_dev = {(ours, theirs) for ours, theirs in pairs if theirs in names and ours in dev}
        # One of ours who was several there has had several times the influence that ε allows for.
        was_split = use.looks_split or len(dict(shared)) < len(shared)
        use = dataclasses.replace(
            use,
            mechanism=None if was_split else use.mechanism,
            aliases=use.aliases
            | {ours: theirs for ours, theirs in sorted(shared | in_dev) if ours != theirs},
        )
        is_known = not use.looks_split and any(names.issubset(x.speakers) for x in recordings)
        if is_known or not own_names.isdisjoint(use.names()):
            return use
        return SpeakerUse(use.run, None, use.mechanism, use.secret, canaries=use.canaries)

    return list(map(recognise, uses))


def public_uses(config: Config, corpus: Corpus, earlier: Sequence[SpeakerUse]) -> list[SpeakerUse]:
    """The speakers whom a run itself takes as public, and what they go into without noise."""
    shaped = ["the clipping budgets"] if config.clipping.measured else []
    if config.tokenizer.is_fitted and (not config.init_from or config.new_head):
        shaped.append("the subwords")
    uses = {
        " and ".join(shaped): corpus.public.speakers if shaped and corpus.public else [],
        OFFSET: offset_choosers(config, corpus, earlier),
    }
    return [
        SpeakerUse(str(config.out), speakers, None, aliases=corpus.aliases(speakers), shaped=what)
        for what, speakers in uses.items()
        if speakers
    ]


def offset_choosers(config: Config, corpus: Corpus, earlier: Sequence[SpeakerUse]) -> list[str]:
    """The dev speakers who choose the blank's offset.

    The choice goes into the weights without noise, so nobody whom an ε protects may have a say.
    """
    if not (_dev_chooses(config) and corpus.dev):
        return []
    private = [use for use in earlier if use.mechanism]
    is_unknown = any(use.speakers is None for use in private)
    if is_unknown or config.splits.dev in corpus.report["splits_without_speakers"]:
        return []
    protected = set(corpus.train.speakers).union(*(use.names() for use in private))
    aliases = corpus.aliases(corpus.dev.speakers)
    protected |= {person for alias, person in aliases.items() if alias in protected}
    return [name for name in corpus.dev.speakers if name not in protected]


def _dev_chooses(config: Config) -> bool:
    return len(config.pretrained.blank_offsets) > 1
