"""Makes an experiment's tokenizer."""

from pathlib import Path

from fl_jax.config.settings import Tokens
from fl_jax.data_prep.transcripts.text import spell
from fl_jax.errors import UsageError, users_mistake
from fl_jax.runs.corpora import Corpus
from fl_jax.speech.tokenizer import Characters, Subwords, Tokenizer


def new_tokenizer(settings: Tokens, corpus: Corpus) -> Tokenizer:
    """A vocabulary is part of the model, and carries no noise: it is never fitted on clients."""
    letters = corpus.report["alphabet"]
    if settings.kind != "sentencepiece":
        return Characters(letters)
    if settings.model is not None:
        with users_mistake(f"tokenizer.model={settings.model}: "):
            return Subwords(letters, Path(settings.model).expanduser().read_bytes())
    if settings.text is not None:
        with users_mistake(f"tokenizer.text={settings.text} must be UTF-8: "):
            lines = Path(settings.text).expanduser().read_text("utf-8-sig").splitlines()
        sentences = [spell(line, letters, corpus.report["language"]) for line in lines]
    elif corpus.public is not None:
        sentences = [corpus.public.text(index) for index in range(len(corpus.public))]
    else:
        raise UsageError(
            "Subwords need public text, since the clients' own would leak. Set tokenizer.text, "
            "tokenizer.model or partition.public_share."
        )
    with users_mistake("tokenizer.pieces: "):
        return Subwords.train(letters, sentences, settings.pieces)
