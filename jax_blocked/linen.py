"""Layout layers for `flax.linen`. They are channels-last, as Flax is."""

from jax_blocked._flax.linen_layout import ChannelShuffle, Flatten, Reshape, ToBlocked, ToDense

__all__ = ["ChannelShuffle", "Flatten", "Reshape", "ToBlocked", "ToDense"]
