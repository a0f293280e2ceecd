"""`apply` on run-time sizes: whole models, transformations, and what it refuses."""

import functools

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from flax import linen, nnx
from rewrite_support import conv, normal, rows
from sizes_support import assert_as_cropped, assert_near, bounded, crop, example_of, with_nan_beyond
from support import custom_calls, tasks_of_loops, tuned

import jax_blocked as jb

SHAPE, SIZES = (4, 10, 9, 3), {1: [10, 3, 7, 6], 2: [9, 8, 1, 4]}
X = with_nan_beyond(normal(*SHAPE), SIZES)
KEY = jax.random.key(0)


def net(x):
    x = jax.nn.relu(conv(x, 24, stride=2))
    return conv(x - x.mean((1, 2), keepdims=True), 5)


def assert_examples(y, function=net):
    for example in range(len(X)):
        assert_near(example_of(y, example), jax.jit(function)(crop(X, SIZES, example)), 1e-4)


def on_heights(function, x):
    """Gives the result and the loops' tasks on two threads, for each example's height."""

    @jax.jit
    def run(heights):
        return jb.apply(function, bounded(x, {1: heights})).to_dense()

    return lambda *heights: tasks_of_loops(2, run, np.int32(heights))


@pytest.mark.usefixtures("on_cpu")
def test_examples_of_equal_sizes_go_to_threads_whole():
    run = on_heights(lambda x: conv(x, taps=1), normal(4, 40, 9, 20))
    (alike, few), (other, many) = run(30, 30, 30, 30), run(30, 30, 30, 29)
    assert set(few) == {4}
    assert len(many) > len(few)
    np.testing.assert_array_equal(alike[:3], other[:3])


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("filler", [1, np.inf])
def test_examples_of_equal_sizes_share_transformed_weights(filler):
    def block(x):
        y = conv(x, 40)
        return jax.nn.relu(conv(y, 40, seed=1) + y)

    x = normal(3, 12, 7, 40)
    x[1, 2, 3, 4], x[:, 9:] = filler, np.nan
    run = on_heights(block, x)
    with tuned(winograd_percent=0):
        (alike, few), (other, many) = run(9, 9, 9), run(9, 9, 8)
    assert len(few) <= len(many) - 4  # Each convolution had a loop for each example.
    np.testing.assert_array_equal(alike[:2], other[:2])
    assert_near(alike[::2, :9], block(x[::2, :9]), 1e-5)


@pytest.mark.usefixtures("on_cpu", "small_products")
@pytest.mark.parametrize("function", ["attention", "moments"])
def test_no_bit_of_an_example_depends_on_another_ones_size(function):
    def attention(x):
        x = x.reshape(len(x), -1, 1, 20)
        return jax.nn.dot_product_attention(x, x / 2, x + 1)

    def moments(x):
        y = conv(x, 16)
        return conv(y - y.mean((1, 2), keepdims=True))

    def loss(x, heights):
        y = jb.apply(
            {"attention": attention, "moments": moments}[function], bounded(x, {1: heights})
        )
        return (y.to_dense() ** 2).sum()

    x, run = normal(2, 41, 9, 20), jax.jit(jax.grad(loss))
    alike, other = (tasks_of_loops(2, run, x, np.int32([39, n]))[0] for n in (39, 38))
    np.testing.assert_array_equal(alike[0], other[0])


class Encoder(linen.Module):
    @linen.compact
    def __call__(self, words):
        x = linen.Embed(30, 64)(words) + linen.Embed(40, 64)(jnp.arange(words.shape[1]))
        mask = linen.make_attention_mask(words > 0, words > 0)
        x = linen.LayerNorm()(x + linen.MultiHeadAttention(2)(x, mask=mask))
        x = linen.LayerNorm()(x + linen.Dense(64)(linen.gelu(linen.Dense(128)(x))))
        return x, linen.Dense(3)(x[:, 0]), x.mean(1)


def test_a_transformer_runs_its_layers_on_the_present_tokens(small_products):
    words = np.random.default_rng(0).integers(0, 30, (3, 24), np.int32)
    variables = jax.jit(Encoder().init)(KEY, words)
    program = assert_as_cropped(
        lambda x, variables: Encoder().apply(variables, x), words, {1: [24, 1, 11]}, variables
    )
    found = rows(*program())
    assert {"conv", "attention", "layer_norm"} <= {row["operation"] for row in found}
    shapes = [row["outputs"][0]["shape"] for row in found if row["operation"] == "conv"]
    assert [3, {"min": 0, "max": 24}, 128] in shapes


def test_linen_recurrent_layer():
    model = linen.Bidirectional(*(linen.RNN(linen.GRUCell(5)) for _ in range(2)))
    variables = jax.jit(model.init)(KEY, normal(1, 6, 3))
    assert_as_cropped(lambda x, v: model.apply(v, x), (3, 6, 3), {1: [6, 1, 4]}, variables)


