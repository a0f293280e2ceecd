import jax
import numpy as np
import pytest
from oracle import assert_same_bits, counting
from support import assert_holds, assert_stores, custom_calls, dirty

import jax_blocked as jb

CHANNELS_LAST = jb.Layout("nChw16c", axes="nhwc").tag(4)


@pytest.mark.parametrize("batch", [1, 2])
def test_stored_order_is_not_logical_order(lowering, batch):
    x = counting(batch, 7, 6, 6)
    assert_same_bits(dirty(x, "aBcd8b").reshape(7, -1).to_dense(), x.reshape(7, -1))


def test_equal_padding_is_not_equal_bytes(lowering):
    result = jb.reshape(dirty(counting(5, 2), "aB8b"), (1, 10), layout=jb.Layout.aligned(8))
    assert result.data.ravel().tolist() == [*range(1, 11), 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("shape", "tag", "target", "result_tag"),
    [
        ((2, 20, 3, 4), "aBcd16b", (2, 20, 3, 4), "aBcd16b"),
        ((2, 20, 3, 4), "aBcd16b", (2, 20, 12), "aBc16b"),
        ((2, 20, 12), "aBc16b", (2, 20, 2, 6), "aBcd16b"),
        ((2, 20, 3), "acB16b", (2, 20, 1, 3, 1), "adeBc16b"),
        ((2, 20, 1, 1), "aBcd16b", (2, 20), "aB16b"),
        ((2, 1, 1, 4), "aBcd16b", (2, 1, 4), "aBc16b"),
        ((1, 1, 4, 4), "aBcd16b", (1, 1, 16), "aBc16b"),
        ((2, 64, 3), "aBc16b", (2, 2, 32, 3), "abCd16c"),
        ((2, 2, 32, 3), "abCd16c", (2, 64, 3), "aBc16b"),
        ((1, 2, 32, 3), "abCd16c", (1, 64, 3), "aBc16b"),
        ((2, 3, 20, 4), "abCd16c", (6, 20, 4), "aBc16b"),
        ((0, 20, 3, 4), "aBcd16b", (0, 20, 12), "aBc16b"),
        ((2, 3, 4, 32), CHANNELS_LAST, (2, 12, 32), "aCb16c"),
        ((32, 8, 3, 3), "ABcd4b16a2b", (32, 8, 9), "ABc4b16a2b"),
    ],
)
def test_views(shape, tag, target, result_tag):
    x = counting(*shape)
    for move in (jb.view, jb.reshape):
        result = move(dirty(x, tag), target)
        assert result.layout == jb.Layout(result_tag)
        assert_holds(result, x.reshape(target))
        assert custom_calls(lambda xb, move=move: move(xb, target), dirty(x, tag)) == []


@pytest.mark.parametrize(
    ("shape", "tag", "target", "reason"),
    [
        ((2, 32, 3, 4), "aBcd16b", (2, -1), "merges the blocked axis 1"),
        ((2, 32, 3), "aBc16b", (2, 4, 8, 3), "not a multiple of its block"),
        ((2, 20, 3), "aBc16b", (40, 3), "not a multiple of its block"),
        ((2, 1, 3), "aBc16b", (2, 3), "padded"),
        ((2, 3, 4), "acb", (2, 12), "not adjacent"),
    ],
)
def test_no_view(shape, tag, target, reason):
    x = counting(*shape)
    with pytest.raises(jb.LayoutError, match=f"view: .*{reason}.*Use reshape"):
        jb.view(dirty(x, tag), target)
    result = jb.reshape(dirty(x, tag), target)
    assert_same_bits(result.data, x.reshape(target))


@pytest.mark.parametrize("batch", [0, 1, 2])
def test_layout_does_not_depend_on_the_batch_size(batch):
    for shape, tag, target in [
        ((batch, 4, 4, 32), CHANNELS_LAST, (-1, 32)),
        ((batch, 32, 4, 4), "aBcd16b", (-1, 4, 4)),
    ]:
        assert jb.reshape(dirty(counting(*shape), tag), target).layout == jb.Layout("a")
    merged = jb.view(dirty(counting(batch, 32, 4, 4), "aBcd16b"), (-1, 4, 4))
    assert_holds(merged, counting(batch * 32, 4, 4))


