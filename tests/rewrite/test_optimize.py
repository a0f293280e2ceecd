"""What `optimize` and `apply` promise of any function, under every transformation."""

import dataclasses
import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec as P
from nn_support import assert_close, dirty_image
from rewrite_support import (
    assert_rewritten,
    assert_unchanged,
    conv,
    normal,
    rows,
    run_rewritten,
    steps,
)
from support import ROOT, run_python

import jax_blocked as jb
from jax_blocked._rewrite.passes import pipeline

pytestmark = pytest.mark.usefixtures("on_cpu")

X, VECTOR = normal(4, 6, 6, 3), normal(20)


def network(x, v):
    y = jax.nn.relu(conv(x) * v)
    return jax.nn.silu(conv(y) + y).mean((1, 2))


def stablehlo(function, *arguments, platform="cpu"):
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
    return re.findall(r"stablehlo\.\w+", text)


def compiled(function, *arguments):
    """The instructions, without their names and origins."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    return sorted(re.findall(r"= (\S+ [a-z-]+)\(", text))


def test_it_is_a_decorator_that_takes_any_arguments():
    @dataclasses.dataclass
    class Unhashable:
        stride: int

    @jb.optimize
    def layer(images, options, *, mode="relu", flag=0):
        """Its text."""
        y = conv(images["x"], stride=options.stride)
        return {"y": getattr(jax.nn, mode)(y), "rest": (mode, flag, None)}

    assert (layer.__name__, layer.__doc__) == ("layer", "Its text.")
    assert list(inspect.signature(layer).parameters) == ["images", "options", "mode", "flag"]
    assert_rewritten(lambda x: layer({"x": x}, Unhashable(2))["y"], X)
    for options in {}, {"mode": "silu"}, {"flag": False}, {"flag": -0.0}, {"flag": 0.0}:
        arguments = {"x": X}, Unhashable(2)
        actual, expected = (f(*arguments, **options) for f in (layer, layer.__wrapped__))
        assert repr(actual["rest"]) == repr(expected["rest"])
        assert_close(actual["y"], expected["y"])


def test_what_is_no_function_is_refused():
    with pytest.raises(TypeError, match=r"optimize: expected a function .* got dict"):
        jb.optimize({})
    with pytest.raises(TypeError, match=r"apply: expected a function .* got BlockedArray"):
        jb.apply(jb.to_blocked(X, jb.nn.LAYOUT), jnp.sin)


@pytest.mark.parametrize(
    "dtype", [jnp.bfloat16, jnp.float16, jnp.float64, jnp.int32, jnp.complex64]
)
def test_dtypes_and_weak_types(dtype):
    def function(x):
        y = conv(conv(x) * 2 + 1)
        return (
            y,
            jnp.where(y.real > 0, 1.0, 2.0),
            y.astype(jnp.complex64).real.astype(int),
            y.mean(),
        )

    with jax.enable_x64(dtype == jnp.float64):
        x = jnp.asarray(X * 2, dtype)
        actual, expected = jb.optimize(function)(x), function(x)
        if x.dtype.itemsize == 2:
            assert_rewritten(jb.optimize(function), x)
        else:
            reasons = [row["reason"] for row in rows(jb.optimize(function), x)]
            assert reasons == [f"no kernel takes {x.dtype}"] * 2
        assert list(map(jax.typeof, actual)) == list(map(jax.typeof, expected))
        assert_close(actual[0].real, expected[0].real, 2e-2 if x.dtype.itemsize == 2 else 1e-5)


def test_strict_promotion_and_empty_arrays():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_unchanged(network, X, VECTOR[None, None, None])
    assert jb.optimize(network)(X[:0], VECTOR).shape == (0, 20)


def test_a_program_of_small_products_is_untouched():
    def attention(x, w):
        heads = jax.nn.standardize(x @ w).reshape(4, 6, 10, 2).swapaxes(2, 3).reshape(4, 6, 4, 5)
        return jax.nn.gelu(
            jax.nn.dot_product_attention(heads, heads, heads).reshape(4, 6, 20) @ w.T
        )

    arguments = normal(4, 6, 20), normal(20, 20)
    assert compiled(jb.optimize(attention), *arguments) == compiled(attention, *arguments)


def test_tokens_stay_blocked_and_colours_are_left_to_xla():
    def vit(x, weights):
        y = conv(x, stride=3).reshape(4, -1, 20) + VECTOR
        for _ in range(2):
            y += jax.nn.gelu(jax.nn.standardize(y) @ weights)
        return y

    assert steps(vit, X, normal(20, 20)) == [
        "conv+bias",
        *["layer_norm", "conv+gelu+residual"] * 2,
        "reshape",
    ]
    assert_unchanged(vit, X, normal(20, 20))
    assert [row["kind"] for row in rows(jb.optimize(lambda x: conv(x, 3, taps=1)), X)] == ["dense"]


def test_elsewhere_it_is_the_functions_own_program():
    for platform in "cuda", "tpu":
        ours, plain = (
            stablehlo(f, X, VECTOR, platform=platform) for f in (jb.optimize(network), network)
        )
        choice = {"stablehlo.case", "stablehlo.constant", "stablehlo.return", "stablehlo.clamp"}
        assert [op for op in ours if op not in choice] == [op for op in plain if op not in choice]
    fast = jb.optimize(network)
    assert "stablehlo.convolution" not in stablehlo(fast, X, VECTOR)
    with jb.portable():
        assert stablehlo(fast, X, VECTOR) == stablehlo(network, X, VECTOR)


def test_effects_keep_their_order_and_refs_their_updates():
    log = []

    def function(x, total):
        y = conv(x)
        for step in range(3):
            jax.debug.callback(lambda y, step=step: log.append((step, y)), y, ordered=True)
            total[...] += y[0, 0, 0]
            y = conv(y)
        return y * total[...]

    found = []
    for f in jb.optimize(function), function:
        total = jax.new_ref(jnp.zeros(20))
        y = (jax.jit(f) if f is function else functools.partial(run_rewritten, f))(X, total)
        jax.effects_barrier()
        found.append((y, total[...], [y for _, y in log[-3:]]))
    assert [step for step, _ in log] == [0, 1, 2] * 2
    assert_close(*found)


TRANSFORMATIONS = {
    "vmap of images": lambda f: lambda x, v: jax.vmap(f, (1, None))(jnp.stack([x, -x], 1), v),
    "vmap of weights": lambda f: lambda x, v: jax.vmap(f, (None, 0))(x, jnp.stack([v, -v])),
    "per-example gradients": lambda f: jax.vmap(
        jax.grad(lambda x, v: f(x[None], v).sum(), 1), (0, None)
    ),
    "jvp": lambda f: lambda x, v: jax.jvp(f, (x, v), (x + 1, v + 1)),
    "second order": lambda f: jax.grad(
        lambda x, v: (jax.grad(lambda x: f(x, v).sum())(x) ** 2).sum(), 1
    ),
    "remat": lambda f: jax.value_and_grad(lambda x, v: jax.checkpoint(f)(x, v).sum(), (0, 1)),
    "scan": lambda f: lambda x, v: lax.scan(lambda v, x: (f(x[None], v)[0], v), v, x),
    "optimize": jb.optimize,
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_inside_and_around(name):
    transform = TRANSFORMATIONS[name]
    expected = jax.jit(transform(network))(X, VECTOR)
    inside, around = jax.jit(transform(jb.optimize(network))), jb.optimize(transform(network))
    assert "stablehlo.convolution" not in stablehlo(inside, X, VECTOR)
    for function in inside, around:
        assert_close(run_rewritten(function, X, VECTOR), expected, 1e-4)


def test_a_linear_function_has_a_transpose():
    def linear(x):
        return conv(conv(x) * VECTOR, stride=2).sum(1)

    dy = normal(4, 3, 20)
    ours, plain = (jax.linear_transpose(f, X) for f in (jb.optimize(linear), linear))
    assert "stablehlo.convolution" not in stablehlo(ours, dy)
    assert_close(ours(dy), plain(dy))


def test_explain_says_to_swap_a_gradient_inside():
    def loss(kernel, x):
        return (lax.conv(x, kernel, (1, 1), "SAME") ** 2).sum()

    arguments = normal(20, 6, 3, 3), X
    assert "grad(optimize(f))" in str(jb.explain(jb.optimize(jax.grad(loss)), *arguments))
    assert "grad(optimize(f))" not in str(jb.explain(jax.grad(jb.optimize(loss)), *arguments))


@pytest.mark.parametrize("inside", [True, False])
def test_shard_map(inside):
    def loss(x, v):
        return lax.pmean(network(x, v).sum(), "data")

    mesh = jax.sharding.Mesh(jax.devices("cpu"), "data")
    sharded = functools.partial(jax.shard_map, mesh=mesh, in_specs=(P("data"), P()), out_specs=P())
    function = sharded(jb.optimize(loss)) if inside else jb.optimize(sharded(loss))
    assert "stablehlo.convolution" not in stablehlo(function, X, VECTOR)
    assert_close(
        *(jax.jit(jax.value_and_grad(f, (0, 1)))(X, VECTOR) for f in (function, sharded(loss)))
    )


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("spec", [P("data"), P(None, "data")], ids=["batch", "height"])
def test_sharded_images_are_never_gathered(kind, spec):
    def function(x, v):
        x = lax.with_sharding_constraint(x, spec) if kind == "Auto" else x
        return jnp.tanh(conv(jax.nn.relu(conv(x, taps=1) * v), taps=1))

    mesh = jax.make_mesh(
        (2,), ("data",), (getattr(jax.sharding.AxisType, kind),), devices=jax.devices("cpu")[:2]
    )
    with jax.set_mesh(mesh):
        x = jax.device_put(X, spec)
        if kind == "Explicit" and spec[0] is None:  # lax.conv refuses it, unless told the result's.
            function = jax.sharding.auto_axes(function, out_sharding=spec)
        text = jax.jit(jb.optimize(function)).lower(x, VECTOR).compile().as_text()
        assert "all-gather" not in text and ('custom_call_target="jax_blocked_' in text) == (
            spec[0] is not None
        )
        assert_close(jb.optimize(function)(x, VECTOR), function(x, VECTOR))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_only_the_weights_are_on_a_mesh(kind):
    def function(x, kernel):
        return lax.conv(jax.nn.relu(lax.conv(x, kernel, (1, 1), "SAME")), kernel, (1, 1), "SAME")

    mesh = jax.make_mesh(
        (2,), ("data",), (getattr(jax.sharding.AxisType, kind),), devices=jax.devices("cpu")[:2]
    )
    x, kernel = normal(2, 20, 6, 6), normal(20, 20, 3, 3)
    replicated = jax.device_put(kernel, jax.NamedSharding(mesh, P()))
    assert "stablehlo.convolution" not in stablehlo(jb.optimize(function), x, replicated)
    assert_close(jax.jit(jb.optimize(function))(x, replicated), function(x, kernel))


def test_export_with_a_symbolic_batch_for_several_platforms():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 6, 6, 3"), np.float32)
    export = jax.export.export(
        jax.jit(jb.optimize(network)), platforms=["cpu", "cuda"], disabled_checks=jb.export_checks()
    )
    exported = jax.export.deserialize(export(spec, VECTOR).serialize())
    assert_close(run_rewritten(exported.call, X[:3], VECTOR), network(X[:3], VECTOR))


def test_symbolic_image_sizes():
    def function(x):
        return conv(conv(x, stride=2).repeat(2, 1))

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, 6, w, 3"), np.float32)
    exported = jax.export.export(
        jax.jit(jb.optimize(function)), disabled_checks=jb.export_checks()
    )(spec)
    assert_close(run_rewritten(exported.call, X[:1]), function(X[:1]))


def test_debugging_tools_raise_no_false_alarm():
    def function(x):
        y = jax.image.resize(conv(x), (4, 3, 3, 20), "linear")
        return jnp.log(jax.nn.softmax(y) / jnp.sqrt(jnp.abs(y))).sum()

    assert_rewritten(jb.optimize(function), X)
    error, _ = checkify.checkify(jb.optimize(function), checkify.float_checks)(X)
    assert error.get() is None
    with jax.debug_nans(True):
        assert_close(jax.grad(jb.optimize(function))(X), jax.grad(function)(X), 1e-2)
    with jax.disable_jit():
        assert_close(jb.optimize(function)(X), function(X))


@pytest.mark.slow
def test_the_flags_for_new_primitives(monkeypatch):
    for flag in "CUSTOM_JVP3", "CUSTOM_VJP3", "REMAT3":
        monkeypatch.setenv(f"JAX_{flag}", "1")
    assert "conv+relu conv+hard_swish sums" in run_python(ROOT / "tests" / "programs" / "flags.py")


def test_nested_control_flow_is_interpreted_once(monkeypatch):
    def nested(depth, y):
        inner = functools.partial(nested, depth - 1)
        return lax.cond(y[0, 0, 0, 0] > 0, inner, lambda y: y * y, y) if depth else conv(y)

    jaxprs, graph = [], pipeline.graph_of
    monkeypatch.setattr(pipeline, "graph_of", lambda *args: jaxprs.append(1) or graph(*args))
    assert steps(lambda x: nested(6, conv(x)), X).count("conv") == 2
    assert len(jaxprs) == 13


@pytest.mark.parametrize("spelling", ["closure", "argument", "loop"])
def test_constant_weights_are_packed_while_tracing(spelling):
    def layer(kernel, x):
        kernel = jnp.flip(kernel - kernel.mean((1, 2, 3), keepdims=True), 2)
        return lax.conv(x, kernel, (1, 1), "SAME")

    def repeated(kernel, x):
        return lax.scan(lambda x, _: (layer(kernel, x), None), x, length=2)[0]

    kernel, x = jnp.asarray(normal(20, 20, 3, 3)), normal(1, 20, 4, 4)
    plain = functools.partial(repeated if spelling == "loop" else layer, kernel)
    fast = (
        functools.partial(jb.optimize(layer), kernel)
        if spelling == "argument"
        else jb.optimize(plain)
    )
    text = jax.jit(fast).lower(x).compile().as_text()
    assert "f32[2,3,3,20,16]" in text and "reverse(" not in text and "reduce(" not in text
    assert_close(jax.jit(fast)(x), plain(x))


def test_the_readmes_job_is_one_pass():
    def job(x):
        return jb.reshape(jb.shuffle(jb.to_blocked(x, "nChw16c"), 2, axis=1), (0, -1))

    x = normal(2, 116, 3, 3)
    assert steps(job, x) == ["shuffle"]
    expected = x.reshape(2, 2, 58, 9).swapaxes(1, 2).reshape(2, -1)
    np.testing.assert_array_equal(jb.optimize(job)(x).to_dense(), expected)


def test_moves_that_cancel_are_no_pass():
    def there_and_back(x):
        xb = jb.to_blocked(jb.to_blocked(x.transpose(0, 3, 1, 2), "nChw16c"), "nChw8c")
        return jb.transpose(jb.pad(xb, 1)[1:-1, 1:-1, 1:-1, 1:-1], (0, 2, 3, 1)).to_dense()

    assert steps(there_and_back, X) == []
    np.testing.assert_array_equal(jb.optimize(there_and_back)(X), X)


def test_explain_links_rows_and_gives_lines_and_reasons():
    def function(x):
        y = conv(x)
        return conv(jnp.cumsum(y, 1)) + y

    found = rows(jb.optimize(function), X)
    assert [(row["id"], row["operation"], row["input_ids"]) for row in found] == [
        (0, "conv", []),
        (1, "reorder", [0]),
        (2, "reorder", [1]),
        (3, "conv", [0, 2]),
        (4, "reorder", [3]),
    ]
    assert found[1]["source"] == f"{__file__}:{function.__code__.co_firstlineno + 2}"
    assert "cumsum" in found[1]["reason"] and found[0]["reason"] is None
    assert "conv" not in str(jb.explain(jb.optimize(function), X)).replace("convolution", "")


def test_explain_says_why_a_whole_program_stays():
    def sharded(x):
        return conv(lax.with_sharding_constraint(x, jax.NamedSharding(mesh, P(None, "data"))))

    def reasons(function):
        return [row["reason"] for row in rows(function, X)]

    mesh, fast = jax.sharding.Mesh(jax.devices("cpu")[:2], "data"), jax.jit(jb.optimize(conv))
    assert reasons(jb.optimize(sharded)) == ["the program shards an axis other than the batch"]
    with jb.portable():
        fast(X)
        assert reasons(fast) == ["the lowering is portable"]


def test_apply_keeps_the_first_layout_and_ignores_padding():
    x, norm = normal(2, 4, 4, 20), nnx.LayerNorm(20, rngs=nnx.Rngs(0))
    xb, other = dirty_image(x), jb.to_blocked(x, "nChw8c")
    assert_close(jb.apply(norm, xb), norm(x))
    assert [row["operation"] for row in rows(lambda xb: jb.apply(norm, xb), xb)] == ["layer_norm"]

    def function(pair, *, scale):
        return (
            jnp.exp(pair[0]) * pair[1] * scale,
            pair[0].sum(1),
            pair[1].max((1, 2), keepdims=True),
        )

    found = jb.apply(function, [xb, other], scale=2)
    assert [getattr(y, "layout", None) for y in found] == [xb.layout, None, xb.layout]
    assert_close(found, function([x, x], scale=2))
    assert_close(jax.grad(lambda xb: jb.apply(jnp.tanh, xb).sum())(xb), 1 - np.tanh(x) ** 2)
    assert isinstance(jb.apply(jnp.sin, x), jax.Array)


@pytest.mark.parametrize(
    "misuse",
    [
        jax.jit(jnp.asarray),
        lambda xb: xb > 0,
        lambda xb: xb.swapaxes(1, 2),
        lambda xb: xb[np.arange(2)],
        lambda xb: xb.map(jax.nn.softmax),
    ],
)
def test_errors_point_to_apply(misuse):
    with pytest.raises((TypeError, AttributeError), match=r"jax_blocked\.apply"):
        misuse(jb.to_blocked(X, jb.nn.LAYOUT))


@pytest.mark.parametrize(
    "name", ["attention", "softmax", "activation", "layer_norm", "move", "constant"]
)
def test_a_callers_primitive_may_have_any_name(name):
    triple = Primitive(name)
    triple.def_abstract_eval(lambda x: x)
    mlir.register_lowering(triple, mlir.lower_fun(lambda x: 3 * x, multiple_results=False))
    assert_close(run_rewritten(jb.optimize(lambda x: triple.bind(conv(x))), X), 3 * conv(X))


def test_a_scan_of_symbolic_length():
    def function(x):
        return lax.map(lambda y: conv(y[None])[0], conv(x))

    spec = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *X.shape[1:]), X.dtype)
    export = jax.export.export(jax.jit(jb.optimize(function)), disabled_checks=jb.export_checks())
    assert_close(run_rewritten(export(spec).call, X), function(X))
