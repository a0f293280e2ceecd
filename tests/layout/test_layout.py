import pickle

import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_stores, shapes, tags

import jax_blocked as jb


@pytest.mark.parametrize(
    ("name", "tag"),
    [
        ("nChw16c", "aBcd16b"),
        ("Chw16c", "aBcd16b"),
        (" NCHW16c\n", "aBcd16b"),
        ("nChw4c4c", "aBcd16b"),
        ("nChw4c1h4c", "aBcd16b"),
        ("nChw1c", "abcd"),
        ("nhwc", "acdb"),
        ("chwn", "bcda"),
        ("nCdhw8c", "aBcde8b"),
        ("NChw16n16c", "ABcd16a16b"),
        ("OIhw4i16o4i", "ABcd4b16a4b"),
        ("hwio", "cdba"),
        ("Goihw16g", "Abcde16a"),
        ("BA16a16b", "BA16a16b"),
        ("bfyx", "abcd"),
        ("byxf", "acdb"),
        ("yxfb", "cdba"),
        ("b_fs_yx_fsv16", "aBcd16b"),
        ("B_FS_YX_FSV4", "aBcd4b"),
        ("b_fs_zyx_fsv16", "aBcde16b"),
        ("bs_fs_yx_bsv16_fsv16", "ABcd16a16b"),
        ("bs_fs_yx_bsv32_fsv8", "ABcd32a8b"),
        ("fs_b_yx_fsv32", "Bacd32b"),
        ("CHW2", "aBcd2b"),
        ("CHW4", "aBcd4b"),
        ("CHW16", "aBcd16b"),
        ("chw32", "aBcd32b"),
        ("HWC8", "acdB8b"),
        ("HWC16", "acdB16b"),
        ("CDHW32", "aBcde32b"),
        ("DHWC8", "acdeB8b"),
    ],
)
def test_names(name, tag):
    layout = jb.Layout(name)
    assert layout.tag(len(set(tag.lower()) - set("0123456789"))) == tag
    assert layout == jb.Layout(tag) == jb.Layout(layout) == pickle.loads(pickle.dumps(layout))
    assert hash(layout) == hash(jb.Layout(tag))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("NC1HWC0", "nChw16c.*nChw32c"),
        ("fractal_nz", "BA16a16b"),
        ("NC4HW4", "nChw4c"),
        ("", "unknown name"),
        ("nChw16", "unknown name"),
        ("nChw-4c", "unknown name"),
        ("nChw\N{ARABIC-INDIC DIGIT EIGHT}c", "unknown name"),
        ("abcdefghij\N{KELVIN SIGN}", "unknown name"),
        ("b_fs_yx", "unknown name"),
        ("abd", "unknown axis letters"),
        ("nchh", "twice"),
        ("nchw8d", "not one of its axes"),
        ("nChw0c", "size 0"),
        ("nChw99999999999999999999c", "limit"),
        ("ab" + "2a2b" * 7, "14 blocks"),
        pytest.param("n" * 10**6, "limit", id="long"),
    ],
)
def test_refused_names(name, message):
    with pytest.raises(jb.LayoutError, match=message):
        jb.Layout(name)


@pytest.mark.parametrize("axes", ["nhwc", " NHWC ", "hwc", "byxf", list("nhwc")])
@pytest.mark.parametrize("name", ["nChw8c", "Chw8c"])
def test_axes_store_the_bytes_of_the_transposed_array(name, axes):
    x = oracle.counting(2, 11, 3, 5)
    xb = jb.to_blocked(x.transpose(0, 2, 3, 1), jb.Layout(name, axes))
    oracle.assert_same_bits(xb.data, oracle.store(x, "aBcd8b"))
    assert "axis 3 in blocks of 8" in repr(xb)
    assert "axis -1 in blocks of 8" in repr(xb.layout)


def test_axes_for_kernels():
    w = oracle.counting(5, 6, 3, 2)
    wb = jb.to_blocked(w.transpose(2, 3, 1, 0), jb.Layout("OIhw2i4o2i", axes="hwio"))
    oracle.assert_same_bits(wb.data, oracle.store(w, "ABcd2b4a2b"))


@pytest.mark.parametrize("axes", ["", "nhw", "hw", "nhwcc", "nhwx", "nhwcd", "1nhwc", "nnhwc"])
def test_axes_that_do_not_match(axes):
    with pytest.raises(jb.LayoutError, match="axes="):
        jb.Layout("nChw16c", axes)


def test_aligned():
    assert jb.Layout.aligned(np.int64(8)) == jb.Layout("A8a")
    assert jb.Layout.aligned(1) == jb.Layout("a")
    assert jb.Layout.aligned(8).physical_shape([5, 2]) == (5, 1, 8)
    assert_stores(jb.to_blocked(oracle.counting(5, 2), jb.Layout.aligned(8)), oracle.counting(5, 2))
    with pytest.raises(jb.LayoutError, match="at least 1"):
        jb.Layout.aligned(0)
    with pytest.raises(TypeError, match="integer"):
        jb.Layout.aligned(8.0)


def test_misuse():
    layout = jb.Layout("nChw16c")
    with pytest.raises(AttributeError, match="immutable"):
        layout._order = ()
    for call in (lambda: layout.tag(2), lambda: layout.physical_shape((4, 4))):
        with pytest.raises(jb.LayoutError, match="rank 3 or more"):
            call()
    for name in (None, 16, b"nchw"):
        with pytest.raises(TypeError, match="expected a name"):
            jb.Layout(name)


@given(st.data(), shapes())
def test_physical_shape(data, shape):
    tag = data.draw(tags(len(shape)))
    assert jb.Layout(tag).physical_shape(shape) == oracle.offsets(shape, tag)[0]