@pytest.mark.parametrize("target", [(0, 2), (0, 7, 9), (0,)])
def test_any_empty_target_holds_an_empty_array(target):
    x = np.zeros((0, 3, 4), np.float32)
    for array in (x, jb.to_blocked(x, "aBc2b"), jb.with_sizes(x, {1: 2})):
        assert jb.reshape(array, target).shape == target
    assert jb.view(jb.to_blocked(x, "aBc2b"), target).to_dense().shape == target
    assert jax.grad(lambda x: jb.reshape(x, target).sum())(x).shape == x.shape
    assert jax.vmap(lambda x: jb.reshape(x, target))(np.stack([x, x])).shape == (2, *target)


def test_donated_view_keeps_its_buffer(on_cpu):
    xb = jb.to_blocked(counting(4, 20, 6, 6), "nChw16c")
    address = xb.data.unsafe_buffer_pointer()
    result = jax.jit(lambda xb: jb.view(xb, (0, 0, -1)), donate_argnums=0)(xb)
    assert result.data.unsafe_buffer_pointer() == address


@pytest.mark.parametrize(
    ("shape", "tag", "target", "result_tag", "calls"),
    [
        ((4, 16), "aB8b", (8, 8), "aB8b", 0),
        ((2, 3, 5), "abC8c", (6, 5), "aB8b", 0),
        ((2, 16), "aB8b", (32,), "a", 0),
        ((3, 8), "ab", (24,), "A4a", 0),
        ((2, 6, 5), "aBc4b", (2, 5, 6), "aBc4b", 1),
        ((2, 6, 10), "aBc4b", (2, 6, 2, 5), "acdb", 1),
    ],
)
def test_chosen_layout_repacks_only_when_bytes_differ(shape, tag, target, result_tag, calls):
    x = counting(*shape)
    xb = jb.to_blocked(x, tag)
    assert len(custom_calls(lambda xb: jb.reshape(xb, target, layout=result_tag), xb)) == calls
    assert_stores(jb.reshape(xb, target, layout=result_tag), x.reshape(target), result_tag)


def test_dense_stays_dense_and_binds_the_primitive():
    x = counting(2, 3, 4)
    assert isinstance(jb.reshape(x, (0, -1)), jax.Array)
    [equation] = jax.make_jaxpr(lambda x: jb.view(x, -1))(x).eqns
    assert equation.primitive is jb.primitives.reshape_p


def test_reshape_like_undoes_a_flatten(lowering):
    x = counting(2, 20, 3, 3)
    xb = dirty(x, "aBcd16b")
    assert_stores(jb.reshape_like(jb.reshape(xb, (0, -1)), xb), x, "aBcd16b")
    assert_stores(jb.reshape_like(x.ravel(), xb), x, "aBcd16b")
    assert_same_bits(jb.reshape_like(x.ravel(), x), x)
    assert_stores(jb.reshape_like(x.ravel(), jax.eval_shape(lambda: xb)), x, "aBcd16b")
    with pytest.raises(TypeError, match="for a shape, use reshape"):
        jb.reshape_like(x, x.shape)
    with pytest.raises(jb.ShapeError, match="different numbers"):
        jb.reshape_like(np.zeros(7), xb)


def test_errors():
    x = counting(2, 6)
    with pytest.raises(TypeError, match=r"traced.*with_sizes"):
        jax.jit(lambda n: jb.reshape(x, (n, -1)))(3)
    with pytest.raises(TypeError, match="traced"):
        jax.jit(lambda shape: jb.reshape(x, shape))(np.array([3, 4]))
    with pytest.raises(jb.LayoutError, match=r"reshape: .*rank 3"):
        jb.reshape(x, (3, 4), layout="nChw8c")
    with pytest.raises(jb.ShapeError, match=r"reshape: cannot reshape \(2, 6\) to \(5,\)"):
        jb.reshape(x, 5)
