"""Expressions over columns: how they are built, read from text and evaluated."""
