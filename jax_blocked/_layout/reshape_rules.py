"""The -1 and 0 rules, over static, symbolic and bounded dimensions."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_blocked._layout.arguments import as_flag, as_items
from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.shapes import (
    SYMBOLIC_HINT,
    Bounded,
    Dim,
    Shape,
    as_dim,
    as_shape,
    bounded_axes,
    ceil_div,
    common_prefix,
    count_range,
    require_countable,
)

# Past this, finding divisors would no longer be immediate.
_LARGEST_FACTORED = 2**32


class Resolution(NamedTuple):
    """A result shape, and what it takes to compute its run-time sizes.

    For each index of the first `kept` axes, the `-1` at `inferred_axis` is
    `scale * sum(product of the sizes along feeding) / divisor`, summed over the examples.
    """

    shape: Shape
    kept: int
    inferred_axis: int | None = None
    feeding: tuple[int, ...] = ()
    scale: Dim = 1
    divisor: Dim = 1


class _Mismatch(Exception):
    """The reason that a target does not fit; `resolve` adds the shapes."""


def infer_reshape(shape: Sequence[Dim], target: Any, *, allowzero: bool = False) -> Shape:
    """The shape that `reshape` gives.

    Args:
        shape: The input's dimensions: ints, symbolic dimensions or `Bounded`.
        target: One `-1` is inferred, and a `0` copies the dimension at that index.
        allowzero: Makes `0` a literal zero.

    Returns:
        The result's dimensions. A `-1` that bounded ones feed is `Bounded` too.

    Raises:
        ShapeError: If the target holds the elements for no size in range.
        TypeError: If a dimension of the target is no integer.

    Example:
        >>> import jax_blocked as jb
        >>> jb.infer_reshape((jb.Bounded(1, 8), 3), (-1, 2))
        (Bounded(3, 12), 2)
    """
    operation = "infer_reshape"
    allowzero = as_flag(allowzero, f"{operation}: allowzero")
    return resolve(
        as_shape(shape, operation), as_target(target, operation), allowzero, operation
    ).shape


def as_target(target: Any, operation: str) -> Shape:
    dims = as_items(target, f"{operation}: the target")
    if bounded_axes(dims):
        raise TypeError(
            f"{operation}: the target {dims} holds a Bounded. Write 0 to copy a bounded "
            "dimension or -1 to infer it, or use reshape_like."
        )
    return tuple(as_dim(dim, f"{operation}: each dimension of the target") for dim in dims)


def resolve(
    shape: Shape, target: Shape, allowzero: bool, operation: str, batch_ndim: int = 0
) -> Resolution:
    """Applies the rules. Each index of the first `batch_ndim` axes has sizes of its own."""
    require_countable(target, operation)
    try:
        return _resolve(tuple(map(_narrowed, shape)), target, allowzero, batch_ndim)
    except _Mismatch as reason:
        raise ShapeError(f"{operation}: cannot reshape {shape} to {target}: {reason}") from None


def _resolve(shape: Shape, target: Shape, allowzero: bool, batch_ndim: int) -> Resolution:
    copied = _copied_axes(shape, target, allowzero)
    result = tuple(shape[axis] if axis in copied else dim for axis, dim in enumerate(target))
    feeding = tuple(axis for axis in bounded_axes(shape) if axis not in copied)
    remaining = [dim for axis, dim in enumerate(shape) if axis not in copied]

    if 0 in result and 0 in shape and -1 not in target:  # No elements on either side.
        return Resolution(result, common_prefix(shape[:batch_ndim], result))
    if not feeding or 0 in remaining:
        known = math.prod(d for axis, d in enumerate(target) if axis not in copied and d != -1)
        inferred = _solve_static(count_range(remaining)[0], known, -1 in target)
        result = tuple(inferred if dim == -1 else dim for dim in result)
        return Resolution(result, common_prefix(shape[:batch_ndim], result))

    # Examples that the target merges add their counts, so their axes cannot cancel.
    kept = common_prefix(shape[:batch_ndim], result)
    merged = () if 0 in shape[kept:batch_ndim] else range(kept, batch_ndim)
    cancelled = {*range(kept), *copied} - set(merged)
    examples = math.prod(shape[axis] for axis in merged)
    spent = {*cancelled, *merged, *feeding}
    above = Counter(dim for axis, dim in enumerate(shape) if axis not in spent)
    below = Counter(dim for axis, dim in enumerate(result) if axis not in cancelled and dim != -1)
    # Symbols cancel, which may leave exact numbers. Numbers stay, for the messages.
    symbols = Counter({dim: n for dim, n in (above & below).items() if not isinstance(dim, int)})
    scale, divisor = (math.prod((dims - symbols).elements()) for dims in (above, below))
    ranges = [shape[axis] for axis in feeding]
    if examples != 1:
        ranges = [Bounded(*count_range([examples, *ranges]))]
    inferred = _solve_bounded(ranges, scale, divisor, -1 in target)
    result = tuple(inferred if dim == -1 else dim for dim in result)
    inferred_axis = target.index(-1) if -1 in target else None
    return Resolution(result, kept, inferred_axis, feeding, scale, divisor)


def _copied_axes(shape: Shape, target: Shape, allowzero: bool) -> set[int]:
    if any(isinstance(dim, int) and dim < -1 for dim in target):
        raise _Mismatch("-1 is the only negative number that a target may hold")
    if target.count(-1) > 1:
        raise _Mismatch("a target may hold only one -1")
    zeros = {axis for axis, dim in enumerate(target) if dim == 0}
    if allowzero:
        if zeros and -1 in target:
            raise _Mismatch("with allowzero=True, -1 beside a 0 is ambiguous; write the size out")
        return set()
    if zeros and max(zeros) >= len(shape):
        raise _Mismatch(
            f"the 0 at index {max(zeros)} has no input dimension to copy; "
            "pass allowzero=True for a literal zero"
        )
    return zeros


def _solve_static(count: Dim, known: Dim, infers: bool) -> Dim:
    hint = "" if isinstance(count, int) and isinstance(known, int) else SYMBOLIC_HINT
    if not infers and count != known:
        raise _Mismatch(
            f"apart from copied dimensions, the element counts {count} and {known} "
            f"are not equal{hint}"
        )
    if infers and count % known != 0:
        raise _Mismatch(f"-1 has no solution, as {known} does not divide {count} elements{hint}")
    return count // known if infers else None


def _solve_bounded(ranges: list[Bounded], scale: Dim, divisor: Dim, infers: bool) -> Dim:
    low, high = count_range(ranges)
    if not all(isinstance(value, int | None) for value in (low, high, scale, divisor)):
        # Symbols hide what is reachable, so the run-time check decides.
        most = None if high is None or not infers else high * scale // divisor
        return Bounded(ceil_div(low * scale, divisor), most) if infers else None

    # The product of the ranges must be a multiple of `step`; without a -1, `step` itself.
    common = math.gcd(scale, divisor)
    step, gain = divisor // common, scale // common
    fits = step > 0 and (infers or gain == 1) and _reachable(ranges, step, infers)
    if not fits:
        counts = f"{low * scale}..{'' if high is None else high * scale}"
        goal = f"a multiple of {divisor}" if infers else divisor
        nonzero = " other than 0" if low == 0 else ""
        raise _Mismatch(f"no size in range{nonzero} makes the {counts} elements {goal}")
    most = None if high is None else high // step * gain
    return _narrowed(Bounded(ceil_div(low, step) * gain, most))


def _reachable(ranges: list[Bounded], product: int, or_multiple: bool) -> bool:
    """Whether positive sizes in `ranges` can multiply to `product`. When in doubt, yes."""

    def offers(dim: Bounded, factor: int) -> bool:
        size = ceil_div(max(dim.min, 1), factor) * factor if or_multiple else factor
        return dim.min <= size and (dim.max is None or size <= dim.max)

    if len(ranges) == 1 or product > _LARGEST_FACTORED:
        return offers(Bounded(*count_range(ranges)), product)
    small = [factor for factor in range(1, math.isqrt(product) + 1) if product % factor == 0]
    divisors = {*small, *(product // factor for factor in small)}
    missing = {product}
    for dim in ranges:
        factors = [factor for factor in divisors if offers(dim, factor)]
        missing = {rest // factor for rest in missing for factor in factors if rest % factor == 0}
    return 1 in missing


def _narrowed(dim: Dim) -> Dim:
    return dim.min if isinstance(dim, Bounded) and dim.min == dim.max else dim
