"""Ray's state API, answered from the history: for a live session, or for one long past."""

from sunglint.history import summaries as _summaries
from sunglint.util.state import common, exception
from sunglint.util.state._api import Getter as _Getter
from sunglint.util.state._api import Lister as _Lister
from sunglint.util.state._api import Summarizer as _Summarizer
from sunglint.util.state._api import (
    get_log,
    get_objects,
    get_task,
    history_counters,
    list_logs,
    list_sessions,
)

list_actors = _Lister(common.ActorState)
list_cluster_events = _Lister(common.ClusterEventState)
list_events = _Lister(common.EventState)
list_jobs = _Lister(common.JobState)
list_nodes = _Lister(common.NodeState)
list_objects = _Lister(common.ObjectState)
list_placement_groups = _Lister(common.PlacementGroupState)
list_runtime_envs = _Lister(common.RuntimeEnvState)
list_tasks = _Lister(common.TaskState)
list_workers = _Lister(common.WorkerState)

get_actor = _Getter(common.ActorState)
get_job = _Getter(common.JobState)
get_node = _Getter(common.NodeState)
get_placement_group = _Getter(common.PlacementGroupState)
get_worker = _Getter(common.WorkerState)

summarize_actors = _Summarizer(_summaries.summarize_actors)
summarize_objects = _Summarizer(_summaries.summarize_objects)
summarize_tasks = _Summarizer(_summaries.summarize_tasks)

__all__ = [
    "common",
    "exception",
    "get_actor",
    "get_job",
    "get_log",
    "get_node",
    "get_objects",
    "get_placement_group",
    "get_task",
    "get_worker",
    "history_counters",
    "list_actors",
    "list_cluster_events",
    "list_events",
    "list_jobs",
    "list_logs",
    "list_nodes",
    "list_objects",
    "list_placement_groups",
    "list_runtime_envs",
    "list_sessions",
    "list_tasks",
    "list_workers",
    "summarize_actors",
    "summarize_objects",
    "summarize_tasks",
]
