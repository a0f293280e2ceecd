"""Pixel shuffle: between channels and blocks of pixels."""

from __future__ import annotations

import dataclasses
import functools
from functools import cached_property
from typing import Any

from jax import lax

from jax_blocked._array.tensor import Tensor, pack_like, unpack_static
from jax_blocked._layout.arguments import as_axis, as_int, brief, is_long
from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.form import Form
from jax_blocked._layout.shapes import SYMBOLIC_HINT, Shape, require_countable
from jax_blocked._moves.movement import Copy, SameRank, define_move, is_view
from jax_blocked._moves.replay import replayed
from jax_blocked._xla.blocking import block, unblock
from jax_blocked._xla.custom_call import custom_call, descriptor
from jax_blocked._xla.primitive import Arrays

_MODES = ("DCR", "CRD")  # Exported programs store the index.


@replayed
def depth_to_space(x: Any, factor: int, *, axis: int, mode: str) -> Any:
    """Pixel shuffle: each pixel's `C` channels become `factor` by `factor` pixels.

    Args:
        x: A `BlockedArray`, or a JAX or NumPy array.
        factor: By how much the height and the width grow. Its square divides `C`.
        axis: The channels': the third from last for `(..., C, H, W)`, or the last for
            `(..., H, W, C)`.
        mode: ONNX's. `"DCR"` reads the channels as `(factor, factor, C // factor**2)`, as
            TensorFlow does, and `"CRD"` as `(C // factor**2, factor, factor)`, as PyTorch does.

    Returns:
        The larger image, in the layout of `x`.

    Raises:
        ShapeError: If `factor` does not divide, `axis` is neither of those, or `x` is bounded.
        ValueError: If `mode` is unknown.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> jb.depth_to_space(jnp.arange(8).reshape(8, 1, 1), 2, axis=0, mode="CRD").tolist()
        [[[0, 1], [2, 3]], [[4, 5], [6, 7]]]
    """
    return _pixel_shuffle(x, factor, axis, mode, inverse=False)


@replayed
def space_to_depth(x: Any, factor: int, *, axis: int, mode: str) -> Any:
    """Undoes `depth_to_space`: `factor` by `factor` pixels become the channels of one.

    Args:
        x: A `BlockedArray`, or a JAX or NumPy array.
        factor: By how much the height and the width shrink. It divides both.
        axis: The channels', as for `depth_to_space`.
        mode: `"DCR"`, the order of ONNX's `SpaceToDepth` and of TensorFlow, or `"CRD"`, PyTorch's.

    Returns:
        The smaller image, in the layout of `x`.

    Raises:
        ShapeError: If `factor` does not divide, `axis` is no channels' axis, or `x` is bounded.
        ValueError: If `mode` is unknown.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> jb.space_to_depth(jnp.arange(8).reshape(2, 2, 2), 2, axis=0, mode="DCR").ravel()
        Array([0, 4, 1, 5, 2, 6, 3, 7], dtype=int32)
    """
    return _pixel_shuffle(x, factor, axis, mode, inverse=True)


def _pixel_shuffle(x: Any, factor: Any, axis: Any, mode: Any, inverse: bool) -> Any:
    operation = _name(inverse)
    data, form, _ = unpack_static(x, operation)
    if not isinstance(mode, str) or is_long(mode) or mode.strip().upper() not in _MODES:
        raise (ValueError if isinstance(mode, str) else TypeError)(
            f"{operation}: mode must be 'DCR' (TensorFlow's order) or 'CRD' (PyTorch's), "
            f"got {brief(mode)}"
        )
    if form.ndim < 3:
        raise ShapeError(f"{operation}: needs channels, height and width, got shape {form.shape}")
    channels = as_axis(axis, form.ndim, operation) - form.ndim
    if channels not in (-3, -1):
        raise ShapeError(
            f"{operation}: the channels' axis must be the third from last or the last of "
            f"{form.shape}, got axis {axis}. Transpose first."
        )
    factor = as_int(factor, f"{operation}: factor")
    if factor < 1:
        raise ShapeError(f"{operation}: factor must be positive, got {factor}")
    axes = (-3, -2, -1) if channels == -3 else (-1, -3, -2)
    move, target = _plan(form, axes, factor, mode.strip().upper(), inverse)
    return pack_like(x, Tensor(move(data)[0], target))


def _name(inverse: bool) -> str:
    return "space_to_depth" if inverse else "depth_to_space"


@functools.lru_cache(maxsize=4096)
def _plan(
    source: Form, axes: tuple[int, int, int], factor: int, mode: str, inverse: bool
) -> tuple[PixelShuffle, Form]:
    shape = list(source.shape)
    for axis, role in zip(axes, ("channels", "height", "width")):
        ratio, size = factor**2 if role == "channels" else factor, shape[axis]
        shrinks = (role == "channels") != inverse
        if shrinks and size % ratio != 0:
            raise ShapeError(
                f"{_name(inverse)}: factor {factor} needs {ratio} to divide the {role}, axis "
                f"{axis % source.ndim} of {source.shape} with size {size}"
                f"{'' if isinstance(size, int) else SYMBOLIC_HINT}"
            )
        shape[axis] = size // ratio if shrinks else size * ratio
    target = Form(source.layout, tuple(shape))
    require_countable(target.stored_shape, _name(inverse))
    first = min(source.batch_ndim, source.ndim - 3)
    move = PixelShuffle(source.trailing(first), target.trailing(first), axes, factor, mode, inverse)
    return move, target


@dataclasses.dataclass(frozen=True)
class PixelShuffle(SameRank, Copy):
    primitive = define_move("blocked_pixel_shuffle")

    source: Form
    target: Form
    axes: tuple[int, int, int]  # Channels, height and width, from the end.
    factor: int
    mode: str
    inverse: bool

    @property
    def name(self) -> str:
        return _name(self.inverse)

    @cached_property
    def passes(self) -> int:
        return int(self.factor > 1 or not is_view(self.source, self.target))

    def transposed(self) -> PixelShuffle:
        return dataclasses.replace(
            self, source=self.target, target=self.source, inverse=not self.inverse
        )

    def native(self, xs: Arrays, sizes: Arrays) -> Arrays:
        return custom_call(
            "jax_blocked_pixel_shuffle_v1",
            xs,
            self.results(xs[0]),
            batch_ndim=len(self.batch_shape(xs[0])),
            source=descriptor(self.source),
            target=descriptor(self.target),
            axes=[axis + self.source.ndim for axis in self.axes],
            factor=self.factor,
            mode=_MODES.index(self.mode),
            inverse=int(self.inverse),
        )

    def portable(self, xs: Arrays, sizes: Arrays) -> Arrays:
        # Both sides have the same five digits: c, the pixel (h, w), and the place (i, j) within it.
        depth = "ijc" if self.mode == "DCR" else "cij"
        deep, wide = (depth + "hw", "chiwj") if self.axes[0] == -3 else ("hw" + depth, "hiwjc")
        old, new = (wide, deep) if self.inverse else (deep, wide)
        c, h, w = ((self.target if self.inverse else self.source).shape[a] for a in self.axes)
        extents = {"c": c // self.factor**2, "h": h, "w": w, "i": self.factor, "j": self.factor}

        x = unblock(xs[0], self.source)
        leading: Shape = x.shape[:-3]
        x = lax.reshape(x, (*leading, *(extents[digit] for digit in old)))
        x = lax.transpose(x, (*range(len(leading)), *(len(leading) + old.index(d) for d in new)))
        return [block(lax.reshape(x, leading + self.target.shape[-3:]), self.target)]
