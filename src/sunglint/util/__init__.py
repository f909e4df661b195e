"""Utilities, at Ray's import paths."""

import importlib
from typing import TYPE_CHECKING, Any

from sunglint.core.actor_handle import list_named_actors
from sunglint.core.cluster import get_node_ip_address
from sunglint.util import scheduling_strategies as scheduling_strategies
from sunglint.util._completion import as_completed, map_unordered
from sunglint.util.actor_pool import ActorPool
from sunglint.util.placement_group import (
    get_current_placement_group,
    get_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from sunglint.util.queue import Empty, Full, Queue

__all__ = [
    "ActorPool",
    "Empty",
    "Full",
    "Queue",
    "as_completed",
    "get_current_placement_group",
    "get_node_ip_address",
    "get_placement_group",
    "list_named_actors",
    "map_unordered",
    "placement_group",
    "placement_group_table",
    "remove_placement_group",
]

if TYPE_CHECKING:
    from sunglint.util import metrics as metrics
    from sunglint.util import state as state
else:

    def __getattr__(name: str) -> Any:
        if name in ("metrics", "state"):
            return importlib.import_module(f"sunglint.util.{name}")
        raise AttributeError(
            f"sunglint.util has no attribute {name!r}. "
            "docs/compatibility.md lists the parts of Ray that Sunglint provides."
        )
