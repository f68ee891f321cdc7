"""What a run checks and says before its first round. A dry run does the same."""

import dataclasses
import logging
import math

from fl_jax.config.parts.optimizers import build_schedule
from fl_jax.config.settings import Config
from fl_jax.errors import UsageError
from fl_jax.models.pretrained.listening import language_chances
from fl_jax.models.pretrained.whisper.model import WhisperModel
from fl_jax.models.pretrained.whisper.rules import language_names
from fl_jax.privacy.accounting.mechanism import INDEPENDENT
from fl_jax.privacy.secrecy import check_value
from fl_jax.runs.corpora import Corpus
from fl_jax.runs.ledger.ledger import Ledger
from fl_jax.runs.start_files import require_own_secret
from fl_jax.runs.upgrade import lost_rounds
from fl_jax.speech.languages import language_code
from fl_jax.training.experiment import Experiment
from fl_jax.trees.layers import value_count

log = logging.getLogger(__name__)

_MOST_UNWRITABLE, _OF_ANOTHER_SCRIPT = 0.5, 0.9
# Whisper often mistakes an accent's language, but seldom so much.
_LEAST_CHANCE_OF_LANGUAGE = 0.02
# Of the whole run. In docs/results.md, models learn a new task below it, and only adjust above it.
_NOISE_THAT_LETS_A_MODEL_LEARN = 0.1


def checked_ledger(setup: Experiment, resumed: int) -> Ledger:
    """The ledger with which the run goes on after that round, if it may go on to its end."""
    config, folder = setup.config, setup.folder
    if resumed > config.rounds:
        raise UsageError(
            f"{config.out} has taken {resumed} rounds, more than rounds={config.rounds}. "
            "Raise `rounds`, or choose another `out`."
        )
    if resumed < (exported := folder.last_exported_round()):
        raise UsageError(
            f"Round {exported} of {config.out} was exported, and the run would go back to round "
            f"{resumed}. ε covers only one version of each round.\nRestore "
            f"checkpoints/{exported} from a copy, or choose another `out`."
        )
    ledger = lost_rounds.ledger_to_go_on(setup.ledger, resumed, config.rounds).through(resumed)
    if ledger.needs_secret and (resumed < config.rounds or not ledger.secret_check):
        require_own_secret(folder, ledger.secret_check)
        ledger = dataclasses.replace(ledger, secret_check=check_value(setup.keys.secret))
    ledger.check(config.rounds, str(config.out))
    ledger.through(config.rounds).warn_of_large_deltas(config.extrapolate)
    return ledger


def check_assumptions(setup: Experiment) -> None:
    """Those where a wrong guess would only show as a high WER."""
    if not setup.speech.usable.kept.all():
        log.warning("%s", setup.speech.usable)
    unwritable = setup.unwritable_characters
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
        _check_language(setup.whole_model, setup.corpus, setup.config.pretrained.language)


def _check_language(model: WhisperModel, corpus: Corpus, chosen: str | None) -> None:
    """A corpus whose source names no language counts as English."""
    stated, names = corpus.report["language"], language_names(model.checkpoint)
    if not names and language_code(stated) != "en":
        log.warning("This Whisper knows only English, and the corpus's language is %s.", stated)
    if chosen or not (names and (clips := corpus.public_clips())):
        return
    chances = {names[token]: x for token, x in language_chances(model, clips).items()}
    told, likeliest = names[model.rules.prompt[1]], max(chances, key=chances.__getitem__)
    if chances[told] < _LEAST_CHANCE_OF_LANGUAGE and chances[likeliest] > 0.5:
        log.warning(
            "Whisper is told that the language is %s, and it hears %s. If it is right, prepare the "
            "corpus with --language, or set pretrained.language.",
            *(told, likeliest),
        )


def warn_of_idle_training(config: Config, corpus: Corpus) -> None:
    last_rate = build_schedule(config.server, config.rounds)(config.rounds - 1)
    if config.server.learning_rate and not last_rate:
        log.warning("The learning rate will have decayed to 0: the last rounds change nothing.")
    if config.lora.rank and config.server.optimizer in ("lamb", "lars"):
        log.warning(
            "Adapters start at zero, and %s moves a layer by a share of its norm, so they will "
            "hardly move. Set server.optimizer=adam.",
            config.server.optimizer,
        )
    scored = {speaker for split in corpus.scored.values() for speaker in split.speakers}
    if config.local and scored.isdisjoint(corpus.train.speakers):
        log.warning(
            "No speaker of dev or test trains, so all are scored with the first weights of the "
            "local layers. `fl-jax evaluate --personalize N` lets them train their own."
        )


@dataclasses.dataclass(frozen=True)
class NoiseAgainstSignal:
    """The noise's norm, over that of the sum if every client pushed the same way at the bound.

    Attributes:
      speakers_needed: With the same share of them in each cohort, and so at the same ε.
    """

    in_a_round: float
    in_the_run: float
    trained_parameters: int
    speakers: int
    speakers_needed: int

    def __str__(self) -> str:
        return (
            f"A round's noise is {_rounded(self.in_a_round):,g} times the most signal that its "
            f"cohort can carry, and the whole run's is {_rounded(self.in_the_run):,g} times. To "
            f"learn much with this much privacy in these rounds, {self.trained_parameters:,} "
            f"trained weights need roughly {self.speakers_needed:,} speakers; this run has "
            f"{self.speakers:,}. A good starting model can still improve with fewer."
        )


def noise_against_signal(setup: Experiment) -> NoiseAgainstSignal | None:
    """None without noise. It rests on the settings alone, and so tells nothing of any speaker."""
    parameters, rounds = setup.ledger.parameters, setup.config.rounds
    if not parameters.noise_multiplier:
        return None
    shared = setup.algorithm.algorithm.training.shared(setup.model.weight_shapes)
    private_sum = setup.algorithm.private_sum
    multiplier = private_sum.update_multiplier * private_sum.inflation(shared)
    if parameters.correlation.buffers:
        from fl_jax.privacy.accounting.factorization import running_sum_error  # Slow to import.

        # That of independent noise which would leave as much in the weights.
        multiplier *= running_sum_error(parameters.correlation, rounds)
        multiplier /= running_sum_error(INDEPENDENT, rounds)
    weights, speakers = value_count(shared), len(setup.corpus.train.speakers)
    clients = parameters.cohort_size * speakers / parameters.population  # Canaries teach nothing.
    in_a_round = multiplier * math.sqrt(weights) / (clients * (1 - setup.config.drop_out))
    in_the_run = in_a_round / math.sqrt(rounds)
    needed = speakers * in_the_run / _NOISE_THAT_LETS_A_MODEL_LEARN
    return NoiseAgainstSignal(
        in_a_round, in_the_run, weights, speakers, math.ceil(_rounded(needed))
    )


def _rounded(x: float) -> float:
    return float(f"{x:.2g}")
