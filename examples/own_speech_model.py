"""A speech model of your own, trained with user-level privacy and scored by speaker.

fl-jax prepare synthetic --speakers 2000 --out data/synthetic
python examples/own_speech_model.py data/synthetic [ROUNDS]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import fl_jax

STRIDE, WINDOW, SECONDS = 3, 5, 1.5
folder = sys.argv[1]
rounds = int(sys.argv[2]) if len(sys.argv) > 2 else 150
fl_jax.use_cpu_cores()  # Before JAX first computes.


class Recognizer(nnx.Module):
    """Every 30 ms, it looks at 150 ms of log-mels, and then at its neighbours."""

    def __init__(self, tokens: int, rngs: nnx.Rngs) -> None:
        self.first = nnx.Linear(WINDOW * STRIDE * 80, 64, rngs=rngs)
        self.second = nnx.Linear(WINDOW * 64, 64, rngs=rngs)
        self.head = nnx.Linear(64, tokens, rngs=rngs)

    def __call__(self, features: jax.Array) -> jax.Array:
        x = features.reshape(len(features), features.shape[1] // STRIDE, STRIDE * 80)
        for layer in (self.first, self.second):
            padded = jnp.pad(x, [(0, 0), (WINDOW // 2, WINDOW // 2), (0, 0)])
            windows = [padded[:, start : start + x.shape[1]] for start in range(WINDOW)]
            x = nnx.relu(layer(jnp.concatenate(windows, axis=-1)))
        return self.head(x)


# Each speaker is a client.
train = fl_jax.SpeechClients(folder, "train", seconds=SECONDS)
test = fl_jax.SpeechClients(folder, "test", seconds=SECONDS)
graph, weights = nnx.split(Recognizer(train.tokens, nnx.Rngs(0)))


def loss(weights: nnx.State, batch: dict[str, jax.Array], key: jax.Array) -> jax.Array:
    logits = nnx.merge(graph, weights)(batch["features"])
    return fl_jax.ctc_loss(logits, batch["frames"] // STRIDE, batch["labels"]).mean()


plan = fl_jax.PrivacyPlan(
    population=len(train),
    cohort_size=len(train) // 10,
    clipping=fl_jax.GlobalClip(0.1),
    noise=fl_jax.GaussianNoise(1.0),
)
data = fl_jax.ClientData(train, plan.sampler(seed=0), batch_size=2, steps=1)
algorithm = fl_jax.federated_averaging(
    loss, plan=plan, client_optimizer=optax.sgd(0.1), server_optimizer=optax.adam(0.005)
)
state = algorithm.init(weights)
for t in range(rounds):
    state, metrics = algorithm.round(state, data.cohort(t), jax.random.key(0))

# Decode each test speaker's utterances, and score them all.
model, hypotheses = nnx.merge(graph, state.params), []
for client in test:
    hypotheses += test.decode(model(np.asarray(client["features"])), client["frames"] // STRIDE)
scores = test.score(hypotheses, by="speech")
print(f"WER {scores['wer']:.1f}% on {scores['split']} of {scores['corpus']}")
print(plan.guarantee(delta=1e-5))
