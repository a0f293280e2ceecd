"""What people who know Flax expect of our layers."""

import inspect
import pydoc

import jax
import numpy as np
import pytest
from flax import nnx
from nn_support import assert_close, integers

import jax_blocked as jb
import jax_blocked.nnx as jbx

X = integers(4, 3, 3, 2)


def convs():
    return [module.Conv(2, 5, (2, 2), rngs=nnx.Rngs(0)) for module in (jbx, nnx)]


def test_out_sharding():
    ours, stock = convs()
    assert_close(ours(X, out_sharding=None), stock(X))
    mesh = jax.make_mesh(
        (2,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    with jax.set_mesh(mesh):
        ours, _ = convs()
        for sharding in (jax.P("data"), jax.NamedSharding(mesh, jax.P("data", None, None, None))):
            y = nnx.jit(lambda layer, x, s=sharding: layer(x, out_sharding=s))(ours, X)
            assert y.data.addressable_shards[0].data.shape[0] == 2
        with pytest.raises(jb.LayoutError, match="only the batch axes"):
            ours(X, jax.P(None, None, None, "data"))
    assert_close(y, stock(X))
    with pytest.raises(TypeError, match="PartitionSpec"):
        convs()[0](X, "data")


@pytest.mark.parametrize("name", ["Conv", "BatchNorm"])
def test_signatures_are_flaxs_with_an_activation(name):
    ours, stock = getattr(jbx, name), getattr(nnx, name)
    expected = {"activation": None}
    for parameter in list(inspect.signature(stock.__init__).parameters.values())[1:]:
        expected[parameter.name] = parameter.default
    assert {n: p.default for n, p in inspect.signature(ours).parameters.items()} == expected
    calls = (list(inspect.signature(cls.__call__).parameters) for cls in (ours, stock))
    assert next(calls) == next(calls) + ["residual"] * (name == "Conv")


def test_help_shows_real_parameters():
    class Wide(jbx.Conv):
        def __init__(self, width, **options):
            super().__init__(width, width, (1, 1), **options)

    for name, first in [
        ("Conv", "in_features"),
        ("ChannelShuffle", "groups"),
        ("Reshape", "shape"),
    ]:
        text = pydoc.plain(pydoc.render_doc(getattr(jbx, name))).replace("\n |      ", "")
        assert f"|  {name}({first}" in text
    assert not inspect.signature(jbx.Flatten).parameters
    assert list(inspect.signature(Wide).parameters)[:2] == ["width", "padding"]
    assert next(iter(inspect.signature(convs()[0]).parameters)) == "inputs"


NCHW = np.ones((1, 6, 4, 5), np.float32)
KERNEL = np.ones((3, 3, 6, 2), np.float32)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jb.nn.conv(x, KERNEL),
        lambda x: jbx.Conv(6, 2, (1, 1), rngs=nnx.Rngs(0))(x),
        lambda x: jbx.BatchNorm(6, rngs=nnx.Rngs(0))(x),
    ],
)
@pytest.mark.parametrize("layout", [None, "nChw16c"])
def test_channels_first_inputs_are_told_to_transpose(call, layout):
    x = jb.to_blocked(NCHW, layout) if layout else NCHW
    with pytest.raises(ValueError, match=r"transpose\(x, \(0, 2, 3, 1\)\)") as raised:
        jax.eval_shape(call, x)
    assert "nn.LAYOUT" not in str(raised.value)
    assert jax.eval_shape(call, jb.transpose(x, (0, 2, 3, 1))).shape[:3] == (1, 4, 5)


def test_other_mix_ups_name_their_way_out():
    with pytest.raises(jb.LayoutError, match=r"transpose.*nn\.LAYOUT"):
        jb.nn.max_pool(jb.to_blocked(NCHW, "nChw16c"), 2)
    with pytest.raises(jb.ShapeError, match="OIHW"):
        jb.nn.conv(NCHW.transpose(0, 2, 3, 1), KERNEL.transpose(3, 2, 0, 1))
