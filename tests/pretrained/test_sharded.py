"""Public models, with frozen layers and adapters, on several devices for each client."""

import pytest
from numpy.testing import assert_allclose

from tests.pretrained import tiny
from tests.pretrained.runs import tune
from tests.small_runs import KNOWN_SEED, weights


@pytest.mark.parametrize(
    ("family", "layers"),
    [("wav2vec2", "encoder.layers.1.*.q_proj"), ("whisper", "decoder.*.v_proj")],
)
def test_two_devices_to_a_client_give_what_one_does(family, layers, corpus, tmp_path):
    getattr(tiny, family)(tmp_path / "model")
    own = [KNOWN_SEED, "lora.rank=2", f"lora.layers={layers}", "rounds=1", "splits.dev=null"]
    # Little noise, so that the weights show the clients' updates.
    own += ["server.optimizer=sgd", "server.learning_rate=1", "privacy.noise_multiplier=0.01"]
    alone = tune(corpus, tmp_path / "model", tmp_path / "alone", *own, "devices=1")
    together = ["devices=4", "speed.devices_per_client=2"]
    sharded = tune(corpus, tmp_path / "model", tmp_path / "sharded", *own, *together)
    assert_allclose(weights(tmp_path / "sharded"), weights(tmp_path / "alone"), atol=1e-6)
    assert sharded["test"]["cer"] == pytest.approx(alone["test"]["cer"], rel=0.02)
