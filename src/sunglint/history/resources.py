"""What can be listed: each resource's columns, under Ray's names, as SQL over the store.

The resource's own table is `t`. A column that Sunglint has no value for is NULL.
"""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

Kind = Literal["id", "text", "word", "number", "flag", "json"]
"""A word is text that is always in capitals."""


class Join(Struct, frozen=True):
    table: str
    key: str
    """The column that this table and `t` share."""


class Column(Struct, frozen=True):
    name: str
    kind: Kind
    sql: str
    join: Join | None = None


class Resource(Struct, frozen=True):
    name: str
    table: str
    keys: tuple[str, ...]
    """Columns of the table that identify a row, and give the default order."""
    time: str
    """The SQL that `since` and `until` compare with, in Unix seconds."""
    base: tuple[Column, ...]
    detail: tuple[Column, ...] = ()

    def columns(self, detail: bool = True) -> tuple[Column, ...]:
        return self.base + self.detail if detail else self.base


def hex_sql(column: str) -> str:
    return f"CASE typeof({column}) WHEN 'integer' THEN printf('%016x', {column}) ELSE {column} END"


def _own(name: str, kind: Kind, sql: str | None = None) -> Column:
    return Column(name, kind, sql or f"t.{name}")


def _from(join: Join, name: str, kind: Kind, sql: str | None = None) -> Column:
    return Column(name, kind, sql or f"{join.table}.{name}", join)


def _absent(kind: Kind, *names: str) -> tuple[Column, ...]:
    return tuple(Column(name, kind, "NULL") for name in names)


def _ms(seconds: str) -> str:
    return f"CAST(({seconds}) * 1000 AS INTEGER)"


def _pending_reason(when: str) -> Column:
    reason = "SELECT reason FROM pending_reasons WHERE definition_id = t.definition_id"
    return _own("pending_reason", "text", f"CASE WHEN {when} THEN ({reason}) END")


def _step(state: str, time: str) -> str:
    return f"SELECT {state} AS state, t.{time} AS at"


DEFINITION = Join("definitions", "definition_id")
WORKER = Join("workers", "worker_id")
NODE = Join("nodes", "node_id")

_STEPS = " UNION ALL ".join(
    [
        _step("'PENDING_ARGS_AVAIL'", "submitted_at"),
        _step("'PENDING_NODE_ASSIGNMENT'", "ready_at"),
        _step("'SUBMITTED_TO_WORKER'", "dispatched_at"),
        _step("'RUNNING'", "started_at"),
        _step("t.state", "ended_at"),
    ]
)
_PLACEMENT = (
    _from(DEFINITION, "required_resources", "json"),
    _from(DEFINITION, "placement_group_id", "id"),
    _from(DEFINITION, "label_selector", "json"),
    _from(DEFINITION, "fallback_strategy", "json"),
)

TASKS = Resource(
    "tasks",
    "attempts",
    ("task_id", "attempt_number"),
    "t.submitted_at",
    (
        _own("task_id", "id"),
        _own("attempt_number", "number"),
        _from(DEFINITION, "name", "text"),
        _own("state", "word"),
        _from(DEFINITION, "job_id", "id"),
        _own("actor_id", "id"),
        _from(DEFINITION, "type", "word"),
        _from(DEFINITION, "func_or_class_name", "text"),
        _own("parent_task_id", "id"),
        _from(WORKER, "node_id", "id"),
        _own("worker_id", "id"),
        _from(WORKER, "worker_pid", "number", "workers.pid"),
        _own("error_type", "word"),
        _pending_reason("t.state = 'PENDING_NODE_ASSIGNMENT'"),
    ),
    (
        _own("language", "word", "'PYTHON'"),
        *_PLACEMENT,
        _from(
            DEFINITION,
            "runtime_env_info",
            "json",
            "json_object('serialized_runtime_env', definitions.runtime_env || '')",
        ),
        _own(
            "events",
            "json",
            "(SELECT json_group_array(json_object('state', state, 'created_ms', at * 1000)) "
            f"FROM ({_STEPS}) WHERE at IS NOT NULL)",
        ),
        _own("creation_time_ms", "number", _ms("t.submitted_at")),
        _own("start_time_ms", "number", _ms("t.started_at")),
        _own("end_time_ms", "number", _ms("t.ended_at")),
        _own("duration_ms", "number", "(t.ended_at - t.started_at) * 1000"),
        _own("error_message", "text"),
        *_absent("json", "profiling_data", "task_log_info"),
        *_absent("flag", "is_debugger_paused"),
        *_absent("text", "call_site"),
    ),
)

