"""The primitives, so that jaxpr tools can recognise them. Their parameters are private."""

from jax_blocked._moves.permute import shuffle_p
from jax_blocked._moves.reorder import reorder_p
from jax_blocked._moves.reshape import reshape_p

__all__ = ["reorder_p", "reshape_p", "shuffle_p"]
