"""Helpers and Hypothesis strategies for the tests."""

import contextlib
import functools
import math
import os
import re
import string
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import strategies as st

import jax_blocked as jb
from jax_blocked import _native

ROOT = Path(__file__).parent.parent
DTYPES = st.sampled_from([np.float32, jnp.bfloat16, np.int8, np.complex64])
ISAS = ["baseline", "avx2", "avx512"]
AVAILABLE_ISAS = ISAS[: ISAS.index(jb.isa()) + 1]
_IS_ARM = "arm_dot_product" in _native.features()
CHECKIFY_SEES_SIZES = jax.__version_info__ < (0, 12, 2)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses CPU affinity and /proc")
optimized_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 3})


def _cap(isa):
    # Arm's features belong to no level, so only the highest keeps them.
    _native.cap_isa("avx512" if _IS_ARM else isa)


@contextlib.contextmanager
def capped_to(isa):
    _cap(isa)
    try:
        yield
    finally:
        _cap(AVAILABLE_ISAS[-1])


def multiplies_pairs():
    return any("bf16" in name for name in _native.features())


def each_integer_microkernel():
    """Runs a loop's body on each instruction set, and again without each product of bytes."""
    for isa in AVAILABLE_ISAS:
        with capped_to(isa):
            yield
            for names in {"avx512_vnni", "avx_vnni"}, {"arm_i8mm"}, {"arm_dot_product"}:
                if active := names & set(_native.features()):
                    list(map(_native.disable_feature, active))
                    yield


# `optimize` then chains whatever it can.
EAGER_CHAINS = {"chained_image_floats": 0, "chained_image_percent": 0}


@contextlib.contextmanager
def tuned(**values):
    usual = _native.tuning()
    try:
        for name, value in values.items():
            _native.set_tuning(name, value)
        yield
    finally:
        for name in values:
            _native.set_tuning(name, usual[name])


def tasks_of_loops(threads, fun, *args):
    """What it gives when its work is cut for so many threads, and each parallel loop's tasks."""
    with tuned(modelled_threads=threads, thread_operations=1):
        _native.take_records()
        result = jax.block_until_ready(fun(*args))
        return result, [sum(map(len, loop)) for loop in _native.take_records()]


def results(fun, *args):
    """What `fun` gives on each instruction set, and then with the portable lowering."""
    compiled, found = jax.jit(fun), []
    for isa in AVAILABLE_ISAS:
        with capped_to(isa):
            found.append(jax.block_until_ready(compiled(*args)))
    with jb.portable():
        return [*found, compiled(*args)]


def dirty(x, tag):
    """`x` in the layout `tag`, with NaN (or 99) in its padding."""
    fill = np.nan if jnp.issubdtype(x.dtype, jnp.inexact) else 99
    return jb.from_buffer(jax.device_put(oracle.store(x, tag, fill)), x.shape, tag or "a")


def assert_stores(xb, expected, tag=None):
    """The exact bytes, zeros in the padding included."""
    assert isinstance(xb, jb.BlockedArray)
    oracle.assert_same_bits(xb.data, oracle.store(expected, tag or xb.layout.tag(expected.ndim)))


def assert_holds(xb, expected):
    """The logical values, whatever the padding holds."""
    assert xb.shape == expected.shape
    tag = xb.layout.tag(xb.ndim)
    oracle.assert_same_bits(oracle.load(xb.data, xb.shape, tag), expected)


def lowered_for(platform, fun, *args):
    return jax.jit(fun).trace(*args).lower(lowering_platforms=(platform,)).as_text()


# Each kind of stage, by its code in docs/format.md.
STAGES = [
    *("conv", "conv_input_grad", "conv_kernel_grad", "max_pool", "max_pool_grad", "sum_pool"),
    *("sum_pool_grad", "resample", "shuffle", "normalize", "moments", "normalize_grad"),
    *("layer_norm", "layer_norm_grad", "attention", "attention_grad"),
]


def call_name(target, stages):
    """A call of stages goes by its kind, or as a chain."""
    if target != "stages":
        return target
    return STAGES[stages[1]] if stages[0] == len(stages) else "chain"


def calls_and_stages(fun, *args):
    """Each custom call's target, with the numbers of its records."""
    for target, rest in re.findall(
        r"custom_call @jax_blocked_(\w+?)_v\d(.*)", lowered_for("cpu", fun, *args)
    ):
        if target == "sized":
            target = "sized stages" if "stages = " in rest else "sized move"
        text = "".join(re.findall(r"stages = dense<(.*?)>", rest))
        is_hex = text.startswith('"0x')
        numbers = (
            np.frombuffer(bytes.fromhex(text[3:-1]), "<i8")
            if is_hex
            else re.findall(r"-?\d+", text)
        )
        yield target, list(map(int, numbers))


def custom_calls(fun, *args):
    return [call_name(*call) for call in calls_and_stages(fun, *args)]


def start_python(*args, **env):
    # -P keeps an unbuilt checkout from shadowing the installed package.
    return subprocess.Popen(
        [sys.executable, "-P", *map(str, args)],
        env={**os.environ, "JAX_PLATFORMS": "cpu", **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    try:
        output, _ = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def run_python(*args, **env):
    return finish(start_python(*args, **env))


@st.composite
def shapes(draw, min_ndim=1):
    sizes = st.sampled_from([1, 2, 3, 4, 6, 7, 8, 12, 16, 17, 24, 32, 35])
    shape = draw(st.lists(sizes, min_size=min_ndim, max_size=5))
    while math.prod(shape) > 20_000:
        shape[shape.index(max(shape))] //= 4
    return tuple(shape)


@st.composite
def tags(draw, ndim, batch_ndim=0):
    letters = string.ascii_lowercase[:ndim]
    owned = list(letters[draw(st.integers(batch_ndim, max(ndim - 1, batch_ndim))) :])
    if not owned:
        return letters
    order = draw(st.permutations(owned)) if draw(st.booleans()) else owned
    block = st.tuples(st.sampled_from([2, 3, 4, 8, 12, 16, 32]), st.sampled_from(owned))
    blocks = draw(st.lists(block, max_size=3).filter(lambda b: math.prod(s for s, _ in b) <= 256))
    tag = letters[: ndim - len(owned)] + "".join(order) + "".join(f"{s}{a}" for s, a in blocks)
    return jb.Layout(tag).tag(ndim)  # Canonical, so that stored shapes compare too.


@st.composite
def regroupings(draw, shape):
    """A shape with as many elements, mostly by merging and splitting neighbours."""
    dims = list(shape)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(dims)))
        edit = draw(st.sampled_from(["merge", "merge", "split", "split", "swap", "add"]))
        if edit == "add" or at == len(dims):
            dims.insert(at, 1)
        elif edit == "split":
            size = draw(st.sampled_from([d for d in range(1, dims[at] + 1) if dims[at] % d == 0]))
            dims[at : at + 1] = [dims[at] // size, size]
        else:
            pair = dims[at : at + 2]
            dims[at : at + 2] = [math.prod(pair)] if edit == "merge" else pair[::-1]
    return tuple(dims)


def divisors(size):
    return st.sampled_from([d for d in range(1, size + 1) if size % d == 0])
