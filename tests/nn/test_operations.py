"""Values and gradients of convolution and pooling, against lax and Flax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from nn_support import assert_close, dense_conv, dirty_image, integers, with_gradients
from support import custom_calls

import jax_blocked as jb
from jax_blocked import nn


def draw_window(rng):
    def pair(low, high):
        return tuple(rng.integers(low, high + 1, 2).tolist())

    padding = ["SAME", "VALID", (pair(0, 3), pair(0, 3))][rng.integers(3)]
    size = int(rng.integers(7, 10)), int(rng.integers(7, 25))
    return size, pair(1, 4), {"strides": pair(1, 3), "padding": padding}


@functools.cache
def conv_case(seed):
    """Its compiled functions serve every instruction set, which is chosen as they run."""
    rng = np.random.default_rng(seed)
    size, window, options = draw_window(rng)
    options["dilation"] = tuple(rng.integers(1, 3, 2).tolist())
    options["activation"] = [None, "relu", "relu6"][rng.integers(3)]
    kind = ["stem", "pointwise", "depthwise", "general", "grouped", "multiplier"][seed % 6]
    inputs, outputs, groups = *rng.integers(1, 50, 2).tolist(), 1
    if kind == "stem":
        inputs = 3
    elif kind == "pointwise":
        window, options["strides"], options["padding"] = (1, 1), (1, 1), "SAME"
    elif kind == "depthwise":
        inputs, outputs, groups = 1, 1, inputs
    elif kind == "grouped":
        inputs, outputs, groups = inputs // 3 + 2, outputs // 3 + 1, int(rng.integers(2, 5))
    elif kind == "multiplier":
        inputs, outputs, groups = 1, 2, inputs // 2 + 1
    x = integers(2, *size, inputs * groups)
    weights = integers(*window, inputs, outputs * groups), integers(outputs * groups)
    dense = functools.partial(dense_conv, groups=groups, **options)
    dy = integers(*jax.eval_shape(dense, x, *weights).shape)
    expected = with_gradients(dense)(dy, x, *weights)
    run = with_gradients(functools.partial(nn.conv, groups=groups, **options))
    image = x if kind == "stem" else dirty_image(x)
    return functools.partial(run, dirty_image(dy), image, *weights), expected


@functools.cache
def pool_case(seed):
    rng = np.random.default_rng(seed)
    size, window, options = draw_window(rng)
    if not isinstance(options["padding"], str):
        options["padding"] = tuple(
            (min(low, n - 1), n // 2) for (low, _), n in zip(options["padding"], window)
        )
    name = "avg_pool" if seed % 2 else "max_pool"
    if seed % 4 == 1:
        options["count_include_pad"] = False
    dense, ours = (
        functools.partial(getattr(module, name), window_shape=window, **options)
        for module in (linen, nn)
    )
    x = integers(2, *size, int(rng.integers(1, 40)))
    dy = integers(*jax.eval_shape(dense, x).shape)
    run = functools.partial(with_gradients(ours), dirty_image(dy), dirty_image(x))
    return run, with_gradients(dense)(dy, x)


CASES = [(conv_case, seed) for seed in range(18)] + [(pool_case, seed) for seed in range(8)]


@pytest.mark.parametrize(("case", "seed"), CASES)
def test_values_and_gradients(case, seed, isa):
    run, expected = case(seed)
    assert_close(run(), expected)


@pytest.mark.parametrize(("case", "seed"), CASES[:6] + CASES[-4:])
def test_portable_values_and_gradients(case, seed):
    run, expected = case(seed)
    with jb.portable():
        assert_close(run(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float64])
def test_other_dtypes(dtype):
    def block(conv, pools, x, depthwise, pointwise):
        x = conv(conv(x, depthwise, groups=5, activation="relu6"), pointwise)
        return pools.avg_pool(pools.max_pool(x, (2, 2)), (1, 2))

    with jax.enable_x64(dtype == np.float64):
        shapes = (1, 2, 2, 3), (1, 3, 4, 5), (2, 2, 1, 5), (1, 1, 5, 3)
        dy, x, *weights = (integers(*shape, dtype=dtype) for shape in shapes)
        run = with_gradients(functools.partial(block, nn.conv, nn))
        wide = [array.astype(np.float32) for array in (dy, x, *weights)]
        expected = with_gradients(functools.partial(block, dense_conv, linen))(*wide)
        expected = jax.tree.map(lambda array: np.asarray(array, dtype), expected)
        assert_close(run(dirty_image(dy), dirty_image(x), *weights), expected)


@pytest.mark.parametrize("name", ["nchw", "nhwc", "nChw8c", "NChw2n4c", "chwn"])
def test_other_layouts(name):
    x, kernel = integers(3, 4, 5, 20), integers(2, 2, 20, 3)
    xb = jb.to_blocked(x, jb.Layout(name, axes="nhwc"))
    y, pooled = nn.conv(xb, kernel), nn.max_pool(xb, (2, 2))
    assert (y.layout, pooled.layout) == (nn.LAYOUT, xb.layout)
    assert_close((y, pooled), (dense_conv(x, kernel), linen.max_pool(x, (2, 2))))


@pytest.mark.parametrize("shape", [(4, 5, 16), (2, 3, 4, 5, 3), (0, 4, 5, 17), (2, 1, 5, 17)])
def test_dense_inputs_of_any_batch_shape_and_empty_results(shape):
    x, kernel = integers(*shape), integers(2, 2, shape[-1], 3)
    expected = dense_conv(x.reshape(-1, *shape[-3:]), kernel, padding="VALID")
    y = nn.conv(x, kernel, padding="VALID")
    assert y.layout == nn.LAYOUT
    assert_close(y, expected.reshape(shape[:-3] + expected.shape[1:]))
    assert isinstance(nn.avg_pool(x, (1, 2)), jax.Array)
    gradient = jax.jit(jax.grad(lambda k: nn.conv(x, k, padding="VALID").sum()))(kernel)
    flat = x.reshape(-1, *shape[-3:])
    assert_close(
        gradient, jax.jit(jax.grad(lambda k: dense_conv(flat, k, padding="VALID").sum()))(kernel)
    )


def test_integer_max_pool():
    x = integers(1, 3, 3, 2, dtype=np.int8) - 5
    np.testing.assert_array_equal(nn.max_pool(x, 3, 3, "SAME"), x.max((1, 2), keepdims=True))


def test_nan_and_infinity_stay_in_their_group_and_out_of_the_padding(isa):
    x = np.ones((1, 1, 3, 6), np.float32)
    x[0, 0, 0, 0], x[0, 0, 1, 3] = np.nan, np.inf
    for kernel, groups in ((np.ones((1, 1, 2, 9)), 3), (np.ones((1, 1, 1, 6)), 6)):
        y = nn.conv(x, kernel, groups=groups, activation="relu")
        np.testing.assert_array_equal(y, dense_conv(x, kernel, groups=groups, activation="relu"))
        assert not y.data[..., 9:].any()
    np.testing.assert_array_equal(nn.max_pool(x, (1, 2)), np.maximum(x[:, :, 1:], x[:, :, :-1]))


def test_a_stem_reads_its_image_in_place():
    assert custom_calls(nn.conv, integers(1, 8, 8, 3), integers(3, 3, 3, 8)) == ["conv"]


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ({"padding": " valid", "activation": "ReLU "}, {"padding": "VALID", "activation": "relu"}),
        ({"padding": np.int8(2), "strides": [2, 1]}, {"padding": [(2, 2)] * 2, "strides": (2, 1)}),
        ({"padding": [1, [0, 2]], "strides": None}, {"padding": ((1, 1), (0, 2))}),
        ({"padding": np.array([[0, 1], [2, 3]])}, {"padding": ((0, 1), (2, 3))}),
        ({"dilation": np.array(2), "groups": np.int64(1)}, {"dilation": (2, 2)}),
    ],
)
def test_options_as_people_type_them(typed, clean):
    x, kernel = integers(1, 5, 5, 2), integers(2, 3, 2, 4)
    assert_close(nn.conv(x, kernel.tolist(), **typed), dense_conv(x, kernel, **clean))


X, KERNEL = np.ones((1, 4, 4, 6), np.float32), np.ones((3, 3, 6, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.conv(X, KERNEL[:, :, :5]), jb.ShapeError, "takes 5 channels.*has 6"),
        (lambda: nn.conv(X, KERNEL[0]), jb.ShapeError, "kernel of shape"),
        (lambda: nn.conv(X, KERNEL[:0]), jb.ShapeError, "kernel of shape"),
        (lambda: nn.conv(X, KERNEL[:, :, :2], groups=3), jb.ShapeError, "does not divide"),
        (lambda: nn.conv(X, KERNEL, groups=0), jb.ShapeError, "groups must be"),
        (lambda: nn.conv(X, KERNEL, np.ones(6)), jb.ShapeError, r"bias of shape \(4,\)"),
        (lambda: nn.conv(X[0, 0], KERNEL), jb.ShapeError, "H, W, C"),
        (lambda: nn.conv(X, KERNEL, strides=0), jb.ShapeError, "strides must be"),
        (lambda: nn.conv(X, KERNEL, strides=(1, 1, 1)), jb.ShapeError, "two entries"),
        (lambda: nn.conv(X, KERNEL, dilation=1.5), TypeError, "dilation must be an integer"),
        (lambda: nn.conv(X, KERNEL, padding="CIRCULAR"), jb.ShapeError, "padding must be"),
        (lambda: nn.conv(X, KERNEL, padding=-1), jb.ShapeError, "padding must be"),
        (lambda: nn.conv(X, KERNEL, activation="gelu"), TypeError, "activation.*map"),
        (lambda: nn.conv(X, KERNEL, activation=jax.nn.relu), TypeError, "activation"),
        (lambda: nn.conv(X.astype(int), KERNEL.astype(int)), TypeError, "floating"),
        (lambda: nn.conv(X * 1j, KERNEL), TypeError, "floating"),
        (lambda: nn.conv(jb.to_blocked(X, "nChw16c"), KERNEL), jb.LayoutError, "axes='nhwc'"),
        (lambda: nn.max_pool(jb.to_blocked(X, "nChw16c"), 2), jb.LayoutError, "spatial"),
        (lambda: nn.max_pool(X, (2, 0)), jb.ShapeError, "window_shape"),
        (lambda: nn.avg_pool(X.astype(int), 2), TypeError, "floating"),
        (lambda: nn.conv(jb.with_sizes(X, {1: 2}), KERNEL), jb.ShapeError, "run-time sizes"),
        (lambda: nn.avg_pool(jb.with_sizes(X, {0: 1}), 2), jb.ShapeError, "run-time sizes"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"activation": 3}, "activation is 3"),
        ({"channels": [17, 4, 1]}, "axis 1 of x"),
        ({"channels": [6, 4, 0]}, "0 groups"),
        ({"window": [3, 3, 1, 1, 1, 1, 1, 1, 1]}, "9 entries"),
        ({"window": [3, 3, 0, 1, 1, 1, 1, 1, 1, 1]}, "stride"),
        ({"window": [3, 3, 1, 1, 1, 1, 1, 1, 1, 2]}, "axis 3 of y"),
        ({"window": [1, 3, 1, 1, 1, 1, 0, 0, 1, 1]}, "of the kernel"),
    ],
)
def test_the_handler_checks_its_attributes(change, message, on_cpu):
    window = [3, 3, 1, 1, 1, 1, 1, 1, 1, 1]
    attributes = {"version": 1, "activation": 0, "channels": [6, 4, 1], "window": window, **change}
    x = np.ones((1, 1, 4, 4, 16), np.float32)
    call = jax.ffi.ffi_call("jax_blocked_conv_v1", jax.ShapeDtypeStruct(x.shape, x.dtype))
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        encoded = {name: np.int64(value) for name, value in attributes.items()}
        call(x, KERNEL, np.ones(4, np.float32), **encoded).block_until_ready()
