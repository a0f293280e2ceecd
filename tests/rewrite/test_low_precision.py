"""bf16 and f16 networks under `optimize`, against the same networks in f64."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from nn_support import assert_close, dense_conv
from rewrite_support import conv, normal, rows, run_rewritten, steps
from support import (
    AVAILABLE_ISAS,
    EAGER_CHAINS,
    capped_to,
    custom_calls,
    lowered_for,
    multiplies_pairs,
    tuned,
)

import jax_blocked as jb

pytestmark = pytest.mark.usefixtures("on_cpu")
NARROW = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
X = normal(3, 12, 10, 3)


class Network(nnx.Module):
    """Each kind of stage once."""

    def __init__(self, dtype, norm=nnx.BatchNorm):
        options = {"dtype": dtype, "rngs": nnx.Rngs(0)}
        self.stem, self.norm = nnx.Conv(3, 24, (3, 3), **options), norm(24, **options)
        self.wide = nnx.Conv(24, 40, (1, 1), **options)
        self.depthwise = nnx.Conv(40, 40, (3, 3), feature_group_count=40, **options)
        self.layer_norm = nnx.LayerNorm(40, **options)
        self.grouped = nnx.Conv(40, 24, (3, 3), feature_group_count=2, **options)
        self.up = nnx.ConvTranspose(24, 18, (3, 3), (2, 2), **options)

    def __call__(self, x):
        x = jax.nn.silu(self.norm(self.stem(x)))
        y = self.layer_norm(self.depthwise(jax.nn.silu(self.wide(x))))
        x = nnx.avg_pool(x + self.grouped(jax.nn.gelu(y)), (2, 2), (2, 2))
        y = self.up(x)
        return jax.image.resize(y, (len(y), 24, 20, 18), "bilinear")


def group_norm(channels, **options):
    return nnx.GroupNorm(channels, 4, **options)


class WrittenNorm(nnx.Module):
    """Batch norm as people write it: the variance in a second pass, and two scales."""

    def __init__(self, channels, *, dtype, rngs):
        self.scale, self.bias = (nnx.Param(jnp.ones(channels)) for _ in range(2))

    def __call__(self, x):
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        normalized = (wide - wide.mean((0, 1, 2))) * lax.rsqrt(wide.var((0, 1, 2)) + 1e-5)
        return (normalized * self.scale[...] + self.bias[...]).astype(x.dtype)


@functools.cache
def made(dtype, norm=nnx.BatchNorm):
    """Its graph, its parameters, which are the same for each dtype, and the rest."""
    graph, parameters, rest = nnx.split(
        nnx.eval_shape(lambda: Network(dtype, norm)), nnx.Param, ...
    )

    def drawn(x):
        size = np.prod(x.shape[:-1]) ** -0.5 if x.ndim > 1 else 0.2
        return (normal(*x.shape) * size + (x.ndim == 1) * 0.5).astype(np.float32)

    return graph, jax.tree.map(drawn, parameters), jax.tree.map(lambda x: abs(drawn(x)), rest)


def forward(dtype, *, training, norm=nnx.BatchNorm):
    graph, parameters, rest = made(dtype, norm)

    def run(parameters, x):
        network = nnx.merge(graph, parameters, jax.tree.map(jnp.asarray, rest))
        network.train() if training else network.eval()
        return network(x)

    return run, parameters


def with_gradient(run):
    def both(parameters, x):
        y, pullback = jax.vjp(run, parameters, x)
        return y, pullback(jnp.asarray(normal(*y.shape).astype(jnp.bfloat16), y.dtype))

    return jax.jit(both)


def error(found, exact):
    found, exact = (
        np.concatenate([np.asarray(x, np.float64).ravel() for x in jax.tree.leaves(tree)])
        for tree in (found, exact)
    )
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@functools.cache
def as_stock(dtype, *, training, norm=nnx.BatchNorm):
    with jax.enable_x64(dtype == jnp.float64):
        run, parameters = forward(dtype, training=training, norm=norm)
        return (with_gradient if training else jax.jit)(run)(parameters, X)


@pytest.mark.parametrize(
    ("dtype", "chains"),
    [(jnp.bfloat16, {}), (jnp.bfloat16, EAGER_CHAINS), (jnp.float16, EAGER_CHAINS)],
)
def test_inference_is_as_near_as_stock(dtype, chains, isa):
    exact, stock = (as_stock(each, training=False) for each in (jnp.float64, dtype))
    run, parameters = forward(dtype, training=False)
    with tuned(**chains):
        constant = jax.jit(jb.optimize(lambda x: run(parameters, x)))
        results = constant(X), jax.jit(jb.optimize(run))(parameters, X)
        assert ("chain" in custom_calls(constant, X)) >= bool(chains)
    for y in results:
        assert y.dtype == dtype
        assert error(y, exact) <= error(stock, exact)


@pytest.mark.parametrize(
    ("dtype", "norm"),
    [(jnp.bfloat16, nnx.BatchNorm), (jnp.float16, group_norm), (jnp.bfloat16, WrittenNorm)],
)
@pytest.mark.parametrize("lowering", [contextlib.nullcontext, jb.portable])
def test_training_is_as_near_as_stock(dtype, norm, lowering):
    exact, stock = (as_stock(each, training=True, norm=norm) for each in (jnp.float64, dtype))
    run, parameters = forward(dtype, training=True, norm=norm)
    with lowering():
        ours = with_gradient(jb.optimize(run))(parameters, X)
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, stock)
    for found, other, right in zip(ours, stock, exact):
        assert error(found, right) <= error(other, right)


def test_a_written_norm_saves_narrow_images_and_keeps_a_gradient_with_a_mean():
    norm, x = WrittenNorm(24, dtype=None, rngs=None), abs(normal(4, 40, 40, 24))
    weights = 0.5 + normal(4, 40, 40, 24, seed=3)  # The mean must cancel.

    def pullback_of(transform, dtype):
        def run(kernel):
            y = dense_conv(x.astype(dtype), kernel.astype(dtype))
            return dense_conv(jax.nn.relu(norm(y)), np.eye(24, dtype=dtype)[None, None])

        return jax.vjp(jax.jit(transform(run)), normal(3, 3, 24, 24) / 16)[1]

    def gradient(transform, dtype):
        return pullback_of(transform, dtype)(jnp.asarray(weights.astype(jnp.bfloat16), dtype))

    exact = gradient(jax.jit, jnp.float32)
    ours, stock = (error(gradient(each, jnp.bfloat16), exact) for each in (jb.optimize, jax.jit))
    assert ours <= 1.25 * stock  # It rounds the gradient of the norm twice.
    saved = jax.tree.leaves(pullback_of(jb.optimize, jnp.bfloat16))
    assert {leaf.dtype.name for leaf in saved if leaf.size >= x.size} == {"bfloat16"}


def test_a_variance_in_two_passes_has_all_its_derivatives():
    def spread(x):
        y = conv(x)
        return (y - y.mean((1, 2), keepdims=True) / 2) ** 2, y.var((0, 1, 2)), y.mean((0, 1, 2))

    def total(x):
        squares, variance, mean = spread(x)
        return squares.mean((1, 2)).sum() + (variance * mean).sum()

    def curvature(function):
        return jax.jit(lambda x: jax.jvp(jax.value_and_grad(function), [x], [x + 1]))

    assert steps(total, X).count("moments") >= 1
    assert_close(run_rewritten(curvature(jb.optimize(total)), X), curvature(total)(X), 2e-5)


@NARROW
@pytest.mark.parametrize("training", [False, True])
def test_norms_in_f32_join_narrow_stages(dtype, training):
    run, parameters = forward(dtype, training=training)
    wide, _ = forward(jnp.float32, training=training)
    assert steps(run, parameters, X) == ["convert", *steps(wide, parameters, X)]
    for row in rows(jb.optimize(run), parameters, X):
        assert row["dtype"] == ("float32" if row["operation"] == "moments" else dtype.dtype.name)


def convolved(x, kernel):
    return lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def test_weights_stay_in_bf16_only_for_the_instruction():
    x, kernel = (normal(*s).astype(jnp.bfloat16) for s in [(2, 9, 9, 32), (3, 3, 32, 48)])
    for isa in AVAILABLE_ISAS:
        with capped_to(isa):
            text = lowered_for("cpu", jb.optimize(lambda x: convolved(x, kernel)), x)
            in_pairs = multiplies_pairs()
        assert ("3x3x3x16x16x2xbf16" if in_pairs else "3x3x3x32x16xf32") in text
        assert "jax_blocked_convert" not in text


@pytest.mark.parametrize(
    ("inputs", "options", "pairs"),
    [
        (3, {"strides": 2}, ["2x3x3x2x16x2"]),
        (21, {}, ["2x3x3x11x16x2", "2x3x3x12x16x2"]),
        (
            20,
            {"input_dilation": (2, 2), "padding": [(2, 1)] * 2},
            ["2x3x3x10x16x2", "2x3x3x12x16x2"],
        ),
    ],
)
@pytest.mark.parametrize("extreme", [1, np.inf])
def test_stems_transposed_convolutions_and_input_gradients_take_pairs(
    inputs, options, pairs, extreme
):
    x, kernel = (np.sign(normal(*shape)) for shape in [(2, 9, 10, inputs), (3, 3, inputs, 24)])
    kernel[0, 1, 2, 3] = extreme
    strides = {"strides": (options.get("strides", 1),) * 2}

    def both(conv, x, kernel):
        y, pullback = jax.vjp(lambda x: jb.to_dense(conv(x, kernel, **options | strides)), x)
        return y, *pullback(jnp.ones_like(y))

    ours, narrow = (
        functools.partial(both, jb.nn.conv),
        [a.astype(jnp.bfloat16) for a in (x, kernel)],
    )
    for found, expected in zip(jax.jit(ours)(*narrow), both(dense_conv, x, kernel)):
        np.testing.assert_array_equal(np.float32(found), np.float32(expected.astype(jnp.bfloat16)))
    text = lowered_for("cpu", ours, *narrow)
    assert {f"{shape}xbf16" in text for shape in pairs} == {multiplies_pairs()}


def test_an_exported_program_runs_without_the_instruction(isa):
    x, kernel = (np.sign(normal(*s)).astype(jnp.bfloat16) for s in [(2, 9, 9, 20), (3, 3, 20, 24)])
    with capped_to(AVAILABLE_ISAS[-1]):
        job = jax.jit(jb.optimize(lambda x: convolved(x, kernel)))
        exported = jax.export.export(job, disabled_checks=jb.export_checks())(x)
    with capped_to(isa):
        np.testing.assert_array_equal(exported.call(x), convolved(x, kernel))


def test_a_nan_with_all_its_bits_set_stays_nan(isa):
    """Rounding those bits would carry into its sign, and give a zero."""
    x, kernel = normal(2, 6, 6, 20).astype(jnp.bfloat16), normal(1, 1, 20, 20).astype(jnp.bfloat16)
    bias = np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0, 0] * 5).view(np.float32)

    def layer(x):
        return (convolved(x, kernel).astype(jnp.float32) + bias).astype(jnp.bfloat16)

    with capped_to(isa):
        assert (np.isnan(jax.jit(jb.optimize(layer))(x)) == np.isnan(bias)).all()
        assert custom_calls(jb.optimize(layer), x) == ["reorder", "conv", "reorder"]


def test_a_norm_does_not_round_between_its_steps():
    """In f16, the product alone would overflow, and so would the sum of squares."""
    x, kernel = np.full((2, 6, 6, 20), 8, np.float16), np.ones((3, 3, 20, 20), np.float16)

    def normalized(x, scale):
        y = convolved(x, kernel).astype(jnp.float32)
        y = y * scale - y.mean((0, 1, 2)) * scale
        z = convolved(x, kernel).astype(jnp.float32)
        z = (z * scale + -1440 * scale).astype(jnp.float16)[:, 1:-1, 1:-1]
        return y, z, jnp.square(convolved(x, kernel).astype(jnp.float32)).sum((0, 1, 2))

    scale = np.full(20, 128, np.float32)
    assert "moments" in steps(normalized, x, scale)
    for run in jb.optimize(normalized), lambda *a: jax.vjp(jb.optimize(normalized), *a)[0]:
        for found, expected in zip(jax.jit(run)(x, scale), normalized(x, scale)):
            np.testing.assert_allclose(found, expected, rtol=1e-6, atol=0.02)
