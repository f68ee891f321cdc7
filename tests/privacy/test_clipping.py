import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fl_jax
from fl_jax.privacy.plan import private_sum_with
from fl_jax.trees.stacks import Stack, stack_like, unstack
from tests.federated.problem import clipped, flat, rules

each_rule = pytest.mark.parametrize("rule", rules(1e-4), ids=str)


@each_rule
def test_layers_of_any_scale_are_clipped_as_in_float64(rule):
    rng, clip = np.random.default_rng(0), jax.jit(rule)
    for _ in range(100):
        scales = 10 ** (rng.uniform(-22, 22) + rng.uniform(-8, 8, 3))
        update = {
            name: (scale * rng.normal(size=size)).astype("float32")
            for name, scale, size in zip("abc", scales, (1, 7, 300), strict=True)
        }
        expected = clipped(jax.tree.map(lambda x: x.astype(float), update), rule)
        assert_allclose(flat(clip(update)), flat(expected), rtol=1e-5, atol=1e-36)


@each_rule
@pytest.mark.parametrize(
    ("value", "dtype"), [(1e-4, "float16"), (1e-4, "bfloat16"), (6e4, "float16"), (1e30, "float32")]
)
def test_the_norm_neither_underflows_nor_overflows(rule, value, dtype):
    result = rule({"w": jnp.full(100, value, dtype)})
    assert np.linalg.norm(flat(result)) == pytest.approx(1e-4, rel=1e-6)


@each_rule
def test_zeros_stay_zeros(rule):
    assert not flat(rule([jnp.zeros(3), jnp.zeros(2)])).any()
    zero, empty, other = rule([jnp.zeros(3), jnp.zeros(0), jnp.ones(2)])
    assert (zero.tolist(), empty.size) == ([0, 0, 0], 0)
    assert 0 < other[0] < 1e-4


@each_rule
def test_the_edges_of_float32_stay_within_the_bound(rule):
    for small in (1e-45, 1e-38, 1e-33):
        for large in (1.0, 1e37, 3e38):
            result = enforced(rule, [jnp.full(50, small), jnp.full(50, large)]).update
            assert np.linalg.norm(flat(result)) <= 1e-4 * (1 + 1e-6)


@each_rule
def test_a_stack_is_clipped_as_the_layers_that_it_stands_for(rule):
    rng = np.random.default_rng(0)
    scales = np.array([1e-7, 1, 1e-3])[:, None]
    blocks = {"w": scales * rng.normal(size=(3, 6)), "b": scales * rng.normal(size=(3, 2))}
    stacked = {"blocks": Stack((blocks,), (3,)), "head": rng.normal(size=4)}
    plain = unstack(stacked)
    assert len(jax.tree.leaves(plain)) == 7
    assert_allclose(flat(unstack(rule(stacked))), flat(rule(plain)), rtol=1e-6)
    assert_allclose(flat(stack_like(stacked, plain)), flat(stacked))


@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf])
def test_a_bound_must_be_positive_and_finite(value):
    for make in (fl_jax.GlobalClip, fl_jax.PerLayerClip):
        with pytest.raises(ValueError, match="bound"):
            make(value)


def test_an_unknown_split_or_rule_is_refused():
    with pytest.raises(ValueError, match="uniform, dim"):
        fl_jax.PerLayerClip(1, split="size")
    with pytest.raises(ValueError, match="rescale, cap"):
        fl_jax.PerLayerClip(1, rule="clip")


@pytest.mark.parametrize("bound", [1e-25, 1e-9, 1e-8, 1, 1e12])
def test_a_lying_rule_is_held_to_a_bound_of_any_size(bound):
    def rule(update):
        return [jnp.full(10_000, bound)]

    rule.sensitivity = bound
    result = enforced(rule, [jnp.ones(10_000)]).update
    assert np.linalg.norm(flat(result)) / bound == pytest.approx(1, rel=1e-5)


def test_budgets_multiply_the_split_and_keep_the_bound():
    update = {"a": {"x": jnp.ones(4), "y": jnp.ones(1)}, "b": jnp.ones(9)}
    rule = fl_jax.PerLayerClip(0.5, "dim", budgets={"a.*": 3, "a.y": 2})
    norms = [np.linalg.norm(x) for x in jax.tree.leaves(enforced(rule, update).update)]
    np.testing.assert_allclose(norms, 0.5 * np.array([6, 2, 3]) / 7, rtol=1e-6)


@pytest.mark.parametrize("budgets", [{"a": 0}, {"a": float("nan")}, {"c*": 1}])
def test_a_budget_must_be_positive_and_match_a_layer(budgets):
    with pytest.raises(ValueError, match=r"above zero|matches no"):
        fl_jax.PerLayerClip(1.0, budgets=budgets)({"a": jnp.ones(2)})


def enforced(rule, update):
    return private_sum_with(1, rule).clip(update, None)
