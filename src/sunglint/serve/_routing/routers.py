"""A process's routers, one for each destination that it calls."""

from __future__ import annotations

from sunglint.serve._routing.loan import Loan
from sunglint.serve._routing.router import Router
from sunglint.serve._routing.table import Destination, Table


class Routers:
    """Kept up to date with the newest table that this process has seen."""

    def __init__(self, node_id: str, lends: bool = False) -> None:
        self.table = Table()
        self._node_id = node_id
        self._lends = lends
        self._routers: dict[Destination, Router] = {}

    def apply(self, table: Table) -> bool:
        if table.revision <= self.table.revision:
            return False
        self.table = table
        for destination, router in list(self._routers.items()):
            router.apply(table)
            if router.idle and not router.available and not router.meter:
                del self._routers[destination]
        return True

    def loan(self, destination: Destination) -> Loan | None:
        """For any thread."""
        router = self._routers.get(destination)
        return None if router is None else router.loan

    async def until_connected(self) -> None:
        for router in list(self._routers.values()):
            await router.until_connected()

    def __getitem__(self, destination: Destination) -> Router:
        router = self._routers.get(destination)
        if router is None:
            router = self._routers[destination] = Router(destination, self._node_id, self._lends)
            router.apply(self.table)
        return router
