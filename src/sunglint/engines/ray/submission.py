"""Turns Sunglint's calls into Ray's, and reports them."""

from __future__ import annotations

import hashlib
import itertools
import pickle
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import ray
from msgspec.structs import replace
from ray.exceptions import RayError

from sunglint.core.confinement import Layout, confine_call
from sunglint.core.engine import Args, Kwargs, NodeInfo
from sunglint.core.environment import as_dict, overlay
from sunglint.core.refs import ObjectRef
from sunglint.core.specs import STREAMING, ActorSpec, Code, TaskSpec
from sunglint.engines.ray import (
    errors,
    execution,
    internals,
    known_headers,
    placement,
    refs,
    reports,
    scope,
)
from sunglint.engines.ray.environments import Environments
from sunglint.engines.ray.errors import Origin
from sunglint.engines.ray.link import Link
from sunglint.engines.ray.output import Readers
from sunglint.engines.ray.refs import RayActorRef, RayGenerator, RayRef
from sunglint.engines.ray.reports import ActorCreated, Definition, Submitted
from sunglint.engines.ray.scope import Header, Scope
from sunglint.engines.ray.values import intact
from sunglint.exceptions import ActorHandleNotFoundError
from sunglint.history.events import TaskDefinition, TaskType

_Send = Callable[[bytes, Sequence[Any], Kwargs], Any]
"""Hands Ray a call: its header and its arguments."""

_LAYOUT = Layout(lambda: [record.info for record in internals.node_records()], internals.groups)


class _Route(NamedTuple):
    """One kind of call from one scope, with all that can be worked out beforehand."""

    send: _Send
    header: bytes
    definition_id: str
    origin: Origin


