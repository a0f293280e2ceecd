"""Images as the network operations read and store them: logical `(..., H, W, C)`, in `LAYOUT`."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_blocked._array.tensor import Tensor, unpack_static
from jax_blocked._layout.errors import LayoutError, ShapeError
from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import Layout, describe
from jax_blocked._layout.shapes import Dim, Shape
from jax_blocked._moves.reorder import reorder
from jax_blocked._nn.operation import Slot
from jax_blocked._xla.blocking import block, require_paddable

LANES = 16
LAYOUT = Layout("nChw16c", axes="nhwc")


def as_image(x: Any, operation: str, channels: Dim = None) -> Tensor:
    """`channels`, where the operation knows them, tell a channels-first input apart."""
    tensor = unpack_static(x, operation)
    form = tensor.form
    if form.ndim < 3:
        raise ShapeError(
            f"{operation}: expected an input of shape (..., H, W, C), got {form.shape}"
        )
    if form.blocks[-3:-1] == (1, 1):
        return tensor
    ways_out = []
    if channels is None or form.shape[-3] == channels or form.shape[-1] != channels:
        ways_out.append(transposing_hint(form))
    if channels is None or form.shape[-1] == channels or form.shape[-3] != channels:
        ways_out.append(
            "If it is channels-last, block it in nn.LAYOUT, which is "
            "Layout('nChw16c', axes='nhwc')."
        )
    raise LayoutError(
        f"{operation}: the input {form.shape} is read as (..., H, W, C), and its layout "
        f"({describe(form.layout, form.ndim)}) blocks a spatial axis. {' '.join(ways_out)}"
    )


def transposing_hint(form: Form, axis: int = -3) -> str:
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
    return Form(LAYOUT, (*batch, *size, channels))


def image_slot(form: Form) -> Slot:
    return Slot(form.stored_shape, is_activation=True)


def stored(tensor: Tensor) -> jax.Array:
    """The data in `LAYOUT`, whatever its padding holds."""
    return in_layout(tensor, LAYOUT).data


def in_layout(tensor: Tensor, layout: Layout) -> Tensor:
    return tensor if layout == tensor.form.layout else reorder(tensor, layout)


def along_channels(values: jax.Array) -> jax.Array:
    """`(..., C)` stored so that it broadcasts against a stored image."""
    return block(values[..., None, None, :], image_form((1, 1), values.shape[-1]))
