import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from flax import nnx
from numpy.testing import assert_allclose

from fl_jax.models.recognizer.architecture import Architecture
from fl_jax.models.recognizer.block_loop import run_kept_blocks
from fl_jax.models.recognizer.layers import LayerNorm, position_encoding
from fl_jax.models.speech_model import parameter_count
from fl_jax.speech.augment import SpecAugment
from fl_jax.speech.batch import Timeline
from fl_jax.speech.draws import derive
from fl_jax.trees.axes import side_by_side
from fl_jax.trees.stacks import unstack
from tests.accelerator import as_on_a_gpu
from tests.federated.problem import flat
from tests.models.clips import make_batch, make_clips, make_model

KEY = jax.random.key(0)


def plain_recogniser(params, features, layer_norm, positions):
    """One unpadded utterance, in float64."""
    params, width = jax.tree.map(lambda x: np.asarray(x, float), params), 16

    def normed(p, x):
        centred = x - x.mean(axis=-1, keepdims=True)
        return centred / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5) * p["scale"] + p["bias"]

    def attend(p, x):
        q, k, v = (np.split(part, 4, 1) for part in np.split(x @ p["qkv"]["kernel"], 3, 1))
        heads = [scipy.special.softmax(q[h] @ k[h].T / 2, axis=1) @ v[h] for h in range(4)]
        return np.hstack(heads) @ p["output"]["kernel"]

    def mlp(p, x):
        return np.maximum(x @ p["up"]["kernel"], 0) @ p["down"]["kernel"]

    conv, padded = params["front_end"]["conv"], np.pad(features.astype(float), [(3, 3), (0, 0)])
    x = np.array([padded[t : t + 7].ravel() for t in range(0, len(features), 3)])
    x = x @ conv["kernel"] + conv["bias"]
    x = x[:, :width] * scipy.special.expit(x[:, width:])
    index = np.arange(len(x))
    times = 30 * 0.03 * (index - index.mean()) if positions == "cape" else index
    angles = np.outer(times, 10_000 ** (-2 * np.arange(width // 2) / width))
    x = x + np.hstack([np.sin(angles), np.cos(angles)])
    for block in params["blocks"].values():
        for norm, branch in ((block["attention_norm"], attend), (block["mlp_norm"], mlp)):
            if layer_norm == "pre":
                x = x + branch(block, normed(norm, x))
            else:
                x = normed(norm, x + branch(block, x))
    return normed(params["norm"], x) @ params["head"]["kernel"] + params["head"]["bias"]


@pytest.mark.parametrize(
    ("layer_norm", "positions", "blocks"), [("pre", "cape", 2), ("post", "sinusoidal", 5)]
)
def test_padded_and_packed_clips_give_the_logits_of_a_plain_model(layer_norm, positions, blocks):
    model = make_model(layer_norm=layer_norm, positions=positions, blocks=blocks)
    params = optax.tree.add_scale(
        model.init(KEY), 0.1, optax.tree.random_like(KEY, model.init(KEY))
    )
    a, b, c, d = clips = make_clips(30, 31, 1, 50)
    batch = make_batch([[a, b, c], [d], []], positions=30, slots=3, labels=11)
    batch.features[batch.features == 0] = np.nan
    logits, timeline = jax.jit(model.logits)(params, batch), model.timeline(batch)
    expected = [plain_recogniser(params, clip[0], layer_norm, positions) for clip in clips]
    assert_allclose(np.asarray(logits)[np.asarray(timeline.real)], np.vstack(expected), atol=5e-5)


def test_padding_and_packing_change_no_training_step():
    model = make_model(layer_drop=0.0)
    step = jax.jit(jax.value_and_grad(model.loss, has_aux=True))
    a, b, c = make_clips(30, 62, 40)
    alone = step(model.init(KEY), make_batch([[a], [b], [c]], positions=21), KEY)
    packed = step(model.init(KEY), make_batch([[], [c, a], [b]], 33, slots=2, labels=9), KEY)
    assert_allclose(flat(packed), flat(alone), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("is_packed", [True, False])
def test_fused_attention_gets_the_same_problem_as_plain_attention(is_packed):
    a, b, c = make_clips(30, 62, 40)
    rows, slots = ([[], [c, a], [b]], 2) if is_packed else ([[], [a], [b]], 1)
    batch, results = make_batch(rows, 25, slots=slots, labels=9), []
    for attention in ("plain", "cudnn"):
        model = make_model(width=32, blocks=1, dtype="bfloat16", attention=attention)
        with as_on_a_gpu() as kernel:
            gradient, _ = jax.jit(jax.grad(model.loss, has_aux=True))(model.init(KEY), batch, None)
        results.append(flat(gradient))
    assert ("mask" in kernel.call_args.kwargs) == is_packed
    assert np.linalg.norm(results[1] - results[0]) < 0.03 * np.linalg.norm(results[0])


def test_the_gradient_matches_finite_differences():
    model, batch = make_model(layer_drop=0.0), make_batch([make_clips(30)], positions=10)
    params = model.init(KEY)
    loss = jax.jit(lambda params: model.loss(params, batch, KEY)[0])
    gradient = jax.grad(loss)(params)
    direction = optax.tree.scale(1 / optax.tree.norm(gradient), gradient)
    ahead, behind = (loss(optax.tree.add_scale(params, h, direction)) for h in (1e-3, -1e-3))
    assert (ahead - behind) / 2e-3 == pytest.approx(float(optax.tree.norm(gradient)), rel=0.01)


def test_stacking_and_rematerialisation_change_no_training_step(monkeypatch):
    batch = make_batch([[clip] for clip in make_clips(30, 20)], positions=10)
    plain, lean = make_model(blocks=4), make_model(blocks=4, remat=True)
    params = plain.init(KEY)
    expected, _ = jax.jit(jax.grad(plain.loss, has_aux=True))(params, batch, KEY)
    monkeypatch.setattr("fl_jax.models.recognizer.model._MOST_UNROLLED_BLOCKS", 0)
    found, _ = jax.jit(jax.grad(lean.loss, has_aux=True))(lean.for_round(params), batch, KEY)
    assert_allclose(flat(unstack(found)), flat(expected), atol=2e-5)


def test_layer_drop_skips_whole_blocks_at_its_rate():
    model, batch = make_model(blocks=6, layer_drop=0.3), make_batch([make_clips(30)], positions=10)
    params = model.init(KEY)
    gradient = jax.jit(jax.grad(lambda params, key: model.loss(params, batch, key)[0]))
    steps = [gradient(params, key)["blocks"].values() for key in jax.random.split(KEY, 300)]
    dropped = np.array([[not flat(block).any() for block in blocks] for blocks in steps])
    assert_allclose(dropped.mean(axis=0), 0.3, atol=0.08)
    assert_allclose(np.corrcoef(dropped.T), np.eye(6), atol=0.2)


def test_an_utterance_with_no_alignment_is_left_out_and_counted():
    model, (clip, short) = make_model(), make_clips(30, 6)
    params, loss = model.init(KEY), jax.jit(model.loss)
    both, metrics = loss(params, make_batch([[clip], [short]], positions=10), None)
    alone, _ = loss(params, make_batch([[clip], []], positions=10), None)
    assert (both, metrics["unaligned"]) == (alone, 1)


@pytest.mark.parametrize("device", [contextlib.nullcontext, as_on_a_gpu])
def test_bfloat16_computes_like_float32_with_float32_weights(device):
    batch, results = make_batch([make_clips(60)], positions=20), []
    for dtype in ("float32", "bfloat16"):
        model = make_model(width=96, blocks=1, layer_drop=0.0, dtype=dtype)
        with device():
            gradient, _ = jax.jit(jax.grad(model.loss, has_aux=True))(model.init(KEY), batch, KEY)
        assert {leaf.dtype for leaf in jax.tree.leaves(gradient)} == {jnp.dtype("float32")}
        results.append(flat(gradient))
    assert 0 < np.linalg.norm(results[1] - results[0]) < 0.05 * np.linalg.norm(results[0])


def test_a_cpu_uses_bfloat16_only_for_the_factors_of_its_quick_products():
    model, batch = make_model(width=96, dtype="bfloat16"), make_batch([make_clips(60)], 20)
    gradient = jax.jit(jax.grad(model.loss, has_aux=True))
    program = gradient.lower(model.weight_shapes, batch, KEY).as_text()
    uses = [line for line in program.splitlines() if "bf16" in line and "stablehlo." in line]
    assert {re.findall(r"stablehlo\.(\w+)", line)[0] for line in uses} == {"convert", "dot_general"}
    assert all(re.search(r"bf16>, .*bf16>\) -> .*f32>", x) for x in uses if "dot_general" in x)


@pytest.mark.parametrize(
    ("preset", "published"),
    {"narrow": 114e6, "shallow": 114e6, "baseline": 255e6, "wide": 450e6, "deep": 510e6}.items(),
)
def test_the_papers_sizes_show_one_leaf_for_each_tensor_of_a_block(preset, published):
    model = make_model(preset=preset, width=None, blocks=None)
    assert parameter_count(model) == pytest.approx(published, rel=0.02)
    leaves = jax.tree.leaves(model.weight_shapes)
    assert len(leaves) == 8 * Architecture(preset).size.blocks + 6
    assert max(leaf.ndim for leaf in leaves) == 2


def test_initial_weights_fill_their_ranges():
    params = make_model(width=128).init(KEY)
    conv = params["front_end"]["conv"]
    limits = [
        (params["blocks"][0]["down"]["kernel"], 512**-0.5),
        (params["head"]["kernel"], (3 / 128) ** 0.5),
        (conv["kernel"], (3 / 560) ** 0.5),
        (conv["bias"], 560**-0.5),
    ]
    for tensor, limit in limits:
        assert 0.95 * limit < np.abs(tensor).max() <= limit


def test_cape_shifts_each_utterance_by_up_to_thirty_seconds():
    timeline = Timeline.of(make_batch([make_clips(3)] * 2000, positions=1), 3)
    seeds = derive(jnp.uint32(0), jnp.arange(2000)[:, None])
    encoding = position_encoding(Architecture(width=16), timeline, seeds)[:, 0]
    seconds = np.arctan2(encoding[:, 7], encoding[:, 15]) / (30 * 10_000 ** (-14 / 16))
    assert_allclose(np.quantile(seconds, [0, 0.25, 0.5, 0.75, 1]), [-30, -15, 0, 15, 30], atol=1.5)


@pytest.mark.parametrize(("frames", "widest"), [(90, 9), (900, 50)])
def test_specaugment_masks_have_uniform_widths_within_their_limits(frames, widest):
    timeline = Timeline.of(make_batch([make_clips(frames)] * 600, positions=310), 3)
    seeds = derive(jnp.uint32(0), jnp.arange(600)[:, None])
    masked = np.asarray(SpecAugment(1, 30, 1, 50, 0.1).masked(seeds, timeline)).reshape(600, -1, 80)
    times, bands = masked.all(axis=2), masked.all(axis=1)
    assert not times[:, frames:].any()
    for widths, most in ((times.sum(axis=1), widest), (bands.sum(axis=1), 30)):
        assert (widths.min(), widths.max()) == (0, most)
        assert widths.mean() == pytest.approx(most / 2, rel=0.1)


def test_position_encodings_are_sines_and_cosines_along_a_whole_row():
    timeline = Timeline.of(make_batch([make_clips(300)], positions=100), 3)
    encoding = position_encoding(Architecture(width=16, positions="sinusoidal"), timeline, None)
    angles = np.outer(np.arange(100), 10_000 ** (-np.arange(8) / 8))
    assert_allclose(encoding[0], np.hstack([np.sin(angles), np.cos(angles)]), atol=2e-5)


@pytest.mark.parametrize(
    "kept", [[[1, 0, 1, 1]], [[0, 0, 0, 0]], [[0, 1, 0, 0], [1, 1, 1, 0], [0] * 4]]
)
def test_the_loop_over_kept_blocks_has_a_plain_loops_value_and_gradient(kept):
    def block(weights, x, place, scale):
        return x + jax.numpy.tanh(x @ weights + place) * scale

    def plain(stack, x, kept):
        for place in np.flatnonzero(kept):
            x = block(stack[place], x, place, 0.5)
        return (x**2).sum()

    def looped(stack, x, kept):
        return (run_kept_blocks(block, stack, x, kept, jax.numpy.float32(0.5)) ** 2).sum()

    rng, kept = np.random.default_rng(0), np.array(kept, bool)
    stacks, xs = (rng.normal(size=(len(kept), *s)).astype("f") for s in ((4, 3, 3), (2, 3)))
    found = side_by_side(jax.value_and_grad(looped, (0, 1)), stacks, xs, jax.numpy.array(kept))
    for client, own in enumerate(zip(stacks, xs, kept, strict=True)):
        expected = jax.tree.leaves(jax.value_and_grad(plain, (0, 1))(*own))
        for ours, theirs in zip(jax.tree.leaves(found), expected, strict=True):
            np.testing.assert_allclose(ours[client], theirs, rtol=1e-4, atol=1e-5)


def test_a_dropped_block_that_overflows_does_no_harm_when_a_neighbour_makes_the_loop_visit_it():
    def block(weight, x, place, shared):
        return x + jax.numpy.exp(weight * x)

    def gradient(kept):
        stack, x = jax.numpy.array([0.01, 100, 0.01]), jax.numpy.ones(1)
        return jax.grad(lambda stack: run_kept_blocks(block, stack, x, kept, ()).sum())(stack)

    found = jax.vmap(gradient)(jax.numpy.array([[1, 0, 0], [1, 0, 1]], bool))
    assert_allclose(found[0], [np.exp(0.01), 0, 0], rtol=1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.02)])
def test_layer_norm_has_flaxs_values_and_gradients(dtype, tolerance):
    rng = np.random.default_rng(0)
    x, dy = (jnp.asarray(rng.normal(1, 2, (3, 20, 16)), dtype) for _ in range(2))
    weights = {name: rng.normal(size=16).astype("f") for name in ("scale", "bias")}

    def results(norm):
        graph = nnx.graphdef(norm)
        y, backward = jax.vjp(lambda weights, x: nnx.merge(graph, weights)(x), weights, x)
        return [np.asarray(each, float) for each in jax.tree.leaves((y, backward(dy)))]

    expected = results(nnx.LayerNorm(16, epsilon=1e-5, dtype=dtype, rngs=nnx.Rngs(0)))
    found = results(LayerNorm(16, dtype, nnx.Rngs(0)))
    for own, flaxs in zip(found, expected, strict=True):
        assert np.linalg.norm(own - flaxs) < tolerance * np.linalg.norm(flaxs)
