"""Names as vendors write them. The expected tags follow the vendors' definitions."""

import re

import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_blocked as jb
from jax_blocked._flax.shared import channels_last

TENSORRT_ENUM = {
    "LINEAR": "abcd",
    "CHW2": "aBcd2b",
    "HWC8": "acdB8b",
    "CHW4": "aBcd4b",
    "CHW16": "aBcd16b",
    "CHW32": "aBcd32b",
    "DHWC8": "acdeB8b",
    "CDHW32": "aBcde32b",
    "HWC": "acdb",
    "HWC16": "acdB16b",
    "DHWC": "acdeb",
}

NAMES = {
    # TensorRT
    "NC/2HW2": "aBcd2b",
    "NC / 4HW4": "aBcd4b",
    "NC/32HW32": "aBcd32b",
    "NC/32DHW32": "aBcde32b",
    "NHWC8": "acdB8b",
    "NHWC16": "acdB16b",
    "NDHWC8": "acdeB8b",
    "PluginFormat::kNC2HW2": "aBcd2b",
    "PluginFormat::kNCHW": "abcd",
    "<TensorFormat.CHW4: 3>": "aBcd4b",
    # oneDNN
    "dnnl_aCBde16b16c": "aCBde16b16c",
    "mkldnn_gOIhw8i16o2i": "aBCde8c16b2c",
    "format_tag::nChw8c": "aBcd8b",
    "dnnl::memory::format_tag::hwigo": "decab",
    "tag::nhwc": "acdb",
    "dnnl_x": "a",
    "abx": "abcde",
    "OIX": "abcd",
    "nt": "ba",
    "tnc": "abc",
    "ntc": "bac",
    "ldnc": "abcd",
    "ldgoi": "abdec",
    "ldgo": "abcd",
    "dnnl_ldOI32o4i": "abDC32d4c",
    "dnnl_ldgIO32i2o": "abdCE32c2e",
    "gIOhw2i8o16i2o": "aCBde2c8b16c2b",
    "s8::blocked:aBcd4b::f0": "aBcd4b",
    "src_f32::blocked:aBcd16b::f0": "aBcd16b",
    "src_f32:p:blocked:aBcd8b:f0": "aBcd8b",
    "diff_dst_bf16::blocked:acdb:f0": "acdb",
    "wei:f32:a:blocked:ABcd16b16a::f0": "ABcd16b16a",
    "wei:f8_e4m3:ap:blocked:BA16a64b4a::f0": "BA16a64b4a",
    "src:f32::blocked:ab::f0": "ab",
    "f32::blocked:acb": "acb",
    # OpenVINO
    "[N,C,H,W]": "abcd",
    "[N, H, W, C]": "acdb",
    "[BATCH,HEIGHT,WIDTH,CHANNELS]": "acdb",
    "format::b_fs_yx_fsv16": "aBcd16b",
    "cldnn::format::bzyxf": "acdeb",
    "bfwzyx": "abcdef",
    "bfvuwzyx": "abcdefgh",
    "bs_fs_fsv8_bsv16": "AB8b16a",
    "bs_f_bsv8__af8": "AB8b8a",
    "byxf_af32": "acdB32b",
    "oiyx": "abcd",
    "ioyx": "bacd",
    "yxio": "cdba",
    "oxiy": "adbc",
    "iozyx": "bacde",
    "gyxio": "adecb",
    "giozyx": "acbdef",
    "os_iyx_osv16": "Abcd16a",
    "o_is_yx_isv4": "aBcd4b",
    "os_zyxi_osv16": "Acdeb16a",
    "os_is_yx_isv16_osv16": "ABcd16b16a",
    "os_is_yx_osv16_isv4": "ABcd16a4b",
    "is_os_zyx_isv16_osv16": "BAcde16b16a",
    "os_is_zyx_isv8_osv16_isv2": "ABcde8b16a2b",
    "os_is_yx_isa8_osv8_isv4": "ABcd8b8a4b",
    "os_is_yx_osa4_isa8_osv8_isv4": "ABcd4a8b8a4b",
    "os_i_osv16__ai8": "AB8b16a",
    "gs_oiyx_gsv16": "Abcde16a",
    "g_os_is_yx_isv16_osv16": "aBCde16c16b",
    "g_os_is_zyx_isv16_osv16": "aBCdef16c16b",
    "g_os_zyx_is_osv32_isv4": "aBdefC32b4c",
    # Ascend
    "ACL_FORMAT_NHWC": "acdb",
    "ACL_FORMAT_NCL": "abc",
    "ge::FORMAT_NC1HWC0_C04": "aBcd4b",
}

