"""Quantized programs under `optimize`, against the same programs as XLA runs them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwix
from flax import nnx
from jax import lax
from rewrite_support import assert_rewritten, normal, rows, run_rewritten, steps
from support import (
    EAGER_CHAINS,
    calls_and_stages,
    custom_calls,
    each_integer_microkernel,
    lowered_for,
    tuned,
)

import jax_blocked as jb

# Qwix uses names that Flax has deprecated.
pytestmark = [
    pytest.mark.usefixtures("on_cpu"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:(qwix|flax)"),
]
NHWC = "NHWC", "HWIO", "NHWC"


def integers(*shape, dtype=np.int8, seed=0):
    """A third are each extreme."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    drawn = np.random.default_rng([seed, *shape]).integers(2 * low - high, 2 * high - low, shape)
    return drawn.clip(low, high).astype(dtype)


def summed(x, kernel, dtype=jnp.int32, stride=1):
    groups = x.shape[-1] // kernel.shape[-2]
    return lax.conv_general_dilated(
        x, kernel, (stride,) * 2, "SAME", None, None, NHWC, groups, preferred_element_type=dtype
    )


def rounded(x, dtype=jnp.int8):
    return jnp.round(x).astype(dtype)


def assert_same(function, *arguments):
    """Bit for bit on every microkernel, also with the arguments after the first known."""
    expected = function(*map(jnp.asarray, arguments))  # XLA cannot compile all of them whole.
    known = jb.optimize(lambda x: function(x, *arguments[1:]))
    for run, given in (jb.optimize(function), arguments), (known, arguments[:1]):
        jitted = jax.jit(run)
        assert_rewritten(jitted, *given)
        for _ in each_integer_microkernel():
            jax.tree.map(
                functools.partial(np.testing.assert_array_equal, strict=True),
                jitted(*given),
                expected,
            )


def types(function, *arguments):
    """Of each stage's input and result."""
    found = rows(jb.optimize(function), *arguments)
    return [
        (row["input_dtype"] or row["dtype"], row["dtype"])
        for row in found
        if row["kind"] in ("layer", "chained")
    ]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("result", [None, jnp.int16, jnp.int32])
def test_a_plain_integer_convolution(dtype, result):
    x, kernel = integers(2, 7, 9, 20, dtype=dtype), integers(3, 3, 10, 24, dtype=dtype)
    assert_same(lambda x, kernel: summed(x, kernel, result), x, kernel)


