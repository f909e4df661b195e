"""Tells people what a dataset is doing, and what it did."""
