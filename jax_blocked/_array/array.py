"""The blocked array."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeVar

import jax
import numpy as np

from jax_blocked._array.signature import Signature, form_of
from jax_blocked._layout.layout import Layout, describe
from jax_blocked._layout.shapes import Bounded, Shape
from jax_blocked._xla.packing import packed_size
from jax_blocked._xla.sharding import result_aval

Axes: TypeAlias = int | Sequence[int] | None
_Function = TypeVar("_Function", bound=Callable[..., Any])


class BlockedArray:
    """An array stored in a `Layout`. Make one with `to_blocked`, `from_buffer` or `with_sizes`.

    It is a pytree whose leaves are the stored array and any run-time sizes. `+`, `-`, `*`, `/` and
    `**` broadcast logical shapes, and give the first blocked operand's layout. It takes NumPy's
    basic indices: static ints, slices, `None` and `...`. The axes that remain keep their blocks.

    Raises:
        TypeError: If it is constructed, compared, iterated over or used as a truth value, or if an
            index is traced, boolean or an array.
        ShapeError: If an index is out of range. That one is an `IndexError` too.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> xb = jb.to_blocked(jnp.ones((2, 20, 4, 4)), "nChw16c")
        >>> xb.shape, xb.data.shape
        ((2, 20, 4, 4), (2, 2, 4, 4, 16))
        >>> 2 * xb + 1
        BlockedArray(float32[2,20,4,4], aBcd16b: axis 1 in blocks of 16)
        >>> xb[0, 2:, ::-2]
        BlockedArray(float32[18,2,4], Abc16a: axis 0 in blocks of 16)
    """

    __module__ = "jax_blocked"
    __slots__ = ("__weakref__", "_data", "_is_primal", "_signature", "_sizes")

    # NumPy defers to our operators instead of densifying.
    __array_ufunc__ = None

    _data: Any
    _sizes: Any  # int32 (*batch, bounded axes), or None.
    _signature: Signature
    _is_primal: bool  # Whether a function that is being differentiated has just returned it.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Make a BlockedArray with to_blocked, from_buffer or with_sizes")

    @property
    def data(self) -> jax.Array:
        """The stored array: the outer axes in storage order, then the blocks."""
        return self._data

    @property
    def layout(self) -> Layout:
        """Where the elements are stored."""
        return self._signature.layout

    @property
    def shape(self) -> Shape:
        """The logical shape, with a `Bounded` for each axis that has a run-time size."""
        return form_of(self._signature, self._data, self._sizes).shape

    @property
    def ndim(self) -> int:
        """The number of logical axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of logical elements. With run-time sizes it is a `TypeError`, as `len` is."""
        form = form_of(self._signature, self._data, self._sizes)
        if form.bounded:
            raise TypeError(
                f"The size of {self} is known only at run time; use .mask().sum(), or .mean() in "
                "place of dividing by it. The full extent has .mask().size elements."
            )
        return form.count

    @property
    def nbytes(self) -> int:
        """The length of `.tobytes()`: the stored bytes, padding included."""
        return packed_size(math.prod(self._data.shape), self.dtype)

    @property
    def dtype(self) -> np.dtype:
        """The type of the elements."""
        return self._data.dtype

    @property
    def sizes(self) -> tuple[Any, ...]:
        """For each axis an int if static, or else an int32 array of the batch shape."""
        form = form_of(self._signature, self._data, self._sizes)
        return tuple(
            self._sizes[..., form.bounded.index(axis)] if axis in form.bounded else dim
            for axis, dim in enumerate(form.shape)
        )

    @property
    def sharding(self) -> Any:
        """The explicit sharding of the batch axes, which `jax.vmap` looks for."""
        form = form_of(self._signature, self._data, self._sizes)
        return result_aval(jax.typeof(self._data), form.extents, form.batch_ndim).sharding

    def block_until_ready(self) -> BlockedArray:
        """Waits until the array is computed, as for a `jax.Array`.

        Returns:
            The array itself.

        Example:
            >>> import jax.numpy as jnp, jax_blocked as jb
            >>> jb.to_blocked(jnp.ones(6), "A4a").block_until_ready()
            BlockedArray(float32[6], A4a: axis 0 in blocks of 4)
        """
        jax.block_until_ready((self._data, self._sizes))
        return self

    block_until_ready.__module__ = "jax_blocked"  # For pickles, as `method` sets it.

    def __len__(self) -> int:
        if not isinstance(self._data, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
            return 1  # Flax's tabulate puts labels in the leaves, and then asks if this is empty.
        if not self.shape:
            raise TypeError("len() of a BlockedArray with no axes")
        if isinstance(self.shape[0], Bounded):
            raise TypeError(f"The length of {self} is known only at run time; use .sizes[0]")
        return self.shape[0]

    if TYPE_CHECKING:  # The operations add these with @method, each beside its own code.

        def to_dense(self, *, dtype: Any = None) -> jax.Array: ...
        def mask(self) -> jax.Array: ...
        def tobytes(self) -> bytes: ...
        def reshape(
            self, *shape: Any, allowzero: bool = False, layout: Layout | str | None = None
        ) -> BlockedArray: ...
        def transpose(self, *axes: Any) -> BlockedArray: ...
        def astype(self, dtype: Any) -> BlockedArray: ...
        def map(self, fn: Callable[[jax.Array], Any]) -> BlockedArray: ...
        def sum(
            self, axis: Axes = None, keepdims: bool = False, *, dtype: Any = None, out: None = None
        ) -> Any: ...
        def mean(
            self, axis: Axes = None, keepdims: bool = False, *, dtype: Any = None, out: None = None
        ) -> Any: ...
        def max(self, axis: Axes = None, keepdims: bool = False, *, out: None = None) -> Any: ...
        def min(self, axis: Axes = None, keepdims: bool = False, *, out: None = None) -> Any: ...
        def _with_checked_sizes(self) -> BlockedArray: ...
        def __getitem__(self, index: Any) -> BlockedArray: ...
        def __neg__(self) -> BlockedArray: ...
        def __abs__(self) -> BlockedArray: ...
        def __add__(self, other: Any) -> BlockedArray: ...
        def __radd__(self, other: Any) -> BlockedArray: ...
        def __sub__(self, other: Any) -> BlockedArray: ...
        def __rsub__(self, other: Any) -> BlockedArray: ...
        def __mul__(self, other: Any) -> BlockedArray: ...
        def __rmul__(self, other: Any) -> BlockedArray: ...
        def __truediv__(self, other: Any) -> BlockedArray: ...
        def __rtruediv__(self, other: Any) -> BlockedArray: ...
        def __pow__(self, other: Any) -> BlockedArray: ...
        def __rpow__(self, other: Any) -> BlockedArray: ...
        def __float__(self) -> float: ...
        def __int__(self) -> int: ...
        def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray: ...
        def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any: ...

    # Or else Python would iterate by indexing, and libraries would take it for a sequence.
    __iter__ = __reversed__ = None

    def _refuse_comparison(self, *_: object) -> NoReturn:
        raise TypeError(
            "A BlockedArray has no comparisons or truth value. Use jax_blocked.apply(fn, x), "
            "or .to_dense() first."
        )

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = _refuse_comparison

    def __getattr__(self, name: str) -> NoReturn:
        message = f"'BlockedArray' object has no attribute {name!r}"
        if not name.startswith("_") and hasattr(jax.Array, name):
            message += ". Code for ordinary arrays runs on it through jax_blocked.apply(fn, x)."
        raise AttributeError(message, name=name, obj=self)

    def __getstate__(self) -> dict[str, Any]:
        return {"signature": self._signature.to_json(), "data": self._data, "sizes": self._sizes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._signature = Signature.from_json(state["signature"])
        self._data, self._sizes = state["data"], state["sizes"]
        self._is_primal = False

    def __repr__(self) -> str:
        try:
            shape = self.shape
        except (TypeError, ValueError):  # Tree utilities put anything in the leaves.
            return f"BlockedArray(data={self._data!r}, layout={self.layout})"
        dims = ",".join(map(str, shape))
        return f"BlockedArray({self.dtype}[{dims}], {describe(self.layout, len(shape))})"


def method(name: str) -> Callable[[_Function], _Function]:
    """Makes a function the method `name`, so that the class need not import the operations."""

    def add(function: _Function) -> _Function:
        function.__module__ = "jax_blocked"
        function.__name__, function.__qualname__ = name, f"BlockedArray.{name}"
        setattr(BlockedArray, name, function)
        return function

    return add


def from_leaves(signature: Signature, leaves: Iterable[Any]) -> BlockedArray:
    # Transformations pass placeholders for leaves, so validation waits for the first use.
    array = object.__new__(BlockedArray)
    array._data, array._sizes = (*leaves, None)[:2]
    if isinstance(array._data, jax.ShapeDtypeStruct):  # As from jax.export.symbolic_args_specs.
        signature = signature.for_stored_shape(array._data.shape)
    array._signature, array._is_primal = signature, False
    return array
