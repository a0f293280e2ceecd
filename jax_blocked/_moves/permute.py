"""Shuffle, concatenate and split: one permute along an axis, between any number of parts."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._array.array import BlockedArray
from jax_blocked._array.tensor import AT_OWN_ENDS, Tensor, pack, pack_like, require_static, unpack
from jax_blocked._layout.arguments import as_axis, as_flag, as_int, as_items
from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.form import Form
from jax_blocked._layout.limits import MAX_PARTS
from jax_blocked._layout.shapes import SYMBOLIC_HINT, Bounded, Shape, as_dim
from jax_blocked._moves.agreement import common_dim, common_sizes
from jax_blocked._moves.movement import Copy, define_move
from jax_blocked._moves.padding import clear_padding
from jax_blocked._moves.reorder import reorder
from jax_blocked._moves.replay import replayed
from jax_blocked._moves.sizes import with_sizes
from jax_blocked._xla.blocking import block, unblock, zero_padding
from jax_blocked._xla.custom_call import (
    MAX_PARTITIONED_RESULTS,
    custom_call,
    descriptor,
    encode_size,
)
from jax_blocked._xla.primitive import Arrays, Site

shuffle_p = define_move("blocked_shuffle", multiple_results=True)


@replayed
def shuffle(x: Any, groups: int, *, axis: int, inverse: bool = False) -> Any:
    """The channel shuffle `out[k*groups + j] = x[j*(C//groups) + k]` along `axis`.

    Args:
        x: A `BlockedArray`, or a JAX or NumPy array, with `C` entries along `axis`.
        groups: As in PyTorch. oneDNN's `group_size` is `C // groups`.
        axis: The channels' axis.
        inverse: Undoes the shuffle instead.

    Returns:
        The shuffled array, in the layout of `x`.

    Raises:
        ShapeError: If `groups` does not divide `C`, or `axis` is out of range or bounded.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> jb.shuffle(jnp.arange(6), 2, axis=0).tolist()
        [0, 3, 1, 4, 2, 5]
    """
    tensor = unpack(x, "shuffle")
    form = tensor.form
    axis, inverse = as_axis(axis, form.ndim, "shuffle"), as_flag(inverse, "shuffle: inverse")
    _require_static_axis(form, axis, "shuffle")
    size = form.shape[axis]
    groups = _as_groups(groups, size, axis, "shuffle")
    return pack_like(x, permute([tensor], axis, (size,), groups, inverse)[0])


def _require_static_axis(form: Form, axis: int, operation: str) -> None:
    if axis in form.bounded:
        require_static(form, f"{operation} along axis {axis}", AT_OWN_ENDS)


@replayed
def shuffle_parts(xs: Sequence[Any], groups: int, *, axis: int) -> tuple[Any, ...]:
    """Concatenates, shuffles, and splits into the same sizes, in one pass.

    Args:
        xs: Arrays whose shapes differ only along `axis`.
        groups: As for `shuffle`, over all their channels.
        axis: The channels' axis.

    Returns:
        An array for each of `xs`, in the layout of the first blocked one.

    Raises:
        ShapeError: If the shapes do not fit, `axis` is bounded, or `groups` does not divide it.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> parts = jb.shuffle_parts([jnp.arange(3), jnp.arange(3, 6)], 2, axis=0)
        >>> [part.tolist() for part in parts]
        [[0, 3, 1], [4, 2, 5]]
    """
    leader, parts, axis = _in_one_layout(xs, axis, "shuffle_parts")
    sizes = tuple(part.form.shape[axis] for part in parts)
    groups = _as_groups(groups, sum(sizes), axis, "shuffle_parts")
    return tuple(pack_like(leader, part) for part in permute(parts, axis, sizes, groups))


@replayed
def concatenate(xs: Sequence[Any], axis: int) -> Any:
    """Joins arrays along an axis, as in NumPy.

    Args:
        xs: Arrays whose shapes differ only along `axis`. Their dtypes are promoted.
        axis: The axis to join along.

    Returns:
        One array, in the layout of the first blocked input.

    Raises:
        ShapeError: If the shapes do not fit, `axis` is bounded, or there are none or over 4096.
        TypeError: If `xs` is no list or tuple.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> jb.concatenate([jb.to_blocked(jnp.arange(3), "A4a"), jnp.arange(2)], 0).data.tolist()
        [[0, 1, 2, 0], [1, 0, 0, 0]]
    """
    leader, parts, axis = _in_one_layout(xs, axis, "concatenate")
    total = sum(part.form.shape[axis] for part in parts)
    return pack_like(leader, permute(parts, axis, (total,))[0])


@replayed
def split(x: Any, indices_or_sections: Any, axis: int) -> tuple[Any, ...]:
    """Cuts an array along an axis, as in NumPy, at any offset within a block.

    Args:
        x: A `BlockedArray`, or a JAX or NumPy array.
        indices_or_sections: The number of equal sections, or the indices to cut at.
        axis: The axis to cut.

    Returns:
        The parts, in the layout of `x`.

    Raises:
        ShapeError: If the sections are not equal or are over 4096, or `axis` is bounded.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> [part.shape for part in jb.split(jb.to_blocked(jnp.ones(6), "A4a"), [1], 0)]
        [(1,), (5,)]
    """
    tensor = unpack(x, "split")
    axis = as_axis(axis, tensor.form.ndim, "split")
    _require_static_axis(tensor.form, axis, "split")
    size = tensor.form.shape[axis]
    spans = list(itertools.pairwise((0, *_cuts(indices_or_sections, size, axis), size)))
    lengths = tuple(end - start for start, end in spans)
    if not any(isinstance(length, int) and length < 0 for length in lengths):
        return tuple(pack_like(x, part) for part in permute([tensor], axis, lengths))
    # Indices that go backwards give overlapping parts, so each takes a pass of its own.
    thirds = ((start, max(end - start, 0), size - max(start, end)) for start, end in spans)
    return tuple(pack_like(x, permute([tensor], axis, sizes)[1]) for sizes in thirds)


def _cuts(indices_or_sections: Any, size: Any, axis: int) -> list[Any]:
    if isinstance(indices_or_sections, Sequence) or getattr(indices_or_sections, "ndim", 0) > 0:
        given = as_items(indices_or_sections, "split: indices", MAX_PARTS - 1)
        cuts = [as_dim(index, "split: each index") for index in given]
        cuts = [cut + size if isinstance(cut, int) and cut < 0 else cut for cut in cuts]
        static = all(isinstance(value, int) for value in (size, *cuts))
        return [min(max(cut, 0), size) for cut in cuts] if static else _ordered(cuts, size)
    sections = as_int(indices_or_sections, "split: sections")
    if not 1 <= sections <= MAX_PARTS or size % sections != 0:
        raise ShapeError(
            f"split: cannot cut axis {axis} of size {size} into {sections} equal sections. "
            f"Give a divisor of the size (at most {MAX_PARTS}), or a list of indices."
        )
    return [size // sections * index for index in range(1, sections)]


def _ordered(cuts: list[Any], size: Any) -> list[Any]:
    """Symbolic cuts, which the shapes' constraints must prove to be in order."""
    try:
        if all(start <= end for start, end in itertools.pairwise((0, *cuts, size))):
            return cuts
    except jax.errors.InconclusiveDimensionOperation:
        pass
    raise ShapeError(
        f"split: cannot tell that the indices {cuts} rise within 0..{size}; "
        "add a constraint to the symbolic shape"
    )


