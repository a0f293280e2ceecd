"""The errors of bad layouts and shapes."""


class LayoutError(ValueError):
    """A layout is unknown, or does not fit the array or the operation."""

    __module__ = "jax_blocked"


class ShapeError(ValueError):
    """A shape, axis or size does not fit the array or the operation."""

    __module__ = "jax_blocked"


class IndexingError(ShapeError, IndexError):
    """An index does not fit the array. Code written for NumPy catches it too."""
