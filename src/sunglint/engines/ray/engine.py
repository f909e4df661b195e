"""The Engine protocol, in a driver or a worker that is connected to Ray."""

from __future__ import annotations

import pickle
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import ray
from ray.exceptions import RayError

from sunglint.core.engine import (
    ActorRef,
    Args,
    Capabilities,
    GroupInfo,
    Identity,
    Kwargs,
    NodeInfo,
    NodeRequest,
    SessionInfo,
    Submit,
)
from sunglint.core.refs import ObjectRef, ObjectRefGenerator, Waitable
from sunglint.core.specs import ActorSpec, Code, GroupSpec, TaskSpec
from sunglint.engines.ray import errors, internals, link, placement, refs, relay, reports, scope
from sunglint.engines.ray.autoscaling import Requests
from sunglint.engines.ray.environments import Environments
from sunglint.engines.ray.errors import Origin
from sunglint.engines.ray.refs import RayActorRef, RayRef
from sunglint.engines.ray.reports import Job
from sunglint.engines.ray.submission import Submitter
from sunglint.engines.ray.values import intact
from sunglint.exceptions import (
    ActorAlreadyExistsError,
    PlacementGroupUnschedulableError,
    RaySystemError,
)
from sunglint.history.events import Event

_INTERFACE_WAIT_S = 5


