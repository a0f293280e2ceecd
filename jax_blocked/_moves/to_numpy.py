"""What NumPy's functions see of a blocked array."""

from typing import Any

import jax
import numpy as np

from jax_blocked._array.array import BlockedArray, method
from jax_blocked._array.tensor import unpack_static
from jax_blocked._moves.reorder import to_dense

# NumPy hands these to a method of their name, or else to a ufunc, which a BlockedArray refuses.
_WITH_METHOD = (np.sum, np.mean)
_WITHOUT_METHOD = (np.prod, np.max, np.min, np.amax, np.amin, np.ptp, np.any, np.all)


@method("__array__")
def _array(self: BlockedArray, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    if isinstance(self.data, jax.core.Tracer):
        raise TypeError(
            f"A function that takes ordinary arrays got the traced {self}. Call .to_dense() on it "
            "first, or put a ToDense or Flatten layer before Flax's own layers. To stay blocked, "
            "use .map(fn) or the layers of jax_blocked.nnx."
        )
    if copy is False:
        raise ValueError("The logical array of a BlockedArray is a copy; .data is not")
    return np.array(to_dense(self), dtype=dtype, copy=copy)


@method("__array_function__")
def _array_function(self: BlockedArray, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    kwargs = dict(kwargs)
    beyond_method = len(args) > 3 or kwargs.keys() - {"a", "axis", "dtype", "keepdims"}
    if func in _WITHOUT_METHOD or (func in _WITH_METHOD and beyond_method):
        x, *rest = args or [kwargs.pop("a")]
        unpack_static(x, func.__name__)  # Zeros beyond run-time sizes would count.
        args = (np.asarray(x), *rest)
    return np.empty(0).__array_function__(func, (np.ndarray,), args, kwargs)
