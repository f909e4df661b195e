"""Every use of Ray that its public API does not cover. A new Ray can break only this module."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import io
import json
import os
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle.cloudpickle
import ray
import ray._private.node
import ray._private.state
import ray._private.worker
import ray.cloudpickle.cloudpickle
from ray import _raylet
from ray._private import ray_constants, services
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.parameter import RayParams
from ray._private.runtime_env import packaging, py_modules, working_dir
from ray.core.generated import autoscaler_pb2, common_pb2, gcs_pb2
from ray.util.placement_group import PlacementGroup

from sunglint.core import pickling
from sunglint.core.engine import GroupInfo, NodeInfo, NodeRequest
from sunglint.core.labels import Selector
from sunglint.core.resources import resource_tuple
from sunglint.core.specs import GroupSpec

_worker: Any = ray._private.worker.global_worker
_state: Any = ray._private.state.state
_log_handlers: Any = vars(ray._private.worker)["global_worker_stdstream_dispatcher"]
_RaysPickler: Any = ray.cloudpickle.CloudPickler
_compiled: Any = _raylet
_tables: Any = gcs_pb2
_common: Any = common_pb2
_autoscaler: Any = autoscaler_pb2

_NAMESPACE = b"sunglint"
_GCS_TIMEOUT_S = 15

# The calling process


def in_worker() -> bool:
    return bool(_worker.connected and _worker.mode == ray.WORKER_MODE)


def current_attempt() -> tuple[str, int]:
    """The id of the running task, and how many attempts came before this one."""
    core = _worker.core_worker
    return core.get_current_task_id().hex(), core.get_current_task_attempt_number()


def current_task_name() -> str:
    return str(_worker.core_worker.get_current_task_name())


def current_actor_id() -> str:
    return str(_worker.actor_id.hex())


def current_restarts(actor_id: str) -> int:
    record = actor_record(actor_id)
    return 0 if record is None else record.restarts


def outlives_job() -> bool:
    """Whether this process is a detached actor, or was started by one."""
    return not _worker.core_worker.get_current_root_detached_actor_id().is_nil()


def allow_get_in_async_actor() -> None:
    """Ray warns of `get` anywhere in an async actor's process, even on a thread of its own."""
    vars(ray._private.worker)["blocking_get_inside_async_warned"] = True


def is_sigterm(error: BaseException) -> bool:
    """Ray's workers turn that signal into a SystemExit."""
    return "SIGTERM" in getattr(error, "ray_terminate_msg", "")


def node_ip() -> str:
    return str(_worker.node_ip_address)


def session_dir() -> str:
    return str(_worker.node.get_session_dir_path())


# Actors


def job_of_actor(actor_id: str) -> str:
    return str(_compiled.ActorID.from_hex(actor_id).job_id.hex())


def actor_loop() -> asyncio.AbstractEventLoop:
    """That of an async actor's methods that are in no concurrency group."""
    unnamed = _compiled.PythonFunctionDescriptor("", "", "")
    loop: asyncio.AbstractEventLoop = _worker.core_worker.get_event_loop(unnamed, "")[0]
    return loop


def method_caller(actor: Any, method: str, **options: Any) -> Callable[[Any, Any], Any]:
    """Takes args and kwargs. Ray's `remote` would check the same options again at every call."""
    return functools.partial(actor._actor_method_call, method, **options)


# Pickling


def share_pickling_state() -> None:
    """Make Ray's copy of cloudpickle agree with ours on which classes are the same.

    A class defined in a script reaches a worker through one and returns in an exception through
    the other. With separate tables it would come back as a new class that `except` misses.
    """
    ours, theirs = vars(cloudpickle.cloudpickle), vars(ray.cloudpickle.cloudpickle)
    for table in ("_DYNAMIC_CLASS_TRACKER_BY_CLASS", "_DYNAMIC_CLASS_TRACKER_BY_ID"):
        ours[table].update(list(theirs[table].items()))
        theirs[table] = ours[table]
    ours["_PICKLE_BY_VALUE_MODULES"].update(theirs["_PICKLE_BY_VALUE_MODULES"])
    for shared in ("_PICKLE_BY_VALUE_MODULES", "_DYNAMIC_CLASS_TRACKER_LOCK"):
        theirs[shared] = ours[shared]


