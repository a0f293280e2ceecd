"""The Linen layers that only move data."""

from collections.abc import Sequence
from typing import Any

import jax
import yaml
from flax import linen

from jax_blocked._array.array import BlockedArray
from jax_blocked._flax.shared import channels_last, flatten, shuffle_groups
from jax_blocked._layout.layout import Layout, shortest_tag
from jax_blocked._layout.reshape_rules import as_target
from jax_blocked._moves.permute import shuffle
from jax_blocked._moves.reorder import to_blocked, to_dense
from jax_blocked._moves.reshape import reshape

# Linen's model summaries dump each layer's inputs and outputs as YAML.
yaml.SafeDumper.add_representer(
    BlockedArray,
    lambda dumper, x: dumper.represent_dict({"layout": shortest_tag(x.layout), "data": x.data}),
)


class ToBlocked(linen.Module):
    """Stores its input in a layout.

    Args:
        layout: A `Layout` or its name. A bare `"nChw16c"` is read with `axes="nhwc"`.

    Returns:
        When called: a `BlockedArray`.

    Raises:
        LayoutError: If the name is unknown.

    Example:
        >>> import jax.numpy as jnp, jax_blocked.linen as jbl
        >>> x = jnp.ones((2, 4, 4, 20))
        >>> jbl.ToBlocked("nChw16c").apply({}, x)
        BlockedArray(float32[2,4,4,20], aDbc16d: axis 3 in blocks of 16)
    """

    __module__ = "jax_blocked.linen"

    layout: Layout | str

    def __post_init__(self) -> None:
        self.layout = channels_last(self.layout)
        super().__post_init__()

    def __call__(self, x: Any) -> BlockedArray:
        return to_blocked(x, self.layout)


class ToDense(linen.Module):
    """Gives the row-major array.

    Returns:
        When called: a JAX array.

    Raises:
        TypeError: If the input is no array.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb, jax_blocked.linen as jbl
        >>> x = jb.to_blocked(jnp.arange(3), "A4a")
        >>> jbl.ToDense().apply({}, x).tolist()
        [0, 1, 2]
    """

    __module__ = "jax_blocked.linen"

    def __call__(self, x: Any) -> jax.Array:
        return to_dense(x)


class ChannelShuffle(linen.Module):
    """Shuffles groups of channels.

    Args:
        groups: As in PyTorch.
        axis: The channels' axis.

    Returns:
        When called: the shuffled array, in the input's layout.

    Raises:
        ShapeError: If `groups` is not positive, or does not divide the channels.

    Example:
        >>> import jax.numpy as jnp, jax_blocked.linen as jbl
        >>> x = jnp.arange(6)
        >>> jbl.ChannelShuffle(2).apply({}, x).tolist()
        [0, 3, 1, 4, 2, 5]
    """

    __module__ = "jax_blocked.linen"

    groups: int
    axis: int = -1

    def __post_init__(self) -> None:
        self.groups = shuffle_groups(self.groups)
        super().__post_init__()

    def __call__(self, x: Any) -> Any:
        return shuffle(x, self.groups, axis=self.axis)


class Reshape(linen.Module):
    """Reshapes all axes.

    Args:
        shape: The target, in which one `-1` is inferred and a leading `0` keeps the batch.

    Returns:
        When called: the reshaped array, blocked if the input is.

    Raises:
        ShapeError: If the target cannot hold the elements.

    Example:
        >>> import jax.numpy as jnp, jax_blocked.linen as jbl
        >>> x = jnp.ones((2, 4, 4, 3))
        >>> jbl.Reshape((0, -1, 3)).apply({}, x).shape
        (2, 16, 3)
    """

    __module__ = "jax_blocked.linen"

    shape: Sequence[int] | int

    def __post_init__(self) -> None:
        self.shape = as_target(self.shape, "Reshape")
        super().__post_init__()

    def __call__(self, x: Any) -> Any:
        return reshape(x, self.shape)


class Flatten(linen.Module):
    """Keeps axis 0 and merges the rest, ready for a linear layer.

    Returns:
        When called: a JAX array of rank 2.

    Raises:
        ShapeError: If the input has run-time sizes.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb, jax_blocked.linen as jbl
        >>> x = jb.to_blocked(jnp.ones((2, 4, 4, 3)), jb.nn.LAYOUT)
        >>> jbl.Flatten().apply({}, x).shape
        (2, 48)
    """

    __module__ = "jax_blocked.linen"

    def __call__(self, x: Any) -> jax.Array:
        return flatten(x)