def _as_groups(groups: Any, size: Any, axis: int, operation: str) -> int:
    groups = as_int(groups, f"{operation}: groups")
    if groups < 1 or size % groups != 0:
        raise ShapeError(
            f"{operation}: groups must be positive and divide the size {size} of axis {axis}"
            f"{'' if isinstance(size, int) else SYMBOLIC_HINT}, got {groups}"
        )
    return groups


def _in_one_layout(xs: Any, axis: Any, operation: str) -> tuple[Any, list[Tensor], int]:
    """The input that sets the layout, all inputs in it with one dtype, and the axis."""
    if not isinstance(xs, Sequence):
        raise TypeError(f"{operation}: expected a list or tuple of arrays, got {type(xs).__name__}")
    if not 1 <= len(xs) <= MAX_PARTS:
        raise ShapeError(f"{operation}: needs 1 to {MAX_PARTS} arrays, got {len(xs)}")
    parts = [unpack(x, operation) for x in xs]
    first = parts[0].form
    axis = as_axis(axis, first.ndim, operation)
    for _, form, _ in parts:
        _require_static_axis(form, axis, operation)
        if (
            form.ndim != first.ndim
            or form.resized(axis, 0).extents != first.resized(axis, 0).extents
        ):
            raise ShapeError(
                f"{operation}: shapes may differ only along axis {axis}, "
                f"got {first.shape} and {form.shape}"
            )

    leader = next((index for index, x in enumerate(xs) if isinstance(x, BlockedArray)), 0)
    layout = parts[leader].form.layout
    if len({part.data.dtype for part in parts}) > 1:
        dtype = jnp.result_type(*(part.data for part in parts))
        parts = [part._replace(data=part.data.astype(dtype)) for part in parts]
    parts = [part if part.form.layout == layout else reorder(part, layout) for part in parts]
    if any(part.form.bounded for part in parts):
        parts = _bounded_alike(parts, axis)
    return xs[leader], parts, axis


