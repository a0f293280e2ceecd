"""The one way to define a primitive."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import AbstractMesh

from jax_blocked._layout.limits import MAX_SIZE

Arrays = Sequence[jax.Array]
LOWERINGS: dict[Primitive, Callable[..., Arrays]] = {}  # Each one's `lower`.


class Site(NamedTuple):
    """Where a primitive is being lowered."""

    on_cpu: bool
    native: bool  # Whether custom calls may be used.
    devices: int  # How many XLA may partition over.


def define_primitive(
    name: str,
    *,
    abstract_eval: Callable[..., Sequence[Any]],
    lower: Callable[..., Arrays],
    batch: Callable[..., tuple[Arrays, int | None]],
    jvp: Callable[..., tuple[Arrays, Any]] | None = None,
    transpose: Callable[..., Sequence[Any]] | None = None,
    multiple_results: bool = True,
) -> Primitive:
    """A primitive with a parameter `portable`. Every rule takes and gives lists of arrays.

    Args:
        abstract_eval: `(avals, **params)` to the results' avals.
        lower: `(site, operands, **params)` to the results, in `jax.numpy` on unsharded shapes.
        batch: `(axis_data, operands, axes, portable, **params)` to the results and their one axis.
        jvp: `(primals, tangents, portable, **params)` to the results and their tangents.
        transpose: `(cotangents, operands, portable, **params)` to a cotangent or None for each
            operand. No cotangent that it gets is a symbolic zero.
    """
    primitive = Primitive(name)
    primitive.multiple_results, LOWERINGS[primitive] = multiple_results, lower

    def packed(results: Sequence[Any]) -> Any:
        return results if multiple_results else results[0]

    def abstract_eval_rule(*avals: Any, portable: bool, **params: Any) -> Any:
        return packed(abstract_eval(avals, **params))

    def batch_rule(*args: Any, **params: Any) -> tuple[Any, Any]:
        results, axis = batch(*args, **params)
        return packed(results), packed([axis] * len(results))

    def jvp_rule(*args: Any, **params: Any) -> tuple[Any, Any]:
        assert jvp is not None
        results, tangents = jvp(*args, **params)
        return packed(results), packed(tangents)

    def transpose_rule(cotangent: Any, *operands: Any, **params: Any) -> list[Any]:
        assert transpose is not None
        cotangents = cotangent if multiple_results else [cotangent]
        if all(type(cotangent) is ad.Zero for cotangent in cotangents):
            return [None] * len(operands)
        found = transpose(list(map(ad.instantiate_zeros, cotangents)), operands, **params)
        return [c if ad.is_undefined_primal(x) else None for x, c in zip(operands, found)]

    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(abstract_eval_rule)
    batching.fancy_primitive_batchers[primitive] = batch_rule
    if jvp:
        ad.primitive_jvps[primitive] = jvp_rule
    if transpose:
        ad.primitive_transposes[primitive] = transpose_rule
    mlir.register_lowering(primitive, functools.partial(_lowering_rule, lower, False))
    mlir.register_lowering(primitive, functools.partial(_lowering_rule, lower, True), "cpu")
    return primitive


def chosen(items: Sequence[Any], flags: Sequence[bool]) -> tuple[Any, ...]:
    return tuple(item for item, flag in zip(items, flags) if flag)


def substituted(items: Sequence[Any], flags: Sequence[bool], changed: Sequence[Any]) -> list[Any]:
    rest = iter(changed)
    return [next(rest) if flag else item for item, flag in zip(items, flags)]


@jax.custom_jvp
def changing_as(value: jax.Array, other: jax.Array) -> jax.Array:
    """The first, with the derivatives of the second."""
    return value


changing_as.defjvp(lambda primals, tangents: (changing_as(*primals), tangents[1]))


def mapped_axis_first(axis_data: Any, operand: jax.Array, axis: int | None) -> jax.Array:
    return batching.bdim_at_front(operand, axis, axis_data.size, axis_data.explicit_mesh_axis)


def _lowering_rule(
    lower: Callable[..., Arrays],
    on_cpu: bool,
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    portable: bool,
    **params: Any,
) -> Any:
    def plain(avals: Sequence[Any]) -> list[Any]:
        return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]

    site = Site(on_cpu, on_cpu and not portable, device_count(ctx.module_context.axis_context))
    with _fixed_settings([*ctx.avals_in, *ctx.avals_out]):
        ctx = ctx.replace(avals_in=plain(ctx.avals_in), avals_out=plain(ctx.avals_out))
        rule = mlir.lower_fun(lambda *xs: lower(site, xs, **params), multiple_results=True)
        return rule(ctx, *operands)


@contextlib.contextmanager
def _fixed_settings(avals: Sequence[Any]) -> Iterator[None]:
    """Lowering may run long after tracing, so only parameters and dtypes may decide its result."""
    with (
        jax.sharding.use_abstract_mesh(AbstractMesh((), ())),  # Sharding is left to XLA.
        jax.enable_x64(jax.enable_x64.value or any(map(_needs_64_bits, avals))),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision(None),
    ):
        yield


def _needs_64_bits(aval: Any) -> bool:
    long = isinstance(aval.size, int) and aval.size > MAX_SIZE
    return long or aval.dtype.name in ("int64", "uint64", "float64", "complex128")


def device_count(context: Any) -> int:
    """Inside `shard_map`, only the devices along its other axes count."""
    if hasattr(context, "manual_axes"):
        sizes = context.mesh.shape
        return math.prod(sizes[name] for name in sizes if name not in context.manual_axes)
    return getattr(context, "num_devices", 1)
