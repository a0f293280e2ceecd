"""What all moves share: every transformation rule, written once."""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import make_layout, spread
from jax_blocked._layout.limits import MAX_OWNED_AXES
from jax_blocked._layout.shapes import Shape, require_countable
from jax_blocked._layout.views import same_bytes
from jax_blocked._moves.replay import MOVES, Move
from jax_blocked._xla.bits import is_under_a_byte, keeping_bits
from jax_blocked._xla.blocking import any_bad_size, nan_of, zero_padding
from jax_blocked._xla.failure import must_not_fail
from jax_blocked._xla.portable import is_portable
from jax_blocked._xla.primitive import Arrays, Site, define_primitive, mapped_axis_first
from jax_blocked._xla.sharding import align, may_be_sharded, result_aval

_TINY_EXAMPLE, _MANY_EXAMPLES = 512, 64


class Movement(abc.ABC):
    """The parameter of a primitive: a linear move of elements between trailing axes.

    The operands are one stored array for each of `sources`, then any run-time sizes. Axes before
    the forms are batch axes, which all operands share.
    """

    primitive: ClassVar[Primitive]
    keeps_weak_type: ClassVar[bool] = True
    table_count: ClassVar[int] = 0  # Of other operands, which come before the sizes.

    @property
    @abc.abstractmethod
    def sources(self) -> tuple[Form, ...]: ...

    @property
    @abc.abstractmethod
    def targets(self) -> tuple[Form, ...]: ...

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def passes(self) -> int:
        """How often the data is copied: 0 for a view."""
        return 1

    @property
    def is_elementwise(self) -> bool:
        """Whether each element stays where it is, so that any axis may be sharded."""
        return False

    @property
    def common_batch(self) -> int:
        """Into how many independent pieces the forms' first axes can be cut."""
        return 1

    @property
    def has_descriptors(self) -> bool:
        """Whether attributes can describe it: they need the size of a blocked axis as a number."""
        return not any(
            block > 1 and jax.export.is_symbolic_dim(dim)
            for form in self.sources + self.targets
            for dim, block in zip(form.shape, form.blocks)
        )

    @abc.abstractmethod
    def transposed(self) -> Movement:
        """The move that undoes this one. It takes the sizes operands in reverse."""

    @abc.abstractmethod
    def lower(self, site: Site, xs: Arrays, sizes: Arrays) -> Arrays:
        """The results, for arrays that are not empty."""

    def absorbing(self, batch: Shape, position: int, size: int) -> tuple[Movement, int] | None:
        """This move with a mapped axis of `size` left at `position` of the stored operands.

        Gives the new move and the axis's position in the results, or None to move the axis first.
        """
        return None

    def at_full_extent(self) -> Movement | None:
        """The move without run-time sizes, if it puts each element where this one does."""
        return None

    def batch_shape(self, x: Any) -> Shape:
        return x.shape[: x.ndim - len(self.sources[0].stored_shape)]

    def result_dtype(self, dtype: Any) -> Any:
        return dtype

    def results(self, x: Any) -> list[jax.ShapeDtypeStruct]:
        batch, dtype = self.batch_shape(x), self.result_dtype(x.dtype)
        return [jax.ShapeDtypeStruct(batch + form.stored_shape, dtype) for form in self.targets]

    def aligned(self, operands: Arrays) -> Arrays:
        """The operands, sharded as the primitive needs them."""
        if self.is_elementwise:
            return operands
        return align(operands, len(self.batch_shape(operands[0])), self.common_batch)

    def __call__(self, *operands: jax.Array, portable: bool | None = None) -> Arrays:
        portable = is_portable() if portable is None else portable
        if any(isinstance(operand, jax.core.Tracer) for operand in operands):
            return self._bind(portable, *operands)
        # An eager call through jit's cache takes a fraction of the time that binding does.
        results = self._jitted[portable](*operands)
        if (moves := MOVES.get()) is not None:
            first, end = len(self.sources), len(self.sources) + self.table_count
            parts = operands[:first], operands[first:end], operands[end:]
            moves.append(Move(self._jitted[portable], *parts, results))
        return results

    @functools.cached_property
    def _jitted(self) -> list[Callable[..., Arrays]]:
        return _jit_both_lowerings(self)

    def _bind(self, portable: bool, *operands: jax.Array) -> Arrays:
        results = self.primitive.bind(*self.aligned(operands), move=self, portable=portable)
        return results if self.primitive.multiple_results else [results]


