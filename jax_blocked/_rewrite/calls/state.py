"""Carries out of a trace what Keras, Haiku and Linen layers write to state that is no argument.

Left there, it would be leaked tracers. A package is looked at only if the caller has loaded it.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
from jax.interpreters import partial_eval

KERAS_RECIPE = "model.stateless_call = jb.optimize(model.stateless_call)"

# A function to call after the trace, and its argument, which may hold arrays.
Write = tuple[Callable[[Any], Any], Any]


def with_writes(function: Callable[[Any], Any], argument: Any) -> tuple[Any, list[Write]]:
    """Its result, and the writes that are left to do."""
    writes: list[Write] = []
    with contextlib.ExitStack() as stack:
        for name, watch in ("keras", _keras), ("haiku", _haiku), ("flax.linen", _linen):
            if package := sys.modules.get(name):
                stack.enter_context(watch(package, writes))
        result = function(argument)
    return result, writes


def rewinder() -> Callable[[], None]:
    """Gives a function that undoes what a trace has done to the Haiku or Linen module around it.

    A second trace would otherwise give new layers the next names, and so other layers' weights.
    """
    held, keys = [], None
    if _in_haiku():
        haiku, frame = sys.modules["haiku"], sys.modules["haiku._src.base"].current_frame()
        keys = haiku.maybe_get_rng_sequence_state()
        held += [frame.counter_stack.peek(), frame.used_names_stack.peek(), frame.state]
    if linen := sys.modules.get("flax.linen"):
        held += _held_by(_running(linen))
    copies = [(x, x.copy()) for x in _containers(held)]

    def rewind() -> None:
        for container, copy in copies:
            container.clear()
            container.update(copy)
        if keys:
            haiku.replace_rng_sequence_state(keys)

    return rewind


def _held_by(module: Any) -> Iterator[Any]:
    """What a bound Linen module and those below it change when they run."""
    if scope := getattr(module, "scope", None):
        state = module._state
        yield from (state.autoname_cursor, state.children, scope.reservations, scope.rng_counters)
        yield from (scope.root._variables, scope._variables)
        for child in state.children.values():
            yield from _held_by(child)


def _containers(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, dict | set):
            yield item
            yield from _containers(item.values() if isinstance(item, dict) else ())


def _running(linen: Any) -> Any:
    """The module that is running, if any. Flax has no public name for it."""
    return linen.module._context.module_stack[-1]


def is_initializing() -> bool:
    """Whether Haiku is making parameters. Nothing but the making can write those."""
    return _in_haiku() and sys.modules["haiku"].running_init()


def is_keras_layer(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("keras"), "Layer", ()))


@functools.cache
def _keras_scope(keras: Any) -> Any:
    class Scope(keras.StatelessScope):  # type: ignore[name-defined]
        """Sees what the scope around it does, and keeps the variables that are assigned."""

        def __init__(self) -> None:
            super().__init__(collect_losses=True, initialize_variables=False)
            self.assigned: dict[int, tuple[Any, Any]] = {}

        def add_update(self, update: Any) -> None:
            super().add_update(update)
            self.assigned[id(update[0])] = update

        def get_current_value(self, variable: Any) -> Any:
            value = super().get_current_value(variable)
            if value is None and self.original_scope:
                return self.original_scope.get_current_value(variable)
            return variable._value if value is None else value

    return Scope


@contextlib.contextmanager
def _keras(keras: Any, writes: list[Write]) -> Iterator[None]:
    def initialize(_: None) -> None:
        """Leaving a scope makes the weights of the layers that were built within one."""
        with jax.core.eval_context(), keras.StatelessScope():
            pass

    def assign(variable: Any, value: Any) -> None:
        if isinstance(value, jax.core.Tracer) and not scope.original_scope:
            raise _keras_error("updates a variable under `jit` or another transformation")
        variable.assign(value)

    def drop_loss(value: Any) -> None:
        """Under `jit` alone, nothing could read it afterwards."""
        if scope.original_scope or not isinstance(value, partial_eval.DynamicJaxprTracer):
            raise _keras_error("adds a loss")

    if not hasattr(keras, "StatelessScope") or keras.backend.backend() != "jax":
        yield
        return
    with _keras_scope(keras)() as scope:
        yield
    if getattr(scope.original_scope, "collect_losses", True):
        writes += ((drop_loss, loss) for loss in scope.losses)
    writes.append((initialize, None))
    writes += (
        (functools.partial(assign, variable), value) for variable, value in scope.assigned.values()
    )


def _keras_error(deed: str) -> ValueError:
    return ValueError(
        f"optimize: a Keras layer {deed}, which only a stateless call can pass on. "
        f"Write `{KERAS_RECIPE}`, and call that, `fit` or `predict`."
    )


def _in_haiku() -> bool:
    if "haiku" not in sys.modules:
        return False
    try:
        sys.modules["haiku"].running_init()
    except ValueError:
        return False
    return True


@contextlib.contextmanager
def _haiku(haiku: Any, writes: list[Write]) -> Iterator[None]:
    def set_state(path: tuple[str, ...], value: Any) -> None:
        with haiku.name_scope(haiku.force_name(path[0])):
            haiku.set_state(path[1], value)

    def state() -> dict[tuple[str, ...], Any]:
        return {
            (module, name): value
            for module, entries in haiku.get_current_state().items()
            for name, value in entries.items()
        }

    if not _in_haiku():
        yield
        return
    before, (key, spares) = state(), haiku.maybe_get_rng_sequence_state() or (None, ())
    yield
    writes += _changes(before, state(), set_state)
    after = haiku.maybe_get_rng_sequence_state()
    if after and (after[0] is not key or len(after[1]) != len(spares)):
        writes.append((haiku.replace_rng_sequence_state, after))


@contextlib.contextmanager
def _linen(linen: Any, writes: list[Write]) -> Iterator[None]:
    def put(path: tuple[str, ...], value: Any) -> None:
        for name in path[:1:-1]:
            value = {name: value}
        scope.root.put_variable(*path[:2], value)

    scope: Any = getattr(_running(linen), "scope", None)
    if scope is None:
        yield
        return
    before = dict(_entries(scope.root.mutable_variables()))
    yield
    writes += _changes(before, dict(_entries(scope.root.mutable_variables())), put)


def _entries(tree: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not isinstance(tree, Mapping):
        yield path, tree
        return
    for name, entry in tree.items():
        yield from _entries(entry, (*path, name))


def _changes(
    before: Mapping[Any, Any], after: Mapping[Any, Any], write: Callable[[Any, Any], None]
) -> list[Write]:
    return [
        (functools.partial(write, path), value)
        for path, value in after.items()
        if before.get(path) is not value
    ]