@pytest.mark.parametrize("shape", [(), (2, 1, 1, 1)])
@pytest.mark.parametrize(("channels", "inputs"), [(3, 3), (20, 20), (20, 1)])
def test_padding_counts_as_the_zero_point(shape, channels, inputs):
    def conv(x, kernel, zero_point):
        return summed(x, kernel) - summed(jnp.broadcast_to(zero_point, x.shape), kernel)

    arguments = (
        integers(2, 7, 9, channels),
        integers(3, 3, inputs, 20),
        np.int8([-128, 127][: len(shape) // 4 + 1]).reshape(shape),
    )
    assert_same(conv, *arguments)
    assert custom_calls(jb.optimize(conv), *arguments).count("conv") == 1


def test_a_zero_point_for_each_channel_is_a_convolution_of_its_own():
    def conv(x, kernel, zero_points):
        return summed(x, kernel) - summed(jnp.broadcast_to(zero_points, x.shape), kernel)

    assert_same(conv, integers(2, 7, 9, 20), integers(3, 3, 20, 20), integers(20))


def test_a_pad_of_zeros_is_no_padding_under_a_zero_point():
    def conv(x, kernel, zero_point):
        x = jnp.pad(x, [(0, 0), (1, 1), (2, 0), (0, 0)])
        return summed(x, kernel) - summed(jnp.broadcast_to(zero_point, x.shape), kernel)

    assert_same(conv, integers(2, 7, 9, 20), integers(3, 3, 20, 20), np.int8(-7))


def two_layers(x, first, second, bias, activation=jax.nn.relu, dtype=jnp.int8):
    """Its scales are powers of two, so that only the quantizing rounds, and it meets ties."""
    y = summed(rounded(x / 0.25), first).astype(jnp.float32) * 0.25 * np.full(24, 2.0**-10, "f4")
    y = rounded(activation(y + bias) / 0.125 + 3, dtype)
    return summed(y, second.astype(dtype)).astype(jnp.float32) * 0.125


def two_layers_arguments(inputs=24):
    bias = np.arange(24, dtype=np.float32) / 16
    return (
        normal(2, 9, 10, 20) * 9,
        integers(3, 3, 20, 24) // 16 * 16,
        integers(3, 3, inputs, 24),
        bias,
    )


@pytest.mark.parametrize("chains", [{}, EAGER_CHAINS])
@pytest.mark.parametrize(
    ("activation", "dtype", "inputs"),
    [
        (jax.nn.relu, jnp.int8, 24),
        (jax.nn.relu6, jnp.uint8, 1),
        (lambda x: x, jnp.int8, 1),
        (lambda x: jax.nn.leaky_relu(x, 0.25), jnp.uint8, 12),
    ],
)
def test_only_bytes_lie_between_layers(activation, dtype, inputs, chains):
    layers = functools.partial(two_layers, activation=activation, dtype=dtype)
    arguments, name = two_layers_arguments(inputs), np.dtype(dtype).name
    with tuned(**chains):
        assert_same(layers, *arguments)
        assert types(layers, *arguments)[-2:] == [("int8", name), (name, "float32")]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38, -1e20, 1e6])
def test_a_bias_out_of_range_saturates_and_nan_gives_zero(value):
    *arguments, bias = two_layers_arguments()
    bias[5::7] = value
    assert_same(two_layers, *arguments, bias)


