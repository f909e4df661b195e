"""Placements as Ray's options, and the words for a request that no node meets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from sunglint.core.engine import NodeInfo
from sunglint.core.labels import Selector
from sunglint.core.resources import UNITS, describe_resources
from sunglint.core.specs import GroupSpec, Placement, Resources
from sunglint.engines.ray import internals

_NO_SUCH_NODE = "01" * ray.NodeID.size()
_NODES_NAMED = 5


def ray_options(placement: Placement, *, refused: bool) -> dict[str, Any]:
    """Work that is `refused` is pinned to a node that does not exist, so Ray fails it at once."""
    custom = dict(placement.resources)
    options: dict[str, Any] = {"num_cpus": custom.pop("CPU", 0), "num_gpus": custom.pop("GPU", 0)}
    if "memory" in custom:
        options["memory"] = int(custom.pop("memory"))
    options["resources"] = custom
    if refused:
        return options | {"scheduling_strategy": _on_node(_NO_SUCH_NODE, soft=False)}
    first, *fallbacks = placement.selectors
    if first or fallbacks:
        options["label_selector"] = first.to_dict()
    if fallbacks:
        options["fallback_strategy"] = [{"label_selector": each.to_dict()} for each in fallbacks]
    return options | {"scheduling_strategy": _strategy(placement)}


def _strategy(placement: Placement) -> Any:
    if placement.group_id is not None:
        group = internals.group_handle(placement.group_id)
        return PlacementGroupSchedulingStrategy(group, placement.bundle_index, False)
    if placement.node_id is not None:
        return _on_node(placement.node_id, placement.soft)
    return "SPREAD" if placement.spread else "DEFAULT"


def _on_node(node_id: str, soft: bool) -> Any:
    is_valid = len(node_id) == len(_NO_SUCH_NODE) and not ray.NodeID.from_hex(node_id).is_nil()
    return NodeAffinitySchedulingStrategy(node_id if is_valid else _NO_SUCH_NODE, soft)


def why_no_node(name: str, placement: Placement, nodes: Sequence[NodeInfo]) -> str | None:
    """Why none of `nodes` could run this even when idle; None if one could."""
    usable = [node for node in nodes if node.alive and node.drain_deadline is None]
    if placement.group_id is not None:
        return None
    if placement.node_id is not None and not placement.soft:
        usable = [node for node in usable if node.node_id == placement.node_id]
        if not usable:
            return f"{name} must run on the node {placement.node_id}, which is gone or unknown."
    if any(_holds(node, placement.resources, placement.selectors) for node in usable):
        return None
    need = describe_need(placement.resources, placement.selectors)
    return f"{name} needs {need}, which no node has. {_describe_nodes(usable)}"


def why_no_group(spec: GroupSpec, nodes: Sequence[NodeInfo]) -> str | None:
    """Why the bundles certainly cannot be placed. On one node, nothing is missed."""
    usable = [node for node in nodes if node.alive and node.drain_deadline is None]
    for bundle, selector in zip(spec.bundles, spec.selectors, strict=True):
        if not any(_holds(node, bundle, [selector]) for node in usable):
            need = describe_need(bundle, [selector])
            return f"A bundle needs {need}, which no node has. {_describe_nodes(usable)}"
    if spec.strategy == "STRICT_SPREAD" and len(spec.bundles) > len(usable):
        return (
            f"STRICT_SPREAD needs a node for each of {len(spec.bundles)} bundles. "
            f"{_describe_nodes(usable)}"
        )
    together = _sum(spec.bundles)
    pools = [node.total for node in usable]
    if spec.strategy != "STRICT_PACK":
        pools = [dict(_sum(tuple(pool.items()) for pool in pools))]
    if any(_covers(pool, together) for pool in pools):
        return None
    return (
        f"The bundles need {describe_resources(together)} together, placed by {spec.strategy}. "
        f"{_describe_nodes(usable)}"
    )


def describe_need(resources: Resources, selectors: Sequence[Selector]) -> str:
    wanted = " or ".join(str(selector.to_dict()) for selector in selectors)
    return describe_resources(resources) + (f" with the labels {wanted}" if all(selectors) else "")


def _holds(node: NodeInfo, resources: Resources, selectors: Sequence[Selector]) -> bool:
    return _covers(node.total, resources) and any(each.matches(node.labels) for each in selectors)


def _covers(pool: dict[str, float], need: Resources) -> bool:
    return all(round(pool.get(name, 0) * UNITS) >= round(amount * UNITS) for name, amount in need)


def _sum(bundles: Iterable[Resources]) -> Resources:
    total: dict[str, float] = {}
    for bundle in bundles:
        for name, amount in bundle:
            total[name] = total.get(name, 0) + amount
    return tuple(sorted(total.items()))


def _describe_nodes(nodes: Sequence[NodeInfo]) -> str:
    kinds: Counter[str] = Counter()
    for node in nodes:
        shown = (
            (name, amount)
            for name, amount in sorted(node.total.items())
            if not name.startswith(("node:", "object_store_memory"))
        )
        labels = {key: value for key, value in node.labels.items() if key != "ray.io/node-id"}
        kinds[describe_resources(shown) + (f" and the labels {labels}" if labels else "")] += 1
    parts = [f"{count} with {kind}" for kind, count in kinds.most_common(_NODES_NAMED)]
    more = "; and others" if len(kinds) > _NODES_NAMED else ""
    return f"The nodes are: {'; '.join(parts) or 'none'}{more}."
