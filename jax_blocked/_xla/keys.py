"""Keys that are equal for equations that do the same, and that keep no caller's object alive."""

from __future__ import annotations

import dataclasses
import enum
import functools
import os
import sys
import types
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive
from jax.extend.linear_util import WrappedFun

from jax_blocked._xla.jaxprs import equations, opened

# Arrays up to this size are told apart by their bytes.
_KEYED_BYTES = 1 << 12
# The derivative rules in these files read nothing but their arguments.
_PURE_FILES = tuple(
    os.path.join(os.path.dirname(jax.__file__), "_src", *path)
    for path in [("nn", ""), ("ops", ""), ("numpy", ""), ("scipy", ""), ("lax", "other.py")]
)
# Some of these compare by identity, but there is only one of each.
_PLAIN_TYPES = (
    enum.Enum,
    type,
    Primitive,
    jax.Device,
    jax.core.AbstractValue,
    jax.sharding.AbstractMesh,
    jax.sharding.Mesh,
    jax.sharding.PartitionSpec,
    jax.sharding.Sharding,
)


class NoKeyError(Exception):
    """It holds a large array, or Python code, which may read and hold anything."""


def equation_key(equation: Any) -> Hashable:
    """Of all but its operands."""
    params = equation.params
    if rule := pure_rule(equation):
        params = {**params, "jvp_jaxpr_fun": rule}
    is_ours = (
        equation.primitive.name.startswith("blocked_")
        and {"move", "stages", "inner"} & params.keys()
    )
    return equation.primitive, equation.ctx, tuple(params.items()) if is_ours else value_key(params)


def pure_rule(equation: Any) -> str | None:
    """The name of its derivative rule, if that is one of JAX's own. For a clamp, its own name."""
    if equation.primitive.name != "custom_jvp_call":
        return None
    info = (
        opened(equation.params["call_jaxpr"])
        if _is_clamp(equation)
        else equation.params["jvp_jaxpr_fun"]
    ).debug_info
    return info.func_src_info if (info.func_filename or "").startswith(_PURE_FILES) else None


def _is_clamp(equation: Any) -> bool:
    body = equation.primitive.name == "custom_jvp_call" and opened(equation.params["call_jaxpr"])
    is_named = body and body.debug_info.func_name in ("relu", "relu6")
    return is_named and all(inner.primitive is not equation.primitive for inner in body.eqns)


def clamp_rules(equation: Any) -> Hashable:
    """Of those within it. They get their rules through a wrapper, which may hold a caller's."""

    def derivative(clamp: Any) -> Any:
        bind = functools.partial(
            clamp.primitive.bind, **clamp.primitive.get_bind_params(clamp.params)
        )
        avals = [x.aval for x in clamp.invars]
        return jax.make_jaxpr(lambda xs, ts: jax.jvp(bind, xs, ts))(avals, avals)

    clamps = (
        e
        for e in equations(equation)
        if _is_clamp(e) and jnp.issubdtype(e.invars[0].aval.dtype, jnp.floating)
    )
    return tuple(value_key(derivative(clamp)) for clamp in clamps)


def value_key(value: Any) -> Hashable:
    kind: Any = type(value)
    if value is None or kind in (int, str):
        return value
    if isinstance(value, tuple | list):
        return kind, *map(value_key, value)
    if isinstance(value, Mapping):
        return kind, *((name, value_key(entry)) for name, entry in value.items())
    if isinstance(value, Literal):
        return value.aval, np.asarray(value.val).tobytes()
    if isinstance(value, ClosedJaxpr | Jaxpr):
        return _jaxpr_key(value)
    if isinstance(value, float | complex | np.generic):  # 0.0 equals -0.0.
        return kind, repr(value)
    if isinstance(value, np.ndarray) and value.nbytes <= _KEYED_BYTES:
        return jax.typeof(value), value.tobytes()
    if isinstance(value, set | frozenset):
        return frozenset(map(value_key, value))
    if isinstance(value, _PLAIN_TYPES) or kind.__name__ == "UnspecifiedValue":
        return kind, value
    if dataclasses.is_dataclass(kind):
        fields = [getattr(value, field.name) for field in dataclasses.fields(kind)]
        return value_key([kind, *fields])
    if callable(value) or isinstance(value, WrappedFun):
        return _function_key(value)
    if isinstance(value, Hashable) and kind.__eq__ is not object.__eq__:
        return kind, value
    raise NoKeyError


def _function_key(function: Any) -> Hashable:
    """For JAX's own, such as a checkpoint's policy, or a part of a random generator."""
    module = getattr(function, "__module__", None) or ""
    if module.startswith("jax."):
        if getattr(sys.modules[module], getattr(function, "__name__", ""), None) is function:
            return function
        if isinstance(function, types.FunctionType) and function.__name__ == "policy":
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
            return function.__code__, value_key(cells)
    raise NoKeyError


def _jaxpr_key(jaxpr: Any) -> Hashable:
    body, constants = opened(jaxpr), getattr(jaxpr, "consts", ())
    variables = [*body.constvars, *body.invars, *(v for e in body.eqns for v in e.outvars)]
    positions = {var: i for i, var in enumerate(variables)}

    def atom_key(atom: Any) -> Hashable:
        return value_key(atom) if isinstance(atom, Literal) else positions[atom]

    return (
        value_key(constants),
        tuple(var.aval for var in body.invars),
        tuple((equation_key(e), *map(atom_key, e.invars)) for e in body.eqns),
        tuple(map(atom_key, body.outvars)),
    )
