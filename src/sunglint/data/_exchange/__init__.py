"""The operations in which any row may move to any block."""
