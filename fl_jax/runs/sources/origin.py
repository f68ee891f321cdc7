"""What a run begins from: its tokenizer, its starting model, and whose speech those have used."""

import dataclasses

from fl_jax.config.settings import Config
from fl_jax.data.recordings import Recordings, recordings_in
from fl_jax.data_prep.speakers.split_people import are_browsers
from fl_jax.errors import UsageError
from fl_jax.runs.checkpoints import saved_rounds
from fl_jax.runs.corpora import Corpus
from fl_jax.runs.ledger.lineage import Lineage, SpeakerUse
from fl_jax.runs.sources.earlier_speakers import OFFSET, public_uses, recognised, recordings_behind
from fl_jax.runs.sources.model_source import ModelSource
from fl_jax.runs.sources.own_model import OwnModel
from fl_jax.runs.sources.stored_model import StoredModel, digest_at
from fl_jax.runs.stored_run import StoredRun
from fl_jax.trees.layers import named_leaves


@dataclasses.dataclass(frozen=True)
class Origin:
    """`digests` are those of the files that it was made from, by the keys that name them.

    Attributes:
      source: The model at round 0.
      starting_round: Where the start is a run, the round that it had reached.
      recordings: Those behind that start, and those of a dev split that shapes the model.
      stored: What `init_from` names, if the run had to open it.
    """

    source: ModelSource
    lineage: Lineage
    starting_round: int | None = None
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
    recordings = recordings_behind(start.run, corpus) if start.run else []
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
    if any(use.shaped == OFFSET for use in public) and config.splits.dev not in corpus.held_out:
        recordings.append(recordings_in(corpus.folder, [str(config.splits.dev)]))
    files = {key: path for key, path in config.paths.items() if key.startswith("tokenizer.")}
    digests = {key: digest_at(key, path) for key, path in files.items()} | source.digests
    return Origin(
        source,
        corpus.lineage(earlier + public, config, source.is_pretrained),
        starting_round=stored.run.round if stored and stored.run else None,
        digests=digests | ({"init_from": stored.digest} if stored else {}),
        recordings=recordings,
        stored=stored,
    )