@pytest.mark.parametrize(
    "scale", [0.1, 1 / 3, 7.7e-3, -0.3, 0.0, np.inf, np.nan, 1e-39, 1e-35, 3e38]
)
def test_quantizing_rounds_the_quotient(scale):
    """Its inputs are the floats around each tie."""
    kernel = np.ones((1, 1, 1, 16), np.int8)

    def flushed(x):
        return np.where(abs(x) < 2.0**-126, x * 0, x)

    def conv(x, scale):
        return summed(rounded(summed(x, np.float32(kernel), None) / scale), kernel)

    with np.errstate(all="ignore"):
        ties = np.nan_to_num((np.arange(-144, 144, dtype=np.float32) + 0.5) * np.float32(scale))
    x = (ties.view(np.int32) + np.arange(-2, 3, dtype=np.int32)[:, None]).view(np.float32)
    x, scale = x.reshape(1, 9, 10, 16), np.full(16, scale, np.float32)
    with np.errstate(all="ignore"):  # Some versions of XLA multiply by the reciprocal.
        each = np.nan_to_num(np.round(flushed(x) / flushed(scale))).clip(-128, 127)
    expected = each.astype(np.int32)
    assert types(conv, x, scale)[-2] == ("float32", "int8")
    for _ in each_integer_microkernel():
        np.testing.assert_array_equal(jax.jit(jb.optimize(conv))(x, scale), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(("offset", "zero_point"), [(0, 0), (100.25, 0), (0, 77), (-120, 131)])
def test_a_dense_photo_is_quantized_by_a_kernel(dtype, offset, zero_point):
    kernel, limits, scale = np.eye(3, dtype=dtype)[None, None], np.iinfo(dtype), np.float32(0.013)

    def conv(x, scale):
        return summed((jnp.round(x / scale + offset) + zero_point).astype(dtype), kernel)

    ties = (np.arange(-400, 400, dtype=np.float32) + 0.5 - np.float32(offset)) * scale
    x = (ties.view(np.int32) + np.arange(-24, 24, dtype=np.int32)[:, None]).view(np.float32)
    x[0, :6] = np.nan, np.inf, -np.inf, 1e30, -1e30, 500
    x = x.reshape(2, 80, 80, 3)
    whole = np.round(x / scale + np.float32(offset)) + zero_point
    assert "round" not in lowered_for("cpu", jb.optimize(conv), x, scale)
    for _ in each_integer_microkernel():
        np.testing.assert_array_equal(
            jax.jit(jb.optimize(conv))(x, scale), np.nan_to_num(whole).clip(limits.min, limits.max)
        )


@pytest.mark.parametrize(
    "quantize",
    [
        lambda y: rounded(jnp.clip(y, -20.5, 30.5)),
        lambda y: jnp.clip(jnp.round(y), 5, 100).astype(jnp.int8),
        lambda y: (jnp.round(y) + 0.75).astype(jnp.int8),
        lambda y: (jnp.round(jnp.clip(y, -9, 9)) + 120).astype(jnp.int8),
        lambda y: lax.round(y).astype(jnp.int8),
        lambda y: y.astype(jnp.int8),
        lambda y: rounded(y / 2.0 ** np.arange(9, dtype=np.float32)[:, None]),
        lambda y: rounded(y.astype(jnp.bfloat16)),
    ],
)
def test_other_ways_to_round_keep_their_meaning(quantize):
    def layers(x, kernel):
        y = summed(x, kernel).astype(jnp.float32) * 2.0**-11
        return summed(quantize(y), kernel)

    assert_same(layers, integers(2, 7, 9, 20), integers(3, 3, 20, 20) // 64 * 64)


@pytest.mark.parametrize(
    "between",
    [
        lambda y: jnp.concatenate([y[..., :10], -y[..., 10:]], -1),
        lambda y: jb.depth_to_space(jnp.tile(y, 4), 2, axis=-1, mode="DCR"),
        lambda y: nnx.max_pool(y, (2, 2), (2, 2)),
        lambda y: y + jnp.flip(y, 1),
    ],
)
def test_what_lies_between_scaling_and_rounding(between):
    def layers(x, kernel):
        y = summed(x, kernel).astype(jnp.float32) * 2.0**-11
        return summed(rounded(between(y) / 0.5), kernel), y.sum((1, 2), where=y == 0)

    assert_same(layers, integers(2, 6, 8, 20), integers(3, 3, 20, 20))


@pytest.mark.parametrize(
    "quantize",
    [
        lambda y, _: rounded(jnp.clip(y, -127, 127)),
        lambda y, _: jnp.clip(jnp.round(y / 2), -8, 7).astype(jnp.int8),
        lambda y, _: jnp.clip(jnp.round(y), 0, 100).astype(jnp.uint8),
        lambda y, _: jnp.clip(jnp.round(y / 4) - 5, -128, 127).astype(jnp.int8),
        lambda y, zero_point: jnp.clip(jnp.round(y / 2) + zero_point, 0, 200).astype(jnp.uint8),
    ],
)
@pytest.mark.parametrize("shift", [0, np.nan])
def test_clips_zero_points_and_an_int32_bias_fuse(quantize, shift):
    bias = np.int32(integers(20)) * 2048

    def layers(x, kernel, shifts, zero_point):
        y = (summed(x, kernel) + bias).astype(jnp.float32) * 2.0**-11 + shifts
        y = quantize(y, zero_point)
        return summed(y, kernel.astype(y.dtype))

    x, kernel = integers(2, 7, 9, 20), integers(3, 3, 20, 20) // 64 * 64
    arguments = x, kernel, np.float32([0, shift] * 10), np.int32(131)
    assert_same(layers, *arguments)
    assert [result[-1] for _, result in types(layers, *arguments)] == ["8", "2"]


def promises(function, *arguments):
    """How many stages end with the field `small_inputs`, as docs/format.md has it."""
    calls = calls_and_stages(jb.optimize(function), *arguments)
    return sum(stages[-3:] == [19, 1, 1] for _, stages in calls)


@pytest.mark.parametrize(
    ("quantize", "is_small"),
    [
        (lambda y, _: rounded(jax.nn.relu(y)), True),
        (lambda y, _: rounded(jax.nn.relu6(y) / np.full(20, 2.0**-5, "f4")), True),
        (lambda y, _: rounded(jnp.clip(y, 0, 100), jnp.uint8), True),
        (lambda y, _: jnp.clip(jnp.round(y) - 9, 0, 127).astype(jnp.int8), True),
        (lambda y, _: rounded(y), False),
        (lambda y, _: rounded(jax.nn.relu(y), jnp.uint8), False),
        (lambda y, _: rounded(jax.nn.leaky_relu(y, 0.25)), False),
        (lambda y, _: rounded(jax.nn.relu(y) / np.float32([2] * 19 + [-2])), False),
        (lambda y, scale: rounded(jax.nn.relu(y) / scale), False),
        (lambda y, _: rounded(jax.nn.relu(y) / 2 - 9), False),
        (lambda y, _: rounded(jax.nn.relu(y) / 2 + -9), False),
        (lambda y, _: (jnp.round(jax.nn.relu(y)) - 9).astype(jnp.int8), False),
    ],
)
@pytest.mark.parametrize("chains", [{}, EAGER_CHAINS])
def test_small_inputs_are_promised_only_where_the_program_proves_them(quantize, is_small, chains):
    def layers(x, first, second, scale):
        y = quantize(summed(x, first).astype(jnp.float32) * 2.0**-9, scale)
        return summed(y, second.astype(y.dtype))

    kernels = integers(3, 3, 20, 20) // 64 * 64, integers(1, 1, 20, 24)
    arguments = integers(2, 8, 9, 20), *kernels, np.float32(-2)
    with tuned(**chains):
        assert_same(layers, *arguments)
        assert promises(layers, *arguments) == is_small


@pytest.mark.parametrize("scale", [0.5, -0.5])
@pytest.mark.parametrize("shift", [3, np.nan, -np.inf])
def test_a_max_pool_between_a_layer_and_its_rounding(scale, shift):
    def layers(x, kernel, shifts):
        y = summed(x, kernel).astype(jnp.float32) * 2.0**-11 + shifts
        return summed(rounded(nnx.max_pool(y, (3, 3), (2, 2), "SAME") / scale), kernel)

    arguments = integers(2, 33, 9, 20), integers(3, 3, 20, 20), np.float32([0, shift] * 10)
    with tuned(**EAGER_CHAINS):
        assert_same(layers, *arguments)
        assert custom_calls(jb.optimize(layers), *arguments)[-2:] == ["chain", "reorder"]


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.relu6, lambda y: y])
@pytest.mark.parametrize("dtype", [jnp.int8, jnp.uint8])
def test_a_residual_out_of_range_saturates_and_nan_gives_zero(activation, dtype):
    def layers(x, residual, kernel):
        y = activation(summed(x, kernel).astype(jnp.float32) * 2.0**-10 + residual)
        return summed(rounded(y / 0.25 + 3, dtype), kernel.astype(dtype))

    residual = np.round(normal(2, 7, 9, 20) * 9)
    residual[0, 3, :6, ::3] = np.float32([np.nan, np.inf, -np.inf, 3e38, -1e20, 1e6])[:, None]
    arguments = integers(2, 7, 9, 20), residual, integers(1, 1, 20, 20)
    assert_same(layers, *arguments)
    assert types(layers, *arguments)[0] == ("int8", np.dtype(dtype).name)


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.uint8])
def test_the_ceiling_of_a_relu6_after_a_residual_rounds_as_its_quotient_does(dtype):
    def layers(x, residual, kernel, scales):
        y = jax.nn.relu6(summed(x, kernel).astype(jnp.float32) * 0.5 + residual)
        return summed(rounded(y / scales, dtype), kernel.astype(dtype))

    scales = np.float32(6 / (np.arange(128) + 0.5))  # Each puts 6 next to a tie.
    x, kernel = np.ones((1, 4, 4, 128), np.int8), np.eye(128, dtype=np.int8)[None, None]
    arguments = x, np.full(x.shape, 50, np.float32), kernel, scales
    found = jax.jit(jb.optimize(layers))(*arguments)
    # An older XLA multiplies by the reciprocal.
    expected = np.round(np.float32(6) / scales).clip(0, np.iinfo(dtype).max)
    np.testing.assert_array_equal(found, np.broadcast_to(expected, x.shape))
    assert types(layers, *arguments)[0] == ("int8", np.dtype(dtype).name)