class Submitter:
    """Thread-safe."""

    def __init__(
        self,
        link: Link,
        environments: Environments,
        fixed_nodes: list[NodeInfo] | None,
        rays_events: bool,
    ) -> None:
        """`fixed_nodes` are all that there will ever be, or None if more may join."""
        self._link = link
        self._environments = environments
        self._fixed_nodes = fixed_nodes
        self._rays_events = rays_events
        self._groups_removed = 0
        self._restartable: dict[str, list[weakref.ref[Any]]] = {}

    def task(self, code: Code, spec: TaskSpec) -> Callable[[Args, Kwargs], Any]:
        streaming = spec.num_returns == STREAMING

        def wrap(shipped: execution.Shipped) -> Any:
            function = execution.task_function(shipped, streaming)
            # These name it in Ray's dashboard and logs.
            function.__module__, _, function.__name__ = spec.function_name.rpartition(".")
            function.__qualname__ = function.__name__
            return ray.remote(max_calls=spec.max_calls)(function)

        function = self._wrapper(code, spec, (streaming, spec.max_calls), wrap)

        def route(caller: Scope) -> _Route:
            placed, options, refusal = self._place(spec, caller)
            options |= _call_options(spec, self._rays_events) | {"max_retries": spec.max_retries}
            if streaming:
                options["_generator_backpressure_num_objects"] = spec.backpressure
            send = _through(function.options(**options).remote)
            return _route(send, caller, "NORMAL_TASK", placed, refusal)

        return self._submit(spec, route, None)

    def method(self, actor: RayActorRef, spec: TaskSpec) -> Callable[[Args, Kwargs], Any]:
        self.check_actor(actor)

        def route(caller: Scope) -> _Route:
            send = _to_method(actor, spec, self._rays_events)
            return _route(send, caller, "ACTOR_TASK", spec, actor.refusal)

        return self._submit(spec, route, actor.hex())

    def actor(
        self, code: Code, constructor: TaskSpec, spec: ActorSpec, args: Args, kwargs: Kwargs
    ) -> RayActorRef:
        def wrap(shipped: execution.Shipped) -> Any:
            base = execution.AsyncHost if spec.is_async else execution.Host
            members = {"shipped": shipped, "__module__": code.target.__module__}
            host = type(spec.class_name, (base,), members)
            options: Any = {"concurrency_groups": dict(spec.concurrency_groups)}
            return ray.remote(**options)(host)

        host = self._wrapper(code, constructor, spec.concurrency_groups, wrap)
        caller = scope.current()
        placed, options, refusal = self._place(constructor, caller)
        remote = host.options(
            name=spec.name,
            namespace=spec.namespace,
            lifetime="detached" if spec.detached else "non_detached",
            max_restarts=spec.max_restarts,
            # Each call brings its own number. With 0 here, Ray would fail the calls that are
            # waiting while the actor restarts, and use up their retries.
            max_task_retries=-1 if spec.max_restarts else 0,
            max_concurrency=spec.max_concurrency,
            max_pending_calls=spec.max_pending_calls,
            allow_out_of_order_execution=not spec.ordered,
            enable_task_events=constructor.record and self._rays_events,
            **options,
        ).remote
        route = _route(_through(remote), caller, "ACTOR_CREATION_TASK", placed, refusal, spec)
        now = time.time()
        raw, awaits = self._start(route, args, kwargs)
        actor, reporter = RayActorRef(raw, refusal), caller.reporter
        if spec.max_restarts:
            given = (*args, *kwargs.values())
            actor.restart_arguments = [each for each in given if isinstance(each, ObjectRef)]
        if spec.max_restarts and (group_id := placed.placement.group_id):
            self._restartable.setdefault(group_id, []).append(weakref.ref(raw))
        if reporter.active:
            actor_id, definition_id = actor.hex(), route.definition_id
            if constructor.record:
                submitted = Submitted(actor_id, definition_id, now, _parent(), actor_id, awaits)
                reporter.submitted.append((submitted, None, route.origin, None))
            reporter.actors.append(
                ActorCreated(actor_id, definition_id, spec.class_name, spec.name, spec.detached)
            )
            reporter.wake()
        return actor

    def forget_group(self, group_id: str) -> list[Any]:
        """Return Ray's handles to the restartable actors that this process holds in the group."""
        self._groups_removed += 1
        held = (each() for each in self._restartable.pop(group_id, ()))
        return [actor for actor in held if actor is not None]

    def check_actor(self, actor: object) -> None:
        if getattr(actor, "link", None) is not self._link:
            raise ActorHandleNotFoundError(
                "The actor's handle belongs to a session that has ended."
            )

    def _submit(
        self, spec: TaskSpec, make_route: Callable[[Scope], _Route], actor_id: str | None
    ) -> Callable[[Args, Kwargs], Any]:
        link, count = self._link, spec.num_returns
        known: tuple[Scope, _Route, int] | None = None

        def submit(args: Args, kwargs: Kwargs) -> Any:
            nonlocal known
            caller, last = scope.current(), known
            if last is None or last[0] != caller or last[2] != self._groups_removed:
                removed = self._groups_removed
                last = known = caller, make_route(caller), removed
            route, now = last[1], time.time()
            raw, awaits = self._start(route, args, kwargs)
            result: Any
            readers = Readers()
            if count == STREAMING:
                readers.has_looked = True  # Its errors are among its items.
                watched, result = raw.completed(), RayGenerator(raw, link, route.origin)
            elif count > 1:
                watched, result = (
                    raw[0],
                    [RayRef(each, link, route.origin, readers) for each in raw],
                )
            else:
                watched, result = raw, RayRef(raw, link, route.origin, readers) if count else None
            reporter = caller.reporter
            if spec.record and reporter.active:
                task_id = watched.task_id().hex()
                report = Submitted(task_id, route.definition_id, now, _parent(), actor_id, awaits)
                reporter.submitted.append((report, watched, route.origin, readers))
                reporter.wake()
            return result

        return submit

    def _start(self, route: _Route, args: Args, kwargs: Kwargs) -> tuple[Any, tuple[str, ...]]:
        """Return what Ray returns, and the tasks behind the arguments."""
        self._link.check()
        awaits: list[str] = []
        values = args and [self._argument(each, awaits) for each in args]
        named = kwargs and {
            execution.KEYWORD + name: self._argument(each, awaits) for name, each in kwargs.items()
        }
        try:
            return route.send(route.header, values, named), tuple(awaits)
        except RayError as error:
            raise errors.translate(error, route.origin) from None
        except (TypeError, pickle.PicklingError):
            for name, value in (*enumerate(args, start=1), *kwargs.items()):
                if not isinstance(value, ObjectRef):
                    _pickle(value, f"Argument {name!r} of {route.origin.name}")
            raise

    def _argument(self, value: Any, awaits: list[str]) -> Any:
        """Ray resolves only its own refs, and only at the top level."""
        if not isinstance(value, ObjectRef):
            return intact(value)
        raw = refs.unwrap(value, self._link)
        # The id of a value from `put` names the task that put it, which need not end first.
        if isinstance(value, RayRef) and value.origin is not refs.UNKNOWN:
            awaits.append(raw.task_id().hex())
        return raw

    def _wrapper(
        self, code: Code, spec: TaskSpec, variant: object, wrap: Callable[[execution.Shipped], Any]
    ) -> Any:
        """Ray's function or class around `code`. Ray sends each one to the cluster once."""
        cache = code.engine_cache
        if not (isinstance(cache, tuple) and cache[0] is self._link):
            what = spec.function_name.removesuffix(".__init__")
            shipped = execution.Shipped(code.key, _pickle(code.target, what))
            cache = code.engine_cache = self._link, shipped, {}
        if variant not in cache[2]:
            cache[2][variant] = wrap(cache[1])
        return cache[2][variant]

    def _place(self, spec: TaskSpec, caller: Scope) -> tuple[TaskSpec, dict[str, Any], str | None]:
        """Return the spec with what it inherits, Ray's options for it, and why it cannot run."""
        spec = confine_call(spec, caller.environment.within, _LAYOUT)
        where = spec.placement
        if where.inherit_group and caller.captured_group is not None:
            where = replace(where, group_id=caller.captured_group, capture_children=True)
        refusal, name = None, spec.name.removesuffix(".__init__")
        if where.group_id is not None:
            # Ray may leave work pending for ever if it arrives after its group has gone.
            if all(group.state == "REMOVED" for group in internals.groups(where.group_id)):
                refusal = f"{name} cannot start: its {errors.GROUP_REMOVED}."
        elif self._fixed_nodes is not None:
            refusal = placement.why_no_node(name, where, self._fixed_nodes)
        options = placement.ray_options(where, refused=refusal is not None)
        if runtime_env := self._environments.for_call(spec.environment):
            options["runtime_env"] = runtime_env
        environment = overlay(caller.environment, spec.environment)
        return replace(spec, placement=where, environment=environment), options, refusal


