"""The resources that work holds on each node, worked out from the history."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Mapping

from sunglint.history.query import Query
from sunglint.history.reader import History
from sunglint.history.resources import PLACEMENT_GROUPS, hex_sql

# A worker holds one task's resources, however many have been sent to it ahead of time. Work in a
# placement group uses what the group has reserved.
_HOLDERS = f"""
    SELECT {hex_sql("node_id")}, required_resources, is_blocked FROM (
        SELECT worker_id, definition_id, max(state LIKE 'RUNNING_IN_%') AS is_blocked
        FROM attempts INDEXED BY unfinished CROSS JOIN definitions USING (definition_id)
        WHERE state != 'FINISHED' AND type != 'ACTOR_TASK' AND state IN
            ('SUBMITTED_TO_WORKER', 'RUNNING', 'RUNNING_IN_RAY_GET', 'RUNNING_IN_RAY_WAIT')
        AND worker_id NOT IN (SELECT ifnull(worker_id, '') FROM actors WHERE state = 'ALIVE')
        GROUP BY worker_id
        UNION ALL SELECT worker_id, definition_id, 0 FROM actors WHERE state = 'ALIVE'
    ) JOIN definitions USING (definition_id) JOIN workers USING (worker_id)
    WHERE placement_group_id IS NULL
"""


def resources_in_use(history: History) -> Mapping[str, Mapping[str, float]]:
    """By node id."""
    used: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for node_id, required, is_blocked in history.execute(_HOLDERS):
        resources = json.loads(required)
        if is_blocked:
            resources.pop("CPU", None)  # It has lent them out.
        used[node_id].update(resources)
    standing = Query(filters=[("state", "!=", "REMOVED")], detail=True)
    for group in history.rows(PLACEMENT_GROUPS, standing):
        for bundle in group["bundles"]:
            if bundle["node_id"] is not None:
                used[bundle["node_id"]].update(bundle["unit_resources"])
    return used
