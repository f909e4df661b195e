"""The protocol between `core` and an engine, and the values that an engine reports.

`core` checks every argument before it calls an engine. Every method is thread-safe. An engine is
a module `sunglint.engines.<name>` that satisfies `EngineModule`.

Rules that hold on every engine:

- Top-level refs among a call's arguments are resolved; nested ones stay refs.
- A value that a task returns or yields outlives the task's process. One that a worker `put`
  may not, unless `Capabilities.objects_outlive_owner`.
- An actor that is not async, with `max_concurrency` 1, runs its ungrouped methods on the main
  thread, each caller's in order. Methods in a concurrency group run beside them.
- When an actor dies, its unfinished calls fail or are retried at once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from msgspec import Struct

from sunglint.core.labels import Selector
from sunglint.core.specs import (
    ActorSpec,
    Code,
    Environment,
    GroupSpec,
    NodeSpec,
    Placement,
    TaskSpec,
)

if TYPE_CHECKING:
    from sunglint.core.refs import ObjectRef, ObjectRefGenerator, Waitable
    from sunglint.history.events import Event

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Submit = Callable[[Args, Kwargs], Any]
"""Starts one call. Returns None, a ref, a list of refs or a generator, by `num_returns`."""


class Capabilities(Struct, frozen=True):
    """Where engines really differ. Libraries ask this, never the engine's name."""

    objects_outlive_owner: bool
    shared_disk: bool
    """Every node sees the driver's files and loopback address."""
    can_grow: bool
    """Nodes may still join, so a request that fits none of them waits."""
    groups_leave_main_thread: bool = True
    """An actor with concurrency groups still runs its ungrouped methods on the main thread."""
    retries_keep_order: bool = True
    """Calls that are retried after an actor's restart run in the order in which they were made."""
    cancel_stops_queued_calls: bool = True
    """A call that is cancelled while it is queued on a busy actor never runs."""
    paused_tasks_keep_cpus: bool = False
    """A generator task that waits for its reader does not lend out its CPUs."""
    reads_in_place: bool = False
    """A task on any node pays only for the bytes that it touches of an object."""
    has_templates: bool = False
    """Workers with one `Environment.preload` share its imports, and the first waits for them."""


class SessionConfig(Struct, frozen=True):
    address: str | None = None
    node: NodeSpec = NodeSpec()
    namespace: str | None = None
    environment: Environment = Environment()
    log_to_driver: bool = True
    temp_dir: str | None = None
    metrics_port: int | None = None
    """Where to open the Prometheus endpoint. 0 takes a free port."""


class SessionInfo(Struct, frozen=True):
    name: str
    address: str
    temp_dir: str
    metrics_url: str | None = None
    ends_with_this_process: bool = False
    """This process started the session, so even detached actors do not outlive it."""


class NodeInfo(Struct, frozen=True):
    node_id: str
    alive: bool
    address: str
    hostname: str
    total: dict[str, float]
    available: dict[str, float]
    labels: dict[str, str]
    drain_deadline: float | None = None
    """The Unix time at which a node that announced its preemption will go."""


class NodeRequest(Struct, frozen=True):
    """Room for `count` tasks or actors with these resources, counting those that already run."""

    resources: dict[str, float]
    selector: Selector
    count: int


class GroupInfo(Struct, frozen=True):
    group_id: str
    spec: GroupSpec
    state: str
    node_ids: tuple[str | None, ...]


class PendingWork(Struct, frozen=True):
    kind: str
    """One of "task", "actor" and "placement group"."""
    name: str
    count: int
    reason: str


class ObjectInfo(Struct, frozen=True):
    object_id: str
    size: int
    place: str
    """One of "inline", "shared memory" and "disk"."""
    holders: int


