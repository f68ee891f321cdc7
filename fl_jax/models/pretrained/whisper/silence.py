"""What a window's log-mels show of speech. Whisper's own test passes half of all room noise."""

import enum

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

# The feature of a tone about 75 dB below full scale.
_FAINTEST = -0.3
# Speech rises and falls by more than this, which is 8 dB, between blocks of frames and bands.
_LEAST_CHANGE, _BLOCK_FRAMES, _BLOCK_BANDS = 0.2, 10, 16
_BLOCKS_TO_JUDGE = 5


class Sound(enum.IntEnum):
    NONE = 0
    STEADY = 1
    CHANGING = 2


def kind_of_sound(features: Float[Array, "rows frames bands"]) -> Int[Array, " rows"]:
    rows, frames, bands = features.shape
    blocks = features[:, : frames - frames % _BLOCK_FRAMES, : bands - bands % _BLOCK_BANDS]
    blocks = blocks.reshape(rows, -1, _BLOCK_FRAMES, bands // _BLOCK_BANDS, _BLOCK_BANDS)
    # Padding has the window's floor in every band. A sound clicks where it begins and ends.
    is_padding = (blocks.max(axis=(3, 4)) == features.min(axis=(1, 2))[:, None, None]).any(axis=2)
    beside = jnp.pad(is_padding, [(0, 0), (1, 1)], constant_values=True)
    is_judged = ~(is_padding | beside[:, :-2] | beside[:, 2:])[..., None]
    levels = blocks.mean(axis=(2, 4))
    highest = jnp.where(is_judged, levels, -jnp.inf).max(axis=1)
    lowest = jnp.where(is_judged, levels, jnp.inf).min(axis=1)
    is_steady = (highest - lowest).max(axis=1) < _LEAST_CHANGE
    is_steady &= is_judged.sum(axis=(1, 2)) >= _BLOCKS_TO_JUDGE
    kind = jnp.where(is_steady, Sound.STEADY.value, Sound.CHANGING.value)
    return jnp.where(features.max(axis=(1, 2)) > _FAINTEST, kind, Sound.NONE.value)