def dumps(value: Any) -> bytes:
    """Pickle as `core.pickling` does, and also what only Ray knows how to, such as its own refs."""
    _worker.get_serialization_context()
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class _Pickler(pickling.Pickler):
    dispatch_table: Mapping[type, Any] = ChainMap(
        pickling.Pickler.dispatch_table, _RaysPickler.dispatch
    )


def reduce_counted(held: Any) -> tuple[Any, ...]:
    """Reduce Ray's ref or actor handle so that Ray counts it, whichever pickler is at work."""
    _worker.get_serialization_context()  # Registers the reducers.
    return tuple(_RaysPickler.dispatch[type(held)](held))


# Objects


def finished(refs: list[Any]) -> list[Any]:
    """Those of `refs` that are ready now. Nothing is fetched."""
    return list(_worker.core_worker.wait(refs, len(refs), 0, False)[0])


def when_ready(ref: Any, callback: Callable[[], None]) -> None:
    """Call it on Ray's I/O thread. A future that is done already would call it on this one."""
    # Ray aborts the process if the ref is released before then, so the callback holds it.
    ref._on_completed(lambda _, held=ref: callback())


def failures(ready: Sequence[Any]) -> dict[Any, BaseException]:
    """The errors behind ready refs, without fetching or unpickling any value.

    An error so large that Ray keeps it in its object store is not seen.
    """
    core = _worker.core_worker
    inline = [ref for ref in ready if core.object_exists(ref, memory_store_only=True)]
    stored = core.get_objects(inline, 0) if inline else []
    # The metadata of an error is its number, and that of a value is a word.
    return {
        ref: _worker.deserialize_objects([each], [ref], rdt_objects={})[0]
        for ref, each in zip(inline, stored, strict=True)
        if each[1] and each[1][:1].isdigit()
    }


# The cluster's tables


def remember(key: str, value: bytes, client: Any = None, *, overwrite: bool = True) -> None:
    (client or _worker.gcs_client).internal_kv_put(
        key.encode(), value, overwrite, _NAMESPACE, _GCS_TIMEOUT_S
    )


def recall(key: str, client: Any = None) -> bytes | None:
    found: bytes | None = (client or _worker.gcs_client).internal_kv_get(
        key.encode(), _NAMESPACE, _GCS_TIMEOUT_S
    )
    return found


def forget(key: str) -> None:
    _worker.gcs_client.internal_kv_del(key.encode(), False, _NAMESPACE, _GCS_TIMEOUT_S)


def recall_all(prefix: str) -> list[bytes]:
    keys = _worker.gcs_client.internal_kv_keys(prefix.encode(), _NAMESPACE, _GCS_TIMEOUT_S)
    return [value for key in sorted(keys) if (value := recall(key.decode())) is not None]


def request_nodes(requests: Sequence[NodeRequest]) -> None:
    """Ray's public call takes one entry for each task, and may drop the labels."""
    _worker.gcs_client.request_cluster_resource_constraint(
        [each.resources for each in requests],
        [each.selector.to_dict() for each in requests],
        [each.count for each in requests],
        timeout_s=_GCS_TIMEOUT_S,
    )


class NodeRecord(NamedTuple):
    info: NodeInfo
    is_head: bool
    started_at: float
    death: str | None