def _bounded_alike(parts: list[Tensor], axis: int) -> list[Tensor]:
    """Parts of one example share its sizes. Whole examples keep their own."""
    shapes = [part.form.resized(axis, 1).shape for part in parts]
    common = Form(parts[0].form.layout, tuple(map(common_dim, zip(*shapes))))
    if axis >= common.batch_ndim:
        sizes = common_sizes(parts, common)
        return [
            Tensor(data, common.resized(axis, form.shape[axis]), sizes) for data, form, _ in parts
        ]
    # An example is whole along an axis where only other parts have sizes.
    alike = []
    for part in parts:
        whole = {a: common.extents[a] for a in common.bounded if a not in part.form.bounded}
        data, form, sizes = unpack(with_sizes(pack(*part), whole, mode="clip"), "concatenate")
        for a in common.bounded:
            low = min(shape[a].min for shape in shapes if isinstance(shape[a], Bounded))
            form = form.resized(a, Bounded(low, common.extents[a]))
        alike.append(Tensor(data, form, sizes))
    return alike


def permute(
    parts: list[Tensor], axis: int, sizes: Shape, groups: int = 1, inverse: bool = False
) -> list[Tensor]:
    _, form, bounds = parts[0]
    if form.bounded and axis < form.batch_ndim:
        # Whole examples change places, and their sizes go with them.
        options = axis, sizes, groups, inverse
        moved = permute([part.at_full_extent for part in parts], *options)
        leaves = permute([unpack(part.sizes, "sizes") for part in parts], *options)
        wholes = (
            Tensor(y.data, form.resized(axis, size), leaf.data)
            for y, size, leaf in zip(moved, sizes, leaves)
        )
        return [whole._replace(data=clear_padding(*whole)) for whole in wholes]
    sources = tuple(part.form.shape[axis] for part in parts)
    move, forms = _plan(form, axis, sources, sizes, groups, inverse)
    results = move(*(part.data for part in parts), *([bounds] if form.bounded else []))
    return [Tensor(data, form, bounds) for data, form in zip(results, forms)]


@functools.lru_cache(maxsize=4096)
def _plan(
    form: Form, axis: int, sources: Shape, targets: Shape, groups: int, inverse: bool
) -> tuple[Permute, list[Form]]:
    first = min(form.batch_ndim, axis)
    shared = form.resized(axis, 0).trailing(first)
    move = Permute(shared, axis - first, sources, targets, groups, inverse)
    return move, [form.resized(axis, size) for size in targets]


