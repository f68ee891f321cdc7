"""SpecAugment, without time warping."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from fl_jax.speech.batch import Batch, Timeline
from fl_jax.speech.draws import Seeds, derive, uniform
from fl_jax.speech.features.log_mel import MELS


@dataclasses.dataclass(frozen=True)
class SpecAugment:
    """Masks of uniformly drawn width and place, drawn anew for each utterance and step."""

    frequency_masks: int = 2
    frequency_width: int = 30
    time_masks: int = 10
    time_width: int = 50
    time_share: float = 0.1

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            most = {"frequency_width": MELS, "time_share": 1}.get(name, 10_000)
            if not 0 <= value <= most:
                raise ValueError(f"{name} must lie between 0 and {most}; got {value}")

    def masked(
        self, seeds: UInt32[Array, "rows slots"], timeline: Timeline, channels: int = MELS
    ) -> Bool[Array, "rows positions stride channels"]:
        """`frequency_width` is of 80 bands, and covers the same share of any other number."""
        (rows, positions), stride = timeline.slot.shape, timeline.stride
        width = self.frequency_width * channels // MELS
        low, high = _spans(derive(seeds, 0), self.frequency_masks, width, channels)
        bands = timeline.spread(_covered(low, high, channels))

        frames = timeline.frames[..., None]
        widest = jnp.minimum(self.time_width, jnp.floor(self.time_share * frames))
        spans = _spans(derive(seeds, 1), self.time_masks, widest, frames)
        low, high = ((x + timeline.starts[..., None] * stride).reshape(rows, -1) for x in spans)
        times = _covered(low, high, positions * stride).reshape(rows, positions, stride)
        return bands[:, :, None] | times[..., None]

    def of_rows(
        self,
        x: Float[Array, "rows steps channels"],
        lengths: Int[Array, " rows"],
        frames_in_step: int,
        numbers: Int[Array, "rows 1"],
        key: PRNGKeyArray,
    ) -> Array:
        """Masks rows of one utterance each. `numbers` are a `Batch`'s."""
        in_frames = jax.ShapeDtypeStruct((len(x), x.shape[1] * frames_in_step), x.dtype)
        batch = Batch(in_frames, frames_in_step * lengths[:, None], numbers, labels=None)
        timeline = Timeline.of(batch, frames_in_step)
        masked = self.masked(Seeds.of(key, timeline).augment, timeline, x.shape[2])
        return jnp.where(masked[:, :, 0], 0, x)


def visible_features(
    features: Array, timeline: Timeline, augment: SpecAugment, seeds: Seeds | None
) -> Float[Array, "rows positions stride MELS"]:
    """Zeros the padding and, given the seeds of a training step, what SpecAugment masks."""
    kept = timeline.real_frames()[..., None]
    if seeds is not None:
        kept &= ~augment.masked(seeds.augment, timeline)
    return jnp.where(kept, features.reshape(len(features), -1, timeline.stride, MELS), 0)


def _spans(seeds: Array, count: int, widest: Array | int, size: Array | int) -> tuple[Array, Array]:
    draws = uniform(seeds, 2 * count)
    width = jnp.floor(draws[..., :count] * (widest + 1))
    low = jnp.floor(draws[..., count:] * (size - width + 1))
    return low, low + width


def _covered(low: Array, high: Array, size: int) -> Array:
    index = jnp.broadcast_to(jnp.arange(size), (*low.shape, size))
    return ((low[..., None] <= index) & (index < high[..., None])).any(axis=-2)
