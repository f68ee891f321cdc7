import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_a_flax_model_learns_the_rings():
    assert runpy.run_path(str(EXAMPLES / "own_model.py"))["accuracy"] > 0.95


def test_sign_clipping_finds_the_median():
    state = runpy.run_path(str(EXAMPLES / "own_clipping.py"))["state"]
    assert state.params.tolist() == pytest.approx([1, 1, 1], abs=0.15)
