"""The network operations, free of Flax."""
