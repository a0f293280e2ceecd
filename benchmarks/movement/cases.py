"""The benchmark's cases. Shapes are logical, with the channels second in every layout."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from .operations import (
    Concatenate,
    Convert,
    Flatten,
    Pad,
    PixelShuffle,
    Reorder,
    Shuffle,
    ShuffleParts,
    Slice,
    Split,
)

MAIN_DTYPES = ("f32", "bf16", "int8")

Shape = tuple[int, ...]

# These shuffles have been slow on some CPUs, so every run has them.
_WATCHED = (((16, 72, 56, 56), 8), ((128, 488, 7, 7), 4))
_ACTIVATIONS = (
    ((32, 116, 28, 28), 2),
    ((64, 232, 14, 14), 2),
    ((128, 464, 7, 7), 2),
    ((32, 240, 28, 28), 3),
    ((16, 272, 28, 28), 4),
    ((16, 384, 28, 28), 8),
    ((4, 96, 8, 28, 28), 3),
    ((16, 176, 28, 28), 2),
    ((64, 354, 14, 14), 6),
    *_WATCHED,
)
_OTHER_REORDERS = (
    ((64, 3, 224, 224), "4c"),
    ((512, 512, 3, 3), "OIhw16i16o"),
    ((512, 512, 3, 3), "OIhw4i16o4i"),
    ((4096, 4096), "BA16a16b"),
)
_SMALL = ((1, 116, 28, 28), (1, 464, 7, 7), (1, 24, 4, 4))


@dataclasses.dataclass(frozen=True)
class Case:
    operation: Reorder
    shape: Shape
    dtype: str
    source: str
    target: str

    @property
    def kind(self) -> str:
        stays = self.source == self.target or isinstance(self.operation, Flatten)
        return f"{self.operation.name} {self.source}" + ("" if stays else f" to {self.target}")

    @property
    def converts(self) -> bool:
        return isinstance(self.operation, Convert)

    @property
    def name(self) -> str:
        dtypes = f"{self.dtype} to {self.operation.dtype}" if self.converts else self.dtype
        words = (self.kind, "x".join(map(str, self.shape)), self.operation.detail, dtypes)
        return " ".join(filter(None, words))

    @property
    def input_shapes(self) -> list[Shape]:
        batch, channels, *spatial = self.shape
        return [(batch, part, *spatial) for part in self.operation.input_channels(channels)]


def _rotate(families: Iterable[Sequence[Case]], full: bool) -> list[Case]:
    """Every case, or else one of each family, taking their members in rotation."""
    if full:
        return list(itertools.chain(*families))
    # Families come in threes, so a plain rotation would tie a layout to one dtype.
    return [family[(i + i // 3) % len(family)] for i, family in enumerate(families)]


def _kinds(shape: Shape, groups: int, dtype: str) -> list[Case]:
    pairs = [(dense, blocked) for dense in ("nchw", "nhwc") for blocked in ("8c", "16c")]
    pairs += [(blocked, dense) for dense, blocked in pairs] + [("8c", "16c")]
    return [
        *(Case(Reorder(), shape, dtype, source, target) for source, target in pairs),
        *(Case(Shuffle(groups), shape, dtype, x, x) for x in ("nchw", "nhwc", "8c", "16c")),
        Case(Flatten(), shape, dtype, "16c", "nchw"),
        Case(ShuffleParts(groups), shape, dtype, "16c", "16c"),
    ]


def main(full: bool) -> list[Case]:
    families, always = [], []
    for dtype in MAIN_DTYPES:
        families += zip(*(_kinds(*activation, dtype) for activation in _ACTIVATIONS))
        watched = [case for activation in _WATCHED for case in _kinds(*activation, dtype)]
        always += [case for case in watched if case.operation.name == "shuffle"]
        always += [Case(Reorder(), shape, dtype, "nchw", x) for shape, x in _OTHER_REORDERS]
    return list({case.name: case for case in _rotate(families, full) + always}.values())


def small(full: bool) -> list[Case]:
    kinds = {"reorder nchw to 16c", "reorder nhwc to 16c", "flatten 16c", "shuffle_parts 16c"}
    kinds |= {"shuffle nchw", "shuffle nhwc", "shuffle 16c"}
    families = zip(*(_kinds(shape, 2, "f32") for shape in _SMALL))
    return _rotate([family for family in families if family[0].kind in kinds], full)


def convert(_: bool) -> list[Case]:
    def along(axis: int, count: int, dtype: str) -> Convert:
        return Convert(dtype, np.linspace(0.7, 3.1, count, dtype=np.float32), axis=axis)

    photos, weights, features = (4, 3, 640, 640), (512, 512, 3, 3), (16, 64, 56, 56)
    # ImageNet's deviations, and one whole mean: oneDNN applies its first zero point throughout.
    normalize = (1 / np.float32([58.395, 57.12, 57.375]), 114, 1)
    return [
        Case(Convert("f32", *normalize), photos, "uint8", "nhwc", "16c"),
        Case(Convert("f16", *normalize), photos, "uint8", "nhwc", "16c"),
        Case(Convert("f32", *normalize), photos, "uint8", "nhwc", "nchw"),
        Case(along(0, 512, "int8"), weights, "f32", "nchw", "OIhw4i16o4i"),
        Case(Convert("bf16"), weights, "f32", "nchw", "OIhw16i16o"),
        Case(Convert("bf16"), (32, 116, 28, 28), "f32", "nchw", "16c"),
        Case(Convert("f16"), features, "f32", "nchw", "8c"),
        Case(Convert("f32"), (64, 232, 14, 14), "bf16", "16c", "nhwc"),
        Case(Convert("f32"), features, "f16", "16c", "nchw"),
        Case(Convert("int8", 1.7), features, "f32", "nchw", "32c"),
        Case(Convert("uint8", 1.7, 128), features, "f32", "nhwc", "nhwc"),
        Case(along(1, 240, "int8"), (16, 240, 28, 28), "f32", "nhwc", "16c"),
        Case(along(1, 176, "f32"), (16, 176, 28, 28), "int8", "16c", "nchw"),
        Case(Convert("f16", 0.03), features, "int8", "32c", "nchw"),
    ]


def others(full: bool) -> list[Case]:
    features, deep, wide = (16, 64, 56, 56), (4, 144, 64, 64), (4, 16, 192, 192)
    variants: list[tuple[Sequence[Reorder], Shape]] = [
        ([PixelShuffle(inverse, mode, factor) for factor in (2, 3, 4)], wide if inverse else deep)
        for inverse in (False, True)
        for mode in ("DCR", "CRD")
    ]
    variants += [
        ([Slice(np.s_[:, :, 4:52, 4:52], "crop")], features),
        ([Slice(np.s_[:, 5:53, :, :], "channels 5:53")], features),
        ([Slice(np.s_[:, :, ::2, ::2], "stride 2")], (12, 64, 112, 112)),
        ([Slice(np.s_[:, :, :, ::-1], "flip")], features),
        ([Pad(((0, 0), (0, 0), (1, 1), (1, 1)), "border")], features),
        ([Pad(((0, 0), (3, 5), (0, 0), (0, 0)), "channels")], features),
        ([Concatenate((58, 58))], (32, 116, 28, 28)),
        ([Split((58, 58))], (32, 116, 28, 28)),
    ]
    families = [
        [Case(operation, shape, dtype, x, x) for operation in operations for dtype in MAIN_DTYPES]
        for operations, shape in variants
        for x in ("nchw", "nhwc", "16c")
    ]
    awkward = [
        Case(Reorder(), (16, 120, 28, 28), "f32", "8c", "12c"),
        Case(Reorder(), (16, 105, 28, 28), "bf16", "5c", "7c"),
        Case(Reorder(), (16, 5, 224, 224), "int8", "nchw", "nhwc"),
        Case(Concatenate((3, 1)), (4, 4, 512, 512), "uint8", "nhwc", "nhwc"),
        Case(Split((3, 1)), (4, 4, 512, 512), "uint8", "nhwc", "nhwc"),
        Case(Shuffle(200), (16, 800, 14, 14), "bf16", "16c", "16c"),
        Case(Shuffle(2), (1, 10**6), "f32", "16c", "16c"),
    ]
    return _rotate(families, full) + awkward


def samples(_: bool) -> list[Case]:
    """A few of different kinds, for the sections that vary the machine instead."""
    return [
        Case(Reorder(), (32, 240, 28, 28), "f32", "nchw", "16c"),
        Case(Reorder(), (32, 240, 28, 28), "int8", "16c", "nchw"),
        Case(Shuffle(8), (16, 72, 56, 56), "f32", "nhwc", "nhwc"),
        Case(Shuffle(4), (128, 488, 7, 7), "bf16", "16c", "16c"),
        Case(Convert("int8", 1.7), (16, 64, 56, 56), "f32", "nchw", "32c"),
        Case(PixelShuffle(False, "CRD", 2), (4, 144, 64, 64), "f32", "nchw", "nchw"),
    ]
