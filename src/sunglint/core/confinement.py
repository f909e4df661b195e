"""Holds work, and all that it starts in turn, on the nodes that a selector matches.

An ordinary `label_selector` places one call. The option `_within` also becomes part of the call's
environment, which engines pass from a caller to its calls. Each engine gives every task and actor
to `confine_call` once, as it prepares it, and not for each call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from msgspec.structs import replace

from sunglint.core import session
from sunglint.core.engine import GroupInfo, NodeInfo
from sunglint.core.labels import ANY_NODE, Selector
from sunglint.core.specs import GroupSpec, Placement, TaskSpec

INHERITED = "the work that starts it"
"""What an error calls the holder of an inherited selector."""

thread_bounds: ContextVar[Selector | None] = ContextVar("thread_bounds", default=None)
"""Set by `within`."""


class Layout(NamedTuple):
    """Asked only about work that names a node or a placement group."""

    nodes: Callable[[], list[NodeInfo]]
    groups: Callable[[str], list[GroupInfo]]


@contextlib.contextmanager
def within(bounds: Selector) -> Iterator[None]:
    """Bind what this thread starts meanwhile. It is for users' hooks that run in a driver."""
    outer = thread_bounds.get() or ANY_NODE
    token = thread_bounds.set(outer.narrowed(bounds, "A hook", INHERITED))
    try:
        yield
    finally:
        thread_bounds.reset(token)


def current_bounds() -> Selector:
    """What holds the work that the calling code starts."""
    inherited = session.engine().identity().environment.within
    return inherited.narrowed(thread_bounds.get() or ANY_NODE, "A hook", INHERITED)


def with_bounds(spec: TaskSpec, inherited: Selector) -> TaskSpec:
    """The spec, with `inherited` added to its `_within`. An engine then applies it."""
    bounds = inherited.narrowed(spec.environment.within, _name(spec), INHERITED)
    return replace(spec, environment=replace(spec.environment, within=bounds))


def confine_call(spec: TaskSpec, inherited: Selector, layout: Layout) -> TaskSpec:
    """A task's or constructor's spec, within its caller's bounds and its own. Raises ValueError."""
    if not (inherited or spec.environment.within):
        return spec
    spec = with_bounds(spec, inherited)
    placement = confine(spec.placement, spec.environment.within, layout, _name(spec), INHERITED)
    return replace(spec, placement=placement)


def confine_group(spec: GroupSpec, inherited: Selector) -> GroupSpec:
    selectors = (
        inherited.narrowed(selector, f"Bundle {index} of a placement group", INHERITED)
        for index, selector in enumerate(spec.selectors)
    )
    return replace(spec, selectors=tuple(selectors))


def confine(
    placement: Placement, bounds: Selector, layout: Layout, name: str, holder: str
) -> Placement:
    """The placement of `name`, with no way out of the `bounds` that `holder` is bound to."""
    first, *fallbacks = placement.selectors
    selectors = (
        bounds.narrowed(first, name, holder),
        *(bounds.narrowed(each, f"A fallback of {name}", holder) for each in fallbacks),
    )
    placement = replace(placement, selectors=selectors)
    if bounds and (outside := _pinned_outside(placement, bounds, layout)):
        if placement.soft:
            return replace(placement, node_id=None, soft=False)
        labels = outside[0].labels
        broken = next(each for each in bounds.requirements if not each.matches(labels))
        found = f"{broken.key}={labels[broken.key]!r}" if broken.key in labels else "no such label"
        how = "is pinned to" if placement.group_id is None else "has its placement group on"
        raise ValueError(
            f"{name} {how} the node {outside[0].node_id}, which has {found}, "
            f"but {holder} is bound to {broken}. Choose a node that matches."
        )
    return placement


def _name(spec: TaskSpec) -> str:
    return spec.name.removesuffix(".__init__")


def _pinned_outside(placement: Placement, bounds: Selector, layout: Layout) -> list[NodeInfo]:
    """The nodes that it is tied to, if all are known and outside. Selectors cover other cases."""
    pinned: Sequence[str | None] = [placement.node_id] if placement.node_id else []
    if placement.group_id is not None:
        pinned = [node for group in layout.groups(placement.group_id) for node in group.node_ids]
        if placement.bundle_index >= 0:
            pinned = pinned[placement.bundle_index :][:1]
    nodes = [node for node in layout.nodes() if node.node_id in pinned] if pinned else []
    if len(nodes) < len(set(pinned)) or any(bounds.matches(node.labels) for node in nodes):
        return []
    return nodes
