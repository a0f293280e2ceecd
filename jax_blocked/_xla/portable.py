"""The switch between the custom calls and plain StableHLO."""

from contextlib import AbstractContextManager
from typing import Any

import jax

# A user context is part of the key of JAX's tracing caches.
_PORTABLE = jax.make_user_context(False)


def portable() -> AbstractContextManager[Any]:
    """Traces to plain StableHLO with no custom call, as on GPU and TPU.

    Returns:
        A context manager. It applies to what is traced inside it.

    Example:
        >>> import jax, jax.numpy as jnp, jax_blocked as jb
        >>> with jb.portable():
        ...     lowered = jax.jit(lambda x: jb.shuffle(x, 2, axis=0)).lower(jnp.ones(6))
        >>> "custom_call" in lowered.as_text()
        False
    """
    return _PORTABLE(True)


def is_portable() -> bool:
    return _PORTABLE.value
