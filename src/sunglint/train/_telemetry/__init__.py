"""Train's metrics: their types, and the callbacks that measure them."""

from sunglint.train._telemetry.measuring import callbacks

__all__ = ["callbacks"]