def test_a_large_bias_cancels_and_wraps_in_int32():
    x, kernel = np.full((1, 5, 5, 2001), 127, np.int8), np.full((1, 1, 2001, 16), 127, np.int8)
    bias = np.int32([1 - 2001 * 127**2, 2**31 - 1] * 8)
    assert_same(lambda x: (summed(x, kernel) + bias).astype(jnp.float32), x)


def test_few_outputs_of_a_dense_image_take_no_blocks():
    x, kernel = integers(1, 64, 64, 64), integers(1, 1, 64, 4)
    assert custom_calls(jb.optimize(summed), x, kernel) == []


def test_a_product_takes_a_scale_for_each_pixel():
    def layers(x, kernel, weights, scales):
        y = rounded(summed(x, kernel).astype(jnp.float32) * 2.0**-11)
        y = jnp.dot(y, weights, preferred_element_type=jnp.int32).astype(jnp.float32)
        return y * scales * np.full(30, 0.5, np.float32)

    arguments = integers(2, 7, 9, 20), integers(3, 3, 20, 20), integers(20, 30), normal(2, 7, 9, 1)
    assert_same(layers, *arguments)
    assert steps(layers, *arguments)[-2] == "conv+scale+scale"


@pytest.mark.parametrize(("dtype", "zero_point"), [(np.int8, 0), (np.int8, -9), (np.uint8, 131)])
def test_our_quantize_and_dequantize_become_integer_stages(dtype, zero_point):
    kernel, scales = integers(3, 3, 20, 20), 2.0 ** -np.arange(8, 12, dtype=np.float32).repeat(5)

    def layer(x):
        x = jb.dequantize(x, 0.25, dtype(zero_point))
        y = jax.nn.relu(summed(x, jb.dequantize(kernel, scales, axis=-1), None))
        return jb.quantize(y, 0.25, dtype(zero_point), dtype=dtype)

    x, name = integers(2, 7, 9, 20, dtype=dtype), np.dtype(dtype).name
    assert_same(lambda x: layer(layer(x)), x)
    assert types(lambda x: layer(layer(x)), x) == [(name, name)] * 2