class OneToOne(Movement):
    """A move from one array to one."""

    source: Form
    target: Form

    @property
    def sources(self) -> tuple[Form, ...]:
        return (self.source,)

    @property
    def targets(self) -> tuple[Form, ...]:
        return (self.target,)


class SameRank(OneToOne):
    """A dataclass whose `source` and `target` have the same axes, in any two layouts."""

    def fields_with_leading(self, shape: Shape) -> dict[str, Any]:
        """What else changes when the forms gain leading axes, which the move leaves alone."""
        return {}

    def absorbing(self, batch: Shape, position: int, size: int) -> tuple[Movement, int] | None:
        source = with_mapped_axis(self.source, batch, position, size)
        if source is None:
            return None
        target = Form(self.target.layout, (size, *batch, *self.target.shape))
        fields = {"source": source, "target": target, **self.fields_with_leading((size, *batch))}
        return dataclasses.replace(self, **fields), 0  # type: ignore[type-var]

    def at_full_extent(self) -> Movement:
        forms = {"source": self.source.at_full_extent, "target": self.target.at_full_extent}
        return dataclasses.replace(self, **forms)  # type: ignore[type-var]


class Copy(Movement):
    """A move that keeps every element's bits, and has a custom call."""

    @abc.abstractmethod
    def native(self, xs: Arrays, sizes: Arrays) -> Arrays: ...

    @abc.abstractmethod
    def portable(self, xs: Arrays, sizes: Arrays) -> Arrays: ...

    def lower(self, site: Site, xs: Arrays, sizes: Arrays) -> Arrays:
        if self.passes == 0:
            return [lax.reshape(xs[0], self.results(xs[0])[0].shape)]
        if site.native and has_whole_bytes(xs[0].dtype) and self.has_descriptors:
            return self.native(xs, sizes)
        return keeping_bits(lambda xs: self.portable(xs, sizes), xs, site.on_cpu)


def has_whole_bytes(dtype: Any) -> bool:
    """The handlers take no other."""
    return not jnp.issubdtype(dtype, jax.dtypes.extended) and not is_under_a_byte(dtype)


def is_view(source: Form, target: Form) -> bool:
    """Padding is always rewritten, so that a result's bytes are oneDNN's whatever came in."""
    return not target.has_padding and same_bytes(source, target)


@functools.lru_cache(maxsize=4096)
def _jit_both_lowerings(move: Movement) -> list[Callable[..., Arrays]]:
    return [jax.jit(functools.partial(move._bind, flag), inline=True) for flag in (False, True)]


def with_mapped_axis(form: Form, batch: Shape, position: int, size: int) -> Form | None:
    """The form of `(size, *batch, *form.shape)` whose first axis is stored at `position`."""
    shape = (size, *batch, *form.shape)
    if position >= len(shape) or len(shape) > MAX_OWNED_AXES:
        return None
    order, blocks = spread(form.layout, len(shape))
    order = (*order[1 : position + 1], 0, *order[position + 1 :])
    return Form(make_layout(order, blocks), shape)


def define_move(name: str, *, multiple_results: bool = False) -> Primitive:
    """A primitive whose parameter `move` is a `Movement`."""
    return define_primitive(
        name,
        abstract_eval=abstract_eval,
        lower=lower,
        batch=_batch,
        jvp=_jvp,
        transpose=_transpose,
        multiple_results=multiple_results,
    )


def abstract_eval(avals: Sequence[Any], move: Movement) -> list[Any]:
    if move.is_elementwise:
        return [avals[0]]
    batch = move.batch_shape(avals[0])
    for form in move.sources + move.targets:
        require_countable(batch + form.stored_shape, move.name)
        if move.passes and form.ndim > MAX_OWNED_AXES:
            raise ShapeError(
                f"{move.name}: moving {form.ndim} axes at once is past the limit of "
                f"{MAX_OWNED_AXES}"
            )
    weak_type = move.keeps_weak_type and all(a.weak_type for a in avals[: len(move.sources)])
    operand = avals[0].update(dtype=move.result_dtype(avals[0].dtype), weak_type=weak_type)
    sharded_ndim = len(batch) + (move.common_batch > 1)
    return [result_aval(operand, batch + form.stored_shape, sharded_ndim) for form in move.targets]


