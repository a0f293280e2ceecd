import pickle

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx, serialization
from oracle import assert_same_bits, counting
from support import assert_stores

import jax_blocked as jb
import jax_blocked.linen
import jax_blocked.nnx

X = counting(2, 3, 4, 6) / 100
EXPECTED = oracle.shuffle(X, 2, -1).reshape(2, -1)


def layout_layers(layers):
    return [
        layers.ToBlocked("nChw4c"),
        layers.ChannelShuffle(2),
        layers.Reshape([0, -1, 6]),
        layers.Flatten(),
        layers.ToDense(),
    ]


def nnx_model():
    return nnx.Sequential(*layout_layers(jb.nnx), nnx.Linear(72, 5, rngs=nnx.Rngs(0)))


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(5)(linen.Sequential(layout_layers(jb.linen))(x))


def call(layer, x):
    return layer.apply({}, x) if isinstance(layer, linen.Module) else layer(x)


@pytest.mark.parametrize("layers", [jb.nnx, jb.linen])
def test_layers_are_channels_last(layers):
    for name in ("nChw4c", " NCHW4c", "CHW4", "b_fs_yx_fsv4", jb.Layout("nChw4c", axes="nhwc")):
        blocked = call(layers.ToBlocked(name), X)
        assert_same_bits(blocked.data, oracle.store(X.transpose(0, 3, 1, 2), "aBcd4b"))
    assert layers.ToBlocked("nCdhw8c").layout == jb.Layout("nCdhw8c", axes="ndhwc")
    assert layers.ToBlocked("aBcd4b").layout == layers.ToBlocked(jb.Layout("nChw4c")).layout
    assert_stores(call(layers.ChannelShuffle(2, axis=2), blocked), oracle.shuffle(X, 2, 2))
    for x in (X, blocked):
        flat = call(layers.Flatten(), x)
        assert isinstance(flat, jax.Array)
        assert_same_bits(flat, X.reshape(2, -1))


@pytest.mark.parametrize("layers", [jb.nnx, jb.linen])
def test_errors(layers):
    with pytest.raises(jb.LayoutError, match="unknown"):
        layers.ToBlocked("blocked")
    with pytest.raises(jb.ShapeError, match="positive"):
        layers.ChannelShuffle(0)
    with pytest.raises(TypeError, match="integer"):
        layers.Reshape((0, 1.5))
    with pytest.raises(jb.ShapeError, match="run-time sizes"):
        call(layers.Flatten(), jb.with_sizes(X, {1: 2}))


@pytest.mark.parametrize(
    "transform",
    [
        nnx.jit,
        nnx.remat,
        lambda f: lambda m, x: nnx.vmap(f, in_axes=(None, 0))(m, x[:, None])[:, 0],
        lambda f: lambda m, x: nnx.scan(f, in_axes=(None, 0), out_axes=0)(m, x[:, None])[:, 0],
    ],
    ids=["jit", "remat", "vmap", "scan"],
)
def test_nnx_transformations(transform):
    model, apply = nnx_model(), transform(lambda model, x: model(x))
    np.testing.assert_allclose(apply(model, X), model.layers[-1](EXPECTED), 1e-5, 1e-5)
    gradient = nnx.grad(lambda model: apply(model, X).sum())(model)["layers"][5]["kernel"]
    np.testing.assert_allclose(gradient[...][:, 0], EXPECTED.sum(0), 1e-5)


def test_blocked_arrays_cross_nnx_transformations():
    layer, xb = jb.nnx.ChannelShuffle(2), jb.nnx.ToBlocked("nChw4c")(X)

    def apply(layer, xb):
        return layer(xb)

    for transformed in (
        nnx.jit(apply),
        nnx.remat(apply),
        nnx.vmap(apply, in_axes=(None, 0)),
        nnx.scan(apply, in_axes=(None, 0), out_axes=0),
    ):
        assert_stores(transformed(layer, xb), oracle.shuffle(X, 2, -1))
    with pytest.raises(jb.LayoutError, match="in_axes=3"):
        nnx.vmap(apply, in_axes=(None, 3))(layer, xb)


