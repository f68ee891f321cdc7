"""Diagnostics, budgets and freezing in a run."""

import json
import shutil

import numpy as np
import pytest

import fl_jax
from fl_jax.runs.checkpoints import read_newest
from tests.small_runs import lines, small, weights, with_secret


def test_diagnostics_change_no_result_and_describe_the_round_that_was_taken(
    finished, corpus, tmp_path
):
    (diagnosed, _), plain = finished, with_secret(tmp_path)
    fl_jax.run("lamb_perlayer", small(corpus, plain))
    np.testing.assert_array_equal(weights(diagnosed), weights(plain))
    assert lines(diagnosed / "metrics.jsonl") == lines(plain / "metrics.jsonl")
    assert lines(plain / "diagnostics.jsonl") == []
    found = lines(diagnosed / "diagnostics.jsonl")
    assert [line["round"] for line in found] == [2, 4]
    layers = found[1]["layers"].values()
    assert all(value is not None for layer in layers for value in layer.values())
    assert all(layer["psi_intra"] > 0 for layer in layers)
    # The mean of ‖Δ‖² is at least the square of the mean, and over six clients not much more.
    squares = sum(x["update_norm"] ** 2 + x["update_norm_std"] ** 2 for x in layers)
    assert 0.999 < squares**0.5 / lines(plain / "metrics.jsonl")[3]["update_norm"] < 1.2


def test_public_budgets_follow_the_public_gradients_and_frozen_tensors_get_none(
    finished, corpus, tmp_path
):
    seed = shutil.copytree(finished[0], tmp_path / "seed")
    out = tmp_path / "run"
    settings = [
        *("clipping.split=public", "partition.public_share=0.25", "diagnostics.every=1"),
        *("clipping.budgets={head.kernel: 3}", "freeze=front_end.*", f"init_from={seed}"),
    ]
    fl_jax.run("lamb_perlayer", small(corpus, out, *settings, "rounds=1"))
    budgets = json.loads((out / "budgets.json").read_bytes())["budgets"]
    assert np.linalg.norm(list(budgets.values())) == pytest.approx(0.01)
    layers = lines(out / "diagnostics.jsonl")[0]["layers"]
    assert {name: layer["bound"] for name, layer in layers.items()} == pytest.approx(budgets)
    # Public and private speakers are alike here, so C_h² over M_h is about the same in all layers.
    ratios = {name: budgets[name] ** 2 / layer["gradient_norm"] for name, layer in layers.items()}
    ratios["head.kernel"] /= 9
    assert max(ratios.values()) < 2 * min(ratios.values())

    ledger = json.loads((out / "ledger.json").read_bytes())
    public = ledger["earlier"][-1]["speakers"]
    assert (len(public) + len(ledger["speakers"]), 4 < len(public) < 18) == (40, True)
    assert set(public).isdisjoint(ledger["speakers"])

    (before,) = read_newest(seed / "checkpoints", "weights")[1]
    shutil.rmtree(seed)
    fl_jax.run("lamb_perlayer", small(corpus, out, *settings, "rounds=2"))
    assert json.loads((out / "budgets.json").read_bytes())["budgets"] == budgets
    (after,) = read_newest(out / "checkpoints", "weights")[1]
    unchanged = {name for name in after if np.array_equal(before[name], after[name])}
    assert (
        unchanged
        == after.keys() - budgets.keys()
        == {"front_end.conv.bias", "front_end.conv.kernel"}
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("clipping.split=public", "set partition.public_share"),
        ("clipping.budgets={haed.*: 2}", "matches no trained tensor"),
        ("clipping.budgets={head.*: 0}", "above zero"),
        ("freeze=blocks.9.*", "matches no trained tensor"),
        ("freeze=*", "nothing to train"),
    ],
)
def test_a_wrong_lever_is_refused_before_anything_is_written(setting, message, corpus, tmp_path):
    with pytest.raises(fl_jax.UsageError, match=message):
        fl_jax.run("lamb_perlayer", small(corpus, tmp_path / "out", setting))
    assert not (tmp_path / "out").exists()