def test_equinox():
    layers = [eqx.nn.Conv2d(3, 20, 3, 2, "SAME", key=KEY), eqx.nn.GroupNorm(4, 20)]
    weights, rest = eqx.partition(
        eqx.nn.Sequential([*layers, eqx.nn.MaxPool2d(2, 1, 1)]), eqx.is_array
    )

    def model(x, weights):
        return jax.vmap(eqx.combine(weights, rest))(x)

    assert_as_cropped(model, (3, 3, 8, 9), {2: [8, 2, 5], 3: [9, 6, 3]}, weights)
    # Without a batch, the first axis is the channels'.
    alone = jb.apply(eqx.combine(weights, rest), jb.with_sizes(normal(3, 8, 9), {1: 5, 2: 4}))
    expected = model(normal(3, 8, 9)[None, :, :5, :4], weights)[0]
    assert_near(alone.to_dense()[:, :4, :3], expected, 1e-4)


def test_haiku():
    @hk.without_apply_rng
    @hk.transform
    def model(x):
        x = hk.InstanceNorm(True, True)(hk.Conv2D(20, 3, 2)(x))
        return hk.Linear(3)(hk.max_pool(x, 2, 2, "SAME").mean((1, 2)))

    weights = jax.jit(model.init)(KEY, X)
    assert_as_cropped(lambda x, weights: model.apply(weights, x), SHAPE, SIZES, weights)


def test_keras():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((None, None, 3)),
            layers.Conv2D(20, 3, 2, "same"),
            layers.BatchNormalization(),
            layers.UpSampling2D(),
            layers.GlobalAveragePooling2D(),
            layers.Dense(2),
        ]
    )
    assert_examples(jb.apply(model, bounded(X, SIZES)), model)


def test_sizes_that_the_batch_shares_may_be_worked_across():
    def make():
        rngs = nnx.Rngs(0)
        norm = nnx.BatchNorm(20, rngs=rngs)
        return nnx.Sequential(
            nnx.Conv(3, 20, (3, 3), 2, rngs=rngs), norm, nnx.Dropout(0.5, rngs=rngs)
        )

    def loss(model, x):
        return (model(x) ** 3).mean()

    def ours(model, x, size):
        return jb.apply(loss, model, jb.with_sizes(x, {1: size}))

    models, x = (make(), make()), with_nan_beyond(normal(*SHAPE), {1: [7] * 4})
    found = nnx.jit(nnx.value_and_grad(ours))(models[0], x, 7), nnx.state(models[0], nnx.BatchStat)
    expected = (
        nnx.jit(nnx.value_and_grad(loss))(models[1], x[:, :7]),
        nnx.state(models[1], nnx.BatchStat),
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), found, expected)


def test_the_batch_may_be_the_bounded_axis():
    found = jax.jit(
        lambda n: jb.apply(lambda x: net(x).sum(0), jb.with_sizes(normal(*SHAPE), {0: n}))
    )
    for count in 0, 3:
        assert_near(found(count), net(normal(*SHAPE))[:count].sum(0), 1e-4)


def test_an_eager_call_compiles_once_for_all_sizes(kernels):
    assert_examples(jb.apply(net, bounded(X, SIZES)))
    other = bounded(X, {1: [1, 2, 3, 4], 2: [1, 1, 1, 1]})
    assert "sized" in kernels
    kernels.clear()
    assert jb.apply(net, other).sizes[1].tolist() == [1, 1, 2, 2] and not kernels


def test_a_result_has_its_bounds_and_the_first_blocked_layout():
    xb = jb.to_blocked(bounded(X, SIZES, minimum={1: 3}), jb.nn.LAYOUT)
    y = jax.jit(functools.partial(jb.apply, net))(xb)
    assert (y.shape, y.layout) == ((4, jb.Bounded(2, 5), jb.Bounded(0, 5), 5), jb.nn.LAYOUT)
    assert_examples(y)


def test_our_own_layers_and_optimize_run_inside(lowering):
    def layers(x, kernel):
        return jb.optimize(net)(jb.shuffle(jb.nn.conv(x, kernel, strides=2), 2, axis=-1).to_dense())

    assert_as_cropped(layers, SHAPE, SIZES, normal(3, 3, 3, 20))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int8])
def test_low_precision(dtype):
    def narrow(x):
        for taps in 3, 1, 3:
            kernel = np.sign(normal(taps, taps, x.shape[-1], 32))
            x = jax.lax.conv_general_dilated(
                jnp.round(x).clip(-3, 3).astype(dtype),
                kernel.astype(dtype),
                (1, 2),
                "SAME",
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
                preferred_element_type=jnp.int32 if dtype == jnp.int8 else None,
            ).astype(jnp.float32)
        return x

    function = jax.jit(lambda x: jb.apply(narrow, bounded(x, SIZES)))
    assert "sized stages" in custom_calls(function, X)
    assert_examples(function(X), narrow)