def test_gradients_reach_the_scales_and_biases():
    x, first, second, bias = two_layers_arguments()

    def loss(scale, bias, x):
        y = summed(rounded(x / 0.25), first).astype(jnp.float32) * scale + bias
        return jax.nn.relu(y).mean() + two_layers(x, first, second, bias).mean()

    arguments = np.float32(2.0**-12), bias, x
    found = run_rewritten(jax.grad(jb.optimize(loss), (0, 1, 2)), *arguments)
    for ours, right in zip(found, jax.jit(jax.grad(loss, (0, 1, 2)))(*arguments)):
        np.testing.assert_allclose(ours, right, rtol=1e-5)


def test_vmap_and_export():
    x, *weights = two_layers_arguments()
    layers = jb.optimize(lambda x: two_layers(x, *weights))
    expected = two_layers(x, *weights)
    np.testing.assert_array_equal(run_rewritten(jax.vmap(layers), x[:, None])[:, 0], expected)
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 9, 10, 20"), x.dtype)
    exported = jax.export.export(jax.jit(layers), disabled_checks=jb.export_checks())(batch)
    assert "2x3x3x5x16x4xi8" in exported.mlir_module()
    for _ in each_integer_microkernel():
        np.testing.assert_array_equal(exported.call(x), expected)


