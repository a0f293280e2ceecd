"""Traces a function of any Python arguments, as a function of their arrays alone."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_blocked._array.tensor import Tensor
from jax_blocked._rewrite.calls.modules import has_modules, refusing_lost_updates, with_updates
from jax_blocked._rewrite.calls.state import is_initializing, with_writes

Flat = Callable[..., list[Any]]
Run = Callable[[Flat, list[Any]], list[Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class Described:
    """An array that reaches a `Run` with its form and its sizes."""

    tensor: Tensor


def is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSU"


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | jax.Ref | Described) or is_numeric(leaf)


def _parted(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """Its arrays, and a function that puts others in their places."""
    leaves, structure = jax.tree.flatten(tree)
    others = [None if _is_array(x) else x for x in leaves]

    def filled(arrays: Sequence[Any]) -> Any:
        rest = iter(arrays)
        return jax.tree.unflatten(structure, [next(rest) if x is None else x for x in others])

    return list(filter(_is_array, leaves)), filled


def as_argument(fn: Callable[..., Any]) -> Any:
    """`fn` as a pytree, so that the state of a module or of its method is passed and updated."""
    if isinstance(fn, types.MethodType) and has_modules(fn.__self__):
        return jax.tree_util.Partial(fn.__func__, fn.__self__)
    if isinstance(fn, functools.partial):
        whole = jax.tree_util.Partial(_call, as_argument(fn.func), *fn.args, **fn.keywords)
        return whole if has_modules(whole) else fn
    return fn


def _call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


def call_flat(run: Run, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs) if is_initializing() else call_traced(run, fn, *args, **kwargs)


def call_traced(run: Run, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`run` traces `fn` as a function of flat arrays. The last trace's writes are applied."""
    call, through = (fn, args, kwargs), functools.partial(_through, run)
    if has_modules(call):
        return with_updates(through, _plain_call, call)
    return through(_plain_call, call)


def _through(run: Run, function: Callable[[Any], Any], argument: Any) -> Any:
    (arrays, filled), found = _parted(argument), []

    # JAX keeps a trace only as long as its function, so nothing outlives this call.
    def flat(*arrays: Any) -> list[Any]:
        with refusing_lost_updates():
            results, filled_results = _parted(with_writes(function, filled(arrays)))
        found.append(filled_results)
        return results

    results = run(flat, arrays)
    result, writes = found.pop()(results)
    for write, value in writes:
        write(value)
    return result


def _plain_call(call: Any) -> Any:
    fn, args, kwargs = call
    return fn(*args, **kwargs)
