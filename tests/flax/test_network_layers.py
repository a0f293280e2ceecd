"""Conv, BatchNorm and folding against Flax's layers, and the example."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from nn_support import assert_close, dirty_image, integers
from support import custom_calls

import jax_blocked as jb
import jax_blocked.nnx as jbx


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(1, 2, shape).astype(np.float32)


def twins(name, *args, activation=None, **options):
    """Flax's layer with random values, and ours with the same state loaded."""

    def abstract(module, **extra):
        layer = getattr(module, name)
        return nnx.split(nnx.eval_shape(lambda: layer(*args, **options, **extra, rngs=nnx.Rngs(0))))

    (stock, state), (ours, own_state) = abstract(nnx), abstract(jbx, activation=activation)
    assert jax.tree.flatten(own_state) == jax.tree.flatten(state)
    rng = np.random.default_rng(1)
    state = jax.tree.map(
        lambda p: jax.device_put(rng.uniform(0.5, 2, p.shape).astype(p.dtype)), state
    )
    return nnx.merge(stock, state, copy=True), nnx.merge(ours, state, copy=True)


def step(layer, x, activation=None):
    """The result, the gradients and the new state."""

    def run(layer, x):
        y = layer(x)
        y = getattr(jax.nn, activation)(y) if activation else y
        return (y * integers(*y.shape)).sum().astype(jnp.float32), y

    (parameters, dx), y = nnx.jit(nnx.grad(run, argnums=(0, 1), has_aux=True))(layer, x)
    return y, dx, jax.tree.leaves(parameters), jax.tree.leaves(nnx.state(layer))


@pytest.mark.parametrize(
    ("activation", "options"),
    [
        (None, {}),
        ("relu", {"strides": 2, "padding": 1, "use_bias": False}),
        ("relu6", {"kernel_dilation": (1, 2), "feature_group_count": 3, "padding": "VALID"}),
    ],
)
def test_conv(activation, options):
    stock, ours = twins("Conv", 18, 21, (3, 2), activation=activation, **options)
    x = normal(2, 5, 6, 18) - 1
    assert_close(step(ours, dirty_image(x)), step(stock, x, activation))


@pytest.mark.parametrize(
    ("kernel_size", "options"),
    [
        (3, {"padding": "CAUSAL", "kernel_dilation": 2, "strides": 2}),
        ((4,), {"padding": "CIRCULAR", "precision": "highest"}),
        ((2, 3), {"padding": "REFLECT", "kernel_dilation": (3, 1)}),
        ((2, 3), {"padding": [(1, 0), (-1, 2)], "input_dilation": (2, 3)}),
        ((2, 1, 3), {"padding": "CIRCULAR", "strides": (1, 2, 2)}),
        ((2, 2, 2), {"padding": "SAME_LOWER"}),
    ],
)
def test_conv_of_each_rank_and_padding(kernel_size, options):
    stock, ours = twins("Conv", 5, 3, kernel_size, activation="gelu", **options)
    rank = len(stock.kernel_size)
    x = normal(2, *(5, 4, 6)[:rank], 5) / 8
    expected = step(stock, x, "gelu")
    assert_close(step(ours, dirty_image(x, rank)), expected)
    assert_close(nnx.jit(jbx.Conv.__call__)(ours, x), expected[0])


@pytest.mark.parametrize("rank", [1, 3])
def test_a_residual_block_of_another_rank_stays_in_its_layout(rank):
    convs = twins("Conv", 5, 5, (2,) * rank)
    norms = twins("BatchNorm", 5, activation="hard_swish")
    x = normal(2, *[3] * rank, 5)
    blocked = dirty_image(x, rank)
    assert_close(step(norms[1], blocked), step(norms[0], x, "hard_swish"))
    assert "reorder" not in custom_calls(lambda x: norms[1](convs[1](x), True), blocked)
    expected = jax.nn.hard_swish(norms[0](convs[0](x), True) + x)
    assert_close(jbx.fold_batch_norm(convs[1], norms[1])(blocked, residual=blocked), expected)


