"""The engine's metrics, under Ray's names, and those of the history and the endpoint."""

from __future__ import annotations

from sunglint.metrics.definition import Definition

SESSION = "SessionName"
"""The endpoint adds this tag to every series."""

_NODE = ("NodeId", "NodeAddress")

TASKS = Definition(
    "tasks",
    "gauge",
    "count",
    "Task attempts by state. FINISHED and FAILED only rise.",
    ("Name", "JobId", "State", "IsRetry", "Source"),
)
ACTORS = Definition(
    "actors", "gauge", "count", "Actors by state.", ("Name", "JobId", "Source", "State")
)
PLACEMENT_GROUPS = Definition(
    "placement_groups", "gauge", "count", "Placement groups by state.", ("State",)
)
NODES = Definition("cluster_active_nodes", "gauge", "count", "Nodes that are alive.", ())
RESOURCES = Definition(
    "resources",
    "gauge",
    "count",
    "Each live node's resources, USED and AVAILABLE.",
    (*_NODE, "Name", "State"),
)
STORE_MEMORY = Definition(
    "object_store_memory",
    "gauge",
    "bytes",
    "Bytes of objects, in shared memory (MMAP_SHM) and SPILLED.",
    (*_NODE, "Location"),
)
STORE_USED = Definition(
    "object_store_used_memory", "gauge", "bytes", "Bytes of objects in shared memory.", _NODE
)
STORE_AVAILABLE = Definition(
    "object_store_available_memory", "gauge", "bytes", "Bytes left in the object store.", _NODE
)
STORE_OBJECTS = Definition(
    "object_store_num_local_objects", "gauge", "count", "Objects in the object store.", _NODE
)


def _own_counter(name: str, description: str) -> Definition:
    return Definition(name, "counter", "count", description, (), prefix="sunglint")


EVENTS_RECEIVED = _own_counter("history_events_received", "Events received by the history.")
EVENTS_STORED = _own_counter("history_events_stored", "Events stored by the history.")
EVENTS_DROPPED = _own_counter("history_events_dropped", "Events dropped by the history.")
METRICS_REFUSED = _own_counter(
    "metrics_refused", "Reports that clashed with another metric, or came past the limit on series."
)

ALL = tuple(each for each in tuple(globals().values()) if isinstance(each, Definition))
GAUGES = tuple(each for each in ALL if each.kind == "gauge")
