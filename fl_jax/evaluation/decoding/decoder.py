"""Transcribes utterances on every device."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from fl_jax.data.utterances import Utterances
from fl_jax.errors import UsageError
from fl_jax.evaluation.decoding.batching import FeatureReader, RowMapper
from fl_jax.execution.placement import Placement
from fl_jax.models.ctc_model import CtcTraining
from fl_jax.models.speech_model import SpeechModel
from fl_jax.speech.batch import Batch
from fl_jax.speech.decoding.beam_search import TOKENS_TRIED, Beam, BeamSearch

# By speaker. Each is made when it is needed, since all would not fit in memory.
OwnWeights = Mapping[str, Callable[[], PyTree]]


class Decoding(NamedTuple):
    """A way to find the words.

    Attributes:
      on_device: From the weights and a batch to an output for each row.
      on_host: From the outputs for one utterance, end to end, to its transcript.
    """

    on_device: Callable[[PyTree, Batch], Array]
    on_host: Callable[[np.ndarray], Any]


def from_logits(
    model: CtcTraining,
    read: Callable[[Float[np.ndarray, "frames channels"]], Any],
    keep: Callable[[Array], Array] = lambda logits: logits,
) -> Decoding:
    """One that gives `read` a CTC model's logits for an utterance, or what `keep` makes of them."""

    def flagged(params: PyTree, batch: Batch) -> Array:
        """The last channel is 1 in each real frame."""
        parts = [keep(model.logits(params, batch)), model.real(batch)[..., None]]
        return jnp.concatenate(parts, axis=-1, dtype=jnp.float32)

    return Decoding(flagged, lambda output: read(output[output[:, -1] > 0, :-1]))


def beam_search(model: SpeechModel, beam: Beam) -> Decoding:
    if not isinstance(model, CtcTraining):
        raise UsageError("--beam and --lm are for CTC models. Any other is decoded greedily.")
    best_path = BeamSearch(model.tokenizer, beam)
    return from_logits(model, lambda frames: model.transcript(best_path(frames)), _likeliest)


def _likeliest(logits: Float[Array, "*frames tokens"]) -> Float[Array, "*frames twice_tried"]:
    """The log-probabilities of the tokens to try, then those tokens. There may be thousands."""
    scores = jax.nn.log_softmax(logits.astype(jnp.float32))
    tried = jax.lax.top_k(scores, min(TOKENS_TRIED, scores.shape[-1]))
    return jnp.concatenate(tried, axis=-1, dtype=jnp.float32)


class Decoder:
    """Without a `decoding`, it is greedy. `is_private` is as for `RowMapper`."""

    def __init__(
        self,
        model: SpeechModel,
        placement: Placement,
        decoding: Decoding | None = None,
        *,
        is_private: bool = False,
    ) -> None:
        self.model, self.placement = model, placement
        on_device, self._on_host = decoding or Decoding(model.best_tokens, model.transcript)
        self._on_device = RowMapper(on_device, model, placement, is_private=is_private)

    def __call__(
        self,
        params: PyTree,
        frames: Sequence[int],
        read: FeatureReader,
        after_each: Callable[[], None] = lambda: None,
    ) -> list[Any]:
        """A transcript for every utterance, given their lengths and a reader of their features."""
        own = {i: int(frames[i]) for i in self.placement.own_share(range(len(frames)))}
        hypotheses = {}
        for index, output in self._on_device(self.placement.local_copy(params), own, read):
            hypotheses[index] = self._on_host(output)
            after_each()
        shares = self.placement.gather([hypotheses[index] for index in own])
        return [shares[i % len(shares)][i // len(shares)] for i in range(len(frames))]

    def of_split(
        self,
        params: PyTree,
        utterances: Utterances,
        own: OwnWeights | None = None,
        after_each: Callable[[], None] = lambda: None,
    ) -> list[Any]:
        """A speaker who has weights of their `own` is transcribed with those."""
        if not own:
            front_end = self.model.front_end
            frames = front_end.frame_count(utterances.samples).tolist()
            read = functools.partial(utterances.features, front_end)
            return self(params, frames, read, after_each)
        speakers = np.array(utterances.speakers)[utterances.speaker_index]
        hypotheses: dict[int, Any] = {}

        def transcribe(weights: PyTree, chosen: np.ndarray) -> None:
            texts = self.of_split(weights, utterances.subset(chosen), after_each=after_each)
            hypotheses.update(zip(np.flatnonzero(chosen).tolist(), texts, strict=True))

        if (others := ~np.isin(speakers, list(own))).any():
            transcribe(params, others)
        for speaker, weights in own.items():
            transcribe(self.placement.place(weights()), speakers == speaker)
        return [hypotheses[index] for index in range(len(utterances))]
