"""Deals one dataset to several consumers."""
