"""A stored model with its weights on the devices."""

from collections.abc import Callable
from typing import NamedTuple, Self

from jaxtyping import PyTree

from fl_jax.data.utterances import Utterances
from fl_jax.errors import users_mistake
from fl_jax.evaluation.decoding.decoder import Decoder, beam_search
from fl_jax.execution.placement import Placement
from fl_jax.models.speech_model import SpeechModel
from fl_jax.runs.sources.model_source import ModelSource, Weights
from fl_jax.runs.trained_run import TrainedRun
from fl_jax.speech.decoding.beam_search import Beam
from fl_jax.trees.layers import from_named_leaves


class OnDevices(NamedTuple):
    decoder: Decoder
    params: PyTree

    @classmethod
    def of(
        cls, content: ModelSource, name: str, placement: Placement, beam: Beam | None = None
    ) -> Self:
        """Without a `beam`, decoding is greedy."""
        with users_mistake(f"{name}: "):
            model = content.for_inference()
        decoder = Decoder(model, placement, beam_search(model, beam) if beam else None)
        return cls(decoder, placement.replicate(arranged(model, content.weights)))

    def hypotheses(self, utterances: Utterances, run: TrainedRun | None = None) -> list[str]:
        """If it is the model of a `run`, that run's clients keep their local layers."""

        def own_weights(model_of: Callable[[], ModelSource]) -> Callable[[], PyTree]:
            return lambda: arranged(self.decoder.model, model_of().weights)

        models = run.personal_models(utterances.speakers) if run else {}
        own = {speaker: own_weights(model_of) for speaker, model_of in models.items()}
        return self.decoder.of_split(self.params, utterances, own)


def arranged(model: SpeechModel, weights: Weights) -> PyTree:
    """Weights by name, as the model takes them."""
    return model.for_round(from_named_leaves(model.weight_shapes, weights))