class Network(nnx.Module):
    def __init__(self, dtype=None):
        options = {"rngs": nnx.Rngs(0), "dtype": dtype}
        self.stem, self.norm = nnx.Conv(3, 24, (3, 3), 2, **options), nnx.BatchNorm(24, **options)
        self.wide = nnx.Conv(24, 40, (1, 1), **options)
        self.depthwise = nnx.Conv(40, 40, (3, 3), feature_group_count=40, **options)
        self.narrow, self.head = nnx.Linear(40, 24, **options), nnx.Linear(24, 10, **options)
        self.eval()

    def __call__(self, x):
        x = jax.nn.relu(self.norm(self.stem(x)))
        x = x + self.narrow(jax.nn.silu(self.depthwise(jax.nn.relu6(self.wide(x)))))
        return self.head(x.mean((1, 2)))


IMAGES = normal(3, 16, 20, 3) + 0.5


@functools.cache
def by_qwix(**options):
    network = Network()
    rules = [qwix.QuantizationRule(weight_qtype=jnp.int8, **options)]
    if not options.get("act_static_scale"):
        return qwix.quantize_model(network, qwix.PtqProvider(rules), IMAGES)
    observer = qwix.quantize_model(network, qwix.QtProvider(rules), IMAGES)
    observer(IMAGES)
    states = nnx.state(network, nnx.Param), nnx.state(observer, qwix.QuantStat)
    weights, statistics = map(nnx.to_pure_dict, states)
    quantized = qwix.quantize_model(network, qwix.PtqProvider(rules), IMAGES)
    nnx.update(quantized, qwix.quantize_params(weights, quantized, statistics))
    return quantized


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("method", ["absmax", "minmax"])
def test_a_model_of_qwix_runs_unchanged(static, method):
    model = by_qwix(act_qtype=jnp.int8, act_static_scale=static, act_calibration_method=method)
    expected = jax.jit(lambda x: model(x))(IMAGES)
    noise = abs(expected - Network()(IMAGES)).max()
    known = jax.jit(jb.optimize(lambda x: model(x)))(IMAGES)
    given = jax.jit(jb.optimize(lambda model, x: model(x)))(model, IMAGES)
    # A value near a tie may round the other way.
    for found in known, given:
        np.testing.assert_allclose(found, expected, rtol=0, atol=noise / 4)
    text = lowered_for("cpu", jb.optimize(lambda x: model(x)), IMAGES)
    assert "stablehlo.convolution" not in text
    layers = [pair for pair in types(lambda x: model(x), IMAGES) if pair[0] == "int8"]
    assert len(layers) == 5
    assert [result for _, result in layers].count("int8") == 2 * static


