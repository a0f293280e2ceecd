"""What a kernel applies to its sums before it stores them."""

from typing import Any

import jax

# In the order of their codes in docs/format.md.
ACTIVATIONS = (None, "relu", "relu6")


def as_activation(name: Any, operation: str) -> str | None:
    clean = name.strip().lower() if isinstance(name, str) else name
    if not isinstance(clean, str | None) or clean not in ACTIVATIONS:
        raise TypeError(
            f"{operation}: activation must be None, 'relu' or 'relu6', got {name!r}. "
            "Apply any other with .map(fn)."
        )
    return clean


def activate(x: jax.Array, activation: str | None) -> jax.Array:
    return x if activation is None else getattr(jax.nn, activation)(x)
