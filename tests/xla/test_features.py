"""The choice of microkernels by the CPU's features, and what the extension tells a lowering."""

import jax
import numpy as np
import pytest
from support import AVAILABLE_ISAS, capped_to, multiplies_pairs

import jax_blocked as jb
from jax_blocked import _native

F32 = 11
BEST = AVAILABLE_ISAS[-1]


def pointwise(inputs, outputs, *, dense=0):
    """The record of a 1-D convolution of one tap."""
    fields = [0, 3, *[F32] * 3, 1, 1, 1, 2, 3, inputs, outputs, 1]
    fields += [3, 6, 1, 1, 1, 1, 0, 0, 12, 1, dense]
    return [len(fields) + 2, 0, *fields]


def convolve(x, kernel):
    call = jax.ffi.ffi_call("jax_blocked_stages_v3", jax.ShapeDtypeStruct(x.shape, x.dtype))
    with jax.default_device(jax.devices("cpu")[0]):
        return np.asarray(call(x, kernel, version=3, stages=np.array(pointwise(16, 16))))


@pytest.mark.parametrize(
    "feature", ["avx2", "fma", "f16c", "avx512", "avx512_vnni", "avx512_bf16", "arm_i8mm"]
)
def test_each_feature_can_be_switched_off(feature):
    # The second term is 1 + 2^-11 + 2^-24, whose last bit only a fused multiply-add keeps.
    x, kernel = np.zeros((1, 1, 5, 16), np.float32), np.zeros((1, 16, 16), np.float32)
    x[..., :2], kernel[0, 0], kernel[0, 1] = [1, 1 + 2**-12], -1, 1 + 2**-12
    lower = {"avx2": 0, "fma": 0, "f16c": 0, "avx512": 1}.get(feature, 2)
    isa = AVAILABLE_ISAS[: lower + 1][-1]
    with capped_to(BEST):
        before = _native.features()
        _native.disable_feature(feature)
        assert _native.features() == [name for name in before if name != feature]
        assert jb.isa() == isa
        assert _native.microkernel(pointwise(16, 16)) == f"f32_{isa}"
        y = convolve(x, kernel)
    assert _native.features() == before
    np.testing.assert_allclose(y, 2**-11, atol=2**-24)
    if BEST != "baseline":  # Arm's baseline may fuse.
        assert (y == 2**-11 + (isa != "baseline") * 2**-24).all()


def test_unknown_features_are_refused():
    with pytest.raises(ValueError, match="no feature is called 'sse9'"):
        _native.disable_feature("sse9")


def test_inputs_are_paired_only_for_the_instruction():
    with capped_to(BEST):
        assert _native.pairs_inputs(pointwise(16, 16)) == multiplies_pairs()
        assert not _native.pairs_inputs(pointwise(16, 2))
        _native.disable_feature("avx512_bf16")
        _native.disable_feature("arm_bf16")
        assert not _native.pairs_inputs(pointwise(16, 16))


def test_packed_block():
    assert _native.packed_block(pointwise(32, 8)) == 16
    assert _native.packed_block(pointwise(3, 2)) == 0
    assert _native.packed_block(pointwise(3, 2, dense=1)) == 16


def test_chain_length_needs_rank_2():
    assert _native.chain_length(pointwise(64, 64) * 2, [10_000], False) == 1
    identity = [10, 9, 1, 1, 2, 2, 3, 64, 64, 1]
    assert _native.chain_length(identity * 3, [100, 100], False) == 3
    with pytest.raises(ValueError, match="ends within a stage"):
        _native.chain_length(identity[:-1], [100, 100], False)


ROWS, PACKED = [2, 0, 3, 20, 0, 1], [2, 1, 3, 20, 1, 0, 1, 16]


@pytest.mark.parametrize("dtype", [np.float32, np.int16, np.int8])
def test_reorder_on_the_host(dtype):
    source = np.arange(1, 61, dtype=dtype).reshape(3, 20)
    target = np.full((2, 3, 16), -1, dtype)
    _native.reorder(source.view(np.uint8), target.view(np.uint8), source.itemsize, ROWS, PACKED)
    padded = np.pad(source, [(0, 0), (0, 12)])
    np.testing.assert_array_equal(target, padded.reshape(3, 2, 16).swapaxes(0, 1))


def test_reorder_on_the_host_checks_its_arrays():
    source, target = np.zeros(60, np.uint8), np.zeros(96, np.uint8)
    with pytest.raises(ValueError, match="95 bytes, not 96"):
        _native.reorder(source, target[1:], 1, ROWS, PACKED)
    with pytest.raises(ValueError, match="overlap"):
        _native.reorder(target[:60], target, 1, ROWS, PACKED)
    with pytest.raises(ValueError, match="not static"):
        _native.reorder(source, target, 1, [2, 0, -1, 20, 0, 1], PACKED)
    with pytest.raises(TypeError):
        _native.reorder(source, np.zeros(192, np.uint8)[::2], 1, ROWS, PACKED)
