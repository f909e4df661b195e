"""Reported metrics: their form in transit and on disk, and how they rank checkpoints."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Mapping
from typing import Any

Metrics = dict[str, Any]


def without_tensors(value: Any) -> Any:
    """Turn tensors into numbers and lists, so that reading them takes no torch and no GPU."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: without_tensors(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_tensors, value))
    return value


def storable(value: Any) -> Any:
    """The nearest value that JSON holds. An object that has none becomes its text."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {str(key): storable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [storable(each) for each in value]
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return str(value)


def flatten(metrics: Mapping[Any, Any], prefix: str = "") -> Metrics:
    """{"a": {"b": 1}} becomes {"a/b": 1}."""
    flat: Metrics = {}
    for key, value in metrics.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}/")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def score(metrics: Metrics, attribute: str) -> Any:
    """The number at `attribute`, or None."""
    value = storable(flatten(metrics).get(attribute))
    return value if isinstance(value, int | float) else None


def merit(metrics: Metrics, attribute: str, order: str) -> tuple[int, float]:
    """A sort key, best last: NaN, then no score, then the scores."""
    value = score(metrics, attribute)
    if value is None:
        return 1, 0
    if value != value:
        return 0, 0
    return 2, value if order == "max" else -value