def test_conv_draws_flaxs_parameters_and_computes_in_its_dtype():
    stock, ours = (m.Conv(3, 5, (2, 2), dtype=jnp.bfloat16, rngs=nnx.Rngs(3)) for m in (nnx, jbx))
    np.testing.assert_array_equal(ours.kernel[...], stock.kernel[...])
    assert_close(ours(normal(1, 4, 4, 3)), stock(normal(1, 4, 4, 3)), 2e-2)
    assert ours(normal(1, 4, 4, 3), residual=normal(1, 4, 4, 5)).dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("activation", "options"),
    [
        ("relu6", {"momentum": 0.5}),
        (None, {"use_scale": False, "use_bias": False, "use_fast_variance": False}),
        ("relu", {"use_running_average": True, "epsilon": 0.1}),
    ],
)
def test_batch_norm(activation, options, lowering):
    stock, ours = twins("BatchNorm", 19, activation=activation, **options)
    x = normal(3, 4, 5, 19)
    assert_close(step(ours, dirty_image(x)), step(stock, x, activation))


def test_batch_norm_on_each_instruction_set(isa):
    stock, ours = twins("BatchNorm", 37, activation="relu")
    x = normal(2, 17, 19, 37)
    assert_close(step(ours, dirty_image(x)), step(stock, x, "relu"), 1e-4)


def test_batch_norm_under_jvp_and_vmap():
    x = normal(2, 3, 2, 2, 5)

    def run(module, wrap, x):
        def normalize(x, axis_name):
            return jb.to_dense(module.BatchNorm(5, axis_name=axis_name, rngs=nnx.Rngs(0))(wrap(x)))

        mapped = jax.vmap(lambda x: (normalize(x, None), normalize(x, "i")), axis_name="i")
        return jax.jvp(mapped, (x,), (x**2,))

    ours = jax.jit(lambda x: run(jbx, lambda x: jb.to_blocked(x, jb.nn.LAYOUT), x))(x)
    assert_close(ours, jax.jit(lambda x: run(nnx, jnp.asarray, x))(x))


@pytest.mark.slow
def test_batch_norm_couples_examples_in_every_mode_and_order():
    x, weights = normal(2, 1, 2, 2), normal(2, 1, 2, 2, seed=1)

    def derivatives(module, wrap):
        def normalize(x):
            return jb.to_dense(module.BatchNorm(2, rngs=nnx.Rngs(0))(wrap(x)))

        def cost(x):
            return (weights * normalize(x) ** 3).sum()

        second = jax.hessian(cost), jax.jacrev(jax.jacfwd(cost))
        return jax.jit(lambda x: [f(x) for f in (jax.jacfwd(normalize), *second)])(x)

    ours = derivatives(jbx, lambda x: jb.to_blocked(x, jb.nn.LAYOUT))
    assert_close(ours, derivatives(nnx, jnp.asarray), 1e-4)


@pytest.mark.parametrize(
    ("shape", "layout"), [((6, 5), None), ((6, 5), "aB4b"), ((2, 3, 3, 5), "aDbc8d")]
)
def test_batch_norm_keeps_any_layout(shape, layout):
    stock, ours = twins("BatchNorm", 5, activation="relu")
    x = normal(*shape)
    y = nnx.jit(jbx.BatchNorm.__call__)(ours, jb.to_blocked(x, layout) if layout else x)
    assert y.layout == jb.Layout(layout) if layout else isinstance(y, jax.Array)
    assert_close(y, jax.nn.relu(nnx.jit(nnx.BatchNorm.__call__)(stock, x)))


def test_batch_norm_in_half_precision_and_eval_mode():
    stock, ours = twins("BatchNorm", 5, dtype=jnp.bfloat16)
    x = normal(2, 3, 3, 5)
    assert_close(ours(dirty_image(x)), stock(x), 2e-2)
    stock.eval()
    ours.eval()
    assert_close(ours(dirty_image(x)), stock(x), 2e-2)


@pytest.mark.parametrize("affine", [True, False])
def test_fold_batch_norm(affine):
    convs = twins("Conv", 6, 4, (3, 3), 2, padding=1, feature_group_count=2, use_bias=affine)
    norms = twins("BatchNorm", 4, use_scale=affine, use_bias=affine, activation="relu")
    x, kernel = normal(2, 5, 5, 6), convs[1].kernel[...]
    expected = norms[0](convs[0](x), use_running_average=True)
    assert_close(jbx.fold_batch_norm(convs[1], norms[1])(x), jax.nn.relu(expected))
    assert_close(jbx.fold_batch_norm(convs[0], norms[0])(x), expected)
    np.testing.assert_array_equal(convs[1].kernel[...], kernel)


