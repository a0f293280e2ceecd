"""Convolutions of 8-bit integers, bit for bit against lax on int32."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from nn_support import assert_close, image_layout
from support import custom_calls, dirty, each_integer_microkernel, tasks_of_loops, tuned

import jax_blocked as jb

pytestmark = [pytest.mark.any_jax, pytest.mark.usefixtures("on_cpu")]


TAGS = {3: "aCb16c", 4: "aDbc16d", 5: "aEbcd16e"}
summed = functools.partial(jb.nn.conv, preferred_element_type=jnp.int32)


def exact(x, kernel, strides=1, padding=0, dilation=1, input_dilation=1, groups=1):
    rank = kernel.ndim - 2
    spatial = "DHW"[-rank:]
    return lax.conv_general_dilated(
        np.int32(x),
        np.int32(kernel),
        *(np.broadcast_to(strides, rank).tolist(), np.broadcast_to(padding, (rank, 2)).tolist()),
        *(np.broadcast_to(steps, rank).tolist() for steps in (input_dilation, dilation)),
        (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        groups,
    )


def integers(rng, shape, dtype):
    """A third are each extreme."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return rng.integers(2 * low - high, 2 * high - low, shape).clip(low, high).astype(dtype)


def drawn(seed):
    rng = np.random.default_rng(seed)
    rank, kind = rng.choice([1, 2, 2, 2, 3]), seed % 5
    groups = [1, 1, rng.integers(2, 6), rng.integers(2, 40), rng.integers(2, 9)][kind]
    inputs = [rng.integers(1, 70), rng.integers(1, 6), rng.integers(1, 22), 1, rng.integers(1, 4)][
        kind
    ]
    outputs = [rng.integers(1, 80), 24, rng.integers(1, 40), 1, rng.integers(1, 4)][kind]
    window = rng.integers(1, 7 - rank, rank)
    options = {
        "strides": rng.choice([1, 1, 1, 2, 3], rank).tolist(),
        "dilation": rng.choice([1, 1, 1, 2, 5], rank).tolist(),
        "input_dilation": rng.choice([1, 2, 3], rank).tolist() if rng.random() < 0.25 else 1,
        "padding": rng.integers(-1, 4, (rank, 2)).tolist(),
        "groups": int(groups),
    }
    size = (window - 1) * options["dilation"] + 3 + rng.integers(0, [150, 40, 7][rank - 1], rank)
    dtypes = [np.int8, np.uint8][seed % 2], [np.int8, np.uint8][seed % 3 == 0]
    x = integers(rng, (rng.integers(1, 3), *size, inputs * groups), dtypes[0])
    return x, integers(rng, (*window, inputs, outputs * groups), dtypes[1]), options


@pytest.mark.parametrize("seed", range(30))
def test_sums_equal_those_of_lax_on_every_microkernel(seed):
    x, kernel, options = drawn(seed)
    image = x if seed % 5 == 1 else dirty(x, TAGS[x.ndim])
    conv = jax.jit(functools.partial(summed, **options))
    assert "conv" in custom_calls(conv, image, kernel)
    expected = jb.to_blocked(exact(x, kernel, **options), image_layout(x.ndim - 2))
    for count, _ in enumerate(each_integer_microkernel()):
        with tuned(**({"sheet_pixels": 9, "thread_operations": 1} if count % 2 else {})):
            np.testing.assert_array_equal(conv(image, kernel).data, expected.data)
    with jb.portable():
        np.testing.assert_array_equal(conv(image, kernel).data, expected.data)


