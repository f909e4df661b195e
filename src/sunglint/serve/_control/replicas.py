"""Carries out the reconciler's commands on replicas, and tells it what came of them.

A death is learnt from a call that is left pending on each replica.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import logging
import os
import time
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from msgspec import structs

from sunglint.core.actor_handle import ActorHandle
from sunglint.core.engine import Engine
from sunglint.core.labels import NODE_ID, Selector
from sunglint.core.options import Kind, Options
from sunglint.core.remote_function import RemoteFunction
from sunglint.core.strategies import NodeAffinitySchedulingStrategy
from sunglint.exceptions import ActorDiedError, RayError
from sunglint.serve._control import messages as m
from sunglint.serve._control.capacity import Room, no_room
from sunglint.serve._control.checkpoint import Checkpoint, Saved
from sunglint.serve._control.state import Briefing
from sunglint.serve._control.wards import PRELOAD, SESSION_ENDING, Wards
from sunglint.serve._definition.specs import DeploymentSpec
from sunglint.serve._routing.loop_thread import spawn
from sunglint.serve._routing.table import Address

logger = logging.getLogger("sunglint.serve")

_STALLED_AFTER_S = 2.0
_SLOW_IMPORT_S = 60.0
_LAST_RITES_S = 0.5
"""Beyond `graceful_shutdown_timeout_s`, so that even a timeout of 0 lets `__del__` run."""
_HEALTH_TIMEOUTS = 3
"""As in Ray, a slow check condemns a replica only after this many timeouts in a row."""
_SHORTEST_VIGIL_S = 1.0
_SILENCE_S = 5.0
"""Beyond all timeouts, so that a replica whose check is stuck can say so itself."""


class _Health(NamedTuple):
    period_s: float
    timeout_s: float


class _Unplaced(NamedTuple):
    start: m.Start
    since: float
    loading_s: float


class Replicas:
    def __init__(
        self,
        engine: Engine,
        wards: Wards,
        checkpoint: Checkpoint,
        saved: Saved,
        tell: Callable[[m.Event], None],
    ) -> None:
        self._engine = engine
        self._wards = wards
        self._checkpoint = checkpoint
        self._saved = saved
        self._tell = tell
        self._tasks: dict[str, asyncio.Task[None]] = {}
        """What starts or updates each replica."""
        self._watches: dict[str, tuple[_Health, asyncio.Task[None]]] = {}
        self._unplaced: dict[str, _Unplaced] = {}
        self._stall_watch: asyncio.Task[None] | None = None

    def carry_out(self, command: m.ReplicaCommand) -> None:
        replica_id = command.replica_id
        match command:
            case m.Start():
                self._tasks[replica_id] = self._attempt(replica_id, self._place(command))
            case m.Build(_, app, briefing):
                code = self._checkpoint.code(app.version, briefing.spec.name)
                self._tasks[replica_id] = self._attempt(replica_id, self._build(command, code))
            case m.Update():
                self._tasks[replica_id] = self._attempt(replica_id, self._update(command))
            case m.Watch(_, spec):
                health = _Health(spec.health_check_period_s, spec.health_check_timeout_s)
                if self._watches.get(replica_id, (None,))[0] != health:
                    self._stop_watching(replica_id)
                    watch = self._attempt(replica_id, self._watch(replica_id, health))
                    self._watches[replica_id] = health, watch
            case m.Stop(_, drain_s, address):
                self._stop_watching(replica_id)
                if task := self._tasks.pop(replica_id, None):
                    task.cancel()
                spawn(self._stop(replica_id, drain_s, address))

    def _attempt(self, replica_id: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def on_done(task: asyncio.Task[None]) -> None:
            error = None if task.cancelled() else task.exception()
            if error is not None and not isinstance(error, SESSION_ENDING):
                self._tell(m.Failed(replica_id, str(error), isinstance(error, ActorDiedError)))

        task = spawn(work)
        task.add_done_callback(on_done)
        return task

    def _actor(self, replica_id: str) -> ActorHandle[Any]:
        if (actor := self._wards.get(replica_id)) is None:
            raise ActorDiedError(error_msg="It died while the controller was restarting.")
        return actor

    async def _place(self, command: m.Start) -> None:
        from sunglint.serve._replica.actor import ServeReplica

        replica_id, began = command.replica_id, time.monotonic()
        if (actor := self._wards.get(replica_id)) is None:
            options = _actor_options(command.deployment, command.avoid)
            if command.deployment.preload and self._engine.capabilities.has_templates:
                options["_preload"] = (*PRELOAD, *command.deployment.preload)
                warnings = spawn(_warn_of_slow_imports(command.deployment))
                try:
                    await _load_template(options)
                finally:
                    warnings.cancel()
            actor = self._wards.start(ServeReplica, replica_id, **options)
        now = time.monotonic()
        self._unplaced[replica_id] = _Unplaced(command, now, now - began)
        if self._stall_watch is None or self._stall_watch.done():
            self._stall_watch = spawn(self._explain_stalls())
        try:
            self._tell(m.Placed(replica_id, await actor.node_id.remote()))
        finally:
            del self._unplaced[replica_id]

    async def _explain_stalls(self) -> None:
        while self._unplaced:
            await asyncio.sleep(_STALLED_AFTER_S)
            oldest: dict[tuple[str, str], _Unplaced] = {}
            for each in self._unplaced.values():
                if time.monotonic() - each.since >= _STALLED_AFTER_S / 2:
                    oldest.setdefault((each.start.app, each.start.deployment.name), each)
            nodes = self._engine.nodes() if oldest else []
            for (app, name), (start, _, loading_s) in oldest.items():
                spec, target = start.deployment, self._saved.reconciler.apps[app].target
                free = Room([n for n in nodes if n.node_id not in start.avoid], free_now=True)
                if target is not None and name in target.goals and not free.take(app, spec):
                    size, left = target.goals[name].size, free.left_for(spec.placement)
                    reason = no_room(spec, size, nodes, left)
                    self._tell(m.Stalled(start.replica_id, reason, loading_s))

    async def _build(self, command: m.Build, code: bytes) -> None:
        replica_id, briefing = command.replica_id, self._with_logging(command.briefing)
        app = structs.replace(command.app, deployments=(), config=None)
        start = self._actor(replica_id).start
        outcome = await start.remote(app, briefing, code, self._saved.secret)
        event = m.Failed if isinstance(outcome, str) else m.Ready
        self._tell(event(replica_id, outcome))

    async def _update(self, command: m.Update) -> None:
        actor = self._actor(command.replica_id)
        error = await actor.update.remote(self._with_logging(command.briefing))
        self._tell(m.Updated(command.replica_id, error))

    def _with_logging(self, briefing: Briefing) -> Briefing:
        config = briefing.spec.logging_config or self._saved.logging_config
        return structs.replace(briefing, spec=structs.replace(briefing.spec, logging_config=config))

    async def _watch(self, replica_id: str, health: _Health) -> None:
        actor, problem = self._actor(replica_id), None
        timeout_s = _HEALTH_TIMEOUTS * health.timeout_s
        silence_s = _SHORTEST_VIGIL_S + health.period_s + timeout_s + _SILENCE_S
        while problem is None:
            vigil = actor.check_health.remote(health.period_s, timeout_s, _SHORTEST_VIGIL_S)
            try:
                problem = await asyncio.wait_for(vigil, silence_s)
            except asyncio.TimeoutError:
                problem = f"Its process has not answered for {silence_s:g} s."
        self._tell(m.Failed(replica_id, problem))

    def _stop_watching(self, replica_id: str) -> None:
        if watch := self._watches.pop(replica_id, None):
            watch[1].cancel()

    async def _stop(self, replica_id: str, drain_s: float, address: Address | None) -> None:
        try:
            if address is not None:
                drained = self._actor(replica_id).drain.remote()
                await asyncio.wait_for(drained, drain_s + _LAST_RITES_S)
                address = None  # It has cleared up after itself.
        except asyncio.TimeoutError:
            logger.warning(
                "Replica %s was still busy after graceful_shutdown_timeout_s=%g, "
                "and is being killed.",
                replica_id,
                drain_s,
            )
        except RayError:
            pass  # It is dead already.
        with contextlib.suppress(*SESSION_ENDING):
            self._wards.end(replica_id)
            self._tell(m.Stopped(replica_id))
            if address is not None:
                await self._clear_up(address)

    async def _clear_up(self, address: Address) -> None:
        """Remove the socket of a replica that was killed, on whichever machine it is."""
        engine = self._engine
        if engine.capabilities.shared_disk or address.node_id == engine.identity().node_id:
            _remove_socket(address.path)
        elif any(node.alive and node.node_id == address.node_id for node in engine.nodes()):
            there = NodeAffinitySchedulingStrategy(address.node_id, soft=False)
            options = {"num_cpus": 0, "enable_task_events": False, "scheduling_strategy": there}
            remove = RemoteFunction(_remove_socket, Options().updated(Kind.TASK, options))
            with contextlib.suppress(RayError):  # The node has gone too.
                await remove.remote(address.path)


async def _load_template(replica: dict[str, Any]) -> None:
    """Make a replica's imports first. If it held CPUs meanwhile, it would seem to lack them."""
    alike = {name: replica[name] for name in ("runtime_env", "_preload")}
    threads = int(replica["num_cpus"] or 0) or 1
    options = {"num_cpus": 0, "_threads": threads, "enable_task_events": False, **alike}
    options["max_calls"] = 1  # An idle worker would keep the template from being dropped.
    with contextlib.suppress(RayError):  # The replica will meet the same fault, and report it.
        await RemoteFunction(_end_quickly, Options().updated(Kind.TASK, options)).remote()


