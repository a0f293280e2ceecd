"""Spares an eager call its Python, which takes several times as long as a small move does.

If all that a call did to its arrays was one move, a later call like it goes straight to that move.
"""

import contextvars
import functools
import weakref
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
    sizes: Sequence[Any]
    results: Sequence[Any]


class _Replay(NamedTuple):
    run: Callable[..., Sequence[jax.Array]]
    tables: Sequence[Any]
    sizes_count: int
    results: list[tuple[Signature | None, bool]]  # None if it is dense, and whether it has sizes.
    is_tuple: bool
    watches: Sequence[Any] = ()  # Weak references to the arrays in its key.


MOVES = contextvars.ContextVar[list[Move] | None]("the moves of an eager call", default=None)
_replays: dict[Hashable, _Replay] = {}


def replayed(function: Function) -> Function:
    """For a function of an array or a list of them, and then of options."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        arrays: list[Any] = []
        named: list[jax.Array] = []
        # One flat list is the quickest to make and to compare.
        parts = [function, is_portable(), jax.enable_x64.value, len(args), *kwargs]
        try:
            sizes = _describe_arrays(args[0], arrays, parts)
            _describe((*args[1:], *kwargs.values()), parts, named)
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
            if len(moves) == 1 and (replay := _replay_of(moves[0], arrays, sizes, result)):
                _keep(key, replay, named)
            return result
        run, tables, sizes_count, results, is_tuple, _ = replay
        stored = run(*arrays, *tables, *[sizes] * sizes_count)
        if is_tuple:
            return tuple(_packed(*kind, data, sizes) for kind, data in zip(results, stored))
        return _packed(*results[0], stored[0], sizes)

    return cast(Function, call)


def _packed(signature: Signature | None, has_sizes: bool, data: jax.Array, sizes: Any) -> Any:
    return from_leaves(signature, (data, sizes) if has_sizes else (data,)) if signature else data


def _describe_arrays(x: Any, arrays: list[Any], parts: list[Any]) -> Any:
    """Adds the stored arrays, and what of them decides a plan. Gives their run-time sizes."""
    is_list, sizes = type(x) is list or type(x) is tuple, None
    parts += is_list, len(x) if is_list else 1
    for item in x[: _MOST_ITEMS + 1] if is_list else (x,):
        is_blocked = type(item) is BlockedArray
        data, sizes = (item._data, item._sizes) if is_blocked else (item, None)
        if len(arrays) == _MOST_ITEMS or (is_list and sizes is not None):
            raise LookupError  # The sizes of several have to be compared.
        aval = data.aval
        parts += item._signature if is_blocked else None, type(data)
        parts += aval.shape, aval.dtype, aval.weak_type
        arrays.append(data)
    if sizes is not None:
        parts += type(sizes), sizes.shape, sizes.dtype
    return sizes


def _describe(options: Sequence[Any], parts: list[Any], named: list[jax.Array]) -> None:
    """Parts are equal only for the same types and bits, unlike `1`, `1.0` and `True`.

    An array of JAX's never changes, so it is `named` by its identity.
    """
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
            _describe((option.start, option.stop, option.step), parts, named)
        elif (kind is tuple or kind is list) and len(option) + len(parts) <= _MOST_PARTS:
            parts += kind, len(option)
            _describe(option, parts, named)
        elif kind is np.ndarray or isinstance(option, np.number):
            if option.size > _MOST_PARTS or option.dtype.hasobject:
                raise LookupError
            parts += kind, option.dtype, option.shape, option.tobytes()
        elif isinstance(option, jax.Array) and not isinstance(option, jax.core.Tracer):
            parts += kind, id(option), option.is_deleted()
            named.append(option)
        else:
            raise LookupError


def _replay_of(move: Move, arrays: list[Any], sizes: Any, result: Any) -> _Replay | None:
    """If the move was all that led to the result."""
    results = result if type(result) is tuple else (result,)
    leaves = [
        (y._signature, y._data, y._sizes) if type(y) is BlockedArray else (None, y, None)
        for y in results
    ]
    is_all = _same(move.arrays, arrays) and _same(move.results, [data for _, data, _ in leaves])
    used = (*move.sizes, *(own for *_, own in leaves if own is not None))
    if not is_all or any(x is not sizes for x in used) or not all(map(_may_keep, move.tables)):
        return None
    kinds = [(signature, own is not None) for signature, _, own in leaves]
    return _Replay(move.run, move.tables, len(move.sizes), kinds, type(result) is tuple)


def _keep(key: Hashable, replay: _Replay, named: list[jax.Array]) -> None:
    """Until an array in its key is freed, which a table that is that array would prevent."""
    if any(table is array for table in replay.tables for array in named):
        replay = replay._replace(tables=[table.copy() for table in replay.tables])
    if len(_replays) >= _MOST_REPLAYS:
        _replays.clear()
    forget = functools.partial(_replays.pop, key)
    _replays[key] = replay._replace(watches=[weakref.ref(array, forget) for array in named])


def _may_keep(table: Any) -> bool:
    """Under a mesh, it is tied to that mesh's devices."""
    return not getattr(table, "committed", True) and table.size <= _MOST_PARTS


def _same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))
