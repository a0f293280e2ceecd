"""The operations that have no public name, against Flax and `jax.image`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax.sharding import AxisType
from nn_support import assert_close, dense_conv, dirty_image, image_layout, loss, with_gradients
from support import custom_calls, results

import jax_blocked as jb
from jax_blocked._nn.batch_norm import group_norm
from jax_blocked._nn.conv_operations import Conv, InputGradient
from jax_blocked._nn.epilogue import Activation
from jax_blocked._nn.image import image_form
from jax_blocked._nn.layer_norm import layer_norm
from jax_blocked._nn.pool import MaxPool, global_max, global_mean
from jax_blocked._nn.resize import resize
from jax_blocked._nn.window import Window

CHANNELS, SILU = 18, Activation("silu")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(1, 2, shape).astype(np.float32)


def by_flax(layer, x, scale, bias):
    return layer.apply({"params": {"scale": scale, "bias": bias}}, x)


def sized(form, factors):
    return [round(size * factor) for size, factor in zip(form.shape[:-1], factors)]


def resizing(method, *factors, antialias=True):
    def dense(x, form, *_):
        return jax.image.resize(x, (len(x), *sized(form, factors), CHANNELS), method, antialias)

    return lambda x, form, *_: resize(x, form, sized(form, factors), method, antialias), dense


def windows(form, taps, groups):
    ones = (1,) * (form.ndim - 1)
    window = Window(form.shape[:-1], (taps,) * len(ones), ones, ones, ones, ((0, 0),) * len(ones))
    return Conv(window, CHANNELS, CHANNELS, groups)


def pointwise(form, scale):
    return jnp.outer(scale, scale[::-1]).reshape(*[1] * (form.ndim - 1), CHANNELS, CHANNELS) / 40


# Ours on stored arrays and the oracle on dense ones. Each takes x, a form, a scale and a bias.
OPERATIONS = {
    "group norm": (
        functools.partial(group_norm, groups=3, epsilon=0.1),
        lambda x, form, *rest: by_flax(linen.GroupNorm(3, epsilon=0.1), x, *rest),
    ),
    "fused instance norm": (
        lambda x, *rest: group_norm(
            x, *rest, x, groups=CHANNELS, epsilon=0.1, two_passes=True, activation=SILU
        ),
        lambda x, form, *rest: jax.nn.silu(by_flax(linen.InstanceNorm(epsilon=0.1), x, *rest) + x),
    ),
    "layer norm": (
        functools.partial(layer_norm, epsilon=0.1),
        lambda x, form, *rest: by_flax(linen.LayerNorm(0.1), x, *rest),
    ),
    "fused RMS norm": (
        lambda x, *rest: layer_norm(x, *rest, x, epsilon=0.1, centered=False, activation=SILU),
        lambda x, form, scale, bias: jax.nn.silu(
            linen.RMSNorm(0.1).apply({"params": {"scale": scale}}, x) + bias + x
        ),
    ),
    "global mean": (
        lambda x, form, *_: global_mean(x, form),
        lambda x, form, *_: x.mean(range(1, form.ndim)),
    ),
    "global max": (
        lambda x, form, *_: global_max(x, form),
        lambda x, form, *_: x.max(range(1, form.ndim)),
    ),
    "nearest": resizing("nearest", 2, 0.6, 1.5),
    "linear": resizing("linear", 2.4, 0.5, 1),
    "aliased": resizing("linear", 0.4, 2, 0.7, antialias=False),
    "fused resize": (
        lambda x, form, _, bias: resize(x, form, form.shape[:-1], "linear", bias=bias, residual=x),
        lambda x, form, _, bias: 2 * x + bias,
    ),
    "scaled conv": (
        lambda x, form, scale, bias: windows(form, 1, 1).finished(
            x, pointwise(form, scale), scale=scale, bias=bias, activation=Activation("exact_gelu")
        ),
        lambda x, form, scale, bias: jax.nn.gelu(
            dense_conv(x, pointwise(form, scale)) * scale + bias, False
        ),
    ),
    "fused adjoint": (
        lambda x, form, scale, bias: InputGradient(windows(form, 1, 1)).finished(
            x, pointwise(form, scale), residual=x, activation=Activation("leaky_relu", 0.2)
        ),
        lambda x, form, scale, bias: jax.nn.leaky_relu(
            dense_conv(x, pointwise(form, scale).mT) + x, 0.2
        ),
    ),
    "fused pool": (
        lambda x, form, _, bias: MaxPool(windows(form, 2, CHANNELS)).finished(
            x, bias=bias, activation=Activation("relu")
        ),
        lambda x, form, _, bias: jax.nn.relu(linen.max_pool(x, (2,) * (form.ndim - 1)) + bias),
    ),
}


def pair(name, rank):
    """Ours on a blocked or dense array, the oracle, and their arguments."""
    ours, oracle = OPERATIONS[name]
    x = normal(4, *(5, 4, 3)[:rank], CHANNELS)
    form, layout = image_form(x.shape[1:-1], CHANNELS), image_layout(rank)

    def blocked(x, *rest):
        y = ours(jb.to_blocked(x, layout).data if isinstance(x, jax.Array) else x.data, form, *rest)
        return (
            y if y.ndim == 2 else jb.from_buffer(y, (y.shape[0], *y.shape[2:-1], CHANNELS), layout)
        )

    arguments = x, normal(CHANNELS, seed=1), normal(CHANNELS, seed=2)
    return blocked, lambda x, *rest: oracle(x, form, *rest), arguments


def ranks(name):
    quick = 1 + list(OPERATIONS).index(name) % 3
    return [
        pytest.param(name, rank, marks=[pytest.mark.slow] * (rank != quick)) for rank in (1, 2, 3)
    ]


@pytest.mark.parametrize(("name", "rank"), [case for name in OPERATIONS for case in ranks(name)])
def test_values_and_gradients(name, rank):
    ours, dense, (x, *rest) = pair(name, rank)
    dy = normal(*jax.eval_shape(dense, x, *rest).shape, seed=3)
    expected = with_gradients(dense)(dy, x, *rest)
    dy = dy if dy.ndim == 2 else dirty_image(dy, rank)
    for found in results(with_gradients(ours), dy, dirty_image(x, rank), *rest):
        assert_close(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATIONS)
def test_transformations(name, on_cpu):
    ours, dense, arguments = pair(name, 2)
    ours, dense = (
        jax.grad(loss(lambda *a, f=f: jb.to_dense(f(*a))), (0, 1, 2)) for f in (ours, dense)
    )

    def mapped_and_second_order(function):
        twice = [np.stack([argument, 1 - argument]) for argument in arguments]
        return jax.jit(lambda: jax.vmap(lambda *args: jax.jvp(function, args, args))(*twice))()

    assert_close(mapped_and_second_order(ours), mapped_and_second_order(dense), 1e-4)
    expected, (x, *rest) = jax.jit(dense)(*arguments), arguments

    spec = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *x.shape[1:]), x.dtype)
    exported = jax.export.export(jax.jit(ours), disabled_checks=jb.export_checks())(spec, *rest)
    assert_close(jax.export.deserialize(exported.serialize()).call(*arguments), expected, 1e-4)

    for kind in AxisType.Explicit, AxisType.Auto:
        with jax.set_mesh(jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu"))):
            shards = jax.device_put(x, jax.P("data"))
            compiled = jax.jit(ours).lower(shards, *rest).compile()
            assert "all-gather" not in compiled.as_text()
            assert_close(compiled(shards, *rest), expected, 1e-4)


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("fused instance norm", ["moments", "moments", "normalize"]),
        ("fused RMS norm", ["layer_norm"]),
        ("global mean", ["moments"]),
        ("fused resize", ["resample"]),
        ("scaled conv", ["conv"]),
        ("fused pool", ["max_pool"]),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_an_epilogue_takes_no_pass_of_its_own(name, calls, dtype):
    ours, _, arguments = pair(name, 2)
    x, *rest = (argument.astype(dtype) for argument in arguments)
    assert [c for c in custom_calls(ours, dirty_image(x), *rest) if c != "convert"] == calls
    assert jax.eval_shape(ours, dirty_image(x), *rest).dtype == dtype


def test_an_epilogue_takes_the_type_of_its_image(lowering):
    x = np.ones((1, 2, 16), jnp.bfloat16)
    y = resize(x, image_form((2,), 16), [4], "linear", bias=np.ones(16, np.float32))
    assert_close(y, np.full((1, 4, 16), 2, jnp.bfloat16))


def test_nearest_chooses_the_neighbour_that_jax_does():
    for old, new in (10, 3), (10, 25), (30, 25), (2, 41), (100, 37):
        x = np.arange(old * 16.0, dtype=np.float32).reshape(1, old, 16)
        expected = jax.image.resize(x, (1, new, 16), "nearest")
        np.testing.assert_array_equal(resize(x, image_form((old,), 16), [new], "nearest"), expected)
