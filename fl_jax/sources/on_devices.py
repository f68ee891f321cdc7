"""A stored model with its weights on the devices."""

from typing import NamedTuple, Self

from jaxtyping import PyTree

from fl_jax.data.utterances import Utterances
from fl_jax.errors import users_mistake
from fl_jax.execution.placement import Placement
from fl_jax.scoring.beam_search import Beam, beam_search
from fl_jax.scoring.decoding import Decoder
from fl_jax.sources.model_source import ModelSource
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
        params = model.for_round(from_named_leaves(model.weight_shapes, content.weights))
        return cls(decoder, placement.replicate(params))

    def hypotheses(self, utterances: Utterances) -> list[str]:
        return self.decoder.of_split(self.params, utterances)
