"""Finds what the history still shows as under way. Asked before the session's end closes it all."""

from sunglint.util import state

LINGERING = {"SharingCoordinator", "SunglintRelay"}
"""The actors that the docs say outlast the work."""
ENDS = {
    "train.state": {"FINISHED", "ERRORED", "ABORTED"},
    "data.state": {"FINISHED", "FAILED", "STOPPED", "ABORTED"},
    "serve.replica": {"STOPPED"},
}


def open_records():
    """Words for them, or None."""
    actors = state.list_actors(filters=[("state", "!=", "DEAD")], limit=None)
    lingering = {actor.actor_id for actor in actors if actor.class_name in LINGERING}
    unfinished = [("state", "!=", "FINISHED"), ("state", "!=", "FAILED")]
    tasks = state.list_tasks(filters=unfinished, limit=None)
    groups = state.list_placement_groups(filters=[("state", "!=", "REMOVED")], limit=None)
    found = [
        *(actor for actor in actors if actor.actor_id not in lingering),
        *(task for task in tasks if task.actor_id not in lingering),
        *groups,
        *(event for kind in ENDS for event in _open_stories(kind)),
    ]
    return found and f"{len(found)} records are open: " + "\n".join(str(e)[:500] for e in found[:9])


def _open_stories(kind):
    events = state.list_events(filters=[("kind", "=", kind)], limit=None)
    latest = {(event.subject, event.fields.get("replica")): event for event in events}
    return [event for event in latest.values() if event.fields["state"] not in ENDS[kind]]
