"""Values and gradients of convolution and pooling, against lax and Flax."""

import ast
import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax
from nn_support import (
    ACTIVATIONS,
    KINDS,
    assert_close,
    dense_conv,
    dirty_image,
    draw_channels,
    draw_window,
    integers,
    seeds,
    windows_of,
    with_gradients,
)
from support import custom_calls, lowered_for

import jax_blocked as jb
from jax_blocked import nn


@functools.cache
def conv_case(seed):
    """Its compiled functions serve every instruction set, which is chosen as they run."""
    rng, rank, kind = np.random.default_rng(seed), 1 + seed % 3, KINDS[seed % len(KINDS)]
    size, window, options = draw_window(rng, rank, transposed=seed % 2 and kind != "stem")
    options["activation"] = ACTIVATIONS[seed % len(ACTIVATIONS)]
    inputs, outputs, groups = draw_channels(rng, kind)
    if kind == "pointwise":
        window, options = (1,) * rank, {"activation": options["activation"]}
    x = integers(2, *size, inputs * groups)
    weights = integers(*window, inputs, outputs * groups) / 4, integers(outputs * groups)
    dense = functools.partial(dense_conv, groups=groups, **options)
    dy = integers(*jax.eval_shape(dense, x, *weights).shape)
    residual = [integers(*dy.shape, seed=1)] * int(rng.integers(2))
    expected = with_gradients(dense)(dy, x, *weights, *residual)

    def ours(x, kernel, bias, residual=None):
        return nn.conv(x, kernel, bias, residual=residual, groups=groups, **options)

    dy, *residual = (dirty_image(image, rank) for image in (dy, *residual))
    image = x if kind == "stem" else dirty_image(x, rank)
    return functools.partial(with_gradients(ours), dy, image, *weights, *residual), expected


