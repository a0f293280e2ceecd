"""Spares an eager call its Python, which takes several times as long as a small move does.

If all that a call did to its arrays was one move, a later call like it goes straight to that move.
"""

import contextvars
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np

from jax_blocked._array.array import BlockedArray, from_leaves
from jax_blocked._array.signature import Signature
from jax_blocked._layout.layout import Layout
from jax_blocked._xla.portable import is_portable

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_REPLAYS, _MOST_ITEMS, _MOST_PARTS = 4096, 64, 512
_PLAIN = {bool, str, type, Layout, type(None), type(...), type(jax.numpy.int8)}


class Move(NamedTuple):
    """One that has run."""

    run: Callable[..., Sequence[jax.Array]]
    arrays: Sequence[Any]
    tables: Sequence[Any]
    results: Sequence[Any]


class _Replay(NamedTuple):
    run: Callable[..., Sequence[jax.Array]]
    tables: Sequence[Any]
    signatures: list[Signature | None]  # None for a dense result.
    is_tuple: bool


MOVES = contextvars.ContextVar[list[Move] | None]("the moves of an eager call", default=None)
_replays: dict[Hashable, _Replay] = {}


def replayed(function: Function) -> Function:
    """For a function of an array or a list of them, and then of options."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        arrays: list[Any] = []
        # One flat list is the quickest to make and to compare.
        parts = [function, is_portable(), jax.enable_x64.value, len(args), *kwargs]
        try:
            _describe_arrays(args[0], arrays, parts)
            _describe((*args[1:], *kwargs.values()), parts)
        except (LookupError, AttributeError):
            arrays.clear()
        if not arrays:
            return function(*args, **kwargs)
        key = tuple(parts)
        if (replay := _replays.get(key)) is None:
            moves: list[Move] = []
            token = MOVES.set(moves)
            try:
                result = function(*args, **kwargs)
            finally:
                MOVES.reset(token)
            return _recorded(key, arrays, moves, result)
        run, tables, signatures, is_tuple = replay
        results = run(*arrays, *tables)
        if is_tuple:
            return tuple(map(_packed, signatures, results))
        return _packed(signatures[0], results[0])

    return cast(Function, call)


def _packed(signature: Signature | None, data: jax.Array) -> Any:
    return data if signature is None else from_leaves(signature, (data,))


def _describe_arrays(x: Any, arrays: list[Any], parts: list[Any]) -> None:
    """Adds the stored arrays, and what of them decides a plan."""
    is_list = type(x) is list or type(x) is tuple
    parts += is_list, len(x) if is_list else 1
    for item in x[: _MOST_ITEMS + 1] if is_list else (x,):
        is_blocked = type(item) is BlockedArray
        data = item._data if is_blocked else item
        if len(arrays) == _MOST_ITEMS or (is_blocked and item._sizes is not None):
            raise LookupError
        aval = data.aval
        parts += item._signature if is_blocked else None, type(data)
        parts += aval.shape, aval.dtype, aval.weak_type
        arrays.append(data)


def _describe(options: Sequence[Any], parts: list[Any]) -> None:
    """Parts are equal only for the same types and bits, unlike `1`, `1.0` and `True`."""
    for option in options:
        kind = type(option)
        if kind is int:
            parts.append(option)
        elif kind in _PLAIN or isinstance(option, np.dtype):
            parts += kind, option
        elif kind is float:
            parts += kind, option.hex()
        elif kind is slice:
            parts.append(kind)
            _describe((option.start, option.stop, option.step), parts)
        elif (kind is tuple or kind is list) and len(option) + len(parts) <= _MOST_PARTS:
            parts += kind, len(option)
            _describe(option, parts)
        else:
            raise LookupError


def _recorded(key: Hashable, arrays: list[Any], moves: list[Move], result: Any) -> Any:
    results = result if type(result) is tuple else (result,)
    signatures = [y._signature if type(y) is BlockedArray else None for y in results]
    stored = [y._data if signature else y for y, signature in zip(results, signatures)]
    is_all = len(moves) == 1 and _same(moves[0].arrays, arrays) and _same(moves[0].results, stored)
    if is_all and all(map(_may_keep, moves[0].tables)):
        if len(_replays) >= _MOST_REPLAYS:
            _replays.clear()
        _replays[key] = _Replay(moves[0].run, moves[0].tables, signatures, type(result) is tuple)
    return result


def _may_keep(table: Any) -> bool:
    """Under a mesh, it is tied to that mesh's devices."""
    return not getattr(table, "committed", True) and table.size <= _MOST_PARTS


def _same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))
