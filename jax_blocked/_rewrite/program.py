"""Rewrites a traced program, and chooses between that and the original by the platform."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import jet
from jax.extend.core import jaxpr_as_fun, primitives

from jax_blocked._moves.padding import is_debugging
from jax_blocked._nn.image import BYTE_DTYPES
from jax_blocked._nn.primitive import stages_p
from jax_blocked._rewrite.graph.facts import is_concrete
from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._rewrite.graph.jaxprs import graph_of, is_ours, makes_images, unwrapped
from jax_blocked._rewrite.passes.emit import because, emit
from jax_blocked._rewrite.passes.microbatches import in_microbatches
from jax_blocked._rewrite.passes.pipeline import rewrite
from jax_blocked._rewrite.sizes.sizing import Sizing
from jax_blocked._xla.embedded import embedded
from jax_blocked._xla.jaxprs import equations, opened
from jax_blocked._xla.portable import is_portable
from jax_blocked._xla.program import has_callers_rule
from jax_blocked._xla.sharding import partitions

# While true, a program is traced as the CPU's, with the reasons for all that stays as it is.
EXPLAINING = jax.make_user_context(False)
# Larger constants would slow compilation by more than they save as arguments.
_EMBEDDED_BYTES = 1 << 18
# A `cond` carries these through every transformation, but not those of `Ref`s and `io_callback`.
_EFFECTS_OF_BRANCHES = {"NamedAxisEffect", "ErrorEffect", "DebugEffect", "OrderedDebugEffect"}


def run_optimized(
    original: Any, arrays: Sequence[Any], platform: str | None = None, sizing: Sizing | None = None
) -> list[Any]:
    """The jaxpr's results. Without a `platform`, the choice of program is left to the lowering.

    Concrete arrays, among its constants and its operands, are taken never to change. With a
    `sizing`, the operands and the results are those of its `run`.
    """
    traced = original
    original = _on_sizes(traced, sizing, arrays, native=False) if sizing else original
    steps, plain = _all_equations(original), jaxpr_as_fun(original)
    if EXPLAINING.value:
        platform = "cpu"
    elif any(type(effect).__name__ not in _EFFECTS_OF_BRANCHES for effect in original.effects):
        platform = platform or likely_platform([*original.consts, *arrays])
    if platform not in (None, "cpu"):
        return plain(*arrays)
    obstacle = _obstacle(original, steps)
    if sizing and is_debugging():
        obstacle = "JAX looks for NaN in what kernels leave unwritten"
    blocked = None if obstacle else _blocked(traced, arrays, sizing, original)
    if blocked is None:
        with because((obstacle or "the rewrite failed") if EXPLAINING.value else None):
            return plain(*arrays)
    if not _gains(steps, _all_equations(blocked)):
        return plain(*arrays)
    on_cpu = _embedding(blocked, arrays, _EMBEDDED_BYTES)
    if platform:
        return on_cpu()
    branches = {"cpu": on_cpu, "default": _embedding(original, arrays, math.inf)}
    # A pullback has room for each branch's residuals, so the unlikely one keeps none. But a
    # checkpoint takes no effects, which a caller's derivative rule may hide.
    if not original.effects and not any(has_callers_rule(e) or "_prim" in e.params for e in steps):
        unlikely = "default" if likely_platform([*original.consts, *arrays]) == "cpu" else "cpu"
        branches[unlikely] = jax.checkpoint(branches[unlikely], prevent_cse=False)
    return lax.platform_dependent(**branches)


def likely_platform(arrays: Sequence[Any]) -> str:
    """Where `jit` would run on them. Both programs are right everywhere, so a miss costs speed."""
    if jax.default_backend() == "cpu":
        return "cpu"
    for x in arrays:
        x = x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x
        if isinstance(x, jax.Array) and x.committed:
            return next(iter(x.devices())).platform
    default = jax.default_device.value or jax.default_backend()
    return getattr(default, "platform", default)


def _embedding(jaxpr: Any, arrays: Sequence[Any], most_bytes: float) -> Callable[[], list[Any]]:
    """The jaxpr on these operands, with its constants embedded up to a size."""

    def operand(x: Any) -> Any:
        is_plain = is_concrete(x) and (
            jnp.issubdtype(jnp.result_type(x), jnp.floating) or jnp.result_type(x) in BYTE_DTYPES
        )
        return (
            embedded(x)
            if is_plain and np.size(x) * jnp.result_type(x).itemsize <= most_bytes
            else x
        )

    return lambda: jax.core.eval_jaxpr(
        opened(jaxpr), list(map(operand, jaxpr.consts)), *map(operand, arrays)
    )


def _obstacle(original: Any, steps: Sequence[Any]) -> str | None:
    """Why the whole program stays as it is."""
    if is_portable():
        return "the lowering is portable"
    given = (*opened(original).invars, *opened(original).constvars)
    if _shards_later_axes(given) or any(map(_shards_an_image, steps)):
        return "the program shards an axis other than the batch"
    return None


def _gains(before: Sequence[Any], after: Sequence[Any]) -> bool:
    if any(map(makes_images, before)) or all(e.primitive.name != "dot_general" for e in before):
        return EXPLAINING.value or any(map(is_ours, (*before, *after)))
    # XLA folds moves into the products that it keeps.
    return any(unwrapped(e)[0] is stages_p for e in after)


def _on_sizes(jaxpr: Any, sizing: Sizing, arrays: Sequence[Any], *, native: bool) -> Any:
    return jax.make_jaxpr(functools.partial(sizing.run, jaxpr, native))(*arrays)


def _blocked(traced: Any, arrays: Sequence[Any], sizing: Sizing | None, original: Any) -> Any:
    """The rewritten jaxpr, or None if the rewrite fails. It has the types of `original`."""
    given = sizing.types(arrays[1:]) if sizing else arrays

    def run(*operands: Any) -> list[Any]:
        results = rewrite(traced, [x if is_concrete(x) else None for x in given])(*operands)
        return list(map(_typed_as, results, traced.out_avals))

    try:
        with jax.transfer_guard("allow"):  # Constants are computed in the host's memory.
            blocked = jax.make_jaxpr(run)(*given)
            blocked = _on_sizes(blocked, sizing, arrays, native=True) if sizing else blocked
            blocked = blocked if EXPLAINING.value else in_microbatches(blocked, arrays)
        if _result_types(blocked) != _result_types(original):
            raise TypeError(f"it gives {blocked.out_avals} for {original.out_avals}")
    except Exception as error:
        # The program has been traced once, so it is valid, and must not be refused.
        warnings.warn(
            f"optimize: left a program as it is, since its rewrite failed: {error!r}", stacklevel=2
        )
        return None
    return blocked


def _result_types(jaxpr: Any) -> list[Any]:
    """Without automatic meshes, which `lax` takes from any operand and kernels from the image."""
    return [
        aval.update(sharding=None)
        if isinstance(aval, jax.core.ShapedArray) and aval.sharding.mesh.are_all_axes_auto
        else aval
        for aval in jaxpr.out_avals
    ]


def _all_equations(jaxpr: Any) -> list[Any]:
    return [inner for equation in opened(jaxpr).eqns for inner in equations(equation)]


def _shards_later_axes(variables: Sequence[Any]) -> bool:
    avals = (var.aval for var in variables if isinstance(var.aval, jax.core.ShapedArray))
    return any(any(partitions(aval)[1:]) for aval in avals)


def _shards_an_image(equation: Any) -> bool:
    """Kernels take whole examples, so they would gather any axis but the first."""
    if equation.primitive.name == "sharding_constraint":
        return any(tuple(getattr(equation.params["sharding"], "spec", ()))[1:])
    # Other equations may only have moved the batch, as those under `vmap` do.
    decides = makes_images(equation) or equation.primitive.name == "reshard"
    return decides and _shards_later_axes(equation.outvars)


def _typed_as(y: Any, aval: Any) -> Any:
    if getattr(aval, "weak_type", None) in (None, getattr(jax.typeof(y), "weak_type", None)):
        return y
    return primitives.convert_element_type_p.bind(
        y, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
    )


def _jet_of_choice(primals: Any, series: Any, *, branches: Any, **params: Any) -> Any:
    """`jet` has no rule for a `cond`, nor for our kernels, so it gets the original program."""
    is_choice = params.get("branches_platforms") == (("cpu",), None) and all(
        opened(branch).debug_info.func_filename == __file__ for branch in branches
    )
    if not is_choice:
        raise KeyError(primitives.cond_p)  # As without this rule.
    graph = graph_of(branches[-1]).mapped(_without_checkpoint)
    return jet.jet(functools.partial(emit, graph), primals[1:], series[1:], factorial_scaled=False)


def _without_checkpoint(_: Node, node: Node) -> Node | None:
    if node.name != "remat2":
        return None
    return node.but(function=functools.partial(emit, graph_of(node.params["jaxpr"])))


jet.jet_rules.setdefault(primitives.cond_p, _jet_of_choice)  # type: ignore[arg-type]
