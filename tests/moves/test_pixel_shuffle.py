"""depth_to_space and space_to_depth, against NumPy."""

import jax
import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same_bits, counting
from support import DTYPES, assert_stores, custom_calls, dirty, results, tags

import jax_blocked as jb

X = counting(2, 8, 3, 4)
SIZES = st.sampled_from([1, 2, 3, 5, 8, 17])


@settings(max_examples=max(settings.default.max_examples // 2, 1))
@given(st.data(), st.sampled_from([2, 2, 3, 4, 1]), st.sampled_from(["DCR", "CRD"]), DTYPES)
@pytest.mark.any_jax
def test_both_ways(data, factor, mode, dtype):
    shape = [*data.draw(st.lists(st.integers(1, 3), max_size=2)), *map(data.draw, [SIZES] * 3)]
    axis, tag = data.draw(st.sampled_from([-3, -1])), data.draw(tags(len(shape)))
    shape[axis] *= factor**2
    deep = oracle.random_bits(shape, dtype)
    wide = oracle.depth_to_space(deep, factor, axis, mode)

    def moves(deep, wide):
        options = {"axis": axis % len(shape), "mode": mode}
        return jb.depth_to_space(deep, factor, **options), jb.space_to_depth(
            wide, factor, **options
        )

    for found in results(moves, dirty(deep, tag), dirty(wide, tag)):
        assert_stores(found[0], wide, tag)
        assert_stores(found[1], deep, tag)


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize("mode", ["DCR", "CRD"])
@pytest.mark.parametrize("tag", ["aBcd8b", "aBcd16b"])
def test_factors_that_fill_blocks(isa, tag, mode, dtype):
    for channels, factor in (9, 4), (16, 4), (32, 3), (4, 2):
        deep = oracle.random_bits((2, channels * factor**2, 8, 16), dtype)
        wide = oracle.depth_to_space(deep, factor, 1, mode)
        assert_stores(jb.depth_to_space(dirty(deep, tag), factor, axis=1, mode=mode), wide, tag)
        assert_stores(jb.space_to_depth(dirty(wide, tag), factor, axis=1, mode=mode), deep, tag)


@pytest.mark.parametrize("in_axis", [0, 2])
def test_under_vmap_and_vjp(lowering, in_axis):
    mapped = jax.vmap(lambda x: jb.depth_to_space(x, np.int8(2), axis=0, mode=" crd "), in_axis)
    x = np.moveaxis(X, 0, in_axis)
    y, pullback = jax.vjp(mapped, x)
    assert_same_bits(y, oracle.depth_to_space(X, 2, -3, "CRD"))
    assert_same_bits(pullback(y)[0], x)
    assert custom_calls(mapped, x) == ["pixel_shuffle"] * (lowering == "native")


def test_a_factor_of_1_is_a_view():
    assert custom_calls(lambda x: jb.space_to_depth(x, 1, axis=1, mode="DCR"), X) == []


@pytest.mark.parametrize(
    ("function", "changes", "error", "message"),
    [
        (jb.depth_to_space, {"factor": 4}, jb.ShapeError, "16 to divide the channels.*size 8"),
        (jb.space_to_depth, {}, jb.ShapeError, "2 to divide the height.*size 3"),
        (jb.space_to_depth, {"factor": 3}, jb.ShapeError, "3 to divide the width.*size 4"),
        (jb.depth_to_space, {"factor": 0}, jb.ShapeError, "positive"),
        (jb.depth_to_space, {"factor": 2.0}, TypeError, "factor must be an integer"),
        (jb.depth_to_space, {"axis": 2}, jb.ShapeError, "third from last or the last"),
        (jb.depth_to_space, {"mode": "RCD"}, ValueError, "'DCR'.*'CRD'.*RCD"),
        (jb.depth_to_space, {"mode": None}, TypeError, "'DCR'.*'CRD'"),
        (jb.depth_to_space, {"x": X[0, 0]}, jb.ShapeError, "channels, height and width"),
    ],
)
@pytest.mark.any_jax
def test_errors(function, changes, error, message):
    with pytest.raises(error, match=message):
        function(**{"x": X, "factor": 2, "axis": 1, "mode": "DCR", **changes})


@pytest.mark.any_jax
def test_mode_has_no_default_and_run_time_sizes_are_refused():
    with pytest.raises(TypeError, match="mode"):
        jb.depth_to_space(X, 2, axis=1)
    with pytest.raises(jb.ShapeError, match="run-time sizes"):
        jb.depth_to_space(jb.with_sizes(X, {2: 1}), 2, axis=1, mode="DCR")
