"""`optimize` and `apply`: unchanged programs on blocked arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from jax_blocked._array.array import BlockedArray
from jax_blocked._array.tensor import unpack
from jax_blocked._layout.layout import ROW_MAJOR
from jax_blocked._moves.reorder import reorder, to_blocked, to_dense
from jax_blocked._rewrite import eager
from jax_blocked._rewrite.bounded import run_on_sizes
from jax_blocked._rewrite.calls.arguments import (
    Described,
    Flat,
    as_argument,
    call_flat,
    call_traced,
    is_numeric,
)
from jax_blocked._rewrite.calls.state import KERAS_RECIPE, is_initializing, is_keras_layer, rewinder
from jax_blocked._rewrite.program import run_optimized
from jax_blocked._xla.symbols import is_run_time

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

    With run-time sizes, one compilation serves all, and nothing absent is counted. If the batch
    shares its sizes, the result is that of the cropped batch. If it is ragged, each example's is
    that of the cropped example, as a batch of one.

    Args:
        fn: A function that `jax.jit` accepts, or a module.
        args: Its arguments.
        kwargs: Its keyword arguments.

    Returns:
        The results of `fn`. Each array of the first blocked argument's rank comes in that one's
        layout, and the others are dense. An array with an axis of run-time size is a
        `BlockedArray` with those sizes. A row-major one with sizes gives no layout to the results.

    Raises:
        TypeError: If `fn` is not callable, or is a Keras model's `fit`, `predict` or the like.
        ShapeError: If `fn` works across a ragged batch, branches in Python on a run-time size, or
            has an operation without a rule for one. The message names the line.
        jax.errors.JaxRuntimeError: If sizes that `fn` needs to be equal, or to have a factor, are
            not so.

    Example:
        >>> import jax, jax.numpy as jnp, jax_blocked as jb
        >>> jb.apply(jax.nn.softmax, jb.to_blocked(jnp.ones((2, 4, 4, 20)), jb.nn.LAYOUT))
        BlockedArray(float32[2,4,4,20], aDbc16d: axis 3 in blocks of 16)
        >>> jb.apply(lambda x: x[:, -1], jb.with_sizes(jnp.arange(6).reshape(2, 3), {1: [3, 1]}))
        Array([2, 3], dtype=int32)
    """
    _require_callable(fn, "apply")
    if any(unpack(x, "apply").form.bounded for x in _blocked_in((args, kwargs))):
        return _on_sizes(as_argument(fn), args, kwargs)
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


def _blocked_in(tree: Any) -> list[BlockedArray]:
    return list(filter(_is_blocked, jax.tree.leaves(tree, is_leaf=_is_blocked)))


def _replaced(function: Callable[[Any], Any], tree: Any) -> Any:
    """Only what is blocked or a container is looked into, since mapping would copy a module."""

    def is_leaf(x: Any) -> bool:
        return _is_blocked(x) or not (isinstance(x, tuple | list | dict) or _blocked_in(x))

    return jax.tree.map(function, tree, is_leaf=is_leaf)


def _dense(x: Any) -> Any:
    return to_dense(x) if _is_blocked(x) else x


def _stored_like(first: BlockedArray | None, results: Any) -> Any:
    def stored(y: Any) -> Any:
        if first is not None and isinstance(y, jax.Array | BlockedArray) and y.ndim == first.ndim:
            return to_blocked(y, first.layout)
        return y

    return jax.tree.map(stored, results, is_leaf=_is_blocked)


def _on_dense(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    first = next(iter(_blocked_in((args, kwargs))), None)
    args, kwargs = _replaced(_dense, (args, kwargs))
    return _stored_like(first, fn(*args, **kwargs))


def _on_sizes(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    def described(x: Any) -> Any:
        if not isinstance(x, BlockedArray | jax.Array) and not is_numeric(x):
            return x
        tensor = unpack(x, "apply")
        return Described(tensor if tensor.form.is_row_major else reorder(tensor, ROW_MAJOR))

    def call(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        results = _replaced(_dense, fn(*args, **kwargs))
        return _replaced(lambda y: jnp.asarray(y) if is_run_time(y) else y, results)

    def run() -> Any:
        first = next((x for x in _blocked_in((args, kwargs)) if x.layout != ROW_MAJOR), None)
        results = call_traced(run_on_sizes, call, fn, *_replaced(described, (args, kwargs)))
        return _stored_like(first, results)

    if not is_initializing():
        return run()
    # Nothing but a plain call can make Haiku's parameters, and only that draws their keys.
    to_start = rewinder()
    call(fn, *_replaced(_dense, (args, kwargs)))
    to_end = rewinder()
    to_start()
    results = run()
    to_end()
    return results


def _run(flat: Flat, arrays: list[Any]) -> list[Any]:
    is_jet, is_staged, is_frozen = eager.staging()
    if is_jet:
        return flat(*arrays)
    if is_frozen:
        return run_optimized(jax.make_jaxpr(flat)(*arrays), arrays)
    with eager.tracing():
        jaxpr = jax.make_jaxpr(flat)(*arrays)
    return eager.call(jaxpr, arrays, None, is_staged=is_staged)
