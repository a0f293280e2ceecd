"""Sets up a case for jax_blocked and each of its peers."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_blocked as jb
from benchmarks import onednn
from benchmarks.timing import Rival, fastest, reusing_output
from jax_blocked import _native

from .cases import Case, Shape
from .forms import forms
from .layouts import store, tag
from .limit import copy_rival
from .operations import DTYPES, Reorder, Slice

_LINE_BYTES = 64
# After AVX-512 code, a Skylake core runs AVX2 code a third slower until it has been idle.
_IDLE_SECONDS = 0.003
_NOISE_PERIOD = 1_000_003  # A prime, so that no stride hides a misplaced element.


@contextlib.contextmanager
def _capped(isa: str) -> Iterator[None]:
    before = jb.isa()
    if isa != before:
        time.sleep(_IDLE_SECONDS)
    _native.cap_isa(isa)
    try:
        yield
    finally:
        _native.cap_isa(before)


def on_each_isa(
    function: Callable[..., Any], inputs: Sequence[Any], expected: Sequence[np.ndarray]
) -> dict[str, Rival]:
    """A checked rival for the best instruction set, and one for AVX2 if that is less."""
    return {
        isa: dataclasses.replace(
            reusing_output(f"jax_blocked on {isa}", function, inputs),
            setting=functools.partial(_capped, isa),
        ).checked(expected)
        for isa in (("avx512", "avx2") if jb.isa() == "avx512" else (jb.isa(),))
    }


def adopt(case: Case, stored: Sequence[Any]) -> list[Any]:
    layout = tag(case.source, len(case.shape))
    return [jb.from_buffer(x, shape, layout) for x, shape in zip(stored, case.input_shapes)]


def applying(case: Case) -> Callable[..., list[jax.Array]]:
    """The stored results of the case in jax_blocked, from the arrays that `adopt` gives."""
    layout, ours = tag(case.target, len(case.shape)), case.operation.ours
    return lambda *inputs: [y.data for y in ours(inputs, layout)]


def on_stored(case: Case) -> Callable[..., list[jax.Array]]:
    return lambda *stored: applying(case)(*adopt(case, stored))


@functools.cache
def _noise_period(dtype: np.dtype, seed: int) -> np.ndarray:
    random = np.random.default_rng(seed)
    if dtype.itemsize == 1:
        return random.integers(0, 256, _NOISE_PERIOD, np.uint8)
    # Ordinary floats, since a peer may rewrite NaNs or flush subnormals.
    sizes = random.integers(0x3C00_0000, 0x4400_0000, _NOISE_PERIOD, np.uint32).view(np.float32)
    return _bits((sizes * random.choice(np.float32([-1, 1]), _NOISE_PERIOD)).astype(dtype))


def _noise(shape: Shape, dtype: np.dtype, seed: int) -> np.ndarray:
    return np.resize(_noise_period(dtype, seed)[: math.prod(shape)], shape)


def _bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}")


def _aligned(array: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line, as XLA's buffers do.

    Python's own allocator supplies it, because NumPy asks for huge pages, which XLA does not.
    """
    memory = np.frombuffer(bytearray(array.nbytes + 64), np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Problem:
    """A case's data. Every rival that it gives has had its result checked."""

    def __init__(self, case: Case) -> None:
        self.case = case
        dtype = DTYPES[case.dtype]
        self.stored = [
            np.ascontiguousarray(store(np, _noise(shape, dtype, seed), case.source)).view(dtype)
            for seed, shape in enumerate(case.input_shapes)
        ]
        # NumPy and XLA move uint16 faster than bfloat16, which they convert.
        as_bits = case.dtype == "bf16" and not case.converts
        self._plain = [_bits(x) if as_bits else x for x in self.stored]
        self.expected = [np.ascontiguousarray(y) for y in forms(np, case)["via nchw"](*self._plain)]
        # A peer may multiply by a scale's reciprocal, or fuse the arithmetic, and so round apart.
        self._last_places = int(case.operation.name in ("quantize", "dequantize"))

    @functools.cached_property
    def moved_bytes(self) -> int:
        """The size of a copy with as much traffic: the mean of what is read and written."""
        case, read = self.case, sum(x.nbytes for x in self.stored)
        if isinstance(case.operation, Slice):
            wanted = np.zeros(case.shape, bool)
            wanted[case.operation.index] = True
            lines = store(np, wanted, case.source).reshape(read // _LINE_BYTES, -1)
            read = int(lines.any(axis=1).sum()) * _LINE_BYTES
        return (read + sum(y.nbytes for y in self.expected)) // 2

    def ours(self) -> dict[str, Rival]:
        return on_each_isa(on_stored(self.case), self.stored, self.expected)

    def plain(self) -> Rival:
        """For a conversion: our move of about its bytes between its layouts, in bf16."""
        case = dataclasses.replace(self.case, operation=Reorder(), dtype="bf16")
        if case.source == case.target:
            return copy_rival(self.moved_bytes)
        first = round(case.shape[0] * self.moved_bytes / Problem(case).moved_bytes)
        like = Problem(dataclasses.replace(case, shape=(first, *case.shape[1:])))
        return reusing_output("plain", on_stored(like.case), like.stored).checked(like.expected)

    def peers(self, names: Sequence[str]) -> dict[str, Rival]:
        """Those of `names` that can do the case."""
        makers = {"onednn": self._onednn, "jnp": self._jnp, "torch": self._torch}
        return {name: rival for name in names if (rival := makers[name]())}

    def _jnp(self) -> Rival:
        rivals = [reusing_output(*form, self._plain) for form in forms(jnp, self.case).items()]
        return fastest([rival.checked(self.expected, self._last_places) for rival in rivals])

    def _onednn(self) -> Rival | None:
        case, operation, x = self.case, self.case.operation, _aligned(self.stored[0])
        source, target = (tag(layout, len(case.shape)) for layout in (case.source, case.target))
        out = _aligned(np.zeros_like(self.expected[0]))
        try:
            if case.converts:
                scaling = {key: getattr(operation, key) for key in ("scale", "zero_point", "axis")}
                primitive = onednn.prepare_reorder(x, case.shape, source, target, out, **scaling)
            elif operation.name in ("reorder", "flatten"):
                primitive = onednn.prepare_reorder(x, case.shape, source, target, out.view(x.dtype))
            elif operation.name == "shuffle":
                size = case.shape[1] // operation.groups
                primitive = onednn.prepare_shuffle(x, case.shape, source, 1, size, out=out)
            else:
                return None
        except NotImplementedError:  # For one, it has no bfloat16 shuffle below AVX-512.
            return None
        rival = Rival("oneDNN", lambda: [primitive()], openmp=True)
        return rival.checked(self.expected, self._last_places)

    def _torch(self) -> Rival | None:
        case = self.case
        if case.operation.name != "shuffle" or case.source not in ("nchw", "nhwc"):
            return None
        import torch

        dtype = {"f32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8}[case.dtype]
        axis = 1 if case.source == "nchw" else -1
        x = torch.from_numpy(_aligned(self.stored[0]).view(np.uint8)).view(dtype).movedim(axis, 1)

        def run() -> list[Any]:
            return [torch.channel_shuffle(x, case.operation.groups)]

        stored = run()[0].movedim(1, axis).contiguous().view(torch.uint8)
        Rival("PyTorch", lambda: [stored.numpy()]).checked(self.expected)
        return Rival("PyTorch", run, openmp=True)