@pytest.mark.usefixtures("small_products")
def test_weights_alone_stay_in_int8():
    model = by_qwix(op_names=("dot_general",))
    function = jb.optimize(lambda x: model(x))
    np.testing.assert_allclose(run_rewritten(function, IMAGES), model(IMAGES), atol=1e-5)
    assert "x16xi8>" in lowered_for("cpu", function, IMAGES)
    assert [step.split("+")[0] for step in steps(lambda x: model(x), IMAGES)].count("conv") == 5


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.int4])
def test_weights_that_the_program_widens(dtype):
    kernel, weights = ((integers(*s) // 16).astype(dtype) for s in [(3, 3, 20, 20), (20, 30)])

    def layers(x):
        y = summed(x, jnp.asarray(kernel).astype(x.dtype) * np.full(20, 0.25, x.dtype), None)
        return lax.dot_general(y, weights, (([3], [0]), ([], [])), preferred_element_type=x.dtype)

    x = np.float32(integers(2, 7, 9, 20) // 16)
    assert_same(layers, x)
    assert steps(layers, x) == ["reorder", "conv", "conv", "reorder"]


def test_dense_photos_in_an_empty_batch_and_under_a_sharded_vmap():
    def conv(x):
        return summed(rounded(x / 0.25), integers(3, 3, 3, 16))

    assert jax.jit(jb.optimize(conv))(normal(0, 80, 80, 3)).shape == (0, 80, 80, 16)
    explicit = (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((2,), ("a",), explicit, devices=jax.devices("cpu")[:2])):
        x = jax.device_put(normal(2, 2, 80, 80, 3), jax.P("a"))
        np.testing.assert_array_equal(*(jax.jit(jax.vmap(f))(x) for f in (jb.optimize(conv), conv)))


HALF = np.full((1, 1, 1, 1), 0.5, np.float32)


def asymmetric(zero_point):
    return lambda y: rounded(y / HALF.copy() + jnp.asarray(np.int8([[[[zero_point]]]]), "float32"))


@pytest.mark.parametrize(
    ("first", "second", "stored"),
    [
        (lambda y: rounded(y / HALF), None, "int8"),
        (lambda y: rounded(y / HALF.copy()), None, "int8"),
        (lambda y: rounded(y * np.full(20, 2, "f4")), None, "int8"),
        (asymmetric(-7), None, "int8"),
        (asymmetric(-7), asymmetric(7), "float32"),
        (lambda y: rounded(y / HALF), lambda y: rounded(y / (HALF / 2)), "float32"),
        (lambda y: rounded(y / HALF), lambda y: rounded(HALF / (y + 1)), "float32"),
    ],
)
def test_an_image_that_two_layers_round_alike_is_stored_only_as_bytes(first, second, stored):
    def block(x, residual, kernel):
        y = jax.nn.relu(summed(x, kernel).astype(jnp.float32) * 2.0**-10 + residual)
        return summed(first(y), kernel), summed((second or first)(y), kernel, stride=2)

    arguments = integers(2, 7, 9, 20), np.round(normal(2, 7, 9, 20) * 9), integers(3, 3, 20, 20)
    assert_same(block, *arguments)
    assert types(block, *arguments)[0] == ("int8", stored)


def layer(x, kernel):
    return summed(rounded(x / 0.5), kernel).astype(jnp.float32) * 2.0**-10


def overwritten(function, *arguments):
    return lowered_for("cpu", function, *arguments).count("#stablehlo.output_operand_alias")


@pytest.mark.parametrize(
    ("block", "count"),
    [
        (lambda y, f: jax.nn.relu(y + f(f(y))), 1),
        (lambda y, f: y + jax.nn.leaky_relu(f(f(y)), 0.25), 1),
        (lambda y, f: (y + f(f(y)), y), 0),
        (lambda y, f: (y + f(f(y))) * y, 0),
    ],
)
def test_a_layer_writes_over_a_residual_that_nothing_needs_later(block, count):
    def network(x, kernel):
        return block(layer(x, kernel), lambda y: layer(y, kernel))

    arguments = normal(2, 7, 9, 20) * 9, integers(3, 3, 20, 20)
    assert_same(network, *arguments)
    assert overwritten(jb.optimize(network), *arguments) == count


def test_residuals_in_place_survive_transformations():
    kernel, x = integers(1, 1, 32, 32), normal(2, 8, 8, 32) * 9

    def network(x):
        y = layer(x, kernel)
        for _ in range(2):
            y += layer(layer(y, kernel), kernel)
        return summed(rounded(y), kernel[..., :16], stride=8)

    fast, expected = jb.optimize(network), network(x)
    assert overwritten(fast, x) == 1  # The last sum is stored only as bytes.
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8, 8, 32"), x.dtype)
    exported = jax.export.export(jax.jit(fast), disabled_checks=jb.export_checks())(batch)
    np.testing.assert_array_equal(exported.call(x), expected)
    with jax.set_mesh(jax.make_mesh((2,), ("a",), devices=jax.devices("cpu")[:2])):
        found = jax.jit(jax.vmap(fast))(jax.device_put(x[:, None], jax.P("a")))
    np.testing.assert_array_equal(found[:, 0], expected)
