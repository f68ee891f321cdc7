"""What a run begins from: its tokenizer, its starting model, and whose speech those have used."""

import dataclasses

from fl_jax.config.settings import Config, Pretrained
from fl_jax.data.recordings import Recordings
from fl_jax.errors import UsageError
from fl_jax.models.pretrained.checkpoint import Checkpoint
from fl_jax.runs.checkpoints import saved_rounds
from fl_jax.runs.lineage import Lineage, SpeakerUse
from fl_jax.runs.tokenizer_files import load_tokenizer
from fl_jax.speech.tokenizer import Subwords, Tokenizer
from fl_jax.training.corpora import Corpus
from fl_jax.training.earlier_speakers import recognised, recordings_behind
from fl_jax.training.pretrained_start import prepared_for_run
from fl_jax.training.sources import digest_at
from fl_jax.training.starting_model import check_architecture, inherited_tokenizer
from fl_jax.training.stored_model import StoredModel
from fl_jax.training.stored_run import StoredRun
from fl_jax.training.tokenizers import new_tokenizer
from fl_jax.training.trained_run import OwnModel


@dataclasses.dataclass(frozen=True)
class Origin:
    """`digests` are those of the files that it was made from, by the keys that name them.

    Attributes:
      basis: A pretrained model as it is at round 0, or else the tokenizer of the model to build.
      starting_model: Its weights replace the random ones of that model.
      starting_round: Where the start is a run, the round that it had reached.
      heard: The recordings behind that start.
    """

    basis: Checkpoint | Tokenizer
    lineage: Lineage
    starting_model: OwnModel | None = None
    starting_round: int | None = None
    digests: dict[str, str | None] = dataclasses.field(default_factory=dict)
    heard: list[Recordings] = dataclasses.field(default_factory=list)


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
    recorded = stored.record["sources"]
    if saved_rounds(stored.folder.checkpoints):
        basis: Checkpoint | Tokenizer
        if stored.is_pretrained:
            basis = stored.pretrained_start(config.init_from)
        else:
            basis = load_tokenizer(stored.folder)
        return Origin(basis, stored.lineage, digests=recorded)
    origin = _new_origin(config, corpus)
    for key, digest in recorded.items():
        if origin.digests.get(key) != digest:
            raise UsageError(f"What {key} names has changed since this run began from it.")
    if not recorded and origin.lineage != stored.lineage:
        raise UsageError(f"{config.init_from} has changed since this run began from it.")
    return dataclasses.replace(origin, lineage=stored.lineage)


def _new_origin(config: Config, corpus: Corpus) -> Origin:
    stored = StoredModel(config.init_from) if config.init_from else None
    start = stored.content() if stored else None
    basis: Checkpoint | Tokenizer
    from_public = ["the clipping budgets"] if config.clipping.measured else []
    if isinstance(start, Checkpoint):
        basis = prepared_for_run(start, config, corpus.report)
    elif config.pretrained != Pretrained():
        raise UsageError("The keys under `pretrained` need such a model as init_from.")
    else:
        if start:
            check_architecture(start, str(config.init_from), config.model)
        if start and not config.new_head:
            basis = inherited_tokenizer(start, config.tokenizer, corpus.report["alphabet"])
        else:
            basis = new_tokenizer(config.tokenizer, corpus)
            is_fitted = not (config.tokenizer.text or config.tokenizer.model)
            if isinstance(basis, Subwords) and is_fitted:
                from_public.append("the subwords")

    heard = recordings_behind(stored.run, corpus) if stored and stored.run else []
    earlier = recognised(stored.speaker_uses(), heard, corpus) if stored else []
    if from_public and corpus.public:
        public, shaped = corpus.public.speakers, " and ".join(from_public)
        aliases = corpus.aliases(public)
        earlier.append(SpeakerUse(str(config.out), public, None, aliases=aliases, shaped=shaped))
    is_pretrained = isinstance(start, Checkpoint)
    files = {"tokenizer.text": config.tokenizer.text, "tokenizer.model": config.tokenizer.model}
    digests = {key: digest_at(key, path) for key, path in files.items() if path}
    lineage = Lineage(
        corpus.train.speakers,
        earlier,
        is_pretrained,
        config.privacy.new_speakers,
        corpus.aliases(corpus.train.speakers),
        corpus.looks_split,
        corpus.is_unnamed,
    )
    return Origin(
        basis,
        lineage,
        starting_model=start if isinstance(start, OwnModel) else None,
        starting_round=stored.run.round if stored and stored.run else None,
        digests=digests | ({"init_from": stored.digest} if stored else {}),
        heard=heard,
    )
