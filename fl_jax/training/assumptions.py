"""What a run checks before its first round, where a wrong guess would only show as a high WER."""

import collections
import logging
import re

from fl_jax.errors import UsageError
from fl_jax.models.pretrained.listening import language_chances
from fl_jax.models.pretrained.whisper.model import WhisperModel
from fl_jax.models.pretrained.whisper.rules import language_names
from fl_jax.speech.languages import language_code
from fl_jax.speech.vocabularies import CtcVocabulary
from fl_jax.training.experiment import Experiment

log = logging.getLogger(__name__)

_MOST_UNWRITABLE, _OF_ANOTHER_SCRIPT = 0.5, 0.9
# Whisper often doubts an accent's language, but seldom so much.
_LEAST_CHANCE_OF_LANGUAGE = 0.02


def check_assumptions(setup: Experiment) -> None:
    if not setup.usable.kept.all():
        log.warning("%s", setup.usable)
    unwritable = unwritable_characters(setup)
    listed = ", ".join(f"{character!r} × {count:,}" for character, count in unwritable.items())
    letters = sum(count for character, count in unwritable.items() if character.isalpha())
    is_most = letters > _MOST_UNWRITABLE * setup.corpus.train.text_lengths.sum()
    # By the alphabet too, so that no client's text can have a model of its script refused.
    alphabet = setup.corpus.report["alphabet"]
    lacking = len(setup.model.tokenizer.unwritable(alphabet)) / len(alphabet)
    if setup.stored is None and is_most and lacking > _OF_ANOTHER_SCRIPT:
        raise UsageError(
            f"The model cannot write most of this corpus's letters: {listed:.80}.\nStart from a "
            "model of its language, or set new_head=true."
        )
    if unwritable:
        log.warning(
            "The model's vocabulary lacks characters of the transcripts: %s. It is taught the "
            "nearest that it has, or none; new_head=true learns the letters.",
            listed,
        )
    if setup.stored is None and isinstance(setup.whole_model, WhisperModel):
        _check_language(setup, setup.whole_model)


def unwritable_characters(setup: Experiment) -> dict[str, int]:
    """How often the training speech has each scored character that a public model cannot write."""
    train, vocabulary = setup.corpus.train, setup.model.tokenizer
    if not isinstance(vocabulary, CtcVocabulary):
        return {}
    report, found = setup.corpus.report, collections.Counter[str]()
    digits = "".join(filter(str.isdigit, report.get("dropped_characters", ())))
    if lacks_digits := vocabulary.unwritable(digits):
        found.update(re.findall(f"[{lacks_digits}]", "".join(train.transcripts())))
    if vocabulary.unwritable(f"{report['alphabet']}-'"):
        words = collections.Counter(x for i in range(len(train)) for x in train.text(i).split())
        for word, count in words.items():
            found.update(vocabulary.unwritable(word) * count)
    return dict(found.most_common())


def _check_language(setup: Experiment, model: WhisperModel) -> None:
    """A corpus whose source names no language counts as English."""
    stated, names = setup.corpus.report["language"], language_names(model.checkpoint)
    if not names and language_code(stated) != "en":
        log.warning("This Whisper knows only English, and the corpus's language is %s.", stated)
    if setup.config.pretrained.language or not (names and (clips := setup.corpus.public_clips())):
        return
    chances = {names[token]: x for token, x in language_chances(model, clips).items()}
    told, likeliest = names[model.rules.prompt[1]], max(chances, key=chances.__getitem__)
    if chances[told] < _LEAST_CHANCE_OF_LANGUAGE and chances[likeliest] > 0.5:
        log.warning(
            "Whisper is told that the language is %s, and it hears %s. If it is right, prepare the "
            "corpus with --language, or set pretrained.language.",
            *(told, likeliest),
        )
