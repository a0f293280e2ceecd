"""`optimize` and `apply`: unchanged programs on blocked arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.experimental import jet
from jax.interpreters import partial_eval

from jax_blocked._array.array import BlockedArray
from jax_blocked._array.tensor import unpack_static
from jax_blocked._moves.reorder import to_blocked, to_dense
from jax_blocked._rewrite import eager
from jax_blocked._rewrite.calls.arguments import Flat, as_argument, call_flat
from jax_blocked._rewrite.calls.state import KERAS_RECIPE, is_keras_layer
from jax_blocked._rewrite.program import run_optimized

# These methods of a Keras model loop over batches on the host.
_KERAS_LOOPS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def optimize(fn: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """A function that computes what `fn` does, and keeps its activations blocked inside.

    Convolutions, dense layers, attention, pools, norms and resizing run as our kernels, with pads,
    biases, residuals and activations fused into them, and consecutive moves become one. All else
    stays as it is, and so does everything on a GPU or a TPU. To train, take `grad(optimize(fn))`.

    Args:
        fn: A function that `jax.jit` accepts, or a module. Arrays among its arguments are traced,
            and all other values are static. NNX modules among them keep their updates.

    Returns:
        A function with the same arguments and results. Without `jit` it traces `fn` in every call,
        so it sees what has changed, and compiles only when the program has.

    Raises:
        TypeError: If `fn` is not callable, or is a Keras model's `fit`, `predict` or the like.

    Example:
        >>> import jax, jax.numpy as jnp, jax_blocked as jb
        >>> def layer(x, kernel):
        ...     return jax.nn.relu(jax.lax.conv(x, kernel, (1, 1), "SAME"))
        >>> jax.jit(jb.optimize(layer))(jnp.ones((1, 3, 8, 8)), jnp.ones((32, 3, 3, 3))).shape
        (1, 32, 8, 8)
    """
    _require_callable(fn, "optimize")
    argument = as_argument(fn)

    @functools.wraps(fn, updated=())
    def optimized(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return call_flat(_run, argument, *args, **kwargs)

    return _OptimizedLayer(optimized) if is_keras_layer(fn) else optimized


class _OptimizedLayer(functools.partial[Result]):
    """A function that might be mistaken for the Keras model that it calls."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"optimize gives a function, which has no {name!r}. To keep the Keras model and "
            f"optimize its `fit` and `predict`, write `{KERAS_RECIPE}`."
        )


def apply(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `fn` as if the `BlockedArray`s among its arguments were ordinary arrays.

    It is rewritten as by `optimize`, so they leave their layouts only for what has no rule.

    Args:
        fn: A function that `jax.jit` accepts, or a module.
        args: Its arguments.
        kwargs: Its keyword arguments.

    Returns:
        The results of `fn`. Each array of the first blocked argument's rank comes in that one's
        layout, and the others are dense.

    Raises:
        TypeError: If `fn` is not callable, or is a Keras model's `fit`, `predict` or the like.
        ShapeError: If an argument has run-time sizes.

    Example:
        >>> import jax, jax.numpy as jnp, jax_blocked as jb
        >>> jb.apply(jax.nn.softmax, jb.to_blocked(jnp.ones((2, 4, 4, 20)), jb.nn.LAYOUT))
        BlockedArray(float32[2,4,4,20], aDbc16d: axis 3 in blocks of 16)
    """
    _require_callable(fn, "apply")
    return call_flat(_run, _on_dense, as_argument(fn), args, kwargs)


def _require_callable(fn: Any, operation: str) -> None:
    if not callable(fn):
        raise TypeError(
            f"{operation}: expected a function or a module first, got {type(fn).__name__}"
        )
    if is_keras_layer(getattr(fn, "__self__", None)) and fn.__name__ in _KERAS_LOOPS:
        raise TypeError(
            f"{operation}: Keras's `{fn.__name__}` cannot be traced. "
            f"Write `{KERAS_RECIPE}`, and then call it as usual."
        )


def _is_blocked(x: Any) -> bool:
    return isinstance(x, BlockedArray)


def _on_dense(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    def is_leaf(x: Any) -> bool:
        """Mapping over a module would copy it."""
        return (
            not isinstance(x, tuple | list | dict)
            and not any(map(_is_blocked, jax.tree.leaves(x, is_leaf=_is_blocked)))
        ) or _is_blocked(x)

    forms = [
        unpack_static(x, "apply").form
        for x in jax.tree.leaves((args, kwargs), is_leaf=_is_blocked)
        if _is_blocked(x)
    ]
    args, kwargs = jax.tree.map(
        lambda x: to_dense(x) if _is_blocked(x) else x, (args, kwargs), is_leaf=is_leaf
    )

    def stored(y: Any) -> Any:
        if forms and isinstance(y, jax.Array | BlockedArray) and y.ndim == forms[0].ndim:
            return to_blocked(y, forms[0].layout)
        return y

    return jax.tree.map(stored, fn(*args, **kwargs), is_leaf=_is_blocked)


def _run(flat: Flat, arrays: list[Any]) -> list[Any]:
    # An operation without operands passes through `grad` and `vmap`, to what lies around them.
    probe = jax.lax.iota(np.int32, 1)
    if isinstance(probe, jet.JetTracer):
        return flat(*arrays)
    is_staged = isinstance(probe, partial_eval.DynamicJaxprTracer)
    if is_staged and not eager.is_tracing():
        return run_optimized(jax.make_jaxpr(flat)(*arrays), arrays)
    return eager.call(flat, arrays, is_staged=is_staged)