def node_records() -> list[NodeRecord]:
    available = _state.available_resources_per_node()
    draining = _state.get_draining_nodes()
    records = []
    for node in _worker.gcs_client.get_all_node_info(timeout=_GCS_TIMEOUT_S).values():
        node_id, alive = node.node_id.hex(), node.state == _tables.GcsNodeInfo.ALIVE
        total = dict(node.resources_total)
        # A placement group's bundles appear as further resources, which `total` lacks.
        free = {
            name: amount for name, amount in available.get(node_id, {}).items() if name in total
        }
        deadline_ms = draining.get(node_id) if alive else None
        info = NodeInfo(
            node_id=node_id,
            alive=alive,
            address=node.node_manager_address,
            hostname=node.node_manager_hostname,
            total=total,
            available=free if alive else {},
            labels=dict(node.labels),
            drain_deadline=None if deadline_ms is None else deadline_ms / 1000,
        )
        death = None if alive else node.death_info.reason_message
        records.append(NodeRecord(info, node.is_head_node, node.start_time_ms / 1000, death))
    return sorted(records, key=lambda record: (not record.is_head, record.started_at))


class ActorRecord(NamedTuple):
    state: str
    namespace: str
    restarts: int
    worker_id: str | None
    death: str | None


def actor_record(actor_id: str) -> ActorRecord | None:
    raw = _state._connect_and_get_accessor().get_actor_info(_compiled.ActorID.from_hex(actor_id))
    if raw is None:
        return None
    actor = _tables.ActorTableData.FromString(raw)
    death = None
    if kind := actor.death_cause.WhichOneof("context"):
        context = getattr(actor.death_cause, kind)
        death = getattr(context, "error_message", None) or context.formatted_exception_string
    state = _tables.ActorTableData.ActorState.Name(actor.state)
    worker_id = actor.address.worker_id.hex() or None
    return ActorRecord(state, actor.ray_namespace, actor.num_restarts, worker_id, death)


class WorkerExit(NamedTuple):
    at: float
    detail: str
    out_of_memory: bool


def worker_exit(worker_id: str) -> WorkerExit | None:
    identifier = _compiled.WorkerID(bytes.fromhex(worker_id))
    raw = _state._connect_and_get_accessor().get_worker_info(identifier)
    worker = None if raw is None else _tables.WorkerTableData.FromString(raw)
    if worker is None or worker.is_alive:
        return None
    out_of_memory = worker.exit_type == _common.WorkerExitType.NODE_OUT_OF_MEMORY
    return WorkerExit(worker.end_time_ms / 1000, worker.exit_detail, out_of_memory)


def group_handle(group_id: str) -> Any:
    return PlacementGroup(_group_id(group_id))


def groups(group_id: str | None) -> list[GroupInfo]:
    accessor = _state._connect_and_get_accessor()
    if group_id is None:
        rows = accessor.get_placement_group_table()
    else:
        rows = [accessor.get_placement_group_info(_group_id(group_id))]
    return [_group(_tables.PlacementGroupTableData.FromString(row)) for row in rows if row]


def _group_id(group_id: str) -> Any:
    return _compiled.PlacementGroupID.from_hex(group_id)


def _group(row: Any) -> GroupInfo:
    spec = GroupSpec(
        bundles=tuple(resource_tuple(bundle.unit_resources) for bundle in row.bundles),
        selectors=tuple(Selector.parse(dict(bundle.label_selector)) for bundle in row.bundles),
        strategy=_common.PlacementStrategy.Name(row.strategy),
        name=row.name,
        detached=row.is_detached,
    )
    state = _tables.PlacementGroupTableData.PlacementGroupState.Name(row.state)
    node_ids = tuple(bundle.node_id.hex() or None for bundle in row.bundles)
    return GroupInfo(row.placement_group_id.hex(), spec, state, node_ids)


# Workers' output


def listen_to_logs(name: str, listener: Callable[[dict[str, Any]], None]) -> Callable[[], None]:
    """Give `listener` each batch of lines. Returns the undoing."""
    _log_handlers.add_handler(f"sunglint-{name}", listener)
    return lambda: _log_handlers.remove_handler(f"sunglint-{name}")


