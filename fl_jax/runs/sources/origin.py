"""What a run begins from: its tokenizer, its starting model, and whose speech those have used."""

import contextlib
import dataclasses
from collections.abc import Sequence

from fl_jax.config.settings import Config
from fl_jax.data.corpus import read_report
from fl_jax.data.recordings import Recordings, recordings_in, same_speakers
from fl_jax.data_prep.errors import CorpusError
from fl_jax.data_prep.speakers.split_people import are_browsers
from fl_jax.errors import UsageError
from fl_jax.runs.checkpoints import saved_rounds
from fl_jax.runs.corpora import Corpus, corpus_folder
from fl_jax.runs.ledger.lineage import Lineage, SpeakerUse
from fl_jax.runs.sources.model_source import ModelSource
from fl_jax.runs.sources.own_model import OwnModel
from fl_jax.runs.sources.stored_model import StoredModel, digest_at
from fl_jax.runs.start_files import load_recordings
from fl_jax.runs.stored_run import StoredRun
from fl_jax.trees.layers import named_leaves

_OFFSET = "the blank's offset"


@dataclasses.dataclass(frozen=True)
class Origin:
    """`digests` are those of the files that it was made from, by the keys that name them.

    Attributes:
      source: The model at round 0.
      recordings: Those behind that start, and those of a dev split that shapes the model.
      stored: What `init_from` names, if the run had to open it.
    """

    source: ModelSource
    lineage: Lineage
    digests: dict[str, str | None] = dataclasses.field(default_factory=dict)
    recordings: list[Recordings] = dataclasses.field(default_factory=list)
    stored: StoredModel | None = None


def find_origin(config: Config, corpus: Corpus, stored: StoredRun | None) -> Origin:
    """A run with a checkpoint needs neither the run that it began from nor its public text again.

    Args:
      stored: The run so far, if it has begun.
    """
    if stored is None:
        return _new_origin(config, corpus)
    if stored.record["corpus"] != corpus.identity:
        raise UsageError(
            f"{stored.folder.path} was trained on another corpus than this `data`. "
            "Give that corpus to resume, or choose another `out`."
        )
    if stored.lineage.speakers != corpus.train.speakers:
        raise UsageError(
            f"{stored.folder.path} was trained on other speakers than `partition` and `splits` now "
            "choose. Put those back as they were, or choose another `out`."
        )
    recorded, lineage = stored.record["sources"], stored.lineage
    # An earlier release may have missed these.
    lineage = dataclasses.replace(
        lineage,
        looks_split=lineage.looks_split or bool(corpus.proofs),
        are_browsers=are_browsers(corpus.report, lineage.speakers),
    )
    if saved_rounds(stored.folder.checkpoints):
        return Origin(stored.start(config.init_from), lineage, digests=recorded)
    origin = _new_origin(config, corpus)
    for key, digest in recorded.items():
        if origin.digests.get(key) != digest:
            raise UsageError(f"What {key} names has changed since this run began from it.")
    if not recorded and origin.lineage != stored.lineage:
        raise UsageError(f"{config.init_from} has changed since this run began from it.")
    return dataclasses.replace(origin, lineage=lineage)


def first_model(run: StoredRun) -> ModelSource:
    """A run's model before its first round, with any new head."""
    config = run.config
    start = run.start(config.init_from)
    if not isinstance(start, OwnModel):
        return start.with_trained({})
    if config.init_from:
        digest = digest_at("init_from", config.init_from)
        if digest is None or digest != run.record["sources"].get("init_from", digest):
            raise UsageError(
                f"The model that {run.folder.path} began from is no longer at {config.init_from}, "
                "or has changed. Put it back as it was."
            )
        start = start.starting_from(StoredModel(config.init_from).content(), config)
    weights = start.first_weights(start.for_training(config), config)
    return start.with_trained(named_leaves(weights))


def uses_behind(
    start: StoredModel, corpus: Corpus, config: Config
) -> tuple[list[SpeakerUse], list[Recordings]]:
    """Whom a starting model has used, by this corpus's names for them, and which recordings."""
    recordings = _recordings_behind(start.run, corpus) if start.run else []
    return recognised(start.speaker_uses(), recordings, corpus, config), recordings


def _new_origin(config: Config, corpus: Corpus) -> Origin:
    stored = StoredModel(config.init_from) if config.init_from else None
    if stored is None:
        source: ModelSource = OwnModel.random(config, corpus)
    else:
        source = stored.content().prepared(config, corpus)
    earlier, recordings = uses_behind(stored, corpus, config) if stored else ([], [])
    public = public_uses(config, corpus, earlier)
    # Held-out speakers are among the run's own recordings.
    if any(use.shaped == _OFFSET for use in public) and config.splits.dev not in corpus.held_out:
        recordings.append(recordings_in(corpus.folder, [str(config.splits.dev)]))
    files = {key: path for key, path in config.paths.items() if key.startswith("tokenizer.")}
    digests = {key: digest_at(key, path) for key, path in files.items()} | source.digests
    if stored:
        digests["init_from"] = stored.digest
    if config.other_teacher:
        digests["teacher"] = _public_teacher(config.other_teacher).digest
    is_taught = bool(config.other_teacher or (stored and stored.has_learnt_from_public_model))
    lineage = corpus.lineage(earlier + public, config, source.is_pretrained or is_taught)
    return Origin(source, lineage, digests, recordings, stored)


def _public_teacher(name: str) -> StoredModel:
    teacher = StoredModel(name)
    if teacher.run or teacher.speaker_uses():
        raise UsageError(
            f"The teacher {name} was trained with fl-jax, and ε would not count whom it has heard."
            "\nGive it as init_from, with teacher=start; or take a public model."
        )
    return teacher


def _recordings_behind(run: StoredRun, corpus: Corpus) -> list[Recordings]:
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
    dev = set(corpus.dev.speakers if corpus.dev and _dev_chooses(config) else ())
    splits = list(dict.fromkeys(corpus.named_splits if dev else corpus.names.train))
    pairs = {pair for x in recordings for pair in same_speakers(corpus.folder, splits, x)}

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
        _OFFSET: offset_choosers(config, corpus, earlier),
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
