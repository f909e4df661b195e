"""The shell around the reconciler: gathers events, writes down what is decided, and then acts.

Events that arrive together are reconciled together, so the work for each stays small however many
replicas there are. The state is saved before any command is carried out or any table is published,
so a restarted controller knows of every actor that it has asked for.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from typing import Any

from sunglint.core.engine import Engine
from sunglint.exceptions import RayError
from sunglint.serve._autoscaling.service import Autoscaler
from sunglint.serve._control import messages as m
from sunglint.serve._control.checkpoint import Checkpoint, Saved
from sunglint.serve._control.chronicle import Chronicle
from sunglint.serve._control.ingresses import Ingresses
from sunglint.serve._control.news import News, Publisher
from sunglint.serve._control.reconciler import Reconciler
from sunglint.serve._control.replicas import Replicas
from sunglint.serve._control.routes import routes
from sunglint.serve._control.view import views
from sunglint.serve._control.wards import Wards
from sunglint.serve._routing.loop_thread import spawn
from sunglint.serve._routing.table import LAST_TABLE, Table


class Supervisor:
    """Made on the controller's loop. It takes up whatever an earlier process had under way."""

    def __init__(self, engine: Engine) -> None:
        folder = f"serve-state-{engine.identity().actor_id}"
        self.checkpoint = Checkpoint(os.path.join(engine.session.temp_dir, folder))
        self.saved = saved = self.checkpoint.load() or Saved(
            Reconciler(engine.nodes(), engine.capabilities.can_grow), os.urandom(32)
        )
        self.reconciler = saved.reconciler
        self.retired = False
        self.news = News()
        self.publisher = Publisher(Table())
        self.wards = Wards(engine)
        self.ingresses = Ingresses(engine, self.wards, self.publisher, saved, self.save)
        self.autoscaler = Autoscaler(self._scale, self._record)
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._chronicle = Chronicle(engine)
        self._replicas = Replicas(engine, self.wards, self.checkpoint, saved, self.tell)
        self._events: list[m.Event] = []
        self._alarm: asyncio.TimerHandle | None = None
        outstanding = self.reconciler.outstanding()
        for replica_id in {command.replica_id for command in outstanding}:
            self.wards.recover(replica_id)
        for command in outstanding:
            self._replicas.carry_out(command)
        self.reconcile(m.NodesChanged(engine.nodes()))
        spawn(self._watch_nodes())

    def tell(self, event: m.Event) -> None:
        """Reconcile soon, together with whatever else arrives by then."""
        if not self._events:
            self._loop.call_soon(self._catch_up)
        self._events.append(event)

    def reconcile(self, *events: m.Event) -> None:
        if self.retired:
            return
        batch, self._events = [*self._events, *events], []
        commands = self.reconciler.handle(batch, time.time())
        table = self._new_table()
        self.save()
        if table is not None:
            self.publisher.publish(table)
        for command in commands:
            if not isinstance(command, m.Record):
                self._replicas.carry_out(command)
        apps = self.reconciler.apps.values()
        releases = [each for app in apps for each in (app.live, app.target) if each is not None]
        self.checkpoint.keep_code_of({release.spec.version for release in releases})
        self._set_alarm()
        self.news.announce()
        self._chronicle.write([each for each in commands if isinstance(each, m.Record)])
        seen = [view for app in apps for view in views(app)]
        self._chronicle.count_ready(seen)
        self.autoscaler.observe(seen)

    def retire(self) -> None:
        """Answer the calls that are pending. Ray would warn of each one when the process ends."""
        self.retired = True
        self.autoscaler.close()
        self.checkpoint.remove()
        self.publisher.publish(LAST_TABLE)
        self.news.announce()

    def save(self) -> None:
        self.checkpoint.save(self.saved)

    def _catch_up(self) -> None:
        if self._events:
            self.reconcile()

    def _new_table(self) -> Table | None:
        saved, old = self.saved, self.publisher.table
        apps = {name: routes(app) for name, app in self.reconciler.apps.items()}
        if (apps, saved.secret, saved.logging_config) == (old.apps, old.secret, old.logging_config):
            return None
        saved.revision += 1
        return Table(saved.revision, saved.secret, apps, saved.logging_config)

    def _set_alarm(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        if (at := self.reconciler.wake_at()) is not None:
            self._alarm = self._loop.call_later(at - time.time(), self.reconcile)

    def _scale(self, app: str, deployment: str, count: int) -> None:
        self.tell(m.Scale(app, deployment, count))

    def _record(self, kind: str, app: str, fields: dict[str, Any]) -> None:
        self._chronicle.write([m.Record(kind, app, fields)])

    async def _watch_nodes(self) -> None:
        with contextlib.suppress(RayError):  # The session is ending.
            while True:
                change = self._engine.nodes_changed()
                nodes = self._engine.nodes()
                self.tell(m.NodesChanged(nodes))
                self.ingresses.follow(nodes)
                await change
