"""`BlockedArray` and its pytree."""

from jax_blocked._array import pytree  # noqa: F401  (registers it with JAX)
from jax_blocked._array.array import BlockedArray

__all__ = ["BlockedArray"]  # Pickles of its methods name it here.
