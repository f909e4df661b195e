"""Aggregation: each task reduces its rows to one for each group, and those are then merged."""