AMBIGUOUS = {
    "aBCx4b4c": ("the rank", "aBC4b4c aBCd4b4c aBCde4b4c aBCdef4b4c"),
    "aBx16b": ("the rank", "aB16b aBc16b aBcd16b aBcde16b"),
    "axb": ("the rank", "ab acb acdb acdeb"),
    "xcab": ("the rank", "dcab decab defcab"),
    "NCX": ("the rank", "ncw nchw ncdhw"),
    "XIO": ("the rank", "wio hwio dhwio"),
    "[N,...,C]": ("the rank", "nwc nhwc ndhwc"),
    "dnnl_gIOhw2i8o16i2o": ("header", "gIOhw2i8o16i2o gOIhw2i8o16i2o"),
    "kDLA_LINEAR": ("the dtype", "nchW32w nchW64w"),
    "trt.TensorFormat.DLA_HWC4": ("the device", "nhWC8w4c nhWC16w4c nhWc32w nhWc64w"),
    "g_is_os_yx_osv16_isv16": ("version", "gIOhw16i16o gIOhw16o16i"),
    "ACL_FORMAT_NC1HWC0": ("the dtype", "nChw16c nChw32c"),
    "NDC1HWC0": ("the dtype", "ndChw16c ndChw32c"),
    "C1HWNC0": ("the dtype", "Chwn16c Chwn32c"),
    "FRACTAL_Z": ("the dtype", "IhwO16o16i IhwO16o32i AB16b16a"),
    "ACL_FRACTAL_Z_3D": ("the dtype", "dIhwO16o16i dIhwO16o32i"),
    "FRACTAL_ZZ": ("the dtype", "AB16a16b AB16a32b"),
    "NC4HW4": ("backend", "nChw4c Cnhw4c"),
}

REFUSED = {
    "format_tag::any": "lets the library choose",
    "dnnl_format_tag_any": "lets the library choose",
    "src:f32:a:any:any::f0": "lets the library choose",
    "dnnl_format_tag_undef": "absent",
    "bia_undef::undef::f0": "absent",
    "bia:undef::undef:::": "absent",
    "dnnl_blocked": "family",
    "wei_f32::wino:::f0": "packed or transformed",
    "wei_s8::rnn_packed::f0": "packed or transformed",
    "src:f32::blocked:ab:64x1:f0": "strides",
    "src:f32::blocked:*::f0": "strides",
    "src_f32:0:blocked:abcd:f0": "offset",
    "src_f32:po:blocked:aBcd8b::f0": "offset",
    "src_f32:p:blocked:abcd::f0": "padded without a block",
    "wei_s8::blocked:ABcd4b16a4b:f1:s8m1": "compensation",
    "wei:s8:a:blocked:ABcd4b16a4b::f8:zpm1": "compensation",
    "mkldnn_OIhw4i16o4i_s8s8": "compensation",
    "src_f32::blocked:ab::f0 dst_f32::blocked:ba::f0": "several tensors",
    "src_f32::blocked:ab::f0:zpm1": "unknown name",
    "os_is_yx_osv32_isv4_swizzled_by_2": "permutes",
    "gs_oi_yxs_gsv16_yxsv4": "filter's positions",
    "iy_xs_os_xsv2_osv8__ao32": "filter's positions",
    "os_iyx_osv32__ai32": "pads an axis",
    "format::winograd_2x3_s1_data": "transformed",
    "image_2d_rgba": "image",
    "FRACTAL_Z_C04": "Ascend",
    "[N,?,H,W]": "unnamed",
    "[NC,H,W]": "unknown name",
    "NC/4HW8": "unknown name",
    "os_is_yx_osv16": "unknown name",
    "dnnl_": "unknown name",
    "other::nchw": "unknown name",
    "KCHW": "unknown axis letters",
    "nlc": "unknown axis letters",
    "nct": "unknown axis letters",
    "ncVUWdh": "unknown axis letters",
    "abX4x": "unknown axis letters",
}


def assert_means(layout, tag):
    assert layout.tag(len(re.match("[a-zA-Z]+", tag)[0])) == tag


@pytest.mark.parametrize(("name", "tag"), NAMES.items())
def test_names(name, tag):
    assert_means(jb.Layout(name), tag)


