"""What `optimize` leaves to lax or routes elsewhere, and how `explain` tells."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from nn_support import assert_close, integers
from rewrite_support import assert_unchanged, conv, normal, rows, steps

import jax_blocked as jb


def spec(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def reasons(function, *arguments):
    found = rows(jb.optimize(function), *arguments)
    return [row["reason"] for row in found if row["operation"] == "lax_conv"]


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ((1, 2048, 2048, 1), {"outputs": 1}, "memory"),
        ((1, 1024, 1024, 3), {"outputs": 3, "feature_group_count": 3}, "memory"),
        ((1, 160000, 1), {"outputs": 1, "taps": 4097}, "memory"),
        ((1, 10000, 1), {"outputs": 1, "taps": 4097}, "long filter"),
        ((100000, 1, 1, 17), {"outputs": 17}, "window is larger"),
        ((5000, 2, 2, 17), {"outputs": 17, "taps": 7}, "window is larger"),
        ((1, 128, 128, 1), {"outputs": 1, "taps": 120, "padding": "VALID"}, "window is larger"),
        ((1, 512, 512, 16), {"outputs": 16, "taps": 1}, "alone"),
        ((1, 256, 256, 64), {"outputs": 16, "stride": 8}, "alone"),
        ((1, 256, 256, 64), {"outputs": 1}, "alone"),
        ((2, 100, 32), {"taps": 1}, "dense layer"),
        ((1, 2, 2, 2, 2, 3), {}, "4 spatial axes"),
    ],
)
def test_a_convolution_that_would_lose_stays(shape, options, reason):
    def function(x):
        if x.ndim > 5:
            return lax.conv(x, jnp.ones((3, 2, 1, 1, 1, 1)), (1,) * 4, "SAME")
        return conv(x, **options)

    [row] = rows(jb.optimize(function), spec(*shape))
    assert (row["operation"], row["kind"]) == ("lax_conv", "dense")
    assert reason in row["reason"]


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: conv(x, 32), (8, 512, 512, 1)),
        (lambda x: conv(conv(x, 16), 1), (1, 1024, 1024, 3)),
        (lambda x: conv(conv(x, 64, 1), 64), (1, 256, 256, 16)),
        (lambda x: conv(conv(x, 128, stride=2), 128), (64, 2, 2, 128)),
        (lambda x: conv(x, 192, 16, stride=16), (8, 224, 224, 3)),
        (lambda x: conv(x, 64, 7, padding="VALID", feature_group_count=64), (256, 7, 7, 64)),
    ],
)
def test_their_neighbours_keep_the_kernels(function, shape):
    assert not reasons(function, spec(*shape))
    assert "conv" in steps(function, spec(*shape))


def test_a_grey_filter_takes_the_memory_of_lax():
    def temporaries(function):
        compiled = jax.jit(function).lower(spec(1, 2048, 2048, 1)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    def blur(x):
        return conv(conv(x, 1), 1)

    assert ["memory" in reason for reason in reasons(blur, spec(1, 2048, 2048, 1))] == [True] * 2
    assert temporaries(jb.optimize(blur)) <= 2 * temporaries(blur)


@pytest.mark.parametrize(
    ("window", "strides", "padding", "expected"),
    [
        ((20, 18), (20, 18), "VALID", ["sums"]),
        ((19, 17), (1, 1), "VALID", ["avg_pool"] * 2),
        ((17, 18), (9, 5), "SAME", ["avg_pool"] * 2),
    ],
)
def test_a_large_sum_pool_needs_no_weight_for_each_tap(window, strides, padding, expected):
    def function(x):
        return lax.reduce_window(conv(x), 0.0, lax.add, (1, *window, 1), (1, *strides, 1), padding)

    x = normal(2, 20, 18, 3)
    assert [step for step in steps(function, x) if step not in ("conv", "reorder")] == expected
    assert_unchanged(function, x)


def test_explain_gives_each_convolution_that_stayed():
    x = normal(1, 4, 4, 3)
    opaque = jax.custom_vjp(lambda x: lax.map(conv, x[None])[0])
    opaque.defvjp(lambda x: (conv(x), x), lambda x, _: (x,))
    assert reasons(lambda x: conv(opaque(x)), x) == ["custom_vjp_call takes dense arrays here"]
    assert reasons(conv, x.astype(np.int32)) == ["no kernel takes int32"]
    with jb.portable():
        assert reasons(conv, x) == ["the lowering is portable"]
    assert "lax_conv" in str(jb.explain(jb.optimize(conv), x.astype(np.int32)))
    assert rows(conv, x) == []


@pytest.mark.parametrize(("size", "is_long"), [(4, False), (32, True)])
def test_xla_knows_a_program_of_long_calls_not_to_be_cheap(size, is_long, on_cpu):
    """It runs one of under 1,000 flops on the caller's thread."""

    def layers(x, kernel):
        return jb.nn.conv(jb.nn.conv(x, kernel, activation="relu"), kernel)

    x, kernel = integers(1, size, size, 64), integers(3, 3, 64, 64)
    blocked = jb.to_blocked(x, jb.nn.LAYOUT)
    compiled = jax.jit(layers).lower(blocked, kernel).compile()
    assert (compiled.cost_analysis()["flops"] >= 1000) == is_long
    assert compiled.as_text().count(" conditional(") == is_long
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes + 2**14  # It copies nothing.
    with jb.portable():
        assert_close(compiled(blocked, kernel), layers(x, kernel).to_dense())


@pytest.mark.parametrize(
    ("outputs", "after", "stored"),
    [(3, lambda y: y, "2x64x64x3x"), (5, lambda y: y, "x16x"), (3, conv, "x16x")],
)
def test_a_last_elementwise_step_on_few_channels_skips_the_padding(outputs, after, stored, on_cpu):
    def generator(x):
        return after(jnp.tanh(conv(conv(x), outputs)))

    x = normal(2, 64, 64, 8)
    lines = jax.jit(jb.optimize(generator)).lower(x).as_text().splitlines()
    [tanh] = (line for line in lines if "stablehlo.tanh" in line)
    assert tanh.endswith(stored + "f32>")
    assert_unchanged(generator, x, tolerance=1e-4)
