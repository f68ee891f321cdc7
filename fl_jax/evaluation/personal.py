"""What each speaker gains by training a model on their own first utterances."""

import dataclasses
import fnmatch
import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import PyTree

from fl_jax.checks import require_count, require_positive
from fl_jax.config.parts import assembly, feeding
from fl_jax.config.settings import Client, Config, Model, Pretrained, Server
from fl_jax.data.partition import by_speaker
from fl_jax.data.utterances import Utterances
from fl_jax.data.waves.cohorts import WaveCounts
from fl_jax.errors import UsageError, users_mistake
from fl_jax.evaluation.loaded_model import OnDevices, arranged
from fl_jax.evaluation.scored_split import ScoredSplit
from fl_jax.evaluation.transcripts import Transcripts
from fl_jax.models import adapters
from fl_jax.models.pretrained.families import writes_letters
from fl_jax.models.pretrained.listening import with_emitted_blank
from fl_jax.privacy.plan import PrivacyPlan
from fl_jax.privacy.seeds import Purpose, seed_key
from fl_jax.progress import progress_bar
from fl_jax.runs.sources.model_source import ModelSource
from fl_jax.runs.sources.own_model import OwnModel
from fl_jax.runs.sources.public_model import PublicModel
from fl_jax.runs.stored_run import TrainedRun
from fl_jax.speech.augment import SpecAugment
from fl_jax.speech.scores.speaker_errors import paired
from fl_jax.trees.layers import named_leaves
from fl_jax.trees.stacks import unstack

log = logging.getLogger(__name__)

USUAL_RATE, USUAL_EPOCHS = 0.001, 2

_MOST_EPOCHS = 1000
# The first that the model has. At one rate with these, the norms below the blocks ruin wav2vec2.
_USUAL_LAYERS = ("*.norm_out.bias", "encoder.layers.*norm.bias", "*norm*.bias", "*")
# As in wav2vec2_private: else a CTC model spends its few steps on favouring the blank.
_OF_LETTERS = Pretrained(blank_bonus=2, temperature=2)


@dataclasses.dataclass(frozen=True)
class Personalization:
    """Each speaker takes steps of Adam, on one utterance at a time.

    Attributes:
      utterances: How many of each speaker's first ones it trains on.
      layers: Patterns. The default is a run's local layers, or else the biases of the norms.
    """

    utterances: int
    layers: list[str]
    rate: float
    epochs: int


def chosen_personalization(
    utterances: int | None, layers: Sequence[str], rate: float | None, epochs: int | None
) -> Personalization | None:
    """From a user's options."""
    if utterances is None:
        if layers or (rate, epochs) != (None, None):
            raise UsageError("Say how many utterances each speaker trains on, as --personalize.")
        return None
    chosen = Personalization(
        utterances,
        [layers] if isinstance(layers, str) else list(layers),
        USUAL_RATE if rate is None else rate,
        USUAL_EPOCHS if epochs is None else epochs,
    )
    with users_mistake():
        require_count("--personalize", chosen.utterances)
        require_positive("--personal-rate", chosen.rate, or_zero=True)
        require_count("--personal-epochs", chosen.epochs, most=_MOST_EPOCHS)
    return chosen


def personalized(
    content: ModelSource,
    placed: OnDevices,
    speech: ScoredSplit,
    how: Personalization,
    run: TrainedRun | None,
    by: str | None,
) -> dict[str, Any]:
    """The scores on each speaker's later utterances, before and after. `placed` is `content`'s."""
    first, rest = _first_and_rest(speech.utterances, how.utterances)
    settings, trained = (run.config, run.personal_models(rest.speakers)) if run else (None, {})
    shared, config = _for_training(content, how, settings)
    train = _SpeakerTraining(shared, config, placed, first)
    before = Transcripts.of(rest, placed.hypotheses(rest, run), speech.normalizer)
    with progress_bar("speakers") as show:

        def own_weights(client: int) -> PyTree:
            model_of = trained.get(rest.speakers[client])
            weights = train(client, model_of and _for_training(model_of(), how, settings)[0])
            show(client + 1, len(rest.speakers))
            return weights

        own = {name: functools.partial(own_weights, n) for n, name in enumerate(rest.speakers)}
        hypotheses = placed.decoder.of_split(placed.params, rest, own)
    after = Transcripts.of(rest, hypotheses, speech.normalizer)
    found, earlier = after.detailed_scores(by), before.detailed_scores(by)
    for part in ("speakers", "groups"):
        for name, scores in found.get(part, {}).items():
            wer = earlier[part][name]["wer"]
            scores |= {"wer_before": wer, "gain": wer - scores["wer"]}
    change = paired(after.speaker_errors, before.speaker_errors)
    return found | {
        "wer_before": earlier["wer"],
        "gain": change["difference"],
        "gain_interval": change["interval"],
        "personalize": dataclasses.asdict(how) | {"layers": config.train},
    }


