import os

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from support import ROOT, linux_only, run_python

import jax_blocked as jb

PROGRAMS = ROOT / "tests" / "programs"


@linux_only
@pytest.mark.parametrize("cores", ["one", "all"])
@pytest.mark.slow
def test_concurrent_calls(cores):
    assert "all agree" in run_python(PROGRAMS / "stress.py", cores)


@linux_only
@pytest.mark.slow
@pytest.mark.any_jax
def test_memory_is_flat():
    growth_kb = int(run_python(PROGRAMS / "many_calls.py").split()[-1])
    assert growth_kb < 2000  # A leak of one 32-byte chunk a call would be 3,125.


@linux_only
@pytest.mark.slow
@pytest.mark.any_jax
def test_a_batch_in_bf16_is_never_widened_whole():
    added = run_python(PROGRAMS / "narrow_peaks.py").split()[-4:]
    assert max(map(int, added)) < 36  # The input in f32 would be 72.


@pytest.mark.skipif(
    not os.environ.get("JAX_BLOCKED_TEST_HUGE"), reason="needs 14 GB; set JAX_BLOCKED_TEST_HUGE=1"
)
def test_more_than_2_to_the_32_elements(on_cpu):
    channels, side = 30, 12_000
    assert channels * side**2 > 2**32

    def plane(channel):
        rows, columns = np.ogrid[:side, :side]
        return (rows * 7 + channel * 11).astype(np.uint8) + (columns * 3).astype(np.uint8)

    @jax.jit
    def make():
        c, h, w = (jax.lax.broadcasted_iota(jnp.uint8, (channels, side, side), d) for d in range(3))
        return c * 11 + h * 7 + w * 3

    x = jb.to_blocked(make(), "Chw16c")
    np.testing.assert_array_equal(np.asarray(x.data)[1, :, :, 13], plane(29))
    x = jax.block_until_ready(jb.shuffle(x, 2, axis=0))
    flat = np.asarray(jb.reshape(x, -1).data).reshape(channels, side, side)
    for channel in range(channels):
        assert np.array_equal(flat[channel], plane(channel % 2 * 15 + channel // 2))


def test_an_axis_past_2_to_the_32_compiles(on_cpu):
    flatten = jax.jit(lambda x: jb.reshape(jb.to_blocked(x, "Ab16a"), -1).data)
    compiled = flatten.lower(jax.ShapeDtypeStruct((30, 2**28), np.uint8)).compile()
    assert compiled.memory_analysis().output_size_in_bytes == 30 * 2**28


X = oracle.counting(3, 6, 5)
DENSE, BLOCKED = [2, 0, 6, 5, 0, 1], [2, 1, 6, 5, 0, 1, 0, 4]
RAGGED = [2, 0, -2, 5, 0, 1]
PARTS = {"layout": [2, 0, 0, 5, 0, 1], "axis": 0, "groups": 2, "inverse": 0}
VALID = {
    "reorder": {"result": (3, 2, 5, 4), "source": DENSE, "target": BLOCKED},
    "reshape": {"result": (3, 30), "source": DENSE, "target": [1, 0, 30, 0]},
    "permute": {"result": (3, 6, 5), **PARTS, "sources": [6], "targets": [6]},
}


def direct_call(name, result, dtype=np.float32, result_dtype=None, sizes=(), **attributes):
    result = jax.ShapeDtypeStruct(result, result_dtype or dtype)
    attributes = {k: np.int64(v) for k, v in {"version": 1, **attributes}.items() if v is not None}
    call = jax.ffi.ffi_call(f"jax_blocked_{name}_v1", result)
    return call(jnp.asarray(X).astype(dtype), *sizes, **attributes).block_until_ready()


def test_direct_call_in_place_gets_an_error(on_cpu):
    x = np.ones((6, 6), np.float32)
    call = jax.ffi.ffi_call("jax_blocked_reorder_v1", x, input_output_aliases={0: 0})
    source, target = np.int64([[2, 0, 6, 6, 0, 1], [2, 0, 6, 6, 1, 0]])
    with pytest.raises(jax.errors.JaxRuntimeError, match="aliases"):
        call(x, version=np.int64(1), source=source, target=target).block_until_ready()


IMAGE, VECTOR, KERNEL = (
    np.ones(shape, np.float32) for shape in [(1, 1, 2, 2, 16), 16, (1, 1, 16, 16)]
)
POINTWISE = {"window": [1] * 6 + [0] * 4, "channels": [16, 16, 1]}
POOL = {**POINTWISE, "channels": [16] * 3}


@pytest.mark.parametrize(
    ("name", "operands", "results", "attributes"),
    [
        ("conv", [IMAGE, KERNEL, VECTOR], [IMAGE], {**POINTWISE, "activation": 0}),
        ("conv_input_grad", [IMAGE, KERNEL], [IMAGE], POINTWISE),
        ("max_pool", [IMAGE], [IMAGE], POOL),
        ("max_pool_grad", [IMAGE] * 2, [IMAGE], POOL),
        ("moments", [IMAGE, VECTOR], [VECTOR] * 2, {}),
        ("normalize", [IMAGE] + [VECTOR] * 3, [IMAGE], {"activation": 0}),
        ("normalize_sums", [IMAGE] * 2 + [VECTOR] * 3, [VECTOR] * 2, {"activation": 0}),
        ("normalize_grad", [IMAGE] * 2 + [VECTOR] * 5, [IMAGE, VECTOR, VECTOR], {"activation": 0}),
    ],
)
def test_network_calls_in_place_get_an_error(on_cpu, name, operands, results, attributes):
    attributes = {k: np.int64(v) for k, v in {"version": 1, **attributes}.items()}
    shared = next(i for i, operand in enumerate(operands) if operand is results[0])

    def call(**options):
        function = jax.ffi.ffi_call(f"jax_blocked_{name}_v1", results, **options)
        return jax.block_until_ready(function(*operands, **attributes))

    assert np.isfinite(call()[0]).all()
    with pytest.raises(jax.errors.JaxRuntimeError, match="aliases"):
        call(input_output_aliases={shared: 0})


@pytest.mark.parametrize("name", VALID)
def test_direct_calls_follow_the_documented_format(on_cpu, name):
    expected = {
        "reorder": oracle.store(X, "aBc4b"),
        "reshape": X.reshape(3, 30),
        "permute": oracle.shuffle(X, 2, 1),
    }
    oracle.assert_same_bits(direct_call(name, **VALID[name]), expected[name])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        *((name, {"version": version}) for name in VALID for version in (0, 2, None)),
        *((name, {"result_dtype": np.int8}) for name in VALID),
        *((name, {"result_dtype": np.int32}) for name in VALID),
        *((name, {"dtype": jnp.int4}) for name in VALID),
        *((name, {"result": (2, *VALID[name]["result"][1:])}) for name in VALID),
        *((name, {"sizes": [np.ones((3, 1), np.int32)]}) for name in VALID),
        ("reorder", {"result": (3, 2, 5, 2)}),
        ("reorder", {"source": []}),
        ("reorder", {"source": 2}),
        ("reorder", {"source": DENSE[:-1]}),
        ("reorder", {"source": [2, 0, 7, 5, 0, 1]}),
        ("reorder", {"source": [2, 0, 6, 5, 0, 0]}),
        ("reorder", {"source": [2**62, 0, 6, 5, 0, 1]}),
        ("reorder", {"target": [2, 1, 5, 5, 0, 1, 0, 4]}),
        ("reorder", {"target": [2, 1, 6, 5, 0, 1, 2, 4]}),
        ("reorder", {"target": [2, 1, 6, 5, 0, 1, 0, 0]}),
        ("reshape", {"result": (3, 29), "target": [1, 0, 29, 0]}),
        ("reshape", {"source": RAGGED}),
        ("reshape", {"source": RAGGED, "sizes": [np.full((3, 1), 7, np.int32)]}),
        ("reshape", {"source": RAGGED, "sizes": [np.full((2, 1), 6, np.int32)]}),
        ("reshape", {"source": RAGGED, "sizes": [np.full((3, 1), 6, np.int8)]}),
        ("permute", {"groups": 0}),
        ("permute", {"groups": 4}),
        ("permute", {"axis": 2}),
        ("permute", {"sources": [3, 3]}),
        ("permute", {"result": (3, 4, 5), "targets": [4]}),
    ],
    ids=str,
)
def test_direct_calls_that_disagree_get_an_error(on_cpu, name, change):
    message = "version" if change.get("version") is not None else "INVALID_ARGUMENT"
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        direct_call(name, **{**VALID[name], **change})


@pytest.mark.slow
@pytest.mark.any_jax
def test_isa_cap_and_lazy_flax():
    code = "import sys, jax_blocked as jb; print(jb.isa(), 'flax' in sys.modules)"
    assert run_python("-c", code, JAX_BLOCKED_ISA=" Baseline ").split()[-2:] == [
        "baseline",
        "False",
    ]


@pytest.mark.parametrize(
    ("prelude", "env", "message"),
    [
        ("sys.modules['jax_blocked._native'] = None", {}, r"ImportError: .*pip install"),
        ("pass", {"JAX_BLOCKED_ISA": "sse9"}, "'sse9'; use baseline, avx2 or avx512"),
    ],
)
@pytest.mark.slow
@pytest.mark.any_jax
def test_import_errors(prelude, env, message):
    with pytest.raises(AssertionError, match=message):
        run_python("-c", f"import sys; {prelude}; import jax_blocked", **env)
