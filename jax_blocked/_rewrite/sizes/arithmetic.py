"""Rules for elementwise work, reductions, products, windows and random numbers."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._layout.shapes import Shape
from jax_blocked._rewrite.graph.facts import ELEMENTWISE
from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._rewrite.sizes.evaluation import (
    Evaluation,
    Sized,
    Way,
    bound,
    holding,
    refuse,
    result_shapes,
    rule,
)
from jax_blocked._rewrite.sizes.moves import flipped, on_cleared, padded_along, reshaped
from jax_blocked._xla.blocking import zero_unless
from jax_blocked._xla.symbols import has_run_time, is_run_time, room_for

_MORE_ELEMENTWISE = re.findall(
    r"\w+",
    """
    bessel_i0e bessel_i1e clz complex conj digamma eq_to igamma igammac imag le_to lgamma lt_to
    nextafter polygamma population_count real shift_left shift_right_arithmetic shift_right_logical
    acospi asinpi atan2pi atanpi cospi sinpi tanpi exp2m1 log2 log2p1 one_minus_square polynomial
    fma fmuladd mulhi igamma_grad_a regularized_incomplete_beta random_clone random_gamma_grad
    threefry2x32 zeta random_fold_in random_seed jax_blocked_true_after
""",
)


@rule(*set(ELEMENTWISE) - {"pvary"}, *_MORE_ELEMENTWISE)
def _elementwise(node: Node, at: Evaluation, *operands: Any) -> Any:
    shape = result_shapes(node)[0]
    is_compact = any(isinstance(x, Sized) and x.is_compact for x in operands)
    way = (
        Way.COMPACT if is_compact and {x.shape for x in node.inputs} <= {(), shape} else Way.PADDED
    )

    def taken(x: Any, own: Shape) -> Any:
        is_spread = any(
            is_run_time(dim) and dim != old for dim, old in zip(shape, own or [1] * len(shape))
        )
        # The cotangent of an operand that is broadcast sums over what is absent too.
        if (
            not is_spread
            or not isinstance(x, Sized | jax.core.Tracer)
            or not jnp.issubdtype(x.dtype, jnp.inexact)
        ):
            return at.held(x, way)
        if not own:
            return at.held(holding(Way.UNIFORM, x, shape), way)
        whole = tuple(dim if is_run_time(dim) else old for dim, old in zip(shape, own))
        return at.padded(at.result(jnp.broadcast_to(at.padded(x), room_for(whole)), whole))

    arrays = [taken(x, given.shape) for x, given in zip(operands, node.inputs)]
    found = bound(node, *arrays)
    return holding(way, found, shape) if node.aval else [holding(way, y, shape) for y in found]


@rule("pvary")
def _vary(node: Node, _: Evaluation, x: Any) -> Any:
    """Under `shard_map`, the sizes may have made it vary already."""

    def varied(data: jax.Array) -> jax.Array:
        axes = tuple(set(node.params["axes"]) - jax.typeof(data).mat.varying)
        return lax.pcast(data, axes, to="varying")

    return (
        Sized(x.shape, {way: varied(y) for way, y in x.held.items()})
        if isinstance(x, Sized)
        else varied(x)
    )


@rule("dim_as_value")
def _size(node: Node, at: Evaluation) -> jax.Array:
    return jnp.asarray(at.size(node.params["dim"])).astype(node.dtype)


@on_cleared(
    "dot_general", "stack", "unstack", "bitcast_convert_type", "random_wrap", "random_unwrap"
)
def _as_it_is(node: Node, _: Evaluation, *arrays: jax.Array) -> Any:
    return bound(node, *arrays)


@on_cleared("fft")
def _fft(node: Node, _: Evaluation, x: jax.Array) -> jax.Array:
    if has_run_time(node.params["fft_lengths"]):
        refuse(node, "has no rule for a length that is known only at run time.")
    return bound(node, x)


def _extreme(dtype: Any, sign: int) -> Any:
    if dtype == jnp.bool_:
        return sign > 0
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).max if sign > 0 else jnp.iinfo(dtype).min
    has_infinity = math.isinf(jnp.dtype(dtype).type(math.inf).real)
    return sign * (math.inf if has_infinity else float(jnp.finfo(dtype).max))


# For each way to reduce, the value of a dtype that changes nothing.
_NEUTRAL: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("sum", "or", "xor"), lambda _: 0),
    "prod": lambda _: 1,
    "and": lambda dtype: ~jnp.zeros((), dtype),
    "max": functools.partial(_extreme, sign=-1),
    "min": functools.partial(_extreme, sign=1),
}


def _neutral(name: str, dtype: Any) -> Any:
    return _NEUTRAL[name.removeprefix("arg").rpartition("_")[2]](dtype)


@rule(*(f"reduce_{name}" for name in _NEUTRAL), "argmax", "argmin")
def _reduce(node: Node, at: Evaluation, x: Sized) -> Any:
    if not node.params["axes"]:
        return x
    y = bound(node, at.filled(x, _neutral(node.name, x.dtype)))
    if at.is_finite and node.name in ("reduce_max", "reduce_min"):
        y = zero_unless(at.size(math.prod(x.shape[axis] for axis in node.params["axes"])) > 0, y)
    return at.result(y, node.shape)


@rule("reduce")
def _reduce_by(node: Node, at: Evaluation, *operands: Any) -> list[Any]:
    count = len(operands) // 2
    arrays = map(at.filled, operands[:count], operands[count:])
    return list(map(at.result, bound(node, *arrays, *operands[count:]), result_shapes(node)))


@on_cleared("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _cumulative(node: Node, at: Evaluation, x: jax.Array) -> jax.Array:
    axis = node.params["axis"]
    if not node.params["reverse"] or not is_run_time(dim := node.shape[axis]):
        return bound(node, x)
    y = at.cleared(at.result(bound(node, flipped(at, x, axis, dim), reverse=False), node.shape))
    return flipped(at, y, axis, dim)


@on_cleared("sort")
def _sort(node: Node, at: Evaluation, *arrays: jax.Array) -> Any:
    is_absent = jnp.broadcast_to(~at.present(node.inputs[0].shape), arrays[0].shape)
    return bound(node, is_absent, *arrays, num_keys=node.params["num_keys"] + 1)[1:]


@rule("top_k")
def _top_k(node: Node, at: Evaluation, x: Any) -> list[Any]:
    [k] = room_for([node.params["k"]])
    found = bound(node, at.filled(x, _extreme(x.dtype, -1)), k=k)
    return list(map(at.result, found, result_shapes(node)))


def _under_window(
    node: Node, at: Evaluation, x: jax.Array, axis: int, steps: Any, count: Any, fill: Any
) -> jax.Array:
    """With the padding and the holes that `count` windows read along that axis."""
    taps, stride, dilation, spread, (low, _) = steps
    if has_run_time([stride, dilation, spread]):
        refuse(node, "has no rule for steps that are known only at run time.")
    count, taps = room_for([count, taps])
    length = (count - 1) * stride + (taps - 1) * dilation + 1
    return padded_along(at, x, axis, node.inputs[0].shape[axis], low, spread - 1, length, fill)


@on_cleared("conv_general_dilated")
def _conv(node: Node, at: Evaluation, x: jax.Array, kernel: jax.Array) -> jax.Array:
    params, (image, weights) = node.params, (y.shape for y in node.inputs)
    (n, c, *spatial), (o, _, *taps), (_, _, *results) = params["dimension_numbers"]
    groups = [(params["feature_group_count"], image[c]), (params["batch_group_count"], image[n])]
    if any(count != 1 and has_run_time([count, dim, weights[o]]) for count, dim in groups):
        refuse(node, "has no rule for groups of a run-time size.")
    padding, spreads = list(params["padding"]), list(params["lhs_dilation"])
    for i, axis in enumerate(spatial):
        steps = weights[taps[i]], params["window_strides"][i], params["rhs_dilation"][i], spreads[i]
        if has_run_time([image[axis]], steps, padding[i]):
            x = _under_window(node, at, x, axis, (*steps, padding[i]), node.shape[results[i]], None)
            padding[i], spreads[i] = (0, 0), 1
    return bound(node, x, kernel, padding=tuple(padding), lhs_dilation=tuple(spreads))


def _pooled(node: Node, at: Evaluation, x: jax.Array, fill: Any, shape: Shape) -> tuple[Any, Any]:
    """Its operand and its parameters, for a result of that shape."""
    names = "window_dimensions", "window_strides", "window_dilation", "base_dilation", "padding"
    given = node.inputs[0].shape
    steps = list(zip(*(node.params.get(name, (1,) * x.ndim) for name in names)))
    for axis, (taps, stride, dilation, spread, padding) in enumerate(steps):
        if is_run_time(taps):
            if (taps, dilation, spread, tuple(padding)) != (given[axis], 1, 1, (0, 0)):
                refuse(node, "has no rule for a window of run-time size that is not global.")
            # What it then reads beyond the size changes nothing.
            x = padded_along(at, x, axis, taps, 0, 0, x.shape[axis], fill)
            steps[axis] = x.shape[axis], 1, 1, 1, (0, 0)
        elif has_run_time([given[axis], stride], padding):
            x = _under_window(node, at, x, axis, steps[axis], shape[axis], fill)
            steps[axis] = taps, stride, dilation, 1, (0, 0)
    return x, {name: column for name, column in zip(names, zip(*steps)) if name in node.params}


@on_cleared("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def _pool(node: Node, at: Evaluation, x: jax.Array) -> jax.Array:
    x, params = _pooled(node, at, x, _neutral(node.name, x.dtype), node.shape)
    return bound(node, x, **params)


@on_cleared("select_and_scatter_add")
def _pool_gradient(node: Node, at: Evaluation, dy: jax.Array, x: jax.Array) -> jax.Array:
    name = {"ge": "max", "le": "min"}[node.params["select_prim"].name]
    pool, fill = node.but(inputs=node.inputs[1:]), _neutral(name, x.dtype)

    def pooled(x: jax.Array) -> jax.Array:
        x, params = _pooled(pool, at, x, fill, node.inputs[0].shape)
        return lax.reduce_window(x, x.dtype.type(fill), getattr(lax, name), **params)

    return jax.vjp(pooled, x)[1](dy)[0]


@rule("random_bits", "random_split")
def _draw(node: Node, at: Evaluation, keys: Any) -> Any:
    """With Threefry, each number depends on its key and its row-major position alone."""
    shape, outer = node.params["shape"], node.inputs[0].shape
    if str(keys.dtype) != "key<fry>" or not jax.threefry_partitionable.value:
        refuse(node, "needs JAX's default generator, the partitionable Threefry.")
    flat = (math.prod(shape),)
    numbers = bound(node, at.padded(keys), shape=room_for(flat))
    return jax.tree.map(
        lambda y: reshaped(at, holding(Way.PADDED, y, outer + flat), outer + shape), numbers
    )