async def _warn_of_slow_imports(deployment: DeploymentSpec) -> None:
    waited_s = 0.0
    while True:
        await asyncio.sleep(pause_s := waited_s or _SLOW_IMPORT_S)
        waited_s += pause_s
        logger.warning(
            "A replica of %r has waited %.0f s for %s to be imported. If an import hangs, mend it "
            "and restart the session: later deploys would wait for the same one.",
            *(deployment.name, waited_s, ", ".join(deployment.preload)),
        )


def _end_quickly() -> None:
    """Unloading the slow modules would take CPU time from the replica as it starts."""
    atexit.register(os._exit, 0)


def _remove_socket(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
    with contextlib.suppress(OSError):
        os.rmdir(os.path.dirname(path))


def _actor_options(spec: DeploymentSpec, avoid: frozenset[str]) -> dict[str, Any]:
    options = {"num_cpus": 1, "scheduling_strategy": "SPREAD", **spec.actor_options}
    if not avoid:
        return options
    elsewhere = Selector.parse({NODE_ID: f"!in({','.join(sorted(avoid))})"})
    selectors = []
    for selector in spec.placement.selectors:
        with contextlib.suppress(ValueError):  # It names only nodes that are full.
            selectors.append(selector.narrowed(elsewhere, "", "").to_dict())
    if not selectors:
        raise ValueError("Every node that its label_selector names is at max_replicas_per_node.")
    fallbacks = [{"label_selector": each} for each in selectors[1:]]
    return options | {"label_selector": selectors[0], "fallback_strategy": fallbacks or None}
