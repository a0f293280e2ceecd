"""Traces a function of any Python arguments, as a cached function of their arrays alone."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_blocked._rewrite.modules import has_modules, with_updates

Flat = Callable[..., list[Any]]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Rest:
    """A pytree without its arrays."""

    structure: Any
    leaves: tuple[tuple[Any, Any] | None, ...]  # Each after what tells it from equal ones.

    def filled(self, arrays: Sequence[Any]) -> Any:
        rest = iter(arrays)
        return self.structure.unflatten(
            next(rest) if leaf is None else leaf[1] for leaf in self.leaves
        )


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | jax.Ref) or (
        isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSU"
    )


def _parted(tree: Any) -> tuple[list[Any], _Rest]:
    leaves, structure = jax.tree.flatten(tree)
    # 1 equals True, and 0.0 equals -0.0.
    rest = (None if _is_array(x) else (repr(x) if np.isscalar(x) else type(x), x) for x in leaves)
    return list(filter(_is_array, leaves)), _Rest(structure, tuple(rest))


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _is_staging() -> bool:
    """Whether a program is being built, as under `jit` but not under `grad` or `vmap` alone."""
    return isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer)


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


class Transformed:
    """Calls functions through `transform`, which takes and gives a function of flat arrays."""

    def __init__(self, transform: Callable[[Flat], Flat]) -> None:
        self._transform = transform
        self._cached = jax.jit(self._traced, static_argnums=0, inline=True)

    def __call__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = fn, args, kwargs
        return (
            with_updates(self._run, _plain_call, call)
            if has_modules(call)
            else self._run(_plain_call, call)
        )

    def _run(self, function: Callable[[Any], Any], argument: Any) -> Any:
        arrays, rest = _parted((function, argument))
        traced = [isinstance(x, jax.core.Tracer) for x in arrays]
        if any(traced) and not all(traced) and _is_staging():
            # The others are constants of an enclosing `jit`, which can then be packed.
            results, rest = self._traced(rest, arrays)
        elif _is_hashable(rest):
            results, rest = self._cached(rest, arrays)
        else:
            results, rest = jax.jit(functools.partial(self._traced, rest), inline=True)(arrays)
        return rest.filled(results)

    def _traced(self, rest: _Rest, arrays: list[Any]) -> tuple[list[Any], _Rest]:
        found = []

        def flat(*arrays: Any) -> list[Any]:
            function, argument = rest.filled(arrays)
            results, others = _parted(function(argument))
            found.append(others)
            return results

        return self._transform(flat)(*arrays), found[0]


def _plain_call(call: Any) -> Any:
    fn, args, kwargs = call
    return fn(*args, **kwargs)