@dataclasses.dataclass(frozen=True)
class Permute(Copy):
    """Every part is `form` with its own size along `axis`. Bounded parts share their sizes."""

    primitive = shuffle_p

    form: Form
    axis: int
    source_sizes: Shape
    target_sizes: Shape
    groups: int = 1
    inverse: bool = False

    @cached_property
    def sources(self) -> tuple[Form, ...]:
        return tuple(self.form.resized(self.axis, size) for size in self.source_sizes)

    @cached_property
    def targets(self) -> tuple[Form, ...]:
        return tuple(self.form.resized(self.axis, size) for size in self.target_sizes)

    @property
    def name(self) -> str:
        joins, splits = len(self.source_sizes) > 1, len(self.target_sizes) > 1
        if joins == splits:
            return "shuffle_parts" if joins else "shuffle"
        return "concatenate" if joins else "split"

    def transposed(self) -> Permute:
        return dataclasses.replace(
            self,
            source_sizes=self.target_sizes,
            target_sizes=self.source_sizes,
            inverse=not self.inverse,
        )

    def at_full_extent(self) -> Permute:
        return dataclasses.replace(self, form=self.form.at_full_extent)

    def lower(self, site: Site, xs: Arrays, sizes: Arrays) -> Arrays:
        count = len(self.target_sizes)
        if not site.native or site.devices == 1 or count <= MAX_PARTITIONED_RESULTS:
            return super().lower(site, xs, sizes)
        # A second pass costs less than a gather: cut runs of parts first, and then each run.
        step = math.isqrt(count)
        runs = [self.target_sizes[first : first + step] for first in range(0, count, step)]
        coarse = dataclasses.replace(self, target_sizes=tuple(map(sum, runs)))
        cuts = (Permute(self.form, self.axis, (sum(run),), run) for run in runs)
        pieces = zip(cuts, coarse.lower(site, xs, sizes))
        return [part for cut, piece in pieces for part in cut.lower(site, [piece], sizes)]

    def native(self, xs: Arrays, sizes: Arrays) -> Arrays:
        return custom_call(
            "jax_blocked_permute_v1",
            [*xs, *sizes],
            self.results(xs[0]),
            batch_ndim=len(self.batch_shape(xs[0])),
            layout=descriptor(self.form.resized(self.axis, 0)),
            axis=self.axis,
            groups=self.groups,
            inverse=int(self.inverse),
            sources=tuple(map(encode_size, self.source_sizes)),
            targets=tuple(map(encode_size, self.target_sizes)),
        )

    def portable(self, xs: Arrays, sizes: Arrays) -> Arrays:
        axis = len(self.batch_shape(xs[0])) + self.axis
        whole = lax.concatenate([unblock(x, form) for x, form in zip(xs, self.sources)], axis)
        shape = whole.shape
        grid = (self.groups, shape[axis] // self.groups)[:: -1 if self.inverse else 1]
        whole = lax.reshape(whole, (*shape[:axis], *grid, *shape[axis + 1 :]))
        whole = lax.reshape(jnp.swapaxes(whole, axis, axis + 1), shape)

        results = []
        for form, end in zip(self.targets, itertools.accumulate(self.target_sizes)):
            part = block(lax.slice_in_dim(whole, end - form.shape[self.axis], end, 1, axis), form)
            results.append(zero_padding(part, form, *sizes) if sizes else part)
        return results

    def absorbing(self, batch: Shape, position: int, size: int) -> tuple[Permute, int] | None:
        if position <= len(batch):
            return self, position
        if not self.form.is_row_major:
            return None
        at = position - len(batch)
        form = Form(self.form.layout, (*self.form.shape[:at], size, *self.form.shape[at:]))
        return dataclasses.replace(self, form=form, axis=self.axis + (at <= self.axis)), position
