"""A private fine-tuning that takes seconds."""

import fl_jax
from tests.small_runs import with_secret

SETTINGS = [
    "rounds=2",
    "cohort_size=6",
    "devices=2",
    "partition.most_utterances=2",
    "client.steps=2",
    "client.batch_size=1",
    "server.optimizer=adam",
    "server.learning_rate=0.05",
    "clipping.kind=per_layer",
    "privacy.noise_multiplier=1",
    "privacy.delta=0.001",
    "evaluation.every=2",
    "checkpoint.every=1",
    "speed.shapes=1",
]


def tune(corpus, model, out, *overrides):
    out.parent.joinpath("defaults.yaml").write_text("seed: 0")
    if not out.exists():
        with_secret(out)
    given = [f"data={corpus}", f"init_from={model}", f"out={out}", *SETTINGS, *overrides]
    return fl_jax.run(out.parent / "defaults.yaml", given)
