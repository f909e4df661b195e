"""The values of the `scheduling_strategy` option."""

from __future__ import annotations

import numbers
import re
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from sunglint.core.ids import NodeID
from sunglint.core.resources import describe_resources
from sunglint.core.specs import Placement

if TYPE_CHECKING:
    from sunglint.core.placement_group import PlacementGroup


class PlacementGroupSchedulingStrategy:
    """Run within a placement group: in one bundle, or with index -1 in any."""

    def __init__(
        self,
        placement_group: PlacementGroup | None,
        placement_group_bundle_index: int = -1,
        placement_group_capture_child_tasks: bool | None = None,
    ) -> None:
        self.placement_group = placement_group
        self.placement_group_bundle_index = placement_group_bundle_index
        self.placement_group_capture_child_tasks = placement_group_capture_child_tasks


class NodeAffinitySchedulingStrategy:
    """Run on one node. If `soft`, go elsewhere when that node is gone or too small."""

    def __init__(self, node_id: str | NodeID, soft: bool) -> None:
        if isinstance(node_id, NodeID):
            node_id = node_id.hex()
        if not isinstance(node_id, str) or not re.fullmatch(r"[0-9a-f]+", node_id):
            raise ValueError(f"node_id must be a hexadecimal id from nodes(), not {node_id!r}.")
        self.node_id = node_id
        self.soft = bool(soft)


def check_strategy(value: Any, name: str) -> Any:
    classes = PlacementGroupSchedulingStrategy | NodeAffinitySchedulingStrategy
    if not isinstance(value, classes) and value not in ("DEFAULT", "SPREAD"):
        raise ValueError(
            f'{name} must be "DEFAULT", "SPREAD", a PlacementGroupSchedulingStrategy or a '
            f"NodeAffinitySchedulingStrategy, not {value!r}."
        )
    return value


def with_strategy(placement: Placement, strategy: Any) -> Placement:
    if strategy is None:
        return placement
    placement = replace(placement, inherit_group=False)
    if isinstance(strategy, NodeAffinitySchedulingStrategy):
        return replace(placement, node_id=strategy.node_id, soft=strategy.soft)
    if isinstance(strategy, str):
        return replace(placement, spread=strategy == "SPREAD")
    group, index = strategy.placement_group, strategy.placement_group_bundle_index
    if group is None:
        return placement
    _check_fit(placement, group, index)
    return replace(
        placement,
        group_id=group.id.hex(),
        bundle_index=int(index),
        capture_children=bool(strategy.placement_group_capture_child_tasks),
    )


def _check_fit(placement: Placement, group: Any, index: Any) -> None:
    bundles = getattr(group, "bundle_specs", None)
    if bundles is None:
        raise TypeError(f"placement_group must come from placement_group(), not be {group!r}.")
    is_whole = isinstance(index, numbers.Integral) and not isinstance(index, bool)
    if not is_whole or not -1 <= index < len(bundles):
        raise ValueError(
            f"placement_group_bundle_index is {index!r}, but the group's bundles are numbered "
            f"0 to {len(bundles) - 1}. Use -1 for any bundle."
        )
    candidates = bundles if index == -1 else [bundles[index]]
    if not any(
        all(bundle.get(name, 0) >= amount for name, amount in placement.resources)
        for bundle in candidates
    ):
        raise ValueError(
            f"A request for {describe_resources(placement.resources)} fits none of the placement "
            f"group's bundles that it may use: {candidates}."
        )
