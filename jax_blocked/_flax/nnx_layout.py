"""The NNX layers that only move data."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from jax_blocked._array.array import BlockedArray
from jax_blocked._flax.layer import Layer
from jax_blocked._flax.shared import channels_last, flatten, shuffle_groups
from jax_blocked._layout.arguments import as_int
from jax_blocked._layout.layout import Layout
from jax_blocked._layout.reshape_rules import as_target
from jax_blocked._moves.permute import shuffle
from jax_blocked._moves.reorder import to_blocked, to_dense
from jax_blocked._moves.reshape import reshape

# Lets a module hold one as an attribute, as it would an array.
nnx.register_data_type(BlockedArray)


class ToBlocked(Layer, nnx.Module):
    """Stores its input in a layout.

    Args:
        layout: A `Layout` or its name. A bare `"nChw16c"` is read with `axes="nhwc"`.

    Returns:
        When called: a `BlockedArray`.

    Raises:
        LayoutError: If the name is unknown.

    Example:
        >>> import jax.numpy as jnp, jax_blocked.nnx as jbx
        >>> x = jnp.ones((2, 4, 4, 20))
        >>> jbx.ToBlocked("nChw16c")(x)
        BlockedArray(float32[2,4,4,20], aDbc16d: axis 3 in blocks of 16)
    """

    __module__ = "jax_blocked.nnx"

    def __init__(self, layout: Layout | str) -> None:
        self.layout = channels_last(layout)

    def __call__(self, x: Any) -> BlockedArray:
        return to_blocked(x, self.layout)


class ToDense(Layer, nnx.Module):
    """Gives the row-major array.

    Returns:
        When called: a JAX array.

    Raises:
        TypeError: If the input is no array.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb, jax_blocked.nnx as jbx
        >>> x = jb.to_blocked(jnp.arange(3), "A4a")
        >>> jbx.ToDense()(x).tolist()
        [0, 1, 2]
    """

    __module__ = "jax_blocked.nnx"

    def __call__(self, x: Any) -> jax.Array:
        return to_dense(x)


class ChannelShuffle(Layer, nnx.Module):
    """Shuffles groups of channels.

    Args:
        groups: As in PyTorch.
        axis: The channels' axis.

    Returns:
        When called: the shuffled array, in the input's layout.

    Raises:
        ShapeError: If `groups` is not positive, or does not divide the channels.

    Example:
        >>> import jax.numpy as jnp, jax_blocked.nnx as jbx
        >>> x = jnp.arange(6)
        >>> jbx.ChannelShuffle(2)(x).tolist()
        [0, 3, 1, 4, 2, 5]
    """

    __module__ = "jax_blocked.nnx"

    def __init__(self, groups: int, axis: int = -1) -> None:
        self.groups = shuffle_groups(groups)
        self.axis = as_int(axis, "ChannelShuffle: axis")

    def __call__(self, x: Any) -> Any:
        return shuffle(x, self.groups, axis=self.axis)


class Reshape(Layer, nnx.Module):
    """Reshapes all axes.

    Args:
        shape: The target, in which one `-1` is inferred and a leading `0` keeps the batch.

    Returns:
        When called: the reshaped array, blocked if the input is.

    Raises:
        ShapeError: If the target cannot hold the elements.

    Example:
        >>> import jax.numpy as jnp, jax_blocked.nnx as jbx
        >>> x = jnp.ones((2, 4, 4, 3))
        >>> jbx.Reshape((0, -1, 3))(x).shape
        (2, 16, 3)
    """

    __module__ = "jax_blocked.nnx"

    def __init__(self, shape: Sequence[int] | int) -> None:
        self.shape = as_target(shape, "Reshape")

    def __call__(self, x: Any) -> Any:
        return reshape(x, self.shape)


class Flatten(Layer, nnx.Module):
    """Keeps axis 0 and merges the rest, ready for a linear layer.

    Returns:
        When called: a JAX array of rank 2.

    Raises:
        ShapeError: If the input has run-time sizes.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb, jax_blocked.nnx as jbx
        >>> x = jb.to_blocked(jnp.ones((2, 4, 4, 3)), jb.nn.LAYOUT)
        >>> jbx.Flatten()(x).shape
        (2, 48)
    """

    __module__ = "jax_blocked.nnx"

    def __call__(self, x: Any) -> jax.Array:
        return flatten(x)
