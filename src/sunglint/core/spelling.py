"""Errors for names that are not recognised."""

from __future__ import annotations

from collections.abc import Iterable


def suggestion(name: str, valid: Iterable[str]) -> str:
    """One sentence: the nearest valid name if there is one, else all of them."""
    import difflib

    choices = sorted(valid)
    if nearest := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none."