class RayEngine:
    """As it is in a worker. A driver passes what it adds: its history, and how to end."""

    def __init__(
        self,
        job: Job,
        environments: Environments,
        *,
        sync: Callable[[float], bool] | None = None,
        end: Callable[[], None] | None = None,
    ) -> None:
        self._job = job
        self._sync = sync
        self._end = end
        self._link = link.current
        self._context: Any = ray.get_runtime_context()
        self._node_id: str = self._context.get_node_id()
        self._worker_id: str = self._context.get_worker_id()
        self._namespace: str = self._context.namespace
        self._fixed_nodes = None if job.can_grow else self.nodes()
        self._submitter = Submitter(self._link, environments, self._fixed_nodes, job.has_dashboard)
        self._requests = Requests()
        self._relay: Any = None
        self._relay_lock = threading.Lock()
        self.capabilities = Capabilities(
            objects_outlive_owner=False,
            shared_disk=job.shared_disk,
            can_grow=job.can_grow,
            groups_leave_main_thread=False,
            retries_keep_order=False,
            cancel_stops_queued_calls=False,
            paused_tasks_keep_cpus=True,
        )
        self.session = SessionInfo(
            job.session_name, self._context.gcs_address, internals.session_dir(), job.metrics_url
        )

    def identity(self) -> Identity:
        call, resident = scope.current_call(), scope.resident
        placed = resident.constructor if resident else call.header.spec if call else None
        has_gpus = placed is not None and "GPU" in dict(placed.placement.resources)
        # Ray cancels an async method through asyncio, and keeps no flag for it.
        has_flag = call is not None and not (resident and resident.spec.is_async)
        return Identity(
            job_id=self._job.job_id,
            node_id=self._node_id,
            worker_id=self._worker_id,
            namespace=self._namespace,
            environment=scope.current().environment,
            task_id=call.task_id if call else None,
            task_name=call.header.spec.name if call else None,
            function_name=call.header.spec.function_name if call else None,
            cancelled=has_flag and self._context.is_canceled(),
            placement=placed.placement if placed else None,
            gpu_ids=tuple(self._context.get_accelerator_ids()["GPU"]) if has_gpus else (),
            actor_id=resident and resident.actor_id,
            actor_name=resident and resident.spec.name,
            actor_restarts=resident.restarts if resident else 0,
        )

    def shutdown(self) -> None:
        if self._end is not None:
            self._end()

    def put(self, value: Any) -> ObjectRef[Any]:
        self._link.check()
        try:
            return RayRef(ray.put(intact(value)), self._link)
        except RayError as error:
            raise errors.translate(error, refs.UNKNOWN) from None
        except (TypeError, pickle.PicklingError) as error:
            reason = error.__cause__ or error
            raise TypeError(f"The value given to put() cannot be pickled: {reason}") from None

    def get(self, object_refs: Sequence[ObjectRef[Any]], timeout: float | None) -> list[Any]:
        return refs.get(self._link, object_refs, timeout)

    def wait(self, waitables: list[Waitable], count: int, timeout: float | None) -> list[int]:
        return refs.wait(self._link, waitables, count, timeout)

    def prepare_task(self, code: Code, spec: TaskSpec) -> Submit:
        return self._submitter.task(code, spec)

    def cancel(
        self, ref: ObjectRef[Any] | ObjectRefGenerator[Any], force: bool, recursive: bool
    ) -> None:
        self._link.check()
        self._link.cancel(refs.unwrap(ref, self._link), force, recursive)

    def create_actor(
        self, code: Code, constructor: TaskSpec, spec: ActorSpec, args: Args, kwargs: Kwargs
    ) -> ActorRef:
        if spec.name is None:
            return self._submitter.actor(code, constructor, spec, args, kwargs)
        if (found := self.find_actor(spec.name, spec.namespace)) is None:
            try:
                actor = self._submitter.actor(code, constructor, spec, args, kwargs)
            except ValueError:
                # Another process may have taken the name since.
                if (found := self.find_actor(spec.name, spec.namespace)) is None:
                    raise
            else:
                internals.remember(reports.interface_key(actor.hex()), spec.interface)
                return actor
        if spec.get_if_exists:
            return found[0]
        raise ActorAlreadyExistsError(
            f"An actor named {spec.name!r} exists in the namespace "
            f"{spec.namespace or self._namespace!r}. Use get_actor(), or get_if_exists=True."
        )

    def prepare_method(self, actor: ActorRef, spec: TaskSpec) -> Submit:
        return self._submitter.method(self._own(actor), spec)

    def find_actor(self, name: str, namespace: str | None) -> tuple[ActorRef, bytes] | None:
        self._link.check()
        try:
            actor = RayActorRef(ray.get_actor(name, namespace))
        except ValueError:
            return None
        # Its creator stores the interface just after Ray has given the actor an id.
        deadline = time.monotonic() + _INTERFACE_WAIT_S
        while (interface := internals.recall(reports.interface_key(actor.hex()))) is None:
            if time.monotonic() > deadline:
                raise ValueError(
                    f"The actor {name!r} was not made by Sunglint. Reach it with Ray's get_actor()."
                )
            time.sleep(0.01)
        return actor, interface

    def current_actor(self) -> tuple[ActorRef, bytes] | None:
        if scope.resident is None:
            return None
        return RayActorRef(self._context.current_actor), scope.resident.spec.interface

    def named_actors(self) -> list[tuple[str, str]]:
        self._link.check()
        rows: Any = ray.util.list_named_actors(all_namespaces=True)
        names = [(row["namespace"], row["name"]) for row in rows]
        return [each for each in names if not relay.is_relay(*each)]

    def kill_actor(self, actor: ActorRef, no_restart: bool) -> None:
        ray.kill(self._own(actor).raw, no_restart=no_restart)

    def exit_actor(self) -> NoReturn:
        ray.actor.exit_actor()  # type: ignore[no-untyped-call]
        raise AssertionError("Ray's exit_actor() returned")

    def create_group(self, spec: GroupSpec) -> str:
        self._link.check()
        if self._fixed_nodes and (refusal := placement.why_no_group(spec, self._fixed_nodes)):
            raise PlacementGroupUnschedulableError(
                f"The placement group cannot be placed. {refusal}"
            )
        selectors: Any = (
            [each.to_dict() for each in spec.selectors] if any(spec.selectors) else None
        )
        try:
            group = ray.util.placement_group(
                [dict(bundle) for bundle in spec.bundles],
                spec.strategy,
                spec.name,
                "detached" if spec.detached else None,
                bundle_label_selector=selectors,
            )
        except RayError as error:
            if spec.name and self.find_group(spec.name):
                raise RaySystemError(f"A placement group named {spec.name!r} exists.") from None
            raise errors.translate(error, refs.UNKNOWN) from None
        group_id: str = group.id.hex()
        if (reporter := scope.current().reporter).active:
            reporter.groups.append(group_id)
            reporter.wake()
        return group_id

    def group_ready(self, group_id: str, value: Any) -> ObjectRef[Any]:
        self._link.check()
        ready = self._own_relay().group_ready.remote(group_id, value)
        ready.future()  # Or Ray would report a group's removal as an error that nobody read.
        return RayRef(ready, self._link, Origin("The placement group"))

    def remove_group(self, group_id: str) -> None:
        self._link.check()
        ray.util.remove_placement_group(internals.group_handle(group_id))
        # Ray may see an actor's worker die before it sees the removal, and restart it for ever.
        for actor in self._submitter.forget_group(group_id):
            ray.kill(actor, no_restart=True)

    def groups(self, group_id: str | None = None) -> list[GroupInfo]:
        self._link.check()
        return internals.groups(group_id)

    def find_group(self, name: str) -> GroupInfo | None:
        self._link.check()
        try:
            group = ray.util.get_placement_group(name)
        except ValueError:
            return None
        return self.groups(group.id.hex())[0]

    def nodes(self) -> list[NodeInfo]:
        self._link.check()
        return [record.info for record in internals.node_records()]

    def nodes_changed(self) -> ObjectRef[None]:
        self._link.check()
        changed = self._own_relay().nodes_changed.remote(relay.membership())
        return RayRef(changed, self._link, Origin("The watch on the nodes"))

    def request_nodes(self, requester: str, requests: Sequence[NodeRequest]) -> None:
        self._link.check()
        self._requests.replace(requester, requests)

    def lifeline(self) -> ObjectRef[None]:
        self._link.check()
        # Ray fails a ref whose owner has died.
        return RayRef(self._own_relay().never.remote(), self._link, Origin("A lifeline"))

    def record(self, events: Sequence[Event]) -> None:
        if (reporter := scope.current().reporter).active:
            reports.encode(events)  # What cannot be sent fails here, and not in the reporter.
            reporter.events.extend(events)
            reporter.wake()

    def sync_history(self, timeout: float) -> bool:
        self._link.check()
        return (self._sync or scope.current().reporter.sync)(timeout)

    def _own(self, actor: ActorRef) -> RayActorRef:
        self._link.check()
        self._submitter.check_actor(actor)
        assert isinstance(actor, RayActorRef)
        return actor

    def _own_relay(self) -> Any:
        """A relay that lasts as long as this process does."""
        with self._relay_lock:
            if self._relay is None and not internals.outlives_job():
                self._relay = relay.find(self._job.job_id)
            if self._relay is None:
                self._relay = relay.start(None)
            return self._relay
