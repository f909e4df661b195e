"""Placement groups: bundles of resources that are reserved all together or not at all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast, get_args

from sunglint.core import session
from sunglint.core.confinement import confine_group, current_bounds
from sunglint.core.engine import GroupInfo
from sunglint.core.ids import PlacementGroupID
from sunglint.core.labels import ANY_NODE, Selector
from sunglint.core.refs import ObjectRef
from sunglint.core.resources import check_amounts, resource_tuple
from sunglint.core.specs import GroupSpec, Strategy
from sunglint.core.spelling import suggestion
from sunglint.exceptions import GetTimeoutError, TaskPlacementGroupRemoved


class PlacementGroup:
    """A handle to a placement group. The group lasts until it is removed or its creator ends."""

    def __init__(self, id: PlacementGroupID, bundle_cache: list[dict[str, float]]) -> None:
        self.id = id
        self._bundles = bundle_cache

    @property
    def bundle_specs(self) -> list[dict[str, float]]:
        """A copy of each bundle's resources, by bundle index."""
        return [dict(bundle) for bundle in self._bundles]

    @property
    def bundle_count(self) -> int:
        """How many bundles were asked for, whether or not they are reserved yet."""
        return len(self._bundles)

    def ready(self) -> ObjectRef[PlacementGroup]:
        """A ref that resolves to this group once its bundles are reserved."""
        return session.engine().group_ready(self.id.hex(), self)

    def wait(self, timeout_seconds: float = 30) -> bool:
        """Return whether the bundles were reserved within that time."""
        try:
            session.engine().get([self.ready()], timeout_seconds)
        except (GetTimeoutError, TaskPlacementGroupRemoved):
            return False
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacementGroup) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"PlacementGroup({self.id.hex()}, {self._bundles})"


def placement_group(
    bundles: Sequence[Mapping[str, float]],
    strategy: str | None = None,
    name: str = "",
    lifetime: str | None = None,
    *,
    bundle_label_selector: Sequence[Mapping[str, str]] | None = None,
    topology_strategy: None = None,
) -> PlacementGroup:
    """Ask for bundles of resources, placed by PACK, SPREAD, STRICT_PACK or STRICT_SPREAD.

    Raises PlacementGroupUnschedulableError if they can never be placed.
    """
    if topology_strategy is not None:
        raise ValueError("Sunglint does not support topology_strategy.")
    if not isinstance(bundles, list | tuple) or not bundles:
        raise ValueError(f"bundles must be a list of one or more dicts, not {bundles!r}.")
    amounts = [resource_tuple(check_amounts(b, f"bundles[{i}]")) for i, b in enumerate(bundles)]
    if () in amounts:
        raise ValueError(f"bundles[{amounts.index(())}] asks for no resources.")
    strategy = strategy or "PACK"
    if strategy not in get_args(Strategy):
        hint = suggestion(str(strategy).upper(), get_args(Strategy))
        raise ValueError(f"{strategy!r} is not a placement strategy. {hint}")
    if lifetime not in (None, "detached"):
        raise ValueError(f'lifetime must be None or "detached", not {lifetime!r}.')
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a str, not {name!r}.")
    selectors = [Selector.parse(s, "bundle_label_selector") for s in bundle_label_selector or ()]
    if selectors and len(selectors) != len(bundles):
        raise ValueError(
            f"bundle_label_selector needs one selector for each of the {len(bundles)} bundles, "
            f"and has {len(selectors)}."
        )
    spec = GroupSpec(
        tuple(amounts),
        tuple(selectors or [ANY_NODE] * len(bundles)),
        cast(Strategy, strategy),
        name or "",
        detached=lifetime == "detached",
    )
    spec = confine_group(spec, current_bounds())
    return _handle(session.engine().create_group(spec), spec)


def remove_placement_group(placement_group: PlacementGroup) -> None:
    """Release the group's bundles, and end the tasks and actors in them."""
    if not isinstance(placement_group, PlacementGroup):
        raise TypeError(f"remove_placement_group() takes a group, not {placement_group!r}.")
    session.engine().remove_group(placement_group.id.hex())


def get_placement_group(placement_group_name: str) -> PlacementGroup:
    """Return the group of that name in this namespace, or raise ValueError."""
    if not isinstance(placement_group_name, str):
        raise TypeError(f"A placement group's name is a string, not {placement_group_name!r}.")
    info = session.engine().find_group(placement_group_name)
    if info is None:
        raise ValueError(f"No placement group in this namespace is named {placement_group_name!r}.")
    return _handle(info.group_id, info.spec)


def get_current_placement_group() -> PlacementGroup | None:
    """The group that the calling task or actor runs in, if any."""
    engine = session.engine()
    placement = engine.identity().placement
    if placement is None or placement.group_id is None:
        return None
    return _handle(placement.group_id, engine.groups(placement.group_id)[0].spec)


def placement_group_table(placement_group: PlacementGroup | None = None) -> dict[str, Any]:
    """Describe one group; or every group, by its id."""
    engine = session.engine()
    if placement_group is None:
        return {info.group_id: _row(info) for info in engine.groups()}
    return next(map(_row, engine.groups(placement_group.id.hex())), {})


def _handle(group_id: str, spec: GroupSpec) -> PlacementGroup:
    return PlacementGroup(PlacementGroupID(group_id), [dict(bundle) for bundle in spec.bundles])


def _row(info: GroupInfo) -> dict[str, Any]:
    return {
        "placement_group_id": info.group_id,
        "name": info.spec.name,
        "bundles": dict(enumerate(map(dict, info.spec.bundles))),
        "bundles_to_node_id": {i: node_id or "" for i, node_id in enumerate(info.node_ids)},
        "strategy": info.spec.strategy,
        "state": info.state,
    }