def silence_log_printer() -> None:
    """Ray's own printer folds lines that look alike into one."""
    _log_handlers.remove_handler("ray_print_logs")


def print_system_log(batch: dict[str, Any]) -> None:
    ray._private.worker.print_worker_logs(batch, sys.stderr)


# Files for workers


def upload(runtime_env: dict[str, Any]) -> dict[str, Any]:
    """Replace the local paths in `runtime_env` by the addresses of copies in the cluster."""
    scratch = _worker.node.get_runtime_env_dir_path()
    runtime_env = py_modules.upload_py_modules_if_needed(dict(runtime_env), True, scratch)
    return working_dir.upload_working_dir_if_needed(runtime_env, True, scratch)


def keep_uploaded(address: str, seconds: int) -> None:
    packaging.pin_runtime_env_uri(address, expiration_s=seconds)


def submitted_job_modules() -> list[str]:
    """The `py_modules` that `ray job submit` gave this driver."""
    config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    return list((config.get("runtime_env") or {}).get("py_modules") or [])


def job_config(import_paths: list[str]) -> Any:
    return ray.job_config.JobConfig(_py_driver_sys_path=import_paths)


# Starting and reaching Ray


def resolve_address(address: str, temp_dir: str | None) -> str:
    return str(services.canonicalize_bootstrap_address(address, temp_dir))


def open_client(address: str) -> Any:
    """A connection to the cluster's tables, for a process that has not joined it."""
    ensure_token_if_auth_enabled(None, create_token_if_missing=False)
    return _compiled.InnerGcsClient.standalone(address, None, _GCS_TIMEOUT_S * 1000)


@contextlib.contextmanager
def without_dashboard() -> Iterator[None]:
    """Start heads without the dashboard's process.

    `include_dashboard=False` still runs it for usage statistics, and even with those off it asks
    the cloud's metadata addresses who hosts this machine.
    """
    node: Any = ray._private.node.Node
    original, node.start_api_server = node.start_api_server, lambda self, **options: None
    try:
        yield
    finally:
        node.start_api_server = original


class NodeProcesses:
    """The processes of one Ray node on this machine. They end with the thread that made this."""

    def __init__(self, arguments: dict[str, Any], head: NodeProcesses | None) -> None:
        arguments = arguments | {"min_worker_port": 0, "max_worker_port": 0}
        if head is None:
            ensure_token_if_auth_enabled(None, create_token_if_missing=True)
            arguments |= {"include_dashboard": False, "no_monitor": True}
        else:
            # The head's log monitor reads every node's files, which share a folder.
            arguments |= {"gcs_address": head.address, "include_log_monitor": False}
            arguments |= {"node_manager_port": 0}
        parameters = RayParams(**arguments)
        parameters.dashboard_agent_listen_port = 0
        with without_dashboard():
            node: Any = ray._private.node.Node(
                parameters, head=head is None, shutdown_at_exit=False, spawn_reaper=True
            )
        self._node = node
        self.address: str = self._node.gcs_address
        self.node_id: str = self._node.node_id
        self.client = node.get_gcs_client()
        services.wait_for_node(self.address, self._node.plasma_store_socket_name, 60)

    def is_alive(self, node_id: str) -> bool:
        nodes = self.client.get_all_node_info(timeout=_GCS_TIMEOUT_S).values()
        alive = _tables.GcsNodeInfo.ALIVE
        return any(node.node_id.hex() == node_id and node.state == alive for node in nodes)

    def announce_preemption(self, node_id: str, deadline: float) -> None:
        reason = _autoscaler.DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION
        self.client.drain_node(node_id, reason, "drain_node() was called", int(deadline * 1000))

    def raylet_pid(self) -> int:
        return int(self._node.all_processes[ray_constants.PROCESS_TYPE_RAYLET][0].process.pid)

    def stop(self) -> None:
        # A raylet that is asked to stop tells the head, which otherwise takes 15 s to notice.
        self._node.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)
