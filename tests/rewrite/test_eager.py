"""Calls without `jit` see what has changed, compile once, and keep nothing alive."""

import contextlib
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback, jet
from nn_support import assert_close
from rewrite_support import assert_rewritten, conv, normal, run_rewritten

import jax_blocked as jb
from jax_blocked._rewrite.passes import constants

pytestmark = pytest.mark.usefixtures("on_cpu")

X = normal(1, 4, 4, 3)
NUMBERS = "NHWC", "HWIO", "NHWC"


class Model:
    """No pytree, so only its identity could tell it from another."""

    def __init__(self, outputs=20, convert=jnp.asarray):
        self.kernel, self.scale = convert(normal(3, 3, 3, outputs)), jnp.float32(2)
        self.activation, self.slope = jax.nn.relu, 0.5

    def __call__(self, x):
        y = lax.conv_general_dilated(x, self.kernel, (1, 1), "SAME", dimension_numbers=NUMBERS)
        return self.activation(y * self.scale) * self.slope


@contextlib.contextmanager
def compilations():
    def listen(event, *_, **__):
        found.extend([event] * event.endswith("backend_compile_duration"))

    found = []
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def with_rule(model, settings):
    @jax.custom_vjp
    def rounded(y):
        return jnp.round(y)

    rounded.defvjp(lambda y: (rounded(y), None), lambda _, dy: (dy * settings.slope,))
    return lambda x: rounded(model(x))


def with_tangent_rule(model, settings):
    floor = jax.custom_jvp(jnp.floor)
    floor.defjvps(lambda dy, *_: dy * settings.slope)
    return lambda x: floor(model(x))


def dropout(model):
    return lambda x: model(x) * jax.random.bernoulli(jax.random.key(0), 0.5, (4, 1, 1))


