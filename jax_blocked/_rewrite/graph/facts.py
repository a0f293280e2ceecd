"""What can be told of a node without running it."""

import math
import operator
import re
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._xla.sharding import partitions

# Each element of the result depends on those at its own position alone, and cannot fail.
ELEMENTWISE = re.findall(
    r"\w+",
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp convert_element_type
    cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p
    logistic lt max min mul name ne neg not or pow pvary reduce_precision rem round rsqrt select_n
    sign sin sinh sqrt square stop_gradient sub tan tanh xor
""",
)
# These give a value that is the same everywhere, if their operands are.
_UNIFORM = {"broadcast_in_dim", "reshape", "transpose", "pvary", "convert_element_type"}
_COMPARED = {*ELEMENTWISE, *_UNIFORM, "reduce_max", "reduce_min"}
_MOST_COMPARED = 1 << 14  # Of a constant's elements.
_FOLDED: dict[str, Any] = {
    "add": operator.add,
    "sub": operator.sub,
    "gt": operator.gt,
    "lt": operator.lt,
    "mul": operator.mul,
    "neg": operator.neg,
}


def constant(node: Node, depth: int = 6) -> Any:
    """The number that every element of `node` is, or None if that is not known."""
    if depth == 0 or not is_number(node):
        return None
    if node.name == "constant":
        value = node.params["value"]
        known = node.shape == () and not isinstance(value, jax.core.Tracer)
        return np.asarray(value, node.aval.dtype)[()] if known else None
    if node.name not in _UNIFORM and node.name not in _FOLDED:
        return None
    values = [constant(operand, depth - 1) for operand in node.inputs]
    if any(value is None for value in values):
        return None
    with np.errstate(all="ignore"):
        value = _FOLDED[node.name](*values) if node.name in _FOLDED else values[0]
        converted = np.asarray(value).astype(node.aval.dtype)[()]
    # NumPy and XLA differ in what they make of a number that an integer cannot hold.
    return converted if converted == value or jnp.issubdtype(converted.dtype, np.floating) else None


def is_number(node: Node) -> bool:
    dtype = getattr(node.aval, "dtype", None)
    return dtype is not None and any(
        jnp.issubdtype(dtype, kind) for kind in (np.floating, np.integer, np.bool_)
    )


def is_concrete(x: Any) -> bool:
    """Whether it is an array in the host's memory."""
    if isinstance(x, jax.core.Tracer | jax.Ref):
        return False
    if isinstance(x, jax.Array):
        return [device.platform for device in x.devices()] == ["cpu"]
    return hasattr(x, "__array__") or np.isscalar(x)


def is_known(node: Node) -> bool:
    return node.name == "constant" and is_number(node) and is_concrete(node.params["value"])


def earliest_equals(nodes: Sequence[Node]) -> dict[Node, Node]:
    """For each, the first that takes the same elementwise steps from equal constants."""
    found: dict[Node, Node] = {}
    first: dict[Hashable, Node] = {}
    for node in nodes:
        key: Hashable = node
        if is_known(node) and math.prod(node.shape) <= _MOST_COMPARED:
            key = node.aval, np.asarray(node.params["value"], node.dtype).tobytes()
        elif node.name in _COMPARED:
            key = node.name, node.aval, *map(found.get, node.inputs), *node.params.items()
        found[node] = first.setdefault(key, node)
    return found


def is_parameter(node: Node) -> bool:
    """Whether only moves and conversions lie between it and an input or a constant."""
    while node.name in (*_UNIFORM, "squeeze", "slice", "dynamic_slice", "stop_gradient"):
        node = node.inputs[0]
    return not node.inputs


def plain_numbers(values: Sequence[Any]) -> tuple[Any, ...]:
    """A primitive's parameters, with Python's integers for NumPy's."""
    return tuple(int(n) if isinstance(n, np.integer) else n for n in values)


def names_algorithm(node: Node) -> bool:
    """Whether its precision says how to round."""
    return not isinstance(node.params.get("precision"), tuple | None)


def reshards(node: Node, operand: Node) -> bool:
    """Whether its result is split over other mesh axes than `operand`, by `out_sharding`."""
    return jax.tree.leaves(partitions(node.aval)) != jax.tree.leaves(partitions(operand.aval))
