"""Runs a function on arrays with run-time sizes, for `apply`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr

from jax_blocked._array.tensor import pack
from jax_blocked._nn.operation import varying
from jax_blocked._rewrite import eager
from jax_blocked._rewrite.calls.arguments import Flat
from jax_blocked._rewrite.program import run_optimized
from jax_blocked._rewrite.sizes.tracing import Batch, Traced, aligned
from jax_blocked._xla.jaxprs import opened
from jax_blocked._xla.primitive import changing_as, chosen, substituted


def run_on_sizes(flat: Flat, arrays: list[Any]) -> list[Any]:
    is_frozen = eager.staging().is_frozen
    with contextlib.nullcontext() if is_frozen else eager.tracing():
        first, *others = Batch(flat, arrays).traced()
    sizes, forms = first.operands[0], first.sizing.forms(first.jaxpr, first.operands[0])
    runs = [functools.partial(_guarded, traced, is_frozen) for traced in (first, *others)]
    found = lax.cond((sizes != sizes.min(0)).any(), *runs) if others else runs[0]()
    leaves = iter(found[len(forms) :])
    return [pack(y, form, next(leaves)) if form.bounded else y for y, form in zip(found, forms)]


def _run(traced: Traced, is_frozen: bool) -> list[Any]:
    jaxpr, sizing, operands = traced
    if is_frozen:
        return run_optimized(jaxpr, operands, sizing=sizing)
    return eager.call(jaxpr, operands, sizing, is_staged=eager.staging().is_staged)


def _guarded(traced: Traced, is_frozen: bool) -> list[Any]:
    """The mean of an empty example is NaN, and times a cotangent of 0 would spoil the weights'.

    So derivatives are those of a program in which it is finite.
    """
    jaxpr, sizing, operands = traced = aligned(traced)
    given, count, body = [*operands, *jaxpr.consts], len(operands), opened(jaxpr)
    # What is concrete stays so, for packing.
    flags = [isinstance(x, jax.core.Tracer) for x in given]
    dims = sizing.reduced_dims(jaxpr)
    if not dims or not any(flags) or jaxpr.effects:
        return _run(traced, is_frozen)
    fixed = substituted(given, flags, [None] * sum(flags))

    def run(is_finite: bool, *arrays: Any) -> list[Any]:
        both = substituted(fixed, flags, arrays)
        changed = dataclasses.replace(sizing, is_finite=is_finite)
        return _run(Traced(ClosedJaxpr(body, both[count:]), changed, both[:count]), is_frozen)

    function = jax.custom_jvp(functools.partial(run, False))

    @functools.partial(function.defjvp, symbolic_zeros=True)
    def _(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moving = [
            not isinstance(t, SymbolicZero) and t.dtype != jax.dtypes.float0 for t in tangents
        ]
        finite = varying(functools.partial(run, True), primals, moving)
        results, changes = jax.jvp(finite, chosen(primals, moving), chosen(tangents, moving))
        has_empty = sizing.is_any_zero(dims, substituted(fixed, flags, primals)[0])
        exact = lax.cond(
            has_empty,
            lambda: run(False, *lax.stop_gradient(primals)),
            lambda: lax.stop_gradient(results),
        )
        return list(map(changing_as, exact, results)), changes

    return function(*chosen(given, flags))
