"""Implementations of the `Engine` protocol. Internal: programs choose one by name."""
