"""Images as the network operations read and store them: channels-last, in blocks of 16."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_blocked._array.tensor import Tensor, require_static, unpack
from jax_blocked._layout.errors import LayoutError, ShapeError
from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import Layout, describe
from jax_blocked._layout.shapes import Dim, Shape
from jax_blocked._moves.reorder import reorder
from jax_blocked._xla.blocking import block, require_paddable

LANES = 16
NARROW_DTYPES = jnp.bfloat16, jnp.float16
BYTE_DTYPES = jnp.dtype("int8"), jnp.dtype("uint8")
SMALL_INTEGERS = *BYTE_DTYPES, jnp.int4, jnp.uint4  # Every floating type holds them exactly.
_SPATIAL_LETTERS = {1: "w", 2: "hw", 3: "dhw"}
# For each number of spatial axes.
LAYOUTS = {
    rank: Layout(f"nC{axes}16c", axes=f"n{axes}c") for rank, axes in _SPATIAL_LETTERS.items()
}
LAYOUT = LAYOUTS[2]


class Held(enum.Enum):
    """The type of a stage's array, where its images have a narrow one."""

    NARROW = enum.auto()
    WIDE = enum.auto()  # f32, such as a bias or a sum.
    WIDENED = enum.auto()  # Narrow, but f32 for the kernel.


def widened(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) if x.dtype in NARROW_DTYPES else x


class Slot(NamedTuple):
    """The trailing shape of a stage's operand or result.

    Before it stand the batch axes, which `vmap` adds, and then for an activation the example axes.
    Parameters are shared by the examples, and a result that is one sums over them.
    """

    shape: Shape
    by_example: bool = False
    form: Any = None  # Of the image that it stores.
    before_window: bool = False  # Whether that image is one that a window slides over.
    is_passed_on: bool = False  # Whether it is a result that is the first operand itself.
    held: Held | np.dtype = Held.WIDE

    def dtype(self, images: Any) -> Any:
        if not isinstance(self.held, Held):
            return self.held
        is_narrow = images in NARROW_DTYPES or images in BYTE_DTYPES
        return jnp.float32 if self.held is Held.WIDE and is_narrow else images

    def kernel_dtype(self, images: Any) -> Any:
        return jnp.float32 if self.held is Held.WIDENED else self.dtype(images)


def mapped(function: Callable[..., Any], ndim: int) -> Callable[..., Any]:
    for _ in range(ndim):
        function = jax.vmap(function)
    return function


def image_axes(rank: int) -> str:
    return f"(..., {', '.join(_SPATIAL_LETTERS[rank].upper())}, C)"


def as_image(x: Any, operation: str, rank: int, channels: Dim = None) -> Tensor:
    """`channels`, where the operation knows them, tell a channels-first input apart."""
    tensor = unpack(x, operation)
    form, first, letters = tensor.form, -1 - rank, _SPATIAL_LETTERS[rank]
    if form.ndim <= rank:
        raise ShapeError(
            f"{operation}: a {rank}-D window needs an input of shape {image_axes(rank)}, "
            f"got {form.shape}. Give the window an entry for each spatial axis, and no more."
        )
    if others := [axis for axis in form.bounded if not first <= axis - form.ndim < -1]:
        require_static(form, f"{operation} with a size on axis {others[0]}, which is not spatial")
    if set(form.blocks[first:-1]) == {1}:
        return tensor
    ways_out = []
    if channels is None or form.shape[first] == channels or form.shape[-1] != channels:
        ways_out.append(transposing_hint(form, first))
    if channels is None or form.shape[-1] == channels or form.shape[first] != channels:
        name = "nn.LAYOUT, which is " if rank == 2 else ""
        ways_out.append(
            f"If it is channels-last, block it in {name}"
            f"Layout('nC{letters}16c', axes='n{letters}c')."
        )
    raise LayoutError(
        f"{operation}: the input {form.shape} is read as {image_axes(rank)}, and its layout "
        f"({describe(form.layout, form.ndim)}) blocks a spatial axis. {' '.join(ways_out)}"
    )


def transposing_hint(form: Form, axis: int) -> str:
    """How to make `axis` the channels'."""
    axis %= form.ndim
    axes = (*range(axis), *range(axis + 1, form.ndim), axis)
    return (
        f"If it is channels-first, call jax_blocked.transpose(x, {axes}), which moves no data "
        "for a BlockedArray."
    )


def floating_dtype(operation: str, *arrays: Any) -> Any:
    dtype = jnp.result_type(*arrays)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(
            f"{operation}: expected real floating-point arrays, got {dtype}; use astype"
        )
    require_paddable(dtype)
    return dtype


def image_form(size: Shape, channels: Dim, batch: Shape = ()) -> Form:
    return Form(LAYOUTS[len(size)], (*batch, *size, channels))


def image_slot(form: Form) -> Slot:
    """Here and below, `form` is that of one image."""
    return Slot(form.stored_shape, True, form, held=Held.NARROW)


def channel_slot(form: Form) -> Slot:
    return Slot(form.shape[-1:])


def in_layout(tensor: Tensor, layout: Layout) -> Tensor:
    return tensor if layout == tensor.form.layout else reorder(tensor, layout)


def along_channels(values: jax.Array, form: Form) -> jax.Array:
    """`(..., C)` stored so that it broadcasts against images with one axis for the examples."""
    size = (1,) * (form.ndim - 1)
    spread = values.reshape(*values.shape[:-1], 1, *size, values.shape[-1])
    return block(spread, image_form(size, values.shape[-1]))


def sum_of_pixels(x: jax.Array, form: Form) -> jax.Array:
    """`(C,)`, from stored images with one axis for the examples."""
    return x.sum((0, *range(2, x.ndim - 1))).ravel()[: form.shape[-1]]
