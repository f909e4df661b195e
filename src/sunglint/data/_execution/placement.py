"""Where an operator's work may run: its own selector, within its dataset's. Pure."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sunglint.core.labels import Requirement, Selector
from sunglint.data._plan.compute import Request


def placement_options(
    selector: Selector, strategy: Any, operator: str, request: Request
) -> dict[str, Any]:
    """The request's options, held within `selector`. `strategy` is the dataset's default."""
    # Naming a strategy keeps the work out of a placement group that captures its children.
    options = {"scheduling_strategy": strategy or "DEFAULT", **request.options}
    options["label_selector"] = narrow(selector, options.get("label_selector"), operator)
    options["fallback_strategy"] = [
        {"label_selector": narrow(selector, entry["label_selector"], operator)}
        for entry in request.options.get("fallback_strategy", ())
    ]
    return options


def narrow(outer: Selector, inner: Mapping[str, str] | None, operator: str) -> dict[str, str]:
    """The selector that matches only the nodes that both match."""
    merged = {requirement.key: requirement for requirement in outer.requirements}
    for own in Selector.parse(inner).requirements:
        given = merged.get(own.key, own)
        if given.negated and own.negated:
            values = set(given.values) | set(own.values)
        else:
            allowed, other = (own, given) if given.negated else (given, own)
            values = {value for value in allowed.values if other.matches({own.key: value})}
        if not values:
            raise ValueError(
                f"{operator} asks for {own.key}={own.expression()!r}, but its dataset is bound "
                f"to {own.key}={given.expression()!r}."
            )
        merged[own.key] = Requirement(own.key, tuple(sorted(values)), given.negated and own.negated)
    return Selector(tuple(merged.values())).to_dict()
