"""The layers of `jax_blocked.nnx` and `jax_blocked.linen`."""
