"""A stage is one layer of a custom call: an operation, and then its post-ops."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_blocked._layout.shapes import Shape
from jax_blocked._nn.image import BYTE_DTYPES, NARROW_DTYPES, Slot, widened
from jax_blocked._nn.integer_conv import IntegerConv
from jax_blocked._nn.operation import Operation
from jax_blocked._nn.post_ops import NO_POST_OPS, PostOps
from jax_blocked._nn.ragged import Ragged
from jax_blocked._xla.extension import _native
from jax_blocked._xla.primitive import Arrays
from jax_blocked._xla.symbols import at_bounds, has_run_time, is_attribute, is_run_time

# As XLA numbers them.
_TYPES = {
    "bool": 1,
    "int8": 2,
    "int32": 4,
    "uint8": 6,
    "float16": 10,
    "float32": 11,
    "bfloat16": 16,
}
# In the order of their keys in docs/format.md.
_FIELDS = (
    *("types", "rank", "channels", "window", "post_ops", "winograd", "packed", "epsilon"),
    *("centered", "counts", "sources", "weights", "dense", "zero_point", "widened"),
    *("heads", "orders", "score_ops", "matrices", "small_inputs"),
)


class Note(NamedTuple):
    """What `explain` tells of a stage."""

    source_info: Any = None
    absorbed: tuple[str, ...] = ()  # What came before it in the program.


@dataclasses.dataclass(frozen=True)
class Stage:
    """It takes the operands of `op`, then those of `post_ops`, and if `ragged` a table of sizes."""

    op: Operation
    post_ops: PostOps = NO_POST_OPS
    ragged: Ragged | None = None
    note: Note = dataclasses.field(default=Note(), compare=False, repr=False)
    # Of its result, unless that is its image's. Only the identity and a convolution of integers
    # have one. To reach 8 bits, they round and saturate.
    dtype: np.dtype | None = None
    # No later step reads the last image of its post-ops, so the result can take that one's place.
    in_place: bool = False

    @property
    def can_overwrite(self) -> bool:
        """Whether its kernel can work in place."""
        is_integer = isinstance(self.op, IntegerConv)
        return is_integer and self.dtype == jnp.float32 and self.post_ops.takes_image

    @cached_property
    def operands(self) -> tuple[Slot, ...]:
        table = (self.ragged.slot,) if self.ragged else ()
        slots = self.post_ops.slots(self.op.results[0].form)
        if self.dtype is not None:
            images = jnp.dtype("float32") if self.gives_integers else self.dtype
            slots = tuple(slot._replace(held=images) if slot.form else slot for slot in slots)
        return self.op.operands + slots + table

    @property
    def results(self) -> tuple[Slot, ...]:
        slots = self.op.results
        return slots if self.dtype is None else (slots[0]._replace(held=self.dtype),)

    @property
    def gives_integers(self) -> bool:
        return self.dtype is not None and self.dtype.kind in "iu"

    @cached_property
    def record(self) -> tuple[int, ...] | None:
        """For what depends neither on the images' type nor on run-time sizes."""
        found = self.record_for(jnp.bfloat16 if getattr(self.op, "paired", False) else jnp.float32)
        return found and tuple(map(at_bounds, found))

    def record_for(self, dtype: Any) -> tuple[int, ...] | None:
        """None if no kernel takes it, as for an empty image or a symbolic number of channels."""
        if self.op.kind is None:
            return None
        slots = self.operands[: len(self.operands) - bool(self.ragged)] + self.written
        types = [_TYPES[jnp.dtype(slot.kernel_dtype(dtype)).name] for slot in slots]
        fields = {"types": types, "post_ops": self.post_ops.encoded, **self.op.fields}
        numbers: list[Any] = [self.op.kind]
        for name, values in fields.items():
            numbers += _FIELDS.index(name), len(values), *values
        if any(0 in slot.shape for slot in slots) or not all(map(is_attribute, numbers)):
            return None
        return len(numbers) + 1, *(n if is_run_time(n) else int(n) for n in numbers)

    @property
    def written(self) -> tuple[Slot, ...]:
        """The results that its kernel writes."""
        return tuple(slot for slot in self.results if not slot.is_passed_on)

    def reference(self, *operands: Any) -> Arrays:
        results = self._unrounded(*(map(widened, operands) if self.op.widens else operands))
        if self.dtype is not None and self.dtype in BYTE_DTYPES:
            results = [jnp.round(results[0].astype(jnp.float32))]
        return [y.astype(s.dtype(operands[0].dtype)) for y, s in zip(results, self.results)]

    def _unrounded(self, *operands: Any) -> Arrays:
        if self.ragged:
            whole = Stage(self.ragged.without_padding(self.op), self.post_ops, dtype=self.dtype)
            return self.ragged.reference(whole, self.op.results, *operands)
        count = len(self.op.operands)
        y, *others = self.op.reference(*operands[:count])
        if self.post_ops:
            y = widened(y) if self.dtype is None else y.astype(jnp.float32)
            y = self.post_ops.reference(y, self.op.results[0].form, *operands[count:])
        return [y, *others]


