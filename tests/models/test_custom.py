"""A user's model may not look at its padding, which follows other speakers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import fl_jax
from fl_jax import UsageError
from fl_jax.models.custom import CustomModel, WithOwnLoss
from fl_jax.speech.augment import SpecAugment
from fl_jax.speech.batch import Batch, Shape
from tests.models.clips import TOKENIZER, make_batch, make_clips
from tests.small_runs import lines, small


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


class Transducer(nnx.Module):
    def __init__(self, tokens, rngs, hears_padding=False):
        self.hidden, self.hears_padding = nnx.Linear(240, 8, rngs=rngs), hears_padding
        self.said, self.head = nnx.Embed(tokens, 8, rngs=rngs), nnx.Linear(8, tokens, rngs=rngs)

    def loss(self, features, lengths, labels, key):
        heard = self.hidden(features.reshape(len(features), -1, 240))
        heard -= self.hears_padding * heard.mean(axis=1, keepdims=True)
        said = self.said(jnp.pad(labels, [(0, 0), (1, 0)]))
        logits = self.head(jnp.tanh(heard[:, :, None] + said[:, None]))
        # NaN in an empty row, as a user's may be.
        return fl_jax.transducer_loss(logits, -(-lengths // 3), labels) / lengths

    def decode(self, features, lengths):
        return jnp.tile(jnp.array([0, 4, 4, 1, 5, -1]), (len(features), 1))


def test_a_model_may_bring_its_own_loss_and_decoding(corpus, tmp_path):
    given = small(corpus, tmp_path, f"model.custom={__name__}:Transducer", "client.batch_size=3")
    fl_jax.run("lamb_perlayer", [*given, "privacy.noise_multiplier=0", "server.learning_rate=0.1"])
    first, *_, last = lines(tmp_path / "metrics.jsonl")
    assert (last["loss"] < first["loss"], last["non_finite"]) == (True, 0)
    assert fl_jax.load_model(tmp_path).transcribe([np.zeros(800, "f")]) == ["aa b"]


def test_an_own_loss_may_not_follow_the_padding_either():
    def probe(hears_padding):
        make = functools.partial(Transducer, hears_padding=hears_padding)
        WithOwnLoss(make, SpecAugment(), TOKENIZER, 256).require_independence_of_padding()

    probe(hears_padding=False)
    with pytest.raises(UsageError, match=r"The losses of model\.custom change with the padding"):
        probe(hears_padding=True)


class AtTheEdge(nnx.Module):
    """Its loss hears a little of the next position, and its decoding the whole batch."""

    def __init__(self, tokens, rngs):
        self.head = nnx.Linear(240, tokens, rngs=rngs)

    def __call__(self, features, lengths, key):
        logits = self.head(features.reshape(len(features), -1, 240))
        return logits - logits.mean(axis=0, keepdims=True) / 2

    def loss(self, features, lengths, labels, key):
        logits = self.head(features.reshape(len(features), -1, 240))
        logits += 0.02 * jnp.pad(logits[:, 1:], [(0, 0), (0, 1), (0, 0)])
        return fl_jax.ctc_loss(logits, -(-lengths // 3), labels)

    def decode(self, features, lengths):
        return self(features, lengths, None).argmax(axis=-1)


def test_a_slight_leak_at_the_edge_of_an_own_loss_is_refused():
    with pytest.raises(UsageError, match="change with the padding"):
        WithOwnLoss(AtTheEdge, SpecAugment(), TOKENIZER, 256).require_independence_of_padding()


@pytest.mark.parametrize("kind", [CustomModel, WithOwnLoss])
def test_no_row_sways_what_is_heard_in_another(kind):
    model, rng = kind(AtTheEdge, SpecAugment(), TOKENIZER, 256), np.random.default_rng(0)
    params, (own, *others) = model.init(jax.random.key(0)), rng.normal(size=(3, 90, 80))
    shape = Shape(rows=2, positions=30, slots=1, labels=0)
    batches = (Batch.of_rows([own, x], [(), ()], shape, model.front_end) for x in others)
    np.testing.assert_array_equal(*(model.best_tokens(params, batch)[0] for batch in batches))