def test_linen_transformations():
    variables = LinenModel().init(jax.random.key(0), X)
    expected = EXPECTED @ variables["params"]["Dense_0"]["kernel"]
    mapped = linen.vmap(LinenModel, variable_axes={"params": None}, split_rngs={"params": False})
    for model, x in [(linen.jit(LinenModel), X), (linen.remat(LinenModel), X), (mapped, X[None])]:
        np.testing.assert_allclose(model().apply(variables, x).reshape(2, 5), expected, 1e-5, 1e-5)
        gradient = jax.grad(lambda v, model=model, x=x: model().apply(v, x).sum())(variables)
        kernel = gradient["params"]["Dense_0"]["kernel"]
        np.testing.assert_allclose(kernel[:, 0], EXPECTED.sum(0), 1e-5)


def test_blocked_arrays_cross_linen_scan_and_vmap():
    class Step(linen.Module):
        @linen.compact
        def __call__(self, carry, xb):
            return carry, jb.linen.ChannelShuffle(2)(xb)

    xb = jb.linen.ToBlocked("nChw4c").apply({}, X)
    for lifted in (linen.scan(Step), linen.vmap(Step, in_axes=(None, 0))):
        carry = jb.to_blocked(X[0], xb.layout)
        assert_stores(lifted().apply({}, carry, xb)[1], oracle.shuffle(X, 2, -1))


def test_model_summaries():
    options = {"console_kwargs": {"width": 240, "force_terminal": False}}
    for table in (
        nnx.tabulate(nnx_model(), jnp.asarray(X), **options),
        LinenModel().tabulate(jax.random.key(0), X, **options),
    ):
        assert "ChannelShuffle" in table and "2,72" in table


def test_summaries_of_an_array_that_has_no_length():
    class Ragged(nnx.Module):
        def __call__(self, x):
            return jb.with_sizes(x, {0: 1})

    class LinenRagged(linen.Module):
        __call__ = Ragged.__call__

    assert "Ragged" in nnx.tabulate(Ragged(), jnp.ones(3))
    assert "Ragged" in LinenRagged().tabulate(jax.random.key(0), jnp.ones(3))


def test_layers_pickle():
    layers = pickle.loads(pickle.dumps(nnx.Sequential(*layout_layers(jb.nnx))))
    assert_same_bits(layers(X), EXPECTED)


def test_orbax_round_trip_and_wrong_layouts(tmp_path):
    x = jnp.asarray(counting(2, 7, 4, 4))
    tree = {"packed": jb.to_blocked(x, "nChw8c")}
    tree["ragged"] = jb.with_sizes(x, {1: [3, 5]})
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", tree)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", jax.tree.map(jnp.zeros_like, tree))
        assert_stores(restored["packed"], np.asarray(x), "aBcd8b")
        assert restored["ragged"].sizes[1].tolist() == [3, 5]

        for wrong in (jb.to_blocked(x, "nCwh8c"), jb.to_blocked(x[:, :6], "nChw8c")):
            assert wrong.data.shape == tree["packed"].data.shape
            with pytest.raises(ValueError, match="data_Abc8a_7"):
                checkpointer.restore(tmp_path / "step", {**tree, "packed": wrong})


def test_flax_serialization():
    xb = jb.to_blocked(X, "nChw4c")
    stored = serialization.to_bytes({"packed": xb})
    target = {"packed": jb.to_blocked(X * 0, "nChw4c")}
    assert_stores(serialization.from_bytes(target, stored)["packed"], X)
    with pytest.raises(jb.LayoutError, match="layouts or sizes differ"):
        serialization.from_bytes({"packed": jb.to_blocked(X, "nCwh4c")}, stored)


def test_modules_hold_blocked_arrays():
    class Holder(nnx.Module):
        def __init__(self):
            self.plain, self.param = jb.to_blocked(X, "nChw4c"), nnx.Param(jb.to_blocked(X, "nhwc"))

    for held in nnx.jit(lambda holder: (holder.plain, holder.param[...]))(Holder()):
        assert_stores(held, X)
