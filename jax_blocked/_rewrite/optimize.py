"""`optimize` and `apply`: unchanged programs on blocked arrays."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun, primitives
from jax.interpreters import partial_eval

from jax_blocked._array.array import BlockedArray
from jax_blocked._array.tensor import unpack_static
from jax_blocked._moves.reorder import to_blocked, to_dense
from jax_blocked._rewrite.arguments import Flat, Transformed, as_argument
from jax_blocked._rewrite.constants import is_concrete
from jax_blocked._rewrite.graph import equations, is_ours, makes_images, opened
from jax_blocked._rewrite.interpreter import interpret
from jax_blocked._rewrite.value import dense
from jax_blocked._xla.embedded import embedded
from jax_blocked._xla.portable import is_portable
from jax_blocked._xla.sharding import partitions

# The name of the scope of a program that holds a backward pass, for `explain` to read.
GRADIENT_INSIDE = "jax_blocked gradient inside"
# Larger constants would slow compilation by more than they save as arguments.
_EMBEDDED_BYTES = 1 << 18

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def optimize(fn: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """A function that computes what `fn` does, and keeps its activations blocked inside.

    Convolutions, pools, norms and resizing run as our kernels, with pads, biases, residuals and
    activations fused into them, and consecutive moves become one. All else stays as it is, and so
    does everything on a GPU or a TPU. To train, take `grad(optimize(fn))`.

    Args:
        fn: A function that `jax.jit` accepts, or a module. Arrays among its arguments are traced,
            and all other values are static. NNX modules among them keep their updates.

    Returns:
        A function with the same arguments and results. As under `jit`, it reads what `fn` closes
        over only when it meets new shapes or static values.

    Raises:
        TypeError: If `fn` is not callable.

    Example:
        >>> import jax, jax.numpy as jnp, jax_blocked as jb
        >>> def layer(x, kernel):
        ...     return jax.nn.relu(jax.lax.conv(x, kernel, (1, 1), "SAME"))
        >>> jax.jit(jb.optimize(layer))(jnp.ones((1, 3, 8, 8)), jnp.ones((32, 3, 3, 3))).shape
        (1, 32, 8, 8)
    """
    _require_callable(fn, "optimize")
    transformed, argument = Transformed(_rewritten), as_argument(fn)
    if jax.tree_util.treedef_is_leaf(jax.tree.structure(argument)):
        argument = functools.partial(fn)  # It need not be hashable.

    @functools.wraps(fn, updated=())
    def optimized(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return transformed(argument, *args, **kwargs)

    return optimized


def apply(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `fn` as if the `BlockedArray`s among its arguments were ordinary arrays.

    It is rewritten as by `optimize`, so they leave their layouts only for what has no rule. As
    under `jit`, what `fn` closes over is read only at new shapes or static values, so pass weights
    that change as arguments. An NNX module's are passed for you.

    Args:
        fn: A function that `jax.jit` accepts, or a module.
        args: Its arguments.
        kwargs: Its keyword arguments.

    Returns:
        The results of `fn`. Each array of the first blocked argument's rank comes in that one's
        layout, and the others are dense.

    Raises:
        TypeError: If `fn` is not callable.
        ShapeError: If an argument has run-time sizes.

    Example:
        >>> import jax, jax.numpy as jnp, jax_blocked as jb
        >>> jb.apply(jax.nn.softmax, jb.to_blocked(jnp.ones((2, 4, 4, 20)), jb.nn.LAYOUT))
        BlockedArray(float32[2,4,4,20], aDbc16d: axis 3 in blocks of 16)
    """
    _require_callable(fn, "apply")
    return _applied(_on_dense, as_argument(fn), args, kwargs)


def _require_callable(fn: Any, operation: str) -> None:
    if not callable(fn):
        raise TypeError(
            f"{operation}: expected a function or a module first, got {type(fn).__name__}"
        )


def _is_blocked(x: Any) -> bool:
    return isinstance(x, BlockedArray)


