"""The programs of a run, as far as they can be made without their hardware."""

import pytest
from jax._src.cudnn import fused_attention_stablehlo

from fl_jax.execution.placement import Placement
from tests.bench.tracing import traced_wave


# `small` is `tiny` with more blocks, and `medium` is `paper` with fewer.
@pytest.mark.parametrize(
    ("settings", "width"),
    [(["tiny"], 2), (["paper"], 1), (["ragged", "model.blocks=1", "speed.shapes=1"], 2)],
    ids=str,
)
def test_a_wave_lowers_for_cuda_and_tpu_with_no_collective(settings, width, monkeypatch):
    monkeypatch.setattr("fl_jax.speech.ctc.is_tracing_for_cpu", lambda: False)
    traced = traced_wave(settings[0], width, "speed.features=device", *settings[1:])
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("dot_general" in text, "all_reduce" in text) == (True, False)


@pytest.mark.parametrize("width", [1, 2])
def test_cudnn_attention_traces_at_any_chunk_width(width, monkeypatch):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 92000)
    for check in ("check_compute_capability", "is_cuda_compute_capability_equal"):
        monkeypatch.setattr(fused_attention_stablehlo, check, lambda capability: True)
    monkeypatch.setattr(Placement, "device", type("Gpu", (), {"platform": "gpu"}))
    fused = ["model.attention=cudnn", "model.dropout=0", "model.blocks=5"]
    assert "dot_product_attention_bwd" in str(traced_wave("paper", width, *fused).jaxpr)
