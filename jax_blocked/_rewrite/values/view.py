"""How an array's elements are those of another, after reshapes, transposes and broadcasts."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from jax_blocked._layout.shapes import Dim, Shape


class Digit(NamedTuple):
    """`size` steps of `weight` along an axis of the source. Along None, elements repeat."""

    axis: int | None
    weight: Dim
    size: Dim


Digits = tuple[Digit, ...]


def merged(digits: Iterable[Digit]) -> Digits:
    """The same steps in the fewest digits."""
    result: list[Digit] = []
    for digit in digits:
        last = result[-1] if result else None
        if (
            last
            and last.axis == digit.axis
            and (last.axis is None or last.weight == digit.weight * digit.size)
        ):
            result[-1] = digit._replace(size=last.size * digit.size)
        elif digit.size != 1:
            result.append(digit)
    return tuple(result)


def whole(axis: int, shape: Shape) -> Digit:
    return Digit(axis, 1, shape[axis])


def _divides(part: Dim, size: Dim) -> bool:
    symbolic_part_of_a_number = isinstance(size, int) and not isinstance(part, int)
    return not symbolic_part_of_a_number and size % part == 0


@dataclasses.dataclass(frozen=True)
class View:
    """For each axis, its digits from the outermost on. An axis of size 1 has none."""

    axes: tuple[Digits, ...]

    @staticmethod
    def identity(shape: Shape) -> View:
        return View(tuple(merged([whole(axis, shape)]) for axis in range(len(shape))))

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(digit.size for digit in digits) for digits in self.axes)

    @property
    def digits(self) -> Digits:
        return tuple(itertools.chain(*self.axes))

    @property
    def repeats(self) -> bool:
        return any(digit.axis is None for digit in self.digits)

    def varies(self, axis: int) -> bool:
        return any(digit.axis is not None for digit in self.axes[axis])

    def fitted(self, shape: Shape) -> View:
        """With these sizes for the axes along which it only repeats."""
        repeats = (merged([Digit(None, 0, size)]) for size in shape)
        return View(tuple(self.axes[a] if self.varies(a) else d for a, d in enumerate(repeats)))

    def transposed(self, permutation: Sequence[int]) -> View:
        return View(tuple(self.axes[axis] for axis in permutation))

    def broadcast(self, shape: Shape, dimensions: Sequence[int]) -> View:
        given = dict(zip(dimensions, self.axes))
        return View(
            tuple(given.get(a) or merged([Digit(None, 0, size)]) for a, size in enumerate(shape))
        )

    def reshaped(self, shape: Shape) -> View | None:
        """None if an axis would end within a digit that it does not divide."""
        left, axes = list(merged(self.digits))[::-1], []
        for size in shape:
            taken = []
            while size != 1:
                digit = left.pop()
                if digit.size != size and _divides(size, digit.size):
                    left.append(digit._replace(size=digit.size // size))
                    digit = Digit(digit.axis, digit.weight * left[-1].size, size)
                elif not _divides(digit.size, size):
                    return None
                taken.append(digit)
                size //= digit.size
            axes.append(tuple(taken))
        return View(tuple(axes))

    def mapped(self, change: Callable[[Digit], Digit | None]) -> View:
        """With each digit replaced, or dropped for None."""
        return View(tuple(merged(filter(None, map(change, digits))) for digits in self.axes))

    def replaced(self, changes: Mapping[Digit, Digit]) -> View:
        return self.mapped(lambda digit: changes.get(digit, digit))

    def source_axis(self, axis: int, source: Shape) -> int | None:
        """The axis of the source that `axis` is, whole."""
        found = self.axes[axis][0].axis if len(self.axes[axis]) == 1 else None
        return found if found is not None and self.axes[axis][0] == whole(found, source) else None

    def exchanged(self, axis: int, position: int, digit: Digit) -> View:
        """Without `axis`, and then with an axis of that digit at `position`."""
        rest = self.axes[:axis] + self.axes[axis + 1 :]
        return View((*rest[:position], merged([digit]), *rest[position:]))

    def renamed(self, order: Sequence[int]) -> View:
        """The same view of the source, once that has been transposed by `order`."""
        return self.mapped(lambda d: d if d.axis is None else d._replace(axis=order.index(d.axis)))

    def order(self, source: Shape) -> list[int] | None:
        """The transposition of the source that this is a reshape of, if any."""
        digits = merged(self.digits)
        if any(digit.axis is None or digit != whole(digit.axis, source) for digit in digits):
            return None
        moving = iter(digit.axis for digit in digits)
        units = iter(axis for axis, size in enumerate(source) if size == 1)
        # Axes of size 1 go where the view has its own, if it has as many.
        like = self.shape if sorted(map(str, self.shape)) == sorted(map(str, source)) else source
        return [next(units if size == 1 else moving) for size in like]  # type: ignore[misc]

    def source_order(self) -> list[int]:
        """The positions in `digits` of those of the source, in its row-major order."""
        digits = self.digits
        moving = [index for index, digit in enumerate(digits) if digit.axis is not None]
        # Only the outermost digit of an axis can have a symbolic size, so weights compare.
        return sorted(moving, key=lambda index: (digits[index].axis, -digits[index].weight))