def test_layers_run_as_a_chain():
    def block(x):
        x = conv(jax.nn.relu6(conv(x, 32, stride=2)), 96, taps=1)
        return conv(jax.nn.relu6(conv(x, 96, stride=2, feature_group_count=96)), 16, taps=1)

    def function(x, sizes):
        return jb.apply(block, bounded(x, sizes))

    x, sizes = normal(3, 128, 128, 3), {1: [128, 77, 0], 2: [128, 1, 5]}
    assert "chained" in [row["kind"] for row in rows(function, x, sizes)]
    y = jax.jit(function)(x, sizes)
    for example in range(3):
        assert_near(example_of(y, example), block(crop(x, sizes, example)), 1e-4)


def test_arrays_are_tied_where_the_function_needs_it():
    def function(source, mask, target, gate, rows, matrix):
        scores = jnp.einsum("ntc,nsc->nts", target * gate, source * mask) * rows[:, None, None]
        return scores @ (source @ matrix)

    x, lengths = normal(3, 5, 3), ([5, 1, 3], [2, 5, 4])
    arrays = [jb.with_sizes(x + i, {1: lengths[i // 2]}) for i in range(4)]
    y = jb.apply(function, *arrays, np.float32([1, 2, 3]), matrix=normal(3, 3))
    for n in range(3):
        crops = (x[n : n + 1, : lengths[i // 2][n]] + i for i in range(4))
        assert_near(example_of(y, n), function(*crops, np.float32([n + 1]), normal(3, 3)), 1e-5)
    with pytest.raises(jax.errors.JaxRuntimeError, match="must agree"):
        jb.apply(jnp.add, arrays[0], arrays[2]).block_until_ready()


def test_two_ways_to_halve_a_size_agree():
    def block(x, w):
        shortcut = conv(x[:, ::2, ::2], taps=1) + conv(x, stride=2, padding=[(1, 1)] * 2)
        return conv(x * w, stride=2) + shortcut

    assert_as_cropped(block, SHAPE, SIZES, np.float32(2))


def test_sizes_have_the_least_factors_that_the_function_needs():
    def u_net(x, w):
        assert x.shape[2] % 3 == 0
        small = conv(linen.max_pool(conv(x), (2, 1), (2, 1)) * w)
        return jnp.concatenate([x, small.repeat(2, 1)], -1)

    assert_as_cropped(u_net, (3, 12, 12, 3), {1: [12, 2, 10], 2: [12, 9, 3]}, np.float32(2))
    with pytest.raises(jax.errors.JaxRuntimeError, match="5 of axis 1 is no multiple of 2"):
        jb.apply(u_net, jb.with_sizes(normal(1, 12, 12, 3), {1: 5, 2: 3}), 2).block_until_ready()


def test_under_vmap_and_in_forward_mode():
    def function(x, scale):
        return jb.apply(lambda x: net(conv(x) * scale), bounded(x, SIZES)).to_dense()

    scales = normal(2, 20)
    both = jax.jit(jax.vmap(lambda s: jax.jvp(function, (X, s), (X, s * s))))(scales)
    for index, scale in enumerate(scales):
        x = crop(X, SIZES, 1)
        expected = jax.jit(jax.jvp, static_argnums=0)(
            lambda x, s: net(conv(x) * s), (x, scale), (x, scale**2)
        )
        for y, wanted in zip(both, expected):
            assert_near(y[index, 1:2, :2, :4], wanted, 1e-4)


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_a_sharded_batch_is_not_gathered(kind, on_cpu):
    axis_type = getattr(jax.sharding.AxisType, "Explicit" if kind == "Manual" else kind)
    mesh = jax.make_mesh((2,), ("batch",), (axis_type,), devices=jax.devices("cpu")[:2])

    def loss(x, scale, heights, widths):
        xb = jb.with_sizes(x, {1: heights, 2: widths}, mode="clip")
        y = jb.apply(lambda x: net(conv(x) * scale)[:, ::-1].cumsum(2), xb)
        return (y * y).sum((1, 2, 3))

    def gradient(function):
        return jax.jit(jax.value_and_grad(lambda *xs: function(*xs).sum(), (0, 1)))

    arguments = X, normal(20), *map(np.int32, SIZES.values())
    expected, specs = gradient(loss)(*arguments), (jax.P("batch"), jax.P(), *[jax.P("batch")] * 2)
    with jax.set_mesh(mesh):
        function = (
            jax.shard_map(loss, in_specs=specs, out_specs=specs[0]) if kind == "Manual" else loss
        )
        arguments = jax.device_put(arguments, specs)
        compiled = gradient(function).lower(*arguments).compile()
        jax.tree.map(functools.partial(assert_near, tolerance=1e-4), compiled(*arguments), expected)
    assert "jax_blocked_sized" in compiled.as_text() and "all-gather" not in compiled.as_text()


def test_it_exports_for_any_batch_and_platform():
    function = jax.jit(lambda x, h, w: jb.apply(net, jb.with_sizes(x, {1: h, 2: w})))
    [batch] = jax.export.symbolic_shape("b")
    specs = (
        jax.ShapeDtypeStruct((batch, *SHAPE[1:]), "f4"),
        *[jax.ShapeDtypeStruct((batch,), "i4")] * 2,
    )
    options = {"platforms": ["cpu", "cuda", "tpu"], "disabled_checks": jb.export_checks()}
    exported = jax.export.export(function, **options)(*specs)
    assert "jax_blocked_sized" in exported.mlir_module()
    assert_examples(
        jax.export.deserialize(exported.serialize()).call(X, *map(np.int32, SIZES.values()))
    )


def test_a_bad_size_that_cannot_raise_gives_nan():
    with jb.portable():
        function = jax.jit(
            lambda n: jb.apply(lambda x: (x, x.sum(1)), jb.with_sizes(normal(2, 3), {1: n}))
        )
        same, sums = function(np.int32([4, 2]))
    assert same.sizes[1].tolist() == [-1, 2]
    assert np.isnan(same.map(abs).data).all(1).tolist() == np.isnan(sums).tolist() == [True, False]


def test_debug_nans_finds_none_in_what_is_absent():
    with jax.debug_nans(True):
        gradient = jax.grad(lambda x: jb.apply(net, bounded(x, SIZES)).sum())(normal(*SHAPE))
    assert np.isfinite(gradient).all()


ACROSS = "works across the batch"
BRANCH = "branches in Python.*minimum="


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.mean(), f"reduce_sum.*{ACROSS}"),
        (lambda x: x[::-1], ACROSS),
        (lambda x: x - x[0], ACROSS),
        (lambda x: x * np.arange(len(x))[:, None, None], ACROSS),
        (lambda x: jnp.concatenate([x[1:], x[:1]]), ACROSS),
        (lambda x: x.cumsum(0), f"cumsum.*{ACROSS}"),
        (lambda x: x / x.shape[0], ACROSS),
        (lambda x: x.swapaxes(0, 1).reshape(x.shape), f"reshape.*{ACROSS}"),
        (lambda x: x.reshape(-1, 3), ACROSS),
        (lambda x: jnp.einsum("ntc,mtc->nm", x, x), f"dot_general.*{ACROSS}"),
        (lambda x: x * np.ones((2, 1, 1)), "only this number of examples"),
        (lambda x: jnp.fft.fft(x, axis=1), "fft.*no rule"),
        (lambda x: jax.debug.print("{}", x), "debug_.*(no rule|across)"),
        (lambda x: x if x.shape[1] > 2 else -x, BRANCH),
        (lambda x: x if x.shape[1] == 2 else -x, BRANCH),
        (lambda x: x if x.shape[1] in {2, 4} else -x, BRANCH),
        (lambda x: x * {2: 3.0}.get(x.shape[1], 1.0), BRANCH),
        (lambda x: x if x.shape[1] % 2 else -x, BRANCH),
        (lambda x: x if x.shape[1] == 2.0 else -x, BRANCH),
        (lambda x: x + np.ones((5, 3)), "every run-time size"),
        (lambda x: x + np.ones((5, 3))[: x.shape[1]], "every run-time size"),
    ],
)
def test_refusals_name_the_line(function, message):
    with pytest.raises(jb.ShapeError, match=message) as raised:
        jax.jit(lambda n: jb.apply(function, jb.with_sizes(normal(2, 5, 3), {1: n})))(
            np.int32([2, 2])
        )
    assert f"test_sizes.py:{function.__code__.co_firstlineno}" in str(raised.value)


def test_a_minimum_decides_a_branch():
    xb = jb.with_sizes(normal(2, 5), {1: [3, 5]}, minimum={1: 3})
    y = jb.apply(lambda x: x if x.shape[1] > 2 and x.shape[1] != 1 else -x, xb)
    np.testing.assert_array_equal(y.to_dense(), xb.to_dense())


def test_sizes_of_an_argument_are_checked_to_be_shared():
    function = jax.jit(functools.partial(jb.apply, jnp.mean))
    assert_near(function(jb.with_sizes(normal(2, 5), {1: 3})), normal(2, 5)[:, :3].mean(), 1e-5)
    with pytest.raises(jax.errors.JaxRuntimeError, match="must agree"):
        function(jb.with_sizes(normal(2, 5), {1: [3, 4]})).block_until_ready()