@pytest.mark.parametrize("groups", [1, 32])
@pytest.mark.parametrize(
    ("value", "weight"),
    [
        (np.uint8(255), np.int8(-128)),
        (np.uint8(255), np.int8(127)),
        (np.uint8(255), np.uint8(255)),
        (np.int8(127), np.int8(-128)),
        (np.int8(-128), np.int8(-128)),
        (np.int8(-128), np.uint8(255)),
    ],
)
def test_no_pair_of_extremes_saturates(value, weight, groups):
    x, kernel = np.full((1, 5, 9, 32), value), np.full((3, 3, 32 // groups, 32), weight)
    conv = jax.jit(functools.partial(summed, padding="VALID", groups=groups))
    for _ in each_integer_microkernel():
        assert set(np.unique(conv(x, kernel).data)) == {int(value) * int(weight) * 288 // groups}


@pytest.mark.parametrize("inputs", [1827, 1828])
def test_the_largest_sums_of_winograds_algorithm(inputs):
    x, kernel = (
        np.full((1, 10, 10, inputs), 255, np.uint8),
        np.full((3, 3, inputs, 16), -128, np.int8),
    )
    with tuned(winograd_percent=0):
        for _ in each_integer_microkernel():
            found = summed(x, kernel, padding="VALID").data
            assert set(np.unique(found)) == {255 * -128 * 9 * inputs}


def test_the_largest_points_of_winograds_algorithm():
    """Whatever the signs of a transform's factors, one of these squares has them."""
    signs = np.array(list(itertools.product([-1, 1], repeat=6)))
    x = np.where(signs[:, None, :, None] * signs[None, :, None] > 0, 127, -128).astype(np.int8)
    x, kernel = x.transpose(0, 2, 3, 1), np.full((3, 3, 64, 16), -128, np.int8)
    with tuned(winograd_percent=0):
        for _ in each_integer_microkernel():
            np.testing.assert_array_equal(summed(x, kernel, padding="VALID"), exact(x, kernel))


@pytest.mark.parametrize("threads", [2, 3, 4])
def test_threads_get_equally_many_chunks(threads):
    rng = np.random.default_rng(0)
    x, kernel = integers(rng, (1, 56, 56, 16), np.int8), integers(rng, (5, 5, 16, 16), np.int8)
    conv = jax.jit(functools.partial(summed, padding=2))
    found, tasks = tasks_of_loops(threads, conv, jb.to_blocked(x, TAGS[4]), kernel)
    np.testing.assert_array_equal(found, exact(x, kernel, padding=2))
    assert tasks[-1] > threads
    assert tasks[-1] % threads == 0


def test_sums_beyond_int32_wrap_as_in_lax():
    x, kernel = np.full((1, 3, 40_000), 255, np.uint8), np.full((3, 40_000, 2), 255, np.uint8)
    for _ in each_integer_microkernel():
        found = summed(x, kernel, padding="VALID")
        np.testing.assert_array_equal(found, np.int64([[[255**2 * 120_000] * 2]]).astype(np.int32))


def small(seed=0, *batch):
    rng = np.random.default_rng(seed)
    return integers(rng, (*batch, 2, 6, 7, 20), np.uint8), integers(
        rng, (*batch, 3, 3, 20, 18), np.int8
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_a_floating_result_takes_post_ops(dtype, activation, lowering):
    (x, kernel), bias = small(), np.linspace(-9e4, 9e4, 18).round().astype(np.float32)
    sums = np.float32(exact(x, kernel, padding=1))
    residual = np.float32(np.sign(sums) * 4096)
    found = jb.nn.conv(
        x,
        kernel,
        bias,
        residual=residual.astype(dtype),
        activation=activation,
        preferred_element_type=dtype,
    )
    expected = getattr(jax.nn, activation)(sums + bias + residual).astype(dtype)
    assert_close(found, expected, 1e-6)


def test_an_input_that_was_padded(lowering):
    (x, kernel), widths = small(), [(0, 0), (1, 1), (2, 0), (0, 0)]
    x, kernel = x[..., :3].view(np.int8), kernel[..., :3, :]
    found = jax.jit(lambda x: summed(jnp.pad(x, widths), kernel))(x)
    np.testing.assert_array_equal(found, exact(np.pad(x, widths), kernel, padding=1))


def test_a_bias_has_a_gradient(lowering):
    x, kernel = small()

    def loss(bias):
        y = jb.nn.conv(x, kernel, bias, activation="relu", preferred_element_type=jnp.float32)
        return jb.to_dense(y).sum()

    expected = (exact(x, kernel, padding=1) + 0.5 > 0).sum((0, 1, 2))
    np.testing.assert_array_equal(jax.grad(loss)(np.full(18, 0.5, np.float32)), expected)


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)])
def test_vmap(in_axes, lowering):
    arguments = [each if axis == 0 else each[0] for each, axis in zip(small(1, 3), in_axes)]
    found = jax.vmap(lambda x, k: jb.to_dense(summed(x, k)), in_axes)(*arguments)
    pairs = zip(*(np.broadcast_to(a, b.shape) for a, b in zip(arguments, small(1, 3))))
    np.testing.assert_array_equal(found, [exact(x, k, padding=1) for x, k in pairs])


def test_nothing_absent_is_summed(lowering):
    (x, kernel), sizes = small(), np.int32([[4, 7], [6, 2]])
    ragged = jb.with_sizes(jb.to_blocked(x, image_layout(2)), {1: sizes[:, 0], 2: sizes[:, 1]})
    found = np.asarray(jb.to_dense(summed(ragged, kernel)))
    for i, (rows, cols) in enumerate(sizes):
        expected = np.zeros_like(found[i])
        expected[:rows, :cols] = exact(x[i : i + 1, :rows, :cols], kernel, padding=1)[0]
        np.testing.assert_array_equal(found[i], expected)


def test_narrow_floats_sum_in_the_preferred_type():
    x, kernel = np.full((1, 4, 300), 256, jnp.bfloat16), np.ones((1, 300, 3), jnp.bfloat16)
    x[..., 0] = 1
    found = jb.nn.conv(x, kernel, preferred_element_type=jnp.float32)
    np.testing.assert_array_equal(found, np.full((1, 4, 3), 299 * 256 + 1, np.float32))


@pytest.mark.parametrize(
    ("types", "options", "message"),
    [
        ("bb", {}, "must be int32, float32, bfloat16 or float16 for 8-bit integers"),
        ("bB", {"preferred_element_type": "int16"}, "would not hold the sums; got int16"),
        ("bb", {"preferred_element_type": "int32", "activation": "relu"}, "take no bias"),
        ("ff", {"preferred_element_type": "bfloat16"}, "a floating type that holds float32"),
        ("ff", {"preferred_element_type": "int32"}, "a floating type that holds float32"),
        ("ii", {"preferred_element_type": "int32"}, "floating"),
    ],
)
def test_a_type_that_does_not_suit_is_refused(types, options, message):
    x, kernel = (each.astype(code) for each, code in zip(small(), types))
    with pytest.raises(TypeError, match=message):
        jb.nn.conv(x, kernel, **options)
