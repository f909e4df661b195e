"""The HTTP ingress as a ward of the controller."""

from __future__ import annotations

import asyncio
from typing import Any

from sunglint.core.actor_handle import ActorHandle
from sunglint.serve._control.wards import end_with
from sunglint.serve._definition.settings import HTTPOptions
from sunglint.serve._ingress import actor
from sunglint.serve._routing.table import Table


class ServeIngress(actor.ServeIngress):
    def __init__(self, controller: ActorHandle[Any], name: str) -> None:
        super().__init__()
        self._opening: asyncio.Task[Exception | None] | None = None
        end_with(controller, name)

    async def open(self, options: HTTPOptions, table: Table) -> Exception | None:
        """`start`, for a controller that may have asked already before it was restarted."""
        self._opening = self._opening or asyncio.create_task(self.start(options, table))
        return await asyncio.shield(self._opening)