ACTORS = Resource(
    "actors",
    "actors",
    ("actor_id",),
    "ifnull((SELECT min(submitted_at) FROM attempts WHERE task_id = t.actor_id), t.at)",
    (
        _own("actor_id", "id"),
        _own("class_name", "text"),
        _own("state", "word"),
        _own("job_id", "id"),
        _own("name", "text", "ifnull(t.name, '')"),
        _from(WORKER, "node_id", "id"),
        _from(WORKER, "pid", "number"),
        _own("ray_namespace", "text", "t.namespace"),
        _pending_reason("t.state IN ('PENDING_CREATION', 'RESTARTING')"),
    ),
    (
        _from(DEFINITION, "serialized_runtime_env", "text", "definitions.runtime_env"),
        *_PLACEMENT,
        _own(
            "death_cause",
            "json",
            "CASE WHEN t.death_cause IS NOT NULL THEN json_object('actor_died_error_context', "
            "json_object('error_message', t.death_cause)) END",
        ),
        _own("is_detached", "flag"),
        _own("num_restarts", "number"),
        _own("worker_id", "id"),
        _own("end_time_ms", "number", _ms("CASE WHEN t.state = 'DEAD' THEN t.at END")),
        *_absent("text", "repr_name", "call_site"),
        *_absent(
            "number",
            "num_restarts_due_to_lineage_reconstruction",
            "num_restarts_due_to_node_preemption",
        ),
    ),
)

JOBS = Resource(
    "jobs",
    "jobs",
    ("job_id",),
    "t.started_at",
    (
        _own("job_id", "id"),
        *_absent("text", "submission_id"),
        _own("entrypoint", "text"),
        _own("type", "word", "'DRIVER'"),
        _own("status", "word"),
        _own("message", "text"),
        *_absent("word", "error_type"),
        _own(
            "driver_info",
            "json",
            f"json_object('id', {hex_sql('t.job_id')}, 'pid', CAST(t.driver_pid AS TEXT))",
        ),
    ),
    (
        _own("start_time", "number", _ms("t.started_at")),
        _own("end_time", "number", _ms("t.at * (t.status != 'RUNNING')")),
        _own("ray_namespace", "text", "t.namespace"),
        *_absent("json", "metadata", "runtime_env"),
        *_absent("text", "driver_agent_http_address", "driver_node_id"),
        *_absent("number", "driver_exit_code"),
    ),
)

NODES = Resource(
    "nodes",
    "nodes",
    ("node_id",),
    "t.started_at",
    (
        _own("node_id", "id"),
        _own("node_ip", "text"),
        _own("is_head_node", "flag"),
        _own("state", "word"),
        _own("state_message", "text", "t.message"),
        _own("node_name", "text", "t.node_ip"),
        _own("resources_total", "json"),
        _own("labels", "json"),
    ),
    (
        _own("start_time_ms", "number", _ms("t.started_at")),
        _own("end_time_ms", "number", _ms("t.at * (t.state = 'DEAD')")),
    ),
)

WORKERS = Resource(
    "workers",
    "workers",
    ("worker_id",),
    "t.started_at",
    (
        _own("worker_id", "id"),
        _own("is_alive", "flag"),
        _own(
            "worker_type",
            "word",
            "CASE WHEN t.pid IN (SELECT driver_pid FROM jobs WHERE job_id = t.job_id) "
            "THEN 'DRIVER' ELSE 'WORKER' END",
        ),
        *_absent("word", "exit_type"),
        _own("node_id", "id"),
        _from(NODE, "ip", "text", "nodes.node_ip"),
        _own("pid", "number"),
    ),
    (
        _own("exit_detail", "text"),
        _own("job_id", "id"),
        _own("start_time_ms", "number", _ms("t.started_at")),
        _own("end_time_ms", "number", _ms("t.at * (NOT t.is_alive)")),
        *_absent("number", "worker_launch_time_ms", "worker_launched_time_ms"),
        *_absent("number", "debugger_port", "num_paused_threads"),
    ),
)