def _call_options(spec: TaskSpec, rays_events: bool) -> dict[str, Any]:
    return {
        "name": spec.name,
        # With no result at all, the caller would never learn how the call ended.
        "num_returns": "streaming" if spec.num_returns == STREAMING else max(spec.num_returns, 1),
        "retry_exceptions": [errors.RetryableFailure] if spec.retry_exceptions else False,
        "enable_task_events": spec.record and rays_events,
    }


def _through(remote: Callable[..., Any]) -> _Send:
    return lambda header, args, kwargs: remote(header, *args, **kwargs)


def _to_method(actor: RayActorRef, spec: TaskSpec, rays_events: bool) -> _Send:
    """For one route, so its header is always the same."""
    options = _call_options(spec, rays_events) | {
        "max_task_retries": spec.max_retries,
        "concurrency_group_name": spec.concurrency_group,
    }
    if spec.num_returns == STREAMING:
        stream = internals.method_caller(
            actor.raw, "stream", generator_backpressure_num_objects=spec.backpressure, **options
        )
        return lambda header, args, kwargs: stream((header, *args), kwargs)
    call = internals.method_caller(actor.raw, "call", **options)
    call_known = internals.method_caller(actor.raw, "call_known", **options)
    calls, is_known = itertools.count(), False

    def send(header: bytes, args: Sequence[Any], kwargs: Kwargs) -> Any:
        nonlocal is_known
        if is_known:
            return call_known(args, kwargs)
        if next(calls) == known_headers.PUBLISH_AFTER:
            is_known = known_headers.publish(actor.hex(), spec.name, header)
        return call((header, *args), kwargs)

    return send


def _route(
    send: _Send,
    caller: Scope,
    kind: TaskType,
    spec: TaskSpec,
    refusal: str | None,
    actor: ActorSpec | None = None,
) -> _Route:
    reporter, where, function = caller.reporter, spec.placement, spec.function_name
    runtime_env = as_dict(spec.environment)
    if "env_vars" in runtime_env:
        runtime_env["env_vars"] = list(runtime_env["env_vars"])
    definition = TaskDefinition(
        definition_id="",
        type=kind,
        name=spec.name,
        func_or_class_name=function.rpartition(".")[2] if kind == "NORMAL_TASK" else function,
        job_id=reporter.job.job_id,
        required_resources=dict(where.resources),
        label_selector=where.selectors[0].to_dict(),
        fallback_strategy=[each.to_dict() for each in where.selectors[1:]],
        placement_group_id=where.group_id,
        runtime_env=runtime_env,
    )
    # Equal definitions from any process get the same id.
    digest = hashlib.blake2b(reports.encode((definition, where)), digest_size=8)
    definition.definition_id = definition_id = digest.hexdigest()
    if reporter.active:
        reporter.definitions.append(Definition(definition, where))
    header = msgspec.msgpack.encode(Header(reporter.job.job_id, definition_id, spec, actor))
    return _Route(send, header, definition_id, Origin(spec.name, spec.max_retries, refusal))


def _parent() -> str | None:
    call = scope.current_call()
    return None if call is None else call.task_id


def _pickle(value: Any, what: str) -> bytes:
    try:
        return internals.dumps(value)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"{what} cannot be pickled: {error}") from None