def conv(kernel_size=(3, 3), **options):
    return jbx.Conv(4, 6, kernel_size, **options, rngs=nnx.Rngs(0))


def norm(features=6, **options):
    return jbx.BatchNorm(features, **options, rngs=nnx.Rngs(0))


X = np.ones((1, 2, 2, 6), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: conv((3, 3, 3, 3)), jb.ShapeError, "1, 2 or 3 entries"),
        (lambda: conv(3, strides=(1, 1)), jb.ShapeError, "1-D"),
        (lambda: conv(padding="EDGE"), jb.ShapeError, "padding.*'REFLECT'"),
        (lambda: conv(padding="CAUSAL"), jb.ShapeError, "1-D"),
        (lambda: conv(input_dilation=2), jb.ShapeError, "ambiguous with input_dilation"),
        (lambda: conv(input_dilation=2, padding="REFLECT"), jb.ShapeError, "Pad the input"),
        (lambda: conv(mask=np.ones((3, 3, 4, 6))), TypeError, "mask"),
        (lambda: conv(precision="best"), TypeError, "precision"),
        (lambda: conv(activation="tanh"), TypeError, "activation"),
        (lambda: conv(feature_group_count=4), jb.ShapeError, "must divide"),
        (lambda: conv(stride=2), TypeError, "stride"),
        (lambda: norm(axis=1), TypeError, "axis=1"),
        (lambda: norm()(X, mask=X > 0), TypeError, "mask"),
        (lambda: norm(5)(X), jb.ShapeError, "expected 5 channels"),
        (lambda: norm()(jb.to_blocked(X, "nChw16c")), jb.LayoutError, "spatial"),
        (lambda: norm()(jb.with_sizes(X, {3: 1})), jb.ShapeError, "run-time sizes"),
        (lambda: jbx.fold_batch_norm(conv(), norm(5)), jb.ShapeError, "6 outputs"),
        (lambda: jbx.fold_batch_norm(conv(activation="relu"), norm()), TypeError, "before"),
        (lambda: jbx.fold_batch_norm(norm(), conv()), TypeError, "expected a Conv"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


def test_fold_stacked_layers():
    @nnx.vmap
    def make(scale):
        norm = jbx.BatchNorm(6, use_running_average=True, rngs=nnx.Rngs(0))
        norm.scale[...] *= scale
        return jbx.Conv(4, 6, (1, 1), rngs=nnx.Rngs(0)), norm

    scales = jnp.arange(1.0, 5.0)
    conv, norm = make(scales)
    expected = conv.kernel[...] * scales.reshape(4, 1, 1, 1, 1) / np.sqrt(1 + norm.epsilon)
    assert_close(jbx.fold_batch_norm(conv, norm).kernel[...], expected, 1e-5)


def test_pooling_edge_cases():
    assert np.all(np.asarray(jb.nn.avg_pool(np.full((1, 64, 64, 2), 255, np.float32), 64)) == 255)
    assert np.all(np.asarray(jb.nn.max_pool(np.ones((1, 3, 3, 2), jnp.float8_e4m3fn), 2)) == 1)
    for pool in (jb.nn.max_pool, jb.nn.avg_pool):
        assert pool(np.ones((1, 4, 4, 0), np.float32), 2).shape == (1, 3, 3, 0)


def test_bounded_kernels_are_refused():
    with pytest.raises(jb.ShapeError, match="run-time sizes"):
        jb.nn.conv(normal(1, 3, 3, 2), jb.with_sizes(normal(1, 1, 2, 4), {3: 2}))


def test_strided_same_padding_of_a_symbolic_image():
    x, kernel = normal(2, 7, 6, 20), normal(3, 3, 20, 4)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, h, w, 20"), np.float32)
    conv = jax.jit(lambda x: jb.nn.conv(x, kernel, strides=2).to_dense())
    call = jax.export.export(conv, disabled_checks=jb.export_checks())(spec).call
    numbers = ("NHWC", "HWIO", "NHWC")
    expected = jax.lax.conv_general_dilated(x, kernel, (2, 2), "SAME", dimension_numbers=numbers)
    assert_close(call(x), expected, 1e-3)
