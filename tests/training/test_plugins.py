import re
import sys
from pathlib import Path

import numpy as np
import pytest

from fl_jax import UsageError, evaluate, run
from fl_jax.runs.checkpoints import read_newest
from tests.small_runs import small

PAGE = (Path(__file__).parents[2] / "docs/python.md").read_text()

FREEZE = """
import jax

class FreezeHead:
    def __init__(self, bound, *, name):
        self.sensitivity, self.name = bound, name

    def __call__(self, update):
        return {**update, self.name: jax.tree.map(lambda x: 0 * x, update[self.name])}
"""


def test_the_docs_model_with_a_users_rule_and_optimizer(corpus, tmp_path, monkeypatch):
    model = re.search(r"```python\n(# my_model.py.*?)```", PAGE, re.DOTALL)[1]
    (tmp_path / "my_model.py").write_text(model + FREEZE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    own = [
        "model.custom=my_model:Framewise",
        "model.options.width=8",
        "clipping.kind=my_model:FreezeHead",
        "clipping.options={name: head}",
        "server.optimizer=optax:sign_sgd",
        "privacy.noise_multiplier=null",
    ]
    stages = []
    for rounds in (1, 2):
        summary = run("lamb_perlayer", small(corpus, "run", *own, f"rounds={rounds}"))
        stages += read_newest(tmp_path / "run/checkpoints", "weights")[1]
    assert summary["parameters"] == 241 * 8 + 9 * 30
    moved = {name: np.abs(stages[1][name] - stages[0][name]).max() for name in stages[0]}
    assert (moved["head.kernel"], moved["hidden.kernel"]) == (0, pytest.approx(0.03, rel=1e-4))
    assert evaluate("run")["cer"] == summary["test"]["cer"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.custom=no_such:Model"], "No module named 'no_such'"),
        (["server.optimizer=optax:tiger"], "tiger"),
        (["server.optimizer=optax:lion", "server.options.b9=1"], "b9"),
        (["server.options.b1=0.5"], "import path"),
        (["clipping.kind=math:sqrt"], "sensitivity"),
        (["clipping.kind=perlayer"], "per_layer"),
    ],
)
def test_a_name_that_cannot_be_used_is_explained(corpus, tmp_path, overrides, message):
    with pytest.raises(UsageError, match=message):
        run("lamb_perlayer", small(corpus, tmp_path, *overrides))


def test_a_model_that_sees_its_padding_gets_no_noise_and_so_no_epsilon(
    corpus, tmp_path, monkeypatch
):
    model = re.search(r"```python\n(# my_model.py.*?)```", PAGE, re.DOTALL)[1]
    leaky = model.replace("features.reshape", "(features - features.mean()).reshape")
    (tmp_path / "leaky.py").write_text(leaky)
    monkeypatch.syspath_prepend(tmp_path)
    own = small(corpus, tmp_path / "run", "model.custom=leaky:Framewise", "model.options.width=8")
    with pytest.raises(UsageError, match="change with the padding"):
        run("lamb_perlayer", own)
    assert not (tmp_path / "run").exists()
