"""Any array, blocked or dense, as the operations see it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_blocked._array.array import BlockedArray, from_leaves
from jax_blocked._array.signature import dense_form, form_of, signature_of
from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.form import Form

_WITH_A_MASK = (
    "Code for ordinary arrays does through jax_blocked.apply(fn, x), and so do the methods sum, "
    "mean, max and min. Or compute on x.to_dense(), and keep its zeros out by x.mask()."
)

AT_OWN_ENDS = "Each example ends at its own size. Index it within jax_blocked.apply(fn, x)."


class Tensor(NamedTuple):
    """A stored array with its description."""

    data: jax.Array
    form: Form
    sizes: Any = None

    @property
    def at_full_extent(self) -> "Tensor":
        """Without its sizes, so that whatever lies beyond them counts."""
        return Tensor(self.data, self.form.at_full_extent)


def unpack(x: Any, operation: str) -> Tensor:
    if not isinstance(x, BlockedArray):
        data = as_array(x, operation)
        return Tensor(data, dense_form(data.shape))
    form = form_of(x._signature, x._data, x._sizes)
    sizes = as_array(x._sizes, operation) if form.bounded else None
    return Tensor(as_array(x._data, operation), form, sizes)


def unpack_static(x: Any, operation: str) -> Tensor:
    tensor = unpack(x, operation)
    require_static(tensor.form, operation)
    return tensor


def require_static(form: Form, operation: str, way_out: str = _WITH_A_MASK) -> None:
    if form.bounded:
        raise ShapeError(
            f"{operation}: cannot honour the run-time sizes of shape {form.shape}. {way_out}"
        )


def pack(data: jax.Array, form: Form, sizes: jax.Array | None = None) -> BlockedArray:
    return from_leaves(signature_of(form), (data, sizes))


def pack_like(x: Any, tensor: Tensor) -> Any:
    """Blocked if `x` is, and otherwise dense."""
    return pack(*tensor) if isinstance(x, BlockedArray) else tensor.data


def as_array(x: Any, operation: str) -> jax.Array:
    if isinstance(x, jax.Array):
        return x
    if isinstance(x, list | tuple) and any(isinstance(item, BlockedArray) for item in x):
        raise TypeError(f"{operation}: expected one array, got a {type(x).__name__} of them")
    if not (hasattr(x, "__array__") or isinstance(x, int | float | complex | list | tuple)):
        raise TypeError(
            f"{operation}: expected a BlockedArray or a JAX or NumPy array, got {type(x).__name__}"
        )
    return jnp.asarray(x)


def accumulator(dtype: Any) -> Any:
    """The dtype in which to sum floats of `dtype`."""
    return jnp.float32 if jnp.dtype(dtype).itemsize < 4 else dtype


def divided_by_count(total: jax.Array, count: Any) -> jax.Array:
    """`count` may be symbolic, or past what an operator takes as an int32."""
    return total / jnp.asarray(float(count) if isinstance(count, int) else count, total.dtype)
