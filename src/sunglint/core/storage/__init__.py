"""Paths and locks on any filesystem, which Train and Data share."""
