"""Blocks, and their conversions to and from batches and rows."""