# Each makes a function of a model, with the given spelling of `optimize`.
SPELLINGS = {
    "closure": lambda wrap, model: wrap(lambda x: model(x)),
    "object": lambda wrap, model: wrap(model),
    "argument": lambda wrap, model, f=Model.__call__: lambda x: wrap(f)(model, x),
    "nested": lambda wrap, model: wrap(lambda x: wrap(model)(x) + 1),
    "inner jit": lambda wrap, model: wrap(lambda x: jax.jit(lambda x: model(x))(x)),
    "loop": lambda wrap, model: wrap(lambda x: lax.map(lambda x: model(x), x[None])),
    "remat": lambda wrap, model: wrap(
        lambda x: jax.checkpoint(lambda x: model(x), policy=jax.checkpoint_policies.dots_saveable)(
            x
        )
    ),
    "dropout": lambda wrap, model: wrap(dropout(model)),
    "resize": lambda wrap, model: wrap(
        lambda x: jax.image.resize(model(x), (1, 8, 8, model.kernel.shape[-1]), "linear")
    ),
    "custom_vjp": lambda wrap, model: wrap(with_rule(model, model)),
    "grad": lambda wrap, model: jax.grad(lambda x: wrap(model)(x).sum()),
    "grad of custom_vjp": lambda wrap, model: jax.grad(
        lambda x: wrap(with_rule(model, model))(x).sum()
    ),
    "vmap": lambda wrap, model: lambda x: jax.vmap(wrap(model))(x[None]),
    "callback": lambda wrap, model: wrap(
        lambda x: model(x) * jax.pure_callback(lambda: model.kernel[0, 0, 0, 0], model.scale)
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_new_weights_are_seen_without_compiling_and_then_freed(spelling, kernels):
    model = Model(21 + list(SPELLINGS).index(spelling))
    fast = SPELLINGS[spelling](jb.optimize, model)
    before, first = fast(X), weakref.ref(model.kernel)
    model.kernel, model.scale = -model.kernel, model.scale + 1
    with compilations() as found:
        after = fast(X)
    assert kernels and (not found or spelling == "callback") and not np.allclose(before, after)
    assert_close(after, SPELLINGS[spelling](lambda f: f, model)(X))
    if spelling != "callback":  # JAX keeps those.
        alive = first, weakref.ref(model), weakref.ref(model.kernel)
        del model, fast
        gc.collect()
        assert [each() for each in alive] == [None] * 3


def test_settings_and_numpy_arrays_that_change_in_place_are_seen():
    model = Model(convert=np.array)
    model.scale, xb = np.array(2, np.float32), jb.to_blocked(X, jb.nn.LAYOUT)
    fast = jb.optimize(model)
    for change in (
        lambda: None,
        lambda: model.kernel.__imul__(-1),
        lambda: model.scale.fill(3),
        lambda: setattr(model, "activation", jax.nn.relu6),
        lambda: setattr(model, "slope", 0.0),
        lambda: setattr(model, "slope", -0.0),
    ):
        change()
        for y in fast(X), jb.apply(model, xb).to_dense():
            assert_close(y, model(X))
            assert np.signbit(y).any() == np.signbit(model.slope)
    assert_rewritten(fast, X)


@pytest.mark.parametrize("rule", [with_rule, with_tangent_rule])
def test_a_derivative_rule_is_read_anew(rule):
    model, settings = Model(), Model()
    function = rule(model, settings)
    fast = jax.grad(lambda x: jb.optimize(function)(x).sum())
    assert_rewritten(fast, X)
    for slope in 1.0, 3.0:
        settings.slope = slope
        assert_close(fast(X), jax.grad(lambda x: function(x).sum())(X))


def test_a_jitted_model_and_its_packed_weights_are_freed(kernels):
    model, before = Model(2500), len(jax.live_arrays())
    model.small = Model()
    fast = jax.jit(jb.optimize(lambda x, model=model: (model(x), model.small(x))))
    assert_close(fast(X)[0], model(X))
    assert kernels
    alive = weakref.ref(model), weakref.ref(model.kernel), weakref.ref(model.small.kernel)
    del model, fast
    gc.collect()
    assert [each() for each in alive] == [None] * 3 and len(jax.live_arrays()) <= before - 2


@pytest.mark.parametrize("change", [lambda w: w, lambda w: jnp.flip(w - w.mean(), 0)])
def test_a_constant_is_packed_once_for_all_shapes(change, monkeypatch):
    packings, pack = [], constants.pack
    monkeypatch.setattr(constants, "pack", lambda *args: packings.append(1) or pack(*args))
    kernel = jnp.asarray(normal(3, 3, 3, 2500))

    def layer(x):
        return lax.conv_general_dilated(x, change(kernel), (1, 1), "SAME", None, None, NUMBERS)

    fast = jax.jit(jb.optimize(layer))
    for x in X, normal(2, 3, 5, 3):
        assert_close(fast(x), layer(x))
    assert len(packings) == 1
    kernel = -kernel
    assert_close(jax.jit(jb.optimize(layer))(X), layer(X))
    assert len(packings) == 2


def test_a_packed_constant_serves_any_devices_and_exports():
    model, x = Model(2500), normal(2, 4, 4, 3)
    fast, mesh = jb.optimize(model), jax.sharding.Mesh(jax.devices("cpu")[2:], "data")
    spec = jax.sharding.PartitionSpec("data")
    for function, operand in [
        (jax.shard_map(fast, mesh=mesh, in_specs=spec, out_specs=spec), x),
        (fast, jax.device_put(x, jax.NamedSharding(mesh, spec))),
        (fast, jax.device_put(x, jax.devices("cpu")[1])),
        (jax.export.export(jax.jit(fast), disabled_checks=jb.export_checks())(x).call, x),
    ]:
        assert_close(run_rewritten(function, operand), model(x))


def test_a_numpy_constant_is_packed_for_each_program():
    model = Model(convert=np.array)
    for _ in range(2):
        model.kernel *= -1
        assert_close(run_rewritten(jb.optimize(model), X), model(X))


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("effect", ["ref", "io_callback"])
def test_vmap_and_jacfwd_of_effects(effect, jit, kernels):
    scale, log = jax.new_ref(jnp.full(20, 2.0)), []

    def function(x):
        if effect == "ref":
            return (conv(x) * scale[...]).sum()
        io_callback(log.append, None, 1)
        return conv(x).sum()

    for transform in jax.jacfwd, lambda f: lambda x: jax.vmap(f)(jnp.stack([x, 2 * x])):
        assert_close(jit(transform(jb.optimize(function)))(X), transform(function)(X))
    jax.effects_barrier()
    assert kernels and len(log) == (4 if effect == "io_callback" else 0)


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_jet(jit):
    def function(x):
        return jnp.tanh(conv(x))

    def series(f):
        return lambda x: jet.jet(f, (x,), ((x + 1, x * x),))

    expected = series(function)(X)
    assert_rewritten(jb.optimize(function), X)
    assert_close(jit(series(jb.optimize(function)))(X), expected)
    assert_close(series(jit(jb.optimize(function)))(X), expected)


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_an_eager_pullback_keeps_one_programs_residuals(jit, kernels):
    def function(x, kernel):
        for _ in range(4):
            x = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, NUMBERS)
        return x

    arguments = normal(4, 16, 16, 16), normal(3, 3, 16, 16)
    ours, plain = (
        sum({id(x): x.nbytes for x in jax.tree.leaves(jax.vjp(f, *arguments)[1])}.values())
        for f in (jit(jb.optimize(function)), function)
    )
    assert kernels and ours < 1.3 * plain


def test_a_callback_in_a_derivative_rule():
    seen, kernel = [], normal(3, 3, 3, 16)

    def forward(x):
        io_callback(seen.append, None, x.sum())
        return x, None

    logged = jax.custom_vjp(lambda x: x)
    logged.defvjp(forward, lambda _, g: (g,))

    def function(x):
        y = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, NUMBERS)
        return jnp.tanh(logged(y)).sum()

    assert_close(jax.jit(jax.grad(jb.optimize(function)))(X), jax.grad(function)(X))
    jax.effects_barrier()
    assert len(seen) == 2


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_transfer_guard(jit, kernels):
    model, x = Model(2400), jnp.asarray(X)

    def function(x):
        y = lax.conv_general_dilated(x, -model.kernel, (1, 1), "SAME", None, None, NUMBERS)
        return jax.image.resize(y + model(x), (1, 200, 2, 2400), "linear")

    with jax.transfer_guard("disallow"):
        y = jit(jb.optimize(function))(x)
    assert kernels
    assert_close(y, function(x))


