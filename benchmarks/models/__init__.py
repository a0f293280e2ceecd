"""Whole networks under `optimize`, beside stock JAX and dedicated runtimes."""
