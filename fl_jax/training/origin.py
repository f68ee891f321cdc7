"""What a run begins from: its tokenizer, its starting model, and whose speech those have used."""

import dataclasses

from fl_jax.config.settings import Config
from fl_jax.errors import UsageError
from fl_jax.runs.checkpoints import saved_rounds
from fl_jax.runs.lineage import Lineage, SpeakerUse
from fl_jax.runs.tokenizer_files import load_tokenizer
from fl_jax.speech.tokenizer import Subwords, Tokenizer
from fl_jax.training.corpora import Corpus
from fl_jax.training.sources import digest_at, digest_of_weights
from fl_jax.training.starting_model import check_architecture, inherited_tokenizer
from fl_jax.training.stored_run import StoredRun
from fl_jax.training.tokenizers import new_tokenizer
from fl_jax.training.trained import TrainedModel


@dataclasses.dataclass(frozen=True)
class Origin:
    """`digests` are those of the files that it was made from, by the keys that name them."""

    tokenizer: Tokenizer
    lineage: Lineage
    starting_model: TrainedModel | None = None
    digests: dict[str, str | None] = dataclasses.field(default_factory=dict)


def find_origin(config: Config, corpus: Corpus, stored: StoredRun | None) -> Origin:
    """A run with a checkpoint needs neither its starting model nor its public text again.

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
    if saved_rounds(stored.folder.checkpoints):
        return Origin(load_tokenizer(stored.folder), stored.lineage)
    origin = _new_origin(config, corpus)
    for key, digest in stored.record.get("sources", {}).items():
        if origin.digests.get(key) != digest:
            raise UsageError(f"What {key} names has changed since this run began from it.")
    if origin.lineage != stored.lineage:
        raise UsageError(f"{config.init_from} has changed since this run began from it.")
    return origin


def _new_origin(config: Config, corpus: Corpus) -> Origin:
    start, earlier = None, []
    digests: dict[str, str | None] = {}
    if config.init_from:
        start = TrainedModel(config.init_from)
        check_architecture(start, config.model)
        earlier = start.speaker_uses()
        digests["init_from"] = digest_of_weights(start.weights)

    uses_public = config.clipping.measured
    if start and not config.new_head:
        tokenizer = inherited_tokenizer(start, config.tokenizer, corpus.report["alphabet"])
    else:
        tokenizer = new_tokenizer(config.tokenizer, corpus)
        uses_public |= isinstance(tokenizer, Subwords)
    if uses_public and corpus.public:
        earlier.append(SpeakerUse(str(config.out), corpus.public.speakers, mechanism=None))

    files = {"tokenizer.text": config.tokenizer.text, "tokenizer.model": config.tokenizer.model}
    digests |= {key: digest_at(key, path) for key, path in files.items() if path}
    return Origin(tokenizer, Lineage(corpus.train.speakers, earlier), start, digests)
