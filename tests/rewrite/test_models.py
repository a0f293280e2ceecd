"""Whole models under `optimize`: other packages', the benchmark's and a training loop."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from nn_support import assert_close
from rewrite_support import normal, run_rewritten, steps

import jax_blocked as jb
from benchmarks.models import foreign
from benchmarks.models.networks import NETWORKS
from examples import shufflenet

pytestmark = pytest.mark.usefixtures("on_cpu")

SMALL = {
    "Keras": lambda: foreign.keras_model("MobileNetV3Small", 32, classes=10),
    "Haiku": lambda: foreign.haiku_model(32, strides=(1, 2), channels=(24, 40), num_classes=10),
    "Equinox": lambda: foreign.equinox_model(12, (8, 20)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_other_packages_models(name):
    model = SMALL[name]()
    arguments = model.weights, normal(2, *model.example) * (100 if name == "Keras" else 1)
    assert "reorder" not in steps(model.apply, *arguments)[1:]
    actual = run_rewritten(jb.optimize(model.apply), *arguments)
    expected = jax.jit(model.apply)(*arguments)
    assert np.abs(expected[0] - expected[1]).max() > 1e-4 * np.abs(expected).max()
    assert_close(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_no_reorder_between_stem_and_head(name):
    network = NETWORKS[name]
    model = nnx.eval_shape(network.define)
    model.eval()
    shape = 1 if network.kind == "transformer" else 2, *network.example
    x = jax.ShapeDtypeStruct(shape, np.int32 if network.words else np.float32)
    found = steps(lambda model, x: model(x), model, x)
    if network.kind == "transformer":
        assert found.count("attention") == len(model.blocks)
        found = found[found.index("attention") + 1 : -found[::-1].index("attention") - 1]
    else:
        assert any(step.startswith("conv") for step in found) == (network.kind == "convolutional")
    assert not {"reorder", "reshape"} & set(found[1:-1])


class Net(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Conv(3, 20, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(20, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.second = nnx.Conv(20, 4, (3, 3), rngs=rngs)

    def __call__(self, x):
        dropped = self.dropout(nnx.silu(self.norm(self.first(x))))
        return self.second(dropped).mean((1, 2)), dropped == 0


def loss_of(model, x):
    y, mask = model(x)
    return ((y - 1) ** 2).mean(), mask


def test_training_follows_stock_flax(kernels):
    def train(loss_of):
        @nnx.jit
        def step(model, optimizer, x):
            (loss, mask), gradients = nnx.value_and_grad(loss_of, has_aux=True)(model, x)
            optimizer.update(model, gradients)
            return loss, mask, model.norm.mean[...], model.norm.var[...]

        model = Net(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        return [step(model, optimizer, normal(4, 6, 6, 3, seed=seed)) for seed in range(4)]

    actual, expected = train(jb.optimize(loss_of)), train(loss_of)
    assert kernels
    assert expected[-1][0] < expected[0][0] / 2 and (expected[0][1] != expected[1][1]).any()
    assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize(
    ("width", "spelling"), [*enumerate(["module", "method", "argument", "apply"], 3)]
)
def test_eager_calls_see_and_make_updates(width, spelling, kernels):
    # With one shape, a spelling could find another's program compiled.
    model, stock, x = Net(nnx.Rngs(0)), Net(nnx.Rngs(0)), normal(2, 6, width, 3)
    function = {
        "module": jb.optimize(model),
        "method": jb.optimize(model.__call__),
        "argument": lambda x, fast=jb.optimize(Net.__call__): fast(model, x),  # noqa: B008
        "apply": lambda x: jb.apply(model, x),
    }[spelling]
    for change in None, None, lambda net: net.second.bias.set_value(jnp.ones(4)), Net.eval:
        for net in (model, stock) if change else ():
            change(net)
        assert_close(function(x), stock(x))
        assert_close(model.norm.var[...], stock.norm.var[...])
    assert kernels


@pytest.mark.slow
@pytest.mark.any_jax
def test_the_example_learns_agrees_with_flax_and_stays_blocked(capsys):
    shufflenet.main(["--steps", "40", "--units", "2"])
    output = capsys.readouterr().out
    first, last = map(float, re.search(r"loss: (\S+) at the first step, (\S+)", output).groups())
    assert last < first / 2
    assert float(re.search(r"Flax's loss: (\S+)", output)[1]) < 1e-4
    assert float(re.search(r"Flax's gradient: (\S+)", output)[1]) < 1e-3
    assert "shuffle_parts" in output and "reorder" not in output


class Counter(nnx.Module):
    def __init__(self):
        self.calls, self.a, self.b = 0, nnx.Param(jnp.ones(2)), nnx.Param(jnp.zeros(2))

    def scaled(self, x, factor):
        return x * factor * self.a.astype(int)


def test_changes_to_a_modules_structure_are_kept():
    @jb.optimize
    def change(module):
        module.calls += 1
        module.b, module.extra = module.a, Counter()
        module.a[...] *= 2
        return module

    module = Counter()
    kept = module.a
    for _ in range(2):
        assert change(module) is module
    assert (module.calls, module.extra.calls) == (2, 0) and module.b is module.a is kept
    np.testing.assert_array_equal(kept[...], [4, 4])


def test_static_arguments_beside_a_module_are_told_apart():
    module, x, fast = Counter(), jnp.ones(2, int), jb.optimize(Counter.scaled)
    assert [fast(module, x, factor).dtype.kind for factor in (2, 2.0)] == ["i", "f"]
    partial = jb.optimize(functools.partial(module.scaled, factor=3))
    before = partial(x)
    module.a[...] += 1
    np.testing.assert_array_equal([before, partial(x)], [[3, 3], [6, 6]])
