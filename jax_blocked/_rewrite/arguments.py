"""Traces a function of any Python arguments, as a cached function of their arrays alone."""

from __future__ import annotations

import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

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


def _stateful(tree: Any) -> Any:
    """Flax's NNX, if `tree` has any of its objects. Then it has been loaded."""
    nnx = sys.modules.get("flax.nnx")
    kinds = (nnx.Pytree, nnx.Variable) if nnx else ()
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kinds))
    return nnx if any(isinstance(leaf, kinds) for leaf in leaves) else None


def as_argument(fn: Callable[..., Any]) -> Any:
    """`fn` as a pytree, so that the state of a module or of its method is passed and updated."""
    if isinstance(fn, types.MethodType) and _stateful(fn.__self__):
        return jax.tree_util.Partial(fn.__func__, fn.__self__)
    if isinstance(fn, functools.partial) and _stateful((fn.func, fn.args, fn.keywords)):
        return jax.tree_util.Partial(_call, fn.func, *fn.args, **fn.keywords)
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
        nnx = _stateful(call)
        if nnx is None:
            return self._run(_plain_call, call)
        # An NNX object would be copied as a pytree, and its updates lost.
        result, changes = self._run(_stateful_call, nnx.split(call))
        nnx.update(call, nnx.from_flat_state(changes.items()))
        return result

    def _run(self, function: Callable[[Any], Any], argument: Any) -> Any:
        arrays, rest = _parted((function, argument))
        if _is_hashable(rest):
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


class _Changes(dict):  # type: ignore[type-arg]
    """Keys are paths, which do not sort."""


jax.tree_util.register_pytree_node(
    _Changes,
    lambda d: (list(d.values()), tuple(d)),
    lambda keys, values: _Changes(zip(keys, values)),
)


def _stateful_call(split: Any) -> tuple[Any, _Changes]:
    nnx = sys.modules["flax.nnx"]
    call = nnx.merge(*split, copy=True)
    before = {path: jax.tree.leaves(own) for path, own in nnx.to_flat_state(nnx.state(call))}
    result = _plain_call(call)

    def has_changed(path: Any, leaves: list[Any]) -> bool:
        old = before.get(path, ())
        return len(old) != len(leaves) or any(a is not b for a, b in zip(old, leaves))

    after = nnx.to_flat_state(nnx.state(call))
    return result, _Changes(
        (path, own) for path, own in after if has_changed(path, jax.tree.leaves(own))
    )
