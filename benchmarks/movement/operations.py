"""What a case does, twice: in jax_blocked, and in plain operations on logical arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np

import jax_blocked as jb

DTYPES = {
    "f32": np.dtype(np.float32),
    "bf16": np.dtype(jnp.bfloat16),
    "f16": np.dtype(np.float16),
    "int8": np.dtype(np.int8),
    "uint8": np.dtype(np.uint8),
}

Arrays = Sequence[Any]


def _ordered(per_axis: Sequence[Any], axis: int) -> tuple[Any, ...]:
    """Moves the channels' entry to where the channels are."""
    return tuple(per_axis) if axis == 1 else (per_axis[0], *per_axis[2:], per_axis[1])


def swap_groups(x: Any, groups: int, axis: int) -> Any:
    split = x.reshape(*x.shape[:axis], groups, -1, *x.shape[axis + 1 :])
    return split.swapaxes(axis, axis + 1).reshape(x.shape)


class Reorder:
    """Changes only the layout. The other operations extend it."""

    name = "reorder"
    detail = ""  # For the case's name.
    spares_channels = False  # Then `plain` also works on an array that is stored in blocks.

    def input_channels(self, channels: int) -> Sequence[int]:
        return [channels]

    def ours(self, xs: Arrays, layout: str) -> Arrays:
        return [jb.to_blocked(xs[0], layout)]

    def plain(self, xp: ModuleType, xs: Arrays, axis: int) -> Arrays:
        """`xp` is NumPy or jax.numpy. The channels are at `axis`: 1, or the last."""
        return xs


class Flatten(Reorder):
    name = "flatten"

    def ours(self, xs: Arrays, layout: str) -> Arrays:
        return [jb.reshape(xs[0], (0, -1))]

    def plain(self, xp: ModuleType, xs: Arrays, axis: int) -> Arrays:
        return [xs[0].reshape(len(xs[0]), -1)]


@dataclass
class Shuffle(Reorder):
    name = "shuffle"
    groups: int

    @property
    def detail(self) -> str:
        return f"g{self.groups}"

    def ours(self, xs: Arrays, layout: str) -> Arrays:
        return [jb.shuffle(xs[0], self.groups, axis=1)]

    def plain(self, xp: ModuleType, xs: Arrays, axis: int) -> Arrays:
        return xp.split(swap_groups(xp.concatenate(xs, axis), self.groups, axis), len(xs), axis)


class ShuffleParts(Shuffle):
    name = "shuffle_parts"

    def input_channels(self, channels: int) -> Sequence[int]:
        return [channels // 2] * 2

    def ours(self, xs: Arrays, layout: str) -> Arrays:
        return jb.shuffle_parts(xs, self.groups, axis=1)


@dataclass
class Concatenate(Reorder):
    name = "concatenate"
    channels: tuple[int, ...]

    @property
    def detail(self) -> str:
        return "+".join(map(str, self.channels))

    def input_channels(self, channels: int) -> Sequence[int]:
        return self.channels

    def ours(self, xs: Arrays, layout: str) -> Arrays:
        return [jb.concatenate(xs, 1)]

    def plain(self, xp: ModuleType, xs: Arrays, axis: int) -> Arrays:
        return [xp.concatenate(xs, axis)]


class Split(Concatenate):
    name = "split"

    def input_channels(self, channels: int) -> Sequence[int]:
        return [channels]

    def ours(self, xs: Arrays, layout: str) -> Arrays:
        return jb.split(xs[0], list(accumulate(self.channels[:-1])), 1)

    def plain(self, xp: ModuleType, xs: Arrays, axis: int) -> Arrays:
        return xp.split(xs[0], list(accumulate(self.channels[:-1])), axis)


@dataclass
class Slice(Reorder):
    name = "slice"
    index: tuple[slice, ...]
    detail: str

    @property
    def spares_channels(self) -> bool:
        return self.index[1] == slice(None)

    def ours(self, xs: Arrays, layout: str) -> Arrays:
        return [xs[0][self.index]]

    def plain(self, xp: ModuleType, xs: Arrays, axis: int) -> Arrays:
        return [xs[0][_ordered(self.index, axis)]]


@dataclass
class Pad(Reorder):
    name = "pad"
    widths: tuple[tuple[int, int], ...]
    detail: str

    @property
    def spares_channels(self) -> bool:
        return not any(self.widths[1])

    def ours(self, xs: Arrays, layout: str) -> Arrays:
        return [jb.pad(xs[0], self.widths)]

    def plain(self, xp: ModuleType, xs: Arrays, axis: int) -> Arrays:
        blocks = ((0, 0),) * (xs[0].ndim - len(self.widths))
        return [xp.pad(xs[0], _ordered(self.widths, axis) + blocks)]


@dataclass
class PixelShuffle(Reorder):
    inverse: bool
    mode: str
    factor: int

    @property
    def name(self) -> str:
        return "space_to_depth" if self.inverse else "depth_to_space"

    @property
    def detail(self) -> str:
        return f"{self.mode} by {self.factor}"

    def ours(self, xs: Arrays, layout: str) -> Arrays:
        return [getattr(jb, self.name)(xs[0], self.factor, axis=1, mode=self.mode)]

    def plain(self, xp: ModuleType, xs: Arrays, axis: int) -> Arrays:
        # Each axis is a word of digits, where (i, j) is the place within the pixel (h, w).
        deep = _ordered(["n", "ijc" if self.mode == "DCR" else "cij", "h", "w"], axis)
        wide = _ordered(["n", "c", "hi", "wj"], axis)
        old, new = (wide, deep) if self.inverse else (deep, wide)
        sizes = dict.fromkeys("ij", self.factor)
        for word, size in zip(old, xs[0].shape):
            sizes[word.strip("ij")] = size // self.factor ** (len(word) - 1)
        digits = "".join(old)
        x = xs[0].reshape([sizes[digit] for digit in digits])
        x = x.transpose([digits.index(digit) for digit in "".join(new)])
        return [x.reshape([sizes[w.strip("ij")] * self.factor ** (len(w) - 1) for w in new])]


@dataclass
class Convert(Reorder):
    """With a scale, it quantizes into an integer type and dequantizes into any other."""

    dtype: str
    scale: Any = None
    zero_point: Any = None
    axis: int | None = None

    @property
    def name(self) -> str:
        if self.scale is None:
            return "convert"
        return "quantize" if DTYPES[self.dtype].kind in "iu" else "dequantize"

    @property
    def detail(self) -> str:
        return "" if self.axis is None else f"scales along {self.axis}"

    def ours(self, xs: Arrays, layout: str) -> Arrays:
        dtype = DTYPES[self.dtype]
        if self.scale is None:
            return [jb.to_blocked(xs[0], layout, dtype=dtype)]
        scaling = (self.scale, 0 if self.zero_point is None else self.zero_point)
        return [getattr(jb, self.name)(xs[0], *scaling, dtype=dtype, axis=self.axis, layout=layout)]

    def plain(self, xp: ModuleType, xs: Arrays, axis: int) -> Arrays:
        x, dtype = xs[0].astype(np.float32), DTYPES[self.dtype]
        if self.scale is not None:
            shape = _ordered([-1 if a == self.axis else 1 for a in range(x.ndim)], axis)
            scale = np.float32(self.scale).reshape(shape)
            zero = np.float32(0 if self.zero_point is None else self.zero_point).reshape(shape)
            if self.name == "quantize":
                x = xp.clip(xp.round(x / scale) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
            else:
                x = (x - zero) * scale
        return [x.astype(dtype)]
