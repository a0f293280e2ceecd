"""The way down to XLA: the extension, custom calls, sharding and portable lowerings."""
