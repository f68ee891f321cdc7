import fl_jax
from fl_jax.execution.client_store import read_store
from fl_jax.runs.checkpoints import clients_path
from tests.pretrained import tiny
from tests.pretrained.runs import tune


def test_each_speaker_keeps_adapters_and_a_new_one_trains_their_own(corpus, tmp_path):
    tiny.wav2vec2(tmp_path / "public")
    adapters = ["lora.rank=2", "lora.layers=encoder.layers.1.*.q_proj", "local=*.lora_*"]
    tune(corpus, tmp_path / "public", tmp_path / "run", "train=lm_head.*", *adapters)
    store, name = (
        read_store(clients_path(tmp_path / "run" / "checkpoints", 2)),
        "encoder.layers.1.attention.q_proj.lora_b",
    )
    assert list(store.like) == [f"local.{name}"]
    assert all(memory[f"local.{name}"].any() for memory in store.values())

    found = fl_jax.evaluate(tmp_path / "run", personalize=1, personal_rate=0)
    assert (found["personalize"]["layers"], found["gain"]) == (["*.lora_*"], 0)