# Each reads the result of the one before, and takes its other operands after that one's.
Stages = tuple[Stage, ...]


def operand_slots(stages: Stages) -> tuple[Slot, ...]:
    return stages[0].operands[0], *itertools.chain(*(stage.operands[1:] for stage in stages))


def last_image(stages: Stages) -> int:
    """Its place among their operands."""
    return max(i for i, slot in enumerate(operand_slots(stages)) if slot.form)


def image_dtypes(stages: Stages, first: Any) -> list[Any]:
    """The type of each one's image."""
    changes = (stage.dtype for stage in stages[:-1])
    return list(itertools.accumulate(changes, lambda x, y: x if y is None else y, initial=first))


def typed_slots(stages: Stages, first: Any) -> list[tuple[Slot, Any]]:
    """Those of their operands, each with the type of its stage's image."""
    pairs = zip(stages, image_dtypes(stages, first))
    return [
        (stages[0].operands[0], first),
        *((s, t) for stage, t in pairs for s in stage.operands[1:]),
    ]


def leading_shape(stages: Stages, first: Any) -> Shape:
    """The batch axes and then the example axes."""
    return first.shape[: first.ndim - len(stages[0].operands[0].shape)]


def shared_out(
    groups: Sequence[Stages], items: Sequence[Any]
) -> Iterator[tuple[Stages, list[Any]]]:
    """Given an item for each operand of all groups, each group with those after its image."""
    rest = iter(items[1:])
    return ((group, [next(rest) for _ in operand_slots(group)[1:]]) for group in groups)


def _may_join(stage: Stage) -> bool:
    """A chain has no empty image, so its padding must not make pixels of one that may be."""
    window = getattr(stage.op, "window", None) or getattr(
        getattr(stage.op, "of", None), "window", None
    )
    if window and has_run_time(window.size):
        sides = zip(window.reach, map(sum, window.padding))
        return bool(stage.record) and all(
            is_run_time(both) or both < reach for reach, both in sides
        )
    return bool(stage.record)


def calls(stages: Stages, dtype: Any) -> list[Stages]:
    """Cuts them into chains, whose inner images stay in the cache. The kernels say where."""
    found, dtypes = [], image_dtypes(stages, dtype)
    while stages:
        image = stages[0].operands[0].form
        known, count = list(itertools.takewhile(_may_join, stages)), 1
        if len(known) > 1 and image and all(map(is_attribute, image.shape)):
            records = [n for stage in known for n in stage.record or ()]
            size = tuple(map(at_bounds, image.shape[:-1]))
            count = _native.chain_length(records, size, dtypes[0] in NARROW_DTYPES)
        found.append(stages[:count])
        stages, dtypes = stages[count:], dtypes[count:]
    return found
