"""Where an operator's work may run: its own selector, within its dataset's."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sunglint.core import session
from sunglint.core.confinement import INHERITED, Layout, confine, current_bounds
from sunglint.core.engine import NodeInfo
from sunglint.core.labels import Selector, describe_labels
from sunglint.core.options import Kind, Options
from sunglint.core.specs import Placement
from sunglint.data._plan.compute import Request
from sunglint.data._plan.nodes import Exchange, Map, Node, Read, Within, Zip, inputs_of, name_of
from sunglint.data.context import DataContext

logger = logging.getLogger("sunglint.data")

_HOLDER = "its dataset"
_PLACING = ("label_selector", "fallback_strategy", "scheduling_strategy", "accelerator_type")
_REPEAT_AFTER_S = 5.0

_last_warning = ("", 0.0)


def bounds_of(context: DataContext) -> Selector:
    """The selector of a dataset that the calling code runs. That code may be bound itself."""
    own = Selector.parse(context.execution_options.label_selector)
    return current_bounds().narrowed(own, "A dataset", INHERITED)


def placement_options(
    selector: Selector, strategy: Any, operator: str, request: Request
) -> dict[str, Any]:
    """The request's options, held within `selector`. `strategy` is the dataset's default."""
    # Naming a strategy keeps the work out of a placement group that captures its children.
    options = {"scheduling_strategy": strategy or "DEFAULT", **request.options}

    def narrowed(own: Mapping[str, str] | None) -> dict[str, str]:
        return selector.narrowed(Selector.parse(own), operator, _HOLDER).to_dict()

    return options | {
        "label_selector": narrowed(options.get("label_selector")),
        "fallback_strategy": [
            {"label_selector": narrowed(entry["label_selector"])}
            for entry in options.get("fallback_strategy", ())
        ],
        "_within": selector.to_dict(),
    }


def check_plan(plan: Node, context: DataContext) -> None:
    """Raise if any operator cannot be placed, starting nothing. See `check_operators`."""
    operators, pending = [], [(plan, context)]
    while pending:
        node, own = pending.pop()
        if isinstance(node, Read | Map | Exchange | Zip):
            operators.append(
                (name_of(node), Request() if isinstance(node, Zip) else node.request, own)
            )
        own = node.settings(own) if isinstance(node, Within) else own
        pending += [(each, own) for each in inputs_of(node)]
    check_operators(operators[::-1])


def check_operators(operators: Iterable[tuple[str, Request, DataContext]]) -> None:
    """Raise ValueError for one that would leave its dataset's selector, or that no node matches.

    Where a matching node may still join, that is only a warning.
    """
    engine = session.engine()
    layout = Layout(functools.cache(engine.nodes), engine.groups)
    wanted: dict[tuple[Selector, ...], str] = {}
    for name, request, context in operators:
        bounds = bounds_of(context)
        placement = confine(_placement(request, context), bounds, layout, name, _HOLDER)
        wanted.setdefault((bounds,), "The dataset")
        wanted.setdefault(placement.selectors, name)
    for selectors, name in wanted.items():
        if all(selectors) and (problem := why_no_node(name, selectors, layout.nodes())):
            if not engine.capabilities.can_grow:
                raise ValueError(f"{problem} Change the selector, or give a node those labels.")
            _warn(problem)
            return


def why_no_node(name: str, selectors: Sequence[Selector], nodes: Sequence[NodeInfo]) -> str | None:
    """None if a live node matches one of the selectors."""
    labels = [node.labels for node in nodes if node.alive]
    if any(selector.matches(each) for selector in selectors for each in labels):
        return None
    asked = " or ".join(str(selector.to_dict()) for selector in selectors)
    found = describe_labels(labels, selectors)
    return f"{name} needs a node that matches {asked}, and there is none. {found}"


def _placement(request: Request, context: DataContext) -> Placement:
    given = {"scheduling_strategy": context.scheduling_strategy}
    given |= {name: request.options[name] for name in _PLACING if name in request.options}
    placement: Placement = Options().updated(Kind.TASK, given).placed(0)["placement"]
    return placement


def _warn(problem: str) -> None:
    """One call may check its plan several times. A wait that lasts is logged again as it goes."""
    global _last_warning
    if problem != _last_warning[0] or time.monotonic() - _last_warning[1] >= _REPEAT_AFTER_S:
        _last_warning = problem, time.monotonic()
        logger.warning("%s It waits for such a node to join.", problem)