def _jvp(primals: Arrays, tangents: Any, *, move: Movement, portable: bool) -> tuple[Arrays, Any]:
    results = move(*primals, portable=portable)
    count = len(move.sources)
    if not all(jnp.issubdtype(x.dtype, jnp.inexact) for x in (primals[0], results[0])):
        return results, [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    dense = map(ad.instantiate_zeros, tangents[:count])
    return results, move(*dense, *primals[count:], portable=portable)


def _transpose(cotangents: Any, operands: Any, *, move: Movement, portable: bool) -> list[Any]:
    sizes = operands[len(move.sources) :]
    results = move.transposed()(*cotangents, *reversed(sizes), portable=portable)
    return [*results, *[None] * len(sizes)]


def _batch(
    axis_data: Any, operands: Arrays, axes: Any, *, move: Movement, portable: bool
) -> tuple[Arrays, int | None]:
    if all(axis is None for axis in axes):
        return move(*operands, portable=portable), None
    move, operands, position = mapped(axis_data, operands, axes, move)
    return move(*operands, portable=portable), position


def mapped(
    axis_data: Any, operands: Arrays, axes: Any, move: Movement
) -> tuple[Movement, Arrays, int]:
    """The move and the operands that do a whole `vmap`, and the mapped axis of the results."""
    position = axes[0]
    if position and all(axis == position for axis in axes):
        x = operands[0]
        # An absorbed axis is no batch axis of the custom call, so its shards would be gathered.
        sharded = axis_data.spmd_name or may_be_sharded(x)
        if len(operands) == len(move.sources) and not sharded:
            example = x.shape[:position] + x.shape[position + 1 :]
            batch = example[: len(example) - len(move.sources[0].stored_shape)]
            if absorbed := move.absorbing(batch, position, axis_data.size):
                return absorbed[0], operands, absorbed[1]
    return move, [mapped_axis_first(axis_data, x, axis) for x, axis in zip(operands, axes)], 0


def lower(site: Site, operands: Arrays, *, move: Movement) -> Arrays:
    xs, sizes = operands[: len(move.sources)], operands[len(move.sources) :]
    results = move.results(xs[0])
    if all(0 in x.shape for x in xs) or all(0 in result.shape for result in results):
        return [jnp.zeros(result.shape, result.dtype) for result in results]
    # What stays where it is keeps its sizes, so whatever reads it will see a bad one.
    stays = move.passes == 0 and all(form.bounded for form in move.targets)
    if len(sizes) == move.table_count or stays or (site.native and not must_not_fail()):
        return _moved(site, move, xs, sizes)
    return _with_nan_for_bad_sizes(site, move, xs, sizes)


def _with_nan_for_bad_sizes(site: Site, move: Movement, xs: Arrays, rest: Arrays) -> Arrays:
    """A bad size on either side spoils all that is moved together."""
    tables, sizes = rest[: move.table_count], rest[move.table_count :]
    batch_ndim = len(move.batch_shape(xs[0]))
    bad = functools.reduce(jnp.logical_or, (any_bad_size(side, batch_ndim) for side in sizes))

    def where_bad(new: Any, old: jax.Array) -> jax.Array:
        return jnp.where(lax.expand_dims(bad, range(bad.ndim, old.ndim)), new, old)

    def spoiled(y: jax.Array) -> jax.Array:
        if (nan := nan_of(y.dtype)) is None:
            return y
        return keeping_bits(lambda ys: [where_bad(*ys)], [jnp.asarray(nan), y], site.on_cpu)[0]

    if not all(form.bounded for form in move.sources + move.targets):
        site = site._replace(native=False)  # A handler would refuse counts that differ.
    emptied = [where_bad(0, side) for side in sizes]
    return list(map(spoiled, _moved(site, move, xs, [*tables, *emptied])))


def _moved(site: Site, move: Movement, xs: Arrays, sizes: Arrays) -> Arrays:
    if not (_has_many_tiny_examples(move, xs[0]) and (whole := move.at_full_extent())):
        return move.lower(site, xs, sizes)

    def cropped(y: jax.Array, form: Form) -> jax.Array:
        return keeping_bits(lambda ys: [zero_padding(ys[0], form, sizes[-1])], [y], site.on_cpu)[0]

    return list(map(cropped, whole.lower(site, xs, sizes[:-1]), move.targets))


def _has_many_tiny_examples(move: Movement, x: jax.Array) -> bool:
    """A handler plans each ragged example's move, which takes as long as moving a few hundred
    elements does."""
    if not move.sources[0].bounded:
        return False
    examples, elements = math.prod(move.batch_shape(x)), sum(form.count for form in move.sources)
    is_tiny = isinstance(elements, int) and elements <= _TINY_EXAMPLE
    return is_tiny and not (isinstance(examples, int) and examples < _MANY_EXAMPLES)
