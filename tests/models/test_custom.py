"""A user's model may not look at its padding, which follows other speakers."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from fl_jax import UsageError
from fl_jax.models.custom import CustomModel
from fl_jax.speech.augment import SpecAugment
from tests.models.clips import TOKENIZER, make_batch, make_clips


def masked_mean(x, real, key):
    return x - (x * real).sum(1, keepdims=True) / jnp.maximum(real.sum(1, keepdims=True), 1)


def dropout(x, real, key):
    return x if key is None else 2 * x * jax.random.bernoulli(key, 0.5, x.shape)


def mean_over_time(x, real, key):
    return x - x.mean(axis=1, keepdims=True)


def mean_over_rows_in_training(x, real, key):
    return x if key is None else x - x.mean(axis=0, keepdims=True)


def next_position(x, real, key):
    return x + jnp.pad(x[:, 1:], [(0, 0), (0, 1), (0, 0)])


def model_with(mix):
    class Model(nnx.Module):
        def __init__(self, tokens, rngs):
            self.hidden = nnx.Linear(240, 8, rngs=rngs)
            self.head = nnx.Linear(8, tokens, rngs=rngs)

        def __call__(self, features, lengths, key):
            x = self.hidden(features.reshape(len(features), -1, 240))
            real = 3 * jnp.arange(x.shape[1])[None] < lengths[:, None]
            return self.head(mix(x, real[..., None], key))

    return CustomModel(Model, SpecAugment(), TOKENIZER, 256)


@pytest.mark.parametrize(
    ("mix", "is_refused"),
    [
        (masked_mean, False),
        (dropout, False),
        (mean_over_time, True),
        (mean_over_rows_in_training, True),
        (next_position, True),  # Only once the bias has left zero.
    ],
)
def test_the_probe_refuses_what_depends_on_padding_and_nothing_else(mix, is_refused):
    try:
        model_with(mix).require_independence_of_padding()
    except UsageError as error:
        refusal = str(error)
    else:
        refusal = ""
    assert ("change with the padding" in refusal) == is_refused


def test_the_micro_batches_of_a_step_get_masks_of_their_own():
    model = model_with(lambda x, real, key: dropout(jnp.ones_like(x), real, key))
    key, first = jax.random.key(0), make_batch([make_clips(30)], positions=10)
    second = first._replace(numbers=first.numbers + 1)
    logits = [model.logits(model.init(key), batch, key) for batch in (first, second)]
    assert (logits[0] != logits[1]).mean() > 0.9