@functools.cache
def pool_case(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    size, window, options = draw_window(rng, rank)
    if not isinstance(options["padding"], str):  # No window may lie in the padding alone.
        options["padding"] = tuple(
            (min(low, n - 1), min(high, n // 2))
            for (low, high), n in zip(options["padding"], window)
        )
    windows = functools.partial(windows_of, window_shape=window, **options)

    def dense(x):
        if seed % 2 == 0:
            elements = windows(x, -np.inf)
            return jnp.take_along_axis(elements, elements.argmax(0)[None], 0)[0]
        return windows(x, 0).sum(0) / windows(jnp.ones_like(x), seed % 4 == 3).sum(0)

    pool = (
        functools.partial(nn.avg_pool, count_include_pad=seed % 4 == 3) if seed % 2 else nn.max_pool
    )
    ours = functools.partial(pool, window_shape=window, **options)
    x = integers(2, *size, int(rng.integers(1, 40)))
    dy = integers(*jax.eval_shape(dense, x).shape)
    run = functools.partial(with_gradients(ours), dirty_image(dy, rank), dirty_image(x, rank))
    return run, with_gradients(dense)(dy, x)


CASES = seeds(conv_case, 14, 42) + seeds(pool_case, 6, 12)


@pytest.mark.parametrize(("case", "seed"), CASES)
def test_values_and_gradients(case, seed, isa):
    run, expected = case(seed)
    assert_close(run(), expected)


@pytest.mark.parametrize(("case", "seed"), seeds(conv_case, 7, 21) + seeds(pool_case, 4, 12))
def test_portable_values_and_gradients(case, seed):
    run, expected = case(seed)
    with jb.portable():
        assert_close(run(), expected)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_halves_use_the_kernels_and_sum_in_f32(dtype, on_cpu):
    x, kernel = np.ones((1, 40, 40, 20), dtype), np.ones((20, 20, 20, 3), dtype)
    run = with_gradients(functools.partial(nn.conv, padding="VALID"))
    arguments = dirty_image(np.ones((1, 21, 21, 3), dtype)), dirty_image(x), kernel
    assert set(custom_calls(run, *arguments)) - {"reorder"} == {  # That packs pairs.
        "convert",
        "conv",
        "conv_input_grad",
        "conv_kernel_grad",
    }
    y, (dx, dkernel) = run(*arguments)
    assert y.dtype == dx.dtype == dkernel.dtype == dtype
    for found, count in (y, 8000), (dx[0, 20, 20], 1200), (dkernel, 441):
        np.testing.assert_array_equal(found, np.array(count, dtype))


@pytest.mark.parametrize("platform", ["kernels", "portable"])
def test_a_depthwise_gradient_stores_no_tensor_for_each_tap(platform, on_cpu):
    x = jax.ShapeDtypeStruct((64, 56, 56, 96), jnp.bfloat16)
    kernel = jax.ShapeDtypeStruct((7, 7, 1, 96), jnp.bfloat16)
    run = with_gradients(lambda x, kernel: nn.conv(x, kernel, groups=96).to_dense())
    with jb.portable() if platform == "portable" else contextlib.nullcontext():
        memory = run.lower(x, x, kernel).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 6 * 4 * x.size
    assert lowered_for("cuda", run, x, x, kernel).count("stablehlo.slice") < 7


@pytest.mark.parametrize("name", ["SAME", "VALID"])
@pytest.mark.parametrize(("taps", "stride"), [(4, 2), (3, 2), (2, 3), (5, 1)])
def test_a_transposed_convolution_is_told_the_padding_that_lax_would_use(name, taps, stride):
    x, kernel = integers(1, 3, 4, 2), integers(taps, 2, 2, 3)
    with pytest.raises(jb.ShapeError, match="ambiguous") as refusal:
        nn.conv(x, kernel, input_dilation=(stride, 2), padding=name)
    padding = ast.literal_eval(re.search(rf"'{name}' is (\[.*?\])", str(refusal.value))[1])
    y = nn.conv(x, kernel, input_dilation=(stride, 2), padding=padding)
    assert_close(y, lax.conv_transpose(x, kernel, (stride, 2), name))


@pytest.mark.parametrize("layout", [None, "nChw8c", "nchw"])
def test_a_residual_in_any_layout_and_dtype(layout):
    x, kernel = (integers(*shape, dtype=jnp.bfloat16) for shape in [(2, 3, 4, 5), (1, 1, 5, 9)])
    residual = integers(2, 3, 4, 9) / 3
    y = nn.conv(
        x,
        kernel,
        residual=jb.to_blocked(residual, layout) if layout else residual,
        activation="relu",
    )
    assert_close(y, dense_conv(x, kernel, 0, residual, activation="relu"))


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
        ({"padding": "same_lower ", "precision": " Highest"}, {"padding": "SAME_LOWER"}),
        (
            {"input_dilation": np.int8(2), "padding": -1},
            {"input_dilation": (2, 2), "padding": [(-1, -1)] * 2},
        ),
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
        (lambda: nn.conv(X, KERNEL[0, 0]), jb.ShapeError, "window of 1, 2 or 3 axes"),
        (lambda: nn.conv(X[0], KERNEL[None]), jb.ShapeError, "3-D window.*D, H, W, C"),
        (lambda: nn.conv(X, KERNEL[0], strides=(1, 1)), jb.ShapeError, "one entry.*1-D"),
        (lambda: nn.conv(X[0].mT, KERNEL[0]), jb.ShapeError, r"transpose\(x, \(0, 2, 1\)\)"),
        (lambda: nn.conv(X, KERNEL, residual=X), jb.ShapeError, r"result's shape \(1, 4, 4, 4\)"),
        (lambda: nn.conv(X, KERNEL, residual=np.ones(4)), jb.ShapeError, "as the bias"),
        (lambda: nn.conv(X, KERNEL, residual="x"), TypeError, "residual"),
        (lambda: nn.conv(X, KERNEL, precision="best"), TypeError, "precision.*'highest'"),
        (lambda: nn.conv(X, KERNEL, input_dilation=0, padding=0), jb.ShapeError, "input_dilation"),
        (lambda: nn.max_pool(X, (1, 2, 2, 1)), jb.ShapeError, "none for the batch"),
        (lambda: nn.avg_pool(X, (2,), dilation=(1, 1)), jb.ShapeError, "dilation.*one entry"),
        (lambda: nn.conv(X, KERNEL[:0]), jb.ShapeError, "kernel of shape"),
        (lambda: nn.conv(X, KERNEL[:, :, :2], groups=3), jb.ShapeError, "does not divide"),
        (lambda: nn.conv(X, KERNEL, groups=0), jb.ShapeError, "groups must be"),
        (lambda: nn.conv(X, KERNEL, np.ones(6)), jb.ShapeError, r"bias of shape \(4,\)"),
        (lambda: nn.conv(X[0, 0], KERNEL), jb.ShapeError, "H, W, C"),
        (lambda: nn.conv(X, KERNEL, strides=0), jb.ShapeError, "strides must be"),
        (lambda: nn.conv(X, KERNEL, strides=(1, 1, 1)), jb.ShapeError, "two entries"),
        (lambda: nn.conv(X, KERNEL, dilation=1.5), TypeError, "dilation must be an integer"),
        (lambda: nn.conv(X, KERNEL, padding="CIRCULAR"), jb.ShapeError, "padding must be"),
        (lambda: nn.conv(X, KERNEL, padding=[(1, 2, 3), 0]), jb.ShapeError, "low and high"),
        (lambda: nn.conv(X, KERNEL, activation="tanh"), TypeError, "activation.*map"),
        (lambda: nn.conv(X, KERNEL, activation=jax.nn.relu), TypeError, "activation"),
        (lambda: nn.conv(X.astype(int), KERNEL.astype(int)), TypeError, "floating"),
        (lambda: nn.conv(X * 1j, KERNEL), TypeError, "floating"),
        (lambda: nn.conv(jb.to_blocked(X, "nChw16c"), KERNEL), jb.LayoutError, "axes='nhwc'"),
        (lambda: nn.max_pool(jb.to_blocked(X, "nChw16c"), 2), jb.LayoutError, "spatial"),
        (lambda: nn.max_pool(X, (2, 0)), jb.ShapeError, "window_shape"),
        (lambda: nn.avg_pool(X.astype(int), 2), TypeError, "floating"),
        (lambda: nn.conv(jb.with_sizes(X, {3: 2}), KERNEL), jb.ShapeError, "run-time sizes"),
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