class Identity(Struct, frozen=True):
    """Who is running the calling code. In a driver, there is no task."""

    job_id: str
    node_id: str
    worker_id: str
    namespace: str
    environment: Environment
    task_id: str | None = None
    task_name: str | None = None
    function_name: str | None = None
    cancelled: bool = False
    placement: Placement | None = None
    gpu_ids: tuple[str, ...] = ()
    actor_id: str | None = None
    actor_name: str | None = None
    actor_restarts: int = 0


class ActorRef(Protocol):
    """An engine's picklable hold on an actor, which lives while a hold exists."""

    def hex(self) -> str: ...


class Engine(Protocol):
    @property
    def capabilities(self) -> Capabilities: ...
    @property
    def session(self) -> SessionInfo: ...
    def identity(self) -> Identity: ...
    def shutdown(self) -> None: ...
    def lifeline(self) -> ObjectRef[None]:
        """Return a ref that resolves or fails when this process ends. Cancel it after use."""

    def put(self, value: Any) -> ObjectRef[Any]: ...
    def get(self, refs: Sequence[ObjectRef[Any]], timeout: float | None) -> list[Any]:
        """Raise as soon as any of the refs has failed."""

    def wait(self, refs: list[Waitable], count: int, timeout: float | None) -> list[int]:
        """Return the ascending positions of at most `count` refs that are ready."""

    def prepare_task(self, code: Code, spec: TaskSpec) -> Submit: ...
    def cancel(
        self, ref: ObjectRef[Any] | ObjectRefGenerator[Any], force: bool, recursive: bool
    ) -> None: ...

    def create_actor(
        self, code: Code, constructor: TaskSpec, spec: ActorSpec, args: Args, kwargs: Kwargs
    ) -> ActorRef: ...
    def prepare_method(self, actor: ActorRef, spec: TaskSpec) -> Submit: ...
    def find_actor(self, name: str, namespace: str | None) -> tuple[ActorRef, bytes] | None:
        """Return the actor with its `ActorSpec.interface`. This hold does not keep it alive."""

    def current_actor(self) -> tuple[ActorRef, bytes] | None: ...
    def named_actors(self) -> list[tuple[str, str]]:
        """Return the namespace and name of each live named actor."""

    def kill_actor(self, actor: ActorRef, no_restart: bool) -> None: ...
    def exit_actor(self) -> NoReturn: ...

    def create_group(self, spec: GroupSpec) -> str: ...
    def group_ready(self, group_id: str, value: Any) -> ObjectRef[Any]:
        """Return a ref that resolves to `value` once the group's bundles are reserved."""

    def remove_group(self, group_id: str) -> None: ...
    def groups(self, group_id: str | None = None) -> list[GroupInfo]: ...
    def find_group(self, name: str) -> GroupInfo | None: ...

    def nodes(self) -> list[NodeInfo]: ...
    def nodes_changed(self) -> ObjectRef[None]:
        """Return a ref that resolves when a node next joins, drains or is lost."""

    def request_nodes(self, requester: str, requests: Sequence[NodeRequest]) -> None:
        """Replace what `requester` asks of the autoscaler, if any. Others' requests stay."""

    def record(self, events: Sequence[Event]) -> None:
        """Hand events to the session's history, without waiting for its writer."""

    def sync_history(self, timeout: float) -> bool:
        """Wait until all that has happened so far is stored. Return False on a timeout."""


class LocalCluster(Protocol):
    """Several nodes on this machine, for `cluster_utils.Cluster`."""

    @property
    def address(self) -> str: ...
    @property
    def head_id(self) -> str: ...
    def add_node(self, spec: NodeSpec) -> str: ...
    def remove_node(self, node_id: str) -> None: ...
    def drain_node(self, node_id: str, deadline_s: float) -> None: ...
    def shutdown(self) -> None: ...


class EngineModule(Protocol):
    def connect(self, config: SessionConfig) -> Engine:
        """Join the session at `config.address`, or start one."""

    def start_cluster(self, head: NodeSpec) -> LocalCluster: ...
