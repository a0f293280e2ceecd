"""Layers for `flax.nnx`. They are channels-last, as Flax is."""

from jax_blocked._flax.batch_norm import BatchNorm
from jax_blocked._flax.conv import Conv
from jax_blocked._flax.fold import fold_batch_norm
from jax_blocked._flax.nnx_layout import ChannelShuffle, Flatten, Reshape, ToBlocked, ToDense
from jax_blocked._stored_names import publish as _publish

__all__ = [
    "BatchNorm",
    "ChannelShuffle",
    "Conv",
    "Flatten",
    "Reshape",
    "ToBlocked",
    "ToDense",
    "fold_batch_norm",
]

_publish(__name__)