@pytest.mark.parametrize(("member", "tag"), TENSORRT_ENUM.items())
def test_tensorrt_enum(member, tag):
    for prefix in ("", "k", "TensorFormat::k", "nvinfer1::TensorFormat::k", "trt.TensorFormat."):
        assert_means(jb.Layout(prefix + member), tag)


@pytest.mark.parametrize(("name", "expected"), AMBIGUOUS.items())
def test_ambiguous_names_offer_tags_that_work(name, expected):
    reason, tags = expected
    with pytest.raises(jb.LayoutError, match=f"depends on .*{reason}") as error:
        jb.Layout(name)
    for tag in tags.split():
        assert re.search(rf"It may be .*\b{tag}\b", str(error.value))
        jb.Layout(tag)


@pytest.mark.parametrize(("name", "message"), REFUSED.items())
def test_refused_names(name, message):
    with pytest.raises(jb.LayoutError, match=message):
        jb.Layout(name)


def test_multi_level_blocks_have_the_offsets_of_cldnn():
    w = oracle.counting(16, 64, 2, 3)
    o, i, y, x = np.indices(w.shape)
    tile = ((o // 8 * 2 + i // 32) * 2 + y) * 3 + x
    offset = tile * 256 + i // 4 % 8 * 32 + o % 8 * 4 + i % 4
    data = jb.to_blocked(w, "os_is_yx_isa8_osv8_isv4").data
    oracle.assert_same_bits(np.ravel(data)[offset], w)


def test_x_is_an_ordinary_letter_in_a_long_generic_tag():
    tag = "abcdefghijklmnopqrstuvxw"
    assert_means(jb.Layout(tag), tag)


@pytest.mark.parametrize(
    ("name", "axes", "tag"),
    [
        ("os_is_yx_isv16_osv16", "yxio", "DCab16c16d"),
        ("os_is_yx_isv16_osv16", "hwio", "DCab16c16d"),
        ("OIhw16i16o", "yxio", "DCab16c16d"),
        ("gs_oizyx_gsv16", "zyxigo", "Efdabc16e"),
        ("kCHW4", "[N,H,W,C]", "aDbc4d"),
        ("kCHW4", "yxf", "Cab4c"),
        ("bfwzyx", "bwzyxf", "afbcde"),
        ("ntc", "ntc", "abc"),
        ("kLINEAR", "nchw", "abcd"),
        ("kLINEAR", "bfyx", "abcd"),
    ],
)
def test_axes(name, axes, tag):
    assert_means(jb.Layout(name, axes), tag)


@pytest.mark.parametrize(
    ("name", "axes", "message"),
    [
        ("kLINEAR", "nhwc", "the array's order or in the vendor's"),
        ("abx", "", "names no axes"),
        ("oiyx", "byxf", "must list"),
        ("nChw8c", "[N,?,W,C]", "must list"),
        ("Chw8c", "[...,H,W,C]", "must list"),
    ],
)
def test_refused_axes(name, axes, message):
    with pytest.raises(jb.LayoutError, match=message):
        jb.Layout(name, axes)


@pytest.mark.parametrize(
    ("name", "tag"),
    [
        ("format_tag::nChw8c", "aDbc8d"),
        ("NC/4HW4", "aDbc4d"),
        ("kHWC8", "abcD8d"),
        ("[N,C,H,W]", "adbc"),
        ("format::b_fs_yx_fsv16", "aDbc16d"),
        ("bfwzyx", "afbcde"),
        ("kLINEAR", "abcd"),
        ("dnnl_aBcd8b", "aBcd8b"),
        ("src_f32::blocked:aBcd16b::f0", "aBcd16b"),
        ("os_iyx_osv16", "Abcd16a"),
        ("ntc", "bac"),
    ],
)
def test_flax_moves_the_channels_of_activations_only(name, tag):
    assert_means(channels_last(name), tag)


@given(st.data())
def test_spliced_names_give_a_layout_or_a_layout_error(data):
    names = st.sampled_from([*NAMES, *AMBIGUOUS, *REFUSED])
    cuts = st.integers(0, 30)
    name = data.draw(names)[: data.draw(cuts)] + data.draw(names)[data.draw(cuts) :]
    try:
        layout = jb.Layout(name)
    except jb.LayoutError:
        return
    assert layout == jb.Layout(layout.tag(26)) == jb.Layout(name.swapcase())
