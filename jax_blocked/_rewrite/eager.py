"""Calls without `jit`. Each is traced anew, and only its compilation is cached, by its program.

Every array that the program reads is an operand, so the cache holds none of the caller's objects.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import jet
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import partial_eval

from jax_blocked._rewrite.program import likely_platform, run_optimized
from jax_blocked._rewrite.sizes.sizing import Sizing
from jax_blocked._xla.program import Program, as_program

_CACHED_PROGRAMS = 256
_TRACING = contextvars.ContextVar("tracing an eager call", default=False)


class Staging(NamedTuple):
    is_jet: bool
    is_staged: bool  # Whether a program is being built.
    is_frozen: bool  # Whether that is not an eager call's, whose constants may change.


def staging() -> Staging:
    # An operation without operands passes through `grad` and `vmap`, to what lies around them.
    probe = jax.lax.iota(np.int32, 1)
    is_staged = isinstance(probe, partial_eval.DynamicJaxprTracer)
    return Staging(isinstance(probe, jet.JetTracer), is_staged, is_staged and not _TRACING.get())


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    token = _TRACING.set(True)
    try:
        yield
    finally:
        _TRACING.reset(token)


def call(
    traced: Any, arrays: Sequence[Any], sizing: Sizing | None, *, is_staged: bool
) -> list[Any]:
    """The results of the rewritten jaxpr. It `is_staged` within another eager call."""
    is_transformed = any(isinstance(x, jax.core.Tracer) for x in (*arrays, *traced.consts))
    sizes, arrays = arrays[: bool(sizing)], arrays[bool(sizing) :]
    program, operands = as_program(traced, arrays, keeps_rules=is_transformed)
    operands = [*sizes, *operands]
    platform = None if is_staged else likely_platform(operands)
    if program.key and not jax.config.values["jax_disable_jit"]:
        return _compiled(program, platform, sizing)(*operands)
    run = functools.partial(_run, program, platform, sizing)
    if jax.debug_nans.value:  # Step by step, it would see what the padding holds.
        return jax.jit(run)(*operands)
    # Step by step, as the plain function runs. JAX keeps each step's compilation.
    with jax.transfer_guard_host_to_device("allow"):  # Of the program's numbers.
        return jaxpr_as_fun(jax.make_jaxpr(run)(*operands))(*operands)


@functools.lru_cache(maxsize=_CACHED_PROGRAMS)
def _compiled(
    program: Program, platform: str | None, sizing: Sizing | None
) -> Callable[..., list[Any]]:
    return jax.jit(functools.partial(_run, program, platform, sizing), inline=True)


def _run(
    program: Program, platform: str | None, sizing: Sizing | None, *operands: Any
) -> list[Any]:
    given = sizing.types(operands[1:]) if sizing else operands
    return run_optimized(
        jax.make_jaxpr(lambda *xs: program(*xs))(*given), operands, platform, sizing
    )
