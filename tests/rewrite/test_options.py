"""The options of lax's operations and JAX's settings mean the same under `optimize`."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from nn_support import assert_close
from rewrite_support import assert_unchanged, conv, normal, steps

import jax_blocked as jb
from jax_blocked._rewrite.passes import pipeline
from jax_blocked._xla.jaxprs import equations

X, MATRIX = normal(4, 4, 4, 20), normal(20, 24)


def all_equations(function, *arguments):
    jaxpr = jax.make_jaxpr(function)(*arguments)
    return [each for equation in jaxpr.eqns for each in equations(equation)]


@pytest.mark.parametrize(("given", "asked"), [(P(), P("x")), (P("x"), P()), (P("x"), P("y"))])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, spec: conv(x, out_sharding=spec),
        lambda x, spec: conv(conv(x), out_sharding=spec),
        lambda x, spec: jnp.dot(conv(x), MATRIX, out_sharding=spec),
        lambda x, spec: jnp.dot(conv(x).mean((1, 2)), MATRIX, out_sharding=spec),
        lambda x, spec: lax.reshape(conv(x), (4, 16, 20), out_sharding=spec),
        lambda x, spec: lax.broadcast_in_dim(conv(x)[:, :1], X.shape, range(4), out_sharding=spec),
    ],
)
def test_out_sharding_is_kept(function, given, asked):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        x, plain = jax.device_put(X, given), lambda x: function(x, asked)
        assert "conv" in steps(plain, x)
        assert jax.jit(jb.optimize(plain)).trace(x).jaxpr.out_avals[0].sharding.spec[0] == (
            asked[0] if asked else None
        )
        if given == P("x") and asked == P("y"):
            assert_close(jax.jit(jb.optimize(plain))(x), jax.jit(plain)(x))


@pytest.mark.parametrize("before", [lambda y: y, lambda y: y.mean((1, 2))])
@pytest.mark.usefixtures("small_products")
def test_the_precision_of_a_dense_layer_is_kept(before):
    def function(x, precision="highest"):
        return jnp.dot(before(conv(x)), MATRIX, precision=precision)

    calls = (e.params.get("stages", ()) for e in all_equations(jb.optimize(function), X))
    ops = [stage.op for stages in calls for stage in stages]
    assert ops[-1].precision == (lax.Precision.HIGHEST,) * 2
    assert steps(function, X).count("conv") == 2
    assert steps(lambda x: function(x, "BF16_BF16_F32"), X).count("conv") == 1


@pytest.mark.parametrize("dtype", [None, jnp.float32])
def test_strict_promotion(dtype):
    def function(x):
        return jax.nn.relu(conv(x, preferred_element_type=dtype))

    x = X.astype(jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert "conv+relu" in steps(function, x)
        assert_close(jax.jit(jb.optimize(function))(x), function(x), 2e-2)


def test_a_gather_without_indices():
    def function(x):
        numbers = lax.GatherDimensionNumbers((1, 2, 3, 4), (), ())
        return lax.gather(conv(x), jnp.zeros((3, 0), int), numbers, x.shape)

    assert "conv" in steps(function, X)
    assert_close(jax.jit(jb.optimize(function))(X), function(X))


def nested(depth):
    if depth == 0:
        return conv
    inner = nested(depth - 1)
    return lambda x: lax.scan(lambda c, _: (conv(inner(jnp.cumsum(c, 1))), None), x, None, 2)[0]


def test_each_nested_loop_is_interpreted_twice_at_most(monkeypatch):
    graphs, graph = [], pipeline.graph_of
    monkeypatch.setattr(pipeline, "graph_of", lambda *args: graphs.append(1) or graph(*args))
    assert steps(nested(9), X).count("conv") == 10
    assert len(graphs) <= 2 * 9 + 1
    assert_unchanged(nested(2), X)
