"""Products with weights under `optimize`, and the transformers that are made of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from nn_support import assert_close
from rewrite_support import assert_unchanged, conv, normal, steps, with_gradients
from support import custom_calls, lowered_for

import jax_blocked as jb
from benchmarks.models import networks, transformers

pytestmark = pytest.mark.usefixtures("on_cpu", "small_products")
X = normal(2, 20, 96)


def weights(*shape, seed=0):
    return normal(*shape, seed=seed) / 10


def then_dense(y):
    return y @ weights(y.shape[-1], 72, seed=5)


def rms_norm(x):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weights(x.shape[-1])


def gated(x):
    x = then_dense(x)
    y = rms_norm(x)
    return x + then_dense(jax.nn.silu(y @ weights(72, 80)) * (y @ weights(72, 80, seed=1)))


def rotated(x):
    y = (x @ weights(96, 64)).reshape(2, 20, 2, 32)
    first, second = jnp.split(y, 2, -1)
    y = y * normal(20, 1, 32) + jnp.concatenate([-second, first], -1) * normal(20, 1, 32, seed=1)
    return jax.nn.dot_product_attention(y, y, y, is_causal=True)


CASES = {
    "bias and activation": (
        lambda x: then_dense(jax.nn.gelu(x @ weights(96, 80) + weights(80))),
        "reorder conv+bias+gelu conv reorder",
    ),
    "weights first": (
        jax.vmap(jax.vmap(lambda x: weights(72, 80) @ jax.nn.relu(weights(80, 96) @ x))),
        "reorder conv+relu conv reorder",
    ),
    "heads out and in": (
        lambda x: jnp.einsum(
            "bhtd,dhc->btc", jnp.einsum("btc,hcd->bhtd", x, weights(4, 96, 20)), weights(20, 4, 72)
        ),
        "reorder conv conv reorder",
    ),
    "a matrix": (
        lambda x: then_dense(x.reshape(40, 96) @ weights(80, 96).T),
        "reshape conv conv reshape",
    ),
    "short sequences": (
        lambda x: then_dense(x.reshape(20, 2, 96) @ weights(96, 80)),
        "reshape conv conv reshape",
    ),
    "a gate and a norm": (
        gated,
        "reorder conv layer_norm+scale conv+silu conv+multiply conv+residual reorder",
    ),
    "a few rows": (lambda x: x[:, 0] @ weights(96, 200), "conv"),
    "mixing tokens": (
        lambda x: then_dense(jnp.einsum("btc,tu->buc", jnp.tile(x, (1, 4, 1)), weights(80, 64))),
        None,
    ),
    "rotary positions": (rotated, None),
    "after a convolution": (
        lambda x: gated(conv(x.reshape(2, 4, 5, 96), 96).reshape(2, 20, 96)),
        "reshape conv conv layer_norm+scale conv+silu conv+multiply conv+residual reshape",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_products_become_stages(name):
    function, expected = CASES[name]
    assert not expected or sorted(steps(function, X)) == sorted(expected.split())
    assert_unchanged(function, X)


def test_weights_that_are_arguments_get_their_gradients():
    def function(x, first, second):
        return jnp.einsum("bthd,hdc->btc", jax.nn.gelu(jnp.tensordot(x, first, 1)), second)

    assert_unchanged(function, X, weights(96, 4, 20), weights(4, 20, 72))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x @ w,
        lambda x, w: jnp.sort(x @ w) @ w,
        lambda x, w: jax.nn.relu(x[:, 0] @ w) @ w,
        lambda x, w: jax.nn.relu(x[..., :8] @ w[:8, :8]) @ w[:8],
        lambda x, w: x @ x.mT,
    ],
    ids=["alone", "far apart", "few rows", "narrow", "batched"],
)
def test_what_xla_does_as_fast_stays(function):
    assert not custom_calls(jb.optimize(function), X, weights(96, 96))


@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("stored", [jnp.int8, jnp.uint8, jnp.int4])
def test_weights_of_few_bits_stay_narrow(stored, dtype, rows, isa):
    limits, generator = jnp.iinfo(stored), np.random.default_rng(0)
    kernel = generator.integers(limits.min, limits.max + 1, (600, 40)).astype(stored)
    x = generator.integers(-3, 4, (1, rows, 600)).astype(dtype)

    def function(x, kernel):
        return lax.dot_general(x, kernel, (((2,), (0,)), ((), ())), preferred_element_type=dtype)

    exact = (x.astype("f8") @ kernel.astype("f8")).astype(dtype)
    closed = jb.optimize(lambda x: function(x, kernel))
    assert "tensor<3x1x600x16x" + ("ui8" if stored == jnp.uint8 else "i8") in lowered_for(
        "cpu", closed, x
    )
    np.testing.assert_array_equal(jax.jit(closed)(x), exact)
    converted = jb.optimize(lambda x, kernel: x @ kernel.astype(dtype))
    assert custom_calls(converted, x, kernel).count("conv") == 1
    np.testing.assert_array_equal(jax.jit(converted)(x, kernel), exact)
    if dtype == jnp.float32:
        assert_close(
            with_gradients(closed)(x), with_gradients(lambda x: x @ kernel.astype(dtype))(x), 1e-5
        )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("result", [None, jnp.float32])
def test_a_few_rows_read_narrow_weights(dtype, result, isa):
    x, kernel = np.round(normal(3, 600)).astype(dtype), np.round(normal(600, 40)).astype(dtype)
    function = jb.optimize(lambda x: jnp.dot(x, kernel, preferred_element_type=result))
    assert "x16xf32>, tensor<3x1x600x16xf32>" not in lowered_for("cpu", function, x)
    assert custom_calls(function, x) == ["conv"]
    np.testing.assert_array_equal(
        jax.jit(function)(x), (x.astype("f8") @ kernel.astype("f8")).astype(result or dtype)
    )


def test_weights_with_their_outputs_first_are_read_where_they_lie():
    def function(x, first, second):
        return jax.vmap(jax.vmap(lambda x: x + second @ jax.nn.silu(x @ first.T + 1)))(x)

    arguments = X, weights(80, 96), weights(96, 80)
    fast = with_gradients(jb.optimize(function))
    assert custom_calls(jb.optimize(function), *arguments).count("conv_input_grad") == 2
    assert_close(fast(*arguments), with_gradients(function)(*arguments), 2e-5)


def test_few_outputs_of_int8_weights():
    function, kernel = jb.optimize(lambda x, w: x @ w.astype("f4")), np.ones((96, 2), "i1")
    assert custom_calls(function, X[0], kernel) == ["conv"]
    assert_close(jax.jit(function)(X[0], kernel), X[0] @ kernel.astype("f4"))


def test_logits_are_not_stored_twice():
    def function(x, hidden, table):
        return jax.nn.relu(jax.nn.relu(x @ hidden) @ hidden) @ table.T

    arrays = [jax.ShapeDtypeStruct(s, "float32") for s in [(4, 256, 128), (128, 128), (9000, 128)]]
    assert "conv" in custom_calls(jb.optimize(function), *arrays)
    compiled = jax.jit(jb.optimize(function)).lower(*arrays).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 << 20


@pytest.mark.parametrize(("stored", "used"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_an_embedding_converts_only_its_rows_and_sums_its_gradient_in_f32(stored, used):
    def function(table):
        eye = np.eye(64, dtype=used)
        return (table.astype(used)[np.zeros((2, 200), int)] @ eye @ eye).astype("f4").sum()

    table = jnp.ones((20000, 64), stored)
    assert jax.jit(jax.grad(jb.optimize(function)))(table)[0, 0] == 400
    is_whole = "tensor<20000x64xbf16>" in lowered_for("cpu", jb.optimize(function), table)
    assert is_whole == (stored == "bfloat16")


def test_a_batch_that_is_sharded_along_a_later_axis_keeps_its_sharding():
    def function(x):
        return then_dense(x.swapaxes(0, 1) @ weights(96, 80)).swapaxes(0, 1)

    mesh = jax.make_mesh(
        (2,), ("batch",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2]
    )
    with jax.set_mesh(mesh):
        y = jax.jit(jb.optimize(function))(jax.device_put(X, jax.P("batch")))
    assert y.sharding.spec[0] == "batch"
    assert_close(y, function(X))


def small(gives, stem, tokens):
    return networks.build(lambda: transformers.Transformer(stem(), tokens, 64, 2, 1, gives))


@pytest.mark.parametrize(
    "sharding", [None, jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit]
)
def test_a_vision_transformer_trains_blocked_and_sharded(sharding):
    model = small("classes", lambda: nnx.Conv(3, 64, (4, 4), 4, rngs=nnx.Rngs(0)), 17)
    graph, state = nnx.split(model)
    images = normal(4, 16, 16, 3)

    def run(state, images):

        net = nnx.merge(graph, state)
        x = net.stem(images).reshape(4, 16, 64)
        return x + net.blocks[0].attend(net.norm(x), is_causal=True), net.blocks[0].expand(x)

    expected = jax.jit(jax.value_and_grad(lambda *xs: sum((y**2).sum() for y in run(*xs))))(
        state, images
    )
    fast = jax.jit(jax.value_and_grad(lambda *xs: sum((y**2).sum() for y in jb.optimize(run)(*xs))))
    if sharding is None:
        found = [step.split("+")[0] for step in steps(lambda x: model(x), images)]
        assert found.count("conv") == 8 and found.count("layer_norm") == 3 and "attention" in found
        assert_close(fast(state, images), expected, 1e-4)
        return
    mesh = jax.make_mesh((4,), ("batch",), (sharding,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        state, images = jax.device_put(state, jax.P()), jax.device_put(images, jax.P("batch"))
        text = fast.lower(state, images).compile().as_text()
        assert "all-gather" not in text
        # An automatic mesh may shard the heads or the weights.
        is_explicit = sharding == jax.sharding.AxisType.Explicit
        assert ("attention_grad" in custom_calls(fast, state, images)) == is_explicit
        assert_close(fast(state, images), expected, 1e-4)