def _on_dense(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    def is_leaf(x: Any) -> bool:
        """Mapping over a module would copy it."""
        return (
            not isinstance(x, tuple | list | dict)
            and not any(map(_is_blocked, jax.tree.leaves(x, is_leaf=_is_blocked)))
        ) or _is_blocked(x)

    forms = [
        unpack_static(x, "apply").form
        for x in jax.tree.leaves((args, kwargs), is_leaf=_is_blocked)
        if _is_blocked(x)
    ]
    args, kwargs = jax.tree.map(
        lambda x: to_dense(x) if _is_blocked(x) else x, (args, kwargs), is_leaf=is_leaf
    )

    def stored(y: Any) -> Any:
        if forms and isinstance(y, jax.Array | BlockedArray) and y.ndim == forms[0].ndim:
            return to_blocked(y, forms[0].layout)
        return y

    return jax.tree.map(stored, fn(*args, **kwargs), is_leaf=_is_blocked)


def _rewritten(flat: Flat) -> Flat:
    def run(*arrays: Any) -> list[Any]:
        original = jax.make_jaxpr(flat)(*arrays)
        steps = _all_equations(original)
        blocked = _blocked(original, arrays) if _may_gain(steps) else None
        if blocked is None:
            return jaxpr_as_fun(original)(*arrays)
        backward = any(
            e.primitive.name == "conv_general_dilated"
            and "transpose(" in str(e.source_info.name_stack)
            for e in steps
        )
        with jax.named_scope(GRADIENT_INSIDE) if backward else contextlib.nullcontext():
            branches = {
                "cpu": _embedding(blocked, arrays, _EMBEDDED_BYTES),
                "default": _embedding(original, arrays, math.inf),
            }
            return lax.platform_dependent(**branches)

    return run


def _embedding(jaxpr: Any, arrays: Sequence[Any], most_bytes: float) -> Callable[[], list[Any]]:
    """The jaxpr on these operands, with its constants embedded up to a size."""

    def operand(x: Any) -> Any:
        is_plain = is_concrete(x) and jnp.issubdtype(jnp.result_type(x), jnp.floating)
        return (
            embedded(x)
            if is_plain and np.size(x) * jnp.result_type(x).itemsize <= most_bytes
            else x
        )

    return lambda: jax.core.eval_jaxpr(
        opened(jaxpr), list(map(operand, jaxpr.consts)), *map(operand, arrays)
    )


def _may_gain(steps: Sequence[Any]) -> bool:
    if is_portable() or any(map(_shards_an_image, steps)):
        return False
    # XLA folds the shuffles of a transformer into its products.
    return any(map(makes_images, steps)) or all(e.primitive.name != "dot_general" for e in steps)


def _blocked(original: Any, arrays: Sequence[Any]) -> Any:
    """The rewritten jaxpr, or None if there is nothing to gain."""

    def run(*traced: Any) -> list[Any]:
        operands = [x if is_concrete(x) else own for x, own in zip(arrays, traced)]
        results = (dense(y, "a result is dense") for y in interpret(original, operands))
        return list(map(_typed_as, results, original.out_avals))

    try:
        blocked = _without_dead_code(jax.make_jaxpr(run)(*arrays))
        if _result_types(blocked) != _result_types(original):
            raise TypeError(f"it gives {blocked.out_avals} for {original.out_avals}")
    except Exception as error:
        # The program has been traced once, so it is valid, and must not be refused.
        warnings.warn(
            f"optimize: left a program as it is, since its rewrite failed: {error!r}", stacklevel=2
        )
        return None
    return (
        blocked if any(map(is_ours, _all_equations(blocked) + _all_equations(original))) else None
    )


def _result_types(jaxpr: Any) -> list[Any]:
    """Without automatic meshes, which `lax` takes from any operand and kernels from the image."""
    return [
        aval.update(sharding=None)
        if isinstance(aval, jax.core.ShapedArray) and aval.sharding.mesh.are_all_axes_auto
        else aval
        for aval in jaxpr.out_avals
    ]


def _without_dead_code(jaxpr: Any) -> Any:
    """A rule may compute an operand, and then find that it does not apply."""
    live, _ = partial_eval.dce_jaxpr(opened(jaxpr), True, instantiate=True)
    return ClosedJaxpr(live, jaxpr.consts)


def _all_equations(jaxpr: Any) -> list[Any]:
    return [own for equation in opened(jaxpr).eqns for own in equations(equation)]


def _shards_an_image(equation: Any) -> bool:
    """Kernels take whole examples, so they would gather any axis but the first."""
    specs = [
        partitions(var.aval)
        for var in equation.outvars
        if isinstance(var.aval, jax.core.ShapedArray)
    ]
    if equation.primitive.name == "sharding_constraint":
        specs.append(tuple(getattr(equation.params["sharding"], "spec", ())))
    return any(any(spec[1:]) for spec in specs)


def _typed_as(y: Any, aval: Any) -> Any:
    if getattr(aval, "weak_type", None) in (None, getattr(jax.typeof(y), "weak_type", None)):
        return y
    return primitives.convert_element_type_p.bind(
        y, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
    )


_applied = Transformed(_rewritten)