class _SpeakerTraining:
    """A round of one client, after which the server takes that client's weights as they are."""

    def __init__(
        self, content: ModelSource, config: Config, placed: OnDevices, utterances: Utterances
    ) -> None:
        self._scored, self._placement = placed.decoder.model, placed.decoder.placement
        model = feeding.model_for_training(config, content.for_training(config), self._placement)
        clients = by_speaker(utterances)
        plan = PrivacyPlan(len(clients), cohort_size=1)
        self._algorithm = algorithm = assembly.build_algorithm(config, model, self._placement, plan)
        self._cohorts = feeding.build_cohorts(config, utterances, clients, model, algorithm, seed=0)
        self._state_of = lambda x: algorithm.init(model.for_round(x.first_weights(model, config)))
        self._start = self._state_of(content)

    def __call__(self, client: int, own: ModelSource | None) -> PyTree:
        """From the shared model, or from the client's `own`."""
        start = self._state_of(own) if own else self._start
        waves = self._cohorts.waves(np.array([client]), 0, WaveCounts())
        placed = map(self._placement.shard, waves)
        state, _ = self._algorithm.stream_round(start, placed, seed_key(0, Purpose.ROUNDS))
        weights = adapters.merged(named_leaves(unstack(state.params)))
        return arranged(self._scored, weights)


def _first_and_rest(utterances: Utterances, count: int) -> tuple[Utterances, Utterances]:
    """Of the speakers who have more than `count`, in the corpus's order."""
    is_first, is_rest = np.zeros((2, len(utterances)), bool)
    for own in by_speaker(utterances):
        if len(own) > count:
            is_first[own[:count]] = is_rest[own[count:]] = True
    if not is_rest.any():
        raise UsageError(f"No speaker has more than {count} utterances. Lower --personalize.")
    rest = utterances.subset(is_rest)
    if left_out := len(utterances.speakers) - len(rest.speakers):
        log.warning("%d speakers have %d utterances or fewer, and are left out.", left_out, count)
    return utterances.subset(is_first), rest


def _for_training(
    content: ModelSource, how: Personalization, run: Config | None
) -> tuple[ModelSource, Config]:
    """The model, with any adapters that are to be trained, and the settings of that training."""
    usual = next(x for x in _USUAL_LAYERS if fnmatch.filter(content.weights, x))
    layers = how.layers or (run.local if run else []) or [usual]
    config = Config(
        cohort_size=1,
        train=layers,
        augment=SpecAugment(frequency_masks=0, time_masks=0),
        client=Client("adam", how.rate, clip_norm=None, epochs=how.epochs, batch_size=1),
        server=Server("sgd", 1.0),
    )
    has_adapters = run is not None and run.lora.rank and any("lora" in x for x in layers)
    if run and has_adapters:
        config = dataclasses.replace(config, lora=run.lora)
    if isinstance(content, OwnModel):
        model = dataclasses.replace(content.settings, dropout=0.0, layer_drop=0.0)
        return content, dataclasses.replace(config, model=model)
    assert isinstance(content, PublicModel)
    if not content.is_tuned and writes_letters(content.checkpoint):
        content = dataclasses.replace(
            content, checkpoint=with_emitted_blank(content.checkpoint, [])
        )
    if has_adapters and content.unmerged:
        content = dataclasses.replace(content, checkpoint=content.unmerged)
    model = Model(dtype=run.model.dtype) if run else Model()
    loss = _OF_LETTERS if writes_letters(content.checkpoint) else Pretrained()
    return content, dataclasses.replace(config, model=model, pretrained=loss)
