"""Errors for optional dependencies that are not installed."""

from __future__ import annotations

import importlib.util


def require_extra(extra: str, *modules: str) -> None:
    """Raise an error that says what to install, unless all of `modules` can be imported."""
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise ModuleNotFoundError(
            f"This part of Sunglint needs {' and '.join(missing)}. "
            f'Install it with: pip install "sunglint[{extra}]"',
            name=missing[0],
        )