_BUNDLE_NODE = hex_sql("json_extract(t.node_ids, fullkey)")
PLACEMENT_GROUPS = Resource(
    "placement_groups",
    "placement_groups",
    ("placement_group_id",),
    "t.at",
    (
        _own("placement_group_id", "id"),
        _own("name", "text"),
        _own("creator_job_id", "id", "t.job_id"),
        _own("state", "word"),
        _own("pending_reason", "text"),
    ),
    (
        _own(
            "bundles",
            "json",
            "(SELECT json_group_array(json_object('bundle_id', json_object('placement_group_id', "
            f"{hex_sql('t.placement_group_id')}, 'bundle_index', key), "
            f"'unit_resources', json(value), 'node_id', {_BUNDLE_NODE}, "
            "'label_selector', json(ifnull(json_extract(t.label_selectors, fullkey), '{}')))) "
            "FROM json_each(t.bundles))",
        ),
        _own("is_detached", "flag"),
        _own("strategy", "word"),
        *_absent("json", "stats", "topology_strategy", "topology_assignments"),
    ),
)

RUNTIME_ENVS = Resource(
    "runtime_envs",
    """(
        SELECT runtime_env, min(submitted_at) AS at, max(error_message) AS error
        FROM definitions LEFT JOIN (
            SELECT definition_id, min(submitted_at) AS submitted_at, max(
                CASE error_type WHEN 'RUNTIME_ENV_SETUP_FAILED' THEN error_message END
            ) AS error_message FROM attempts GROUP BY 1
        ) USING (definition_id) WHERE runtime_env != '{}' GROUP BY 1
    )""",
    ("runtime_env",),
    "t.at",
    (
        _own("runtime_env", "json"),
        _own("success", "flag", "t.error IS NULL"),
        *_absent("number", "creation_time_ms"),
        *_absent("id", "node_id"),
    ),
    (*_absent("number", "ref_cnt"), _own("error", "text")),
)

CLUSTER_EVENTS = Resource(
    "cluster_events",
    """(
        SELECT started_at AS at, 'INFO' AS severity, 'NODE' AS source, node_id AS id,
            'joined' AS verb, NULL AS why FROM nodes
        UNION ALL SELECT at, 'WARNING', 'NODE', node_id, CASE state WHEN 'DEAD' THEN 'left'
            ELSE 'drains' END, message FROM nodes WHERE state != 'ALIVE'
        UNION ALL SELECT started_at, 'INFO', 'JOB', job_id, 'started', entrypoint FROM jobs
        UNION ALL SELECT at, CASE status WHEN 'FAILED' THEN 'ERROR' ELSE 'INFO' END, 'JOB', job_id,
            lower(status), message FROM jobs WHERE status != 'RUNNING'
        UNION ALL SELECT at, 'INFO', 'WORKER', worker_id, 'exited', exit_detail
            FROM workers WHERE NOT is_alive
    )""",
    ("at", "source", "id", "verb"),
    "t.at",
    (
        _own("severity", "word"),
        _own("time", "text", "strftime('%Y-%m-%dT%H:%M:%fZ', t.at, 'unixepoch')"),
        _own("source_type", "word", "t.source"),
        _own(
            "message",
            "text",
            f"lower(t.source) || ' ' || {hex_sql('t.id')} || ' ' || t.verb "
            "|| ifnull(': ' || t.why, '')",
        ),
        _own("event_id", "text", f"lower(t.source) || '-' || {hex_sql('t.id')} || '-' || t.verb"),
    ),
    _absent("json", "custom_fields"),
)

EVENTS = Resource(
    "events",
    "library_events",
    ("subject", "sequence"),
    "t.at",
    (
        _own("time_ms", "number", "t.at * 1000"),
        _own("kind", "text"),
        _own("subject", "text"),
        _own("sequence", "number"),
        _own("fields", "json"),
    ),
)

OBJECTS = Resource(
    "objects",
    "temp.objects",  # Filled from the engine by `History.load_objects`.
    ("object_id",),
    "NULL",
    (
        _own("object_id", "id"),
        _own("object_size", "number"),
        _own("location", "text"),
        _own("holders", "number"),
        *_absent("word", "task_status"),
        *_absent("number", "attempt_number", "pid"),
        *_absent("text", "reference_type", "call_site", "type", "ip"),
    ),
)

RESOURCES = {
    resource.name: resource
    for resource in (
        *(TASKS, ACTORS, JOBS, NODES, WORKERS, PLACEMENT_GROUPS),
        *(OBJECTS, RUNTIME_ENVS, CLUSTER_EVENTS, EVENTS),
    )
}