def test_an_eager_call_on_an_accelerator_is_the_functions_own_program(monkeypatch, kernels):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    model = Model(19)
    with jax.default_device(None):
        fast = jax.value_and_grad(lambda x: jb.optimize(model)(x).sum())
        expected = fast(X)
        assert not kernels
        assert_close(fast(jax.device_put(X, jax.devices("cpu")[0])), expected)
        assert kernels


@pytest.mark.parametrize(("kind", "steps"), [(jax.custom_jvp, 2), (jax.custom_vjp, 3)])
def test_a_loop_with_a_custom_derivative_compiles_once(kind, steps):
    def run(x):
        tanh = kind(lambda y: jnp.tanh(y))
        if kind is jax.custom_jvp:
            tanh.defjvps(lambda tangent, *_: tangent)
        else:
            tanh.defvjp(lambda y: (tanh(y), None), lambda _, dy: (dy,))
        return lax.scan(lambda y, _: (tanh(conv(y)), None), conv(x), None, steps)[0]

    expected = run(X)
    with compilations() as found:
        jb.optimize(run)(X)
        assert found
        found.clear()
        assert_close(jb.optimize(run)(X), expected)
        assert not found


def test_a_changed_rule_of_relu_is_seen():
    for slope in 1.0, 3.0:
        relu = jax.custom_jvp(jax.nn.relu.fun)
        relu.defjvps(lambda tangent, *_, slope=slope: slope * tangent)

        def loss(x, relu=relu):
            return relu(conv(x)).sum()

        assert_close(jax.grad(jb.optimize(loss))(X), jax.grad(loss)(X))
