"""Names, layouts, shapes and the rules between them. Nothing here traces."""

from jax_blocked._layout.layout import Layout

__all__ = ["Layout"]  # Pickles of its methods name it here.
