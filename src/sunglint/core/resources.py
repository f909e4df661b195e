"""Checks on amounts of resources, and their wording in messages."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from sunglint.core.labels import check_labels
from sunglint.core.specs import NodeSpec, Resources

UNITS = 10_000
"""Amounts are counted in ten-thousandths, so that fractions add up exactly."""

_MOST = 9e14
"""In those units, this still fits 64 bits."""

_OWN_OPTION = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}


def check_amount(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if value < 0 or not value <= _MOST:
        raise ValueError(f"{name} must be a number from 0 to {_MOST:.0e}, not {value}.")
    amount = float(value)
    if 0 < amount < 1 / UNITS:
        raise ValueError(f"{name} must be 0 or at least {1 / UNITS}, not {value}.")
    return amount


def check_gpus(value: Any, name: str) -> float:
    amount = check_amount(value, name)
    if amount > 1 and not amount.is_integer():
        raise ValueError(f"{name} must be a whole number, or a fraction of one GPU, not {value}.")
    return amount


def check_custom(value: Any, name: str) -> dict[str, float]:
    amounts = check_amounts(value, name)
    for resource in amounts.keys() & _OWN_OPTION.keys():
        raise ValueError(f"{name} cannot hold {resource!r}. Use {_OWN_OPTION[resource]} instead.")
    return amounts


def check_amounts(value: Any, name: str) -> dict[str, float]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) and key for key in value):
        raise TypeError(f"{name} must be a dict from names to amounts, not {value!r}.")
    return {
        key: (check_gpus if key == "GPU" else check_amount)(amount, f"{name}[{key!r}]")
        for key, amount in value.items()
    }


def resource_tuple(amounts: Mapping[str, float]) -> Resources:
    return tuple(sorted((name, float(amount)) for name, amount in amounts.items() if amount))


def node_spec(
    num_cpus: float | None = None,
    num_gpus: int | None = None,
    memory: int | None = None,
    object_store_memory: int | None = None,
    resources: Mapping[str, float] | None = None,
    labels: Mapping[str, str] | None = None,
) -> NodeSpec:
    """Check the arguments that describe a node."""

    def whole(value: Any, name: str) -> int | None:
        return None if value is None else int(check_amount(value, name))

    if num_gpus is not None and not check_amount(num_gpus, "num_gpus").is_integer():
        raise ValueError(f"A node's num_gpus must be a whole number, not {num_gpus}.")
    return NodeSpec(
        num_cpus=None if num_cpus is None else check_amount(num_cpus, "num_cpus"),
        num_gpus=whole(num_gpus, "num_gpus"),
        memory=whole(memory, "memory"),
        object_store_memory=whole(object_store_memory, "object_store_memory"),
        resources=check_custom({} if resources is None else resources, "resources"),
        labels=check_labels(labels),
    )


def describe_resources(amounts: Iterable[tuple[str, float]]) -> str:
    """For example "2 CPUs, 0.5 GPUs, 1.5 GB of memory, 1 of 'licence'"."""
    parts = []
    for name, amount in amounts:
        if name in ("CPU", "GPU"):
            parts.append(f"{amount:g} {name}{'' if amount == 1 else 's'}")
        elif name == "memory":
            parts.append(f"{amount / 1e9:.3g} GB of memory")
        else:
            parts.append(f"{amount:g} of {name!r}")
    return ", ".join(parts) or "no resources"
