"""What the layout layers of `nnx` and `linen` share."""

from typing import Any

import jax
from flax import serialization

from jax_blocked._array.array import BlockedArray
from jax_blocked._array.tensor import unpack_static
from jax_blocked._layout.arguments import as_int
from jax_blocked._layout.errors import LayoutError, ShapeError
from jax_blocked._layout.layout import ROW_MAJOR, Layout
from jax_blocked._layout.names import ACTIVATION_LETTERS, parse_name
from jax_blocked._moves.reshape import reshape


def channels_last(layout: Layout | str) -> Layout:
    """Reads a name in activation letters for an array whose channels come last."""
    if not isinstance(layout, str):
        return Layout(layout)
    letters = parse_name(layout).logical
    if "c" not in letters or not set(letters) <= set(ACTIVATION_LETTERS):
        return Layout(layout)
    return Layout(layout, axes=letters.replace("c", "") + "c")


def shuffle_groups(groups: Any) -> int:
    groups = as_int(groups, "ChannelShuffle: groups")
    if groups < 1:
        raise ShapeError(f"ChannelShuffle: groups must be positive, got {groups}")
    return groups


def flatten(x: Any) -> jax.Array:
    unpack_static(x, "Flatten")
    return reshape(x, (0, -1), layout=ROW_MAJOR).data


def _to_state_dict(x: BlockedArray) -> dict[str, Any]:
    return {key.key: leaf for (key,), leaf in jax.tree.leaves_with_path(x)}


def _from_state_dict(target: BlockedArray, state: dict[str, Any]) -> BlockedArray:
    keys = list(_to_state_dict(target))
    if set(keys) != set(state):
        raise LayoutError(
            f"The stored BlockedArray has the leaves {list(state)}, and the target {keys}: their "
            "layouts or sizes differ. Restore into the stored layout, then call to_blocked."
        )
    return jax.tree.unflatten(jax.tree.structure(target), [state[key] for key in keys])


serialization.register_serialization_state(BlockedArray, _to_state_dict, _from_state_dict)
