"""A client that manages a session and runs nothing in it."""

from __future__ import annotations

from sunglint.core.specs import NodeSpec
from sunglint.engines.embedded import launcher, startup, wire
from sunglint.engines.embedded.client.endpoint import Endpoint
from sunglint.history.events import FeedCounters


class Admin(Endpoint):
    """The embedded engine's `LocalCluster`, and what the command line talks through."""

    def __init__(self, link: launcher.Link) -> None:
        super().__init__(link.channel)
        self._join(link, None)

    @classmethod
    def find(cls, *, name: str | None = None, persistent_only: bool = False) -> Admin | None:
        """The running session of that name; else that of `sunglint start`, or the newest."""
        link = launcher.find_session(name=name, persistent_only=persistent_only)
        return None if link is None else cls(link)

    @property
    def name(self) -> str:
        return self.welcome.session_name

    @property
    def address(self) -> str:
        return self.welcome.address

    @property
    def head_id(self) -> str:
        return wire.hex_id(self.welcome.node)

    def add_node(self, spec: NodeSpec) -> str:
        return wire.hex_id(self.ask(wire.AddNode(0, spec), int))

    def remove_node(self, node_id: str) -> None:
        self.ask(wire.RemoveNode(0, int(node_id, 16)), type(None))

    def drain_node(self, node_id: str, deadline_s: float) -> None:
        self.ask(wire.RemoveNode(0, int(node_id, 16), float(deadline_s)), type(None))

    def event_counters(self) -> FeedCounters:
        return self.ask(wire.CountEvents(0), FeedCounters)

    def close(self) -> None:
        """Disconnect. A persistent session goes on."""
        if self._node_process is not None:
            startup.disown(self._node_process)
        self.connection.close()

    def shutdown(self) -> None:
        """End the session, and return once its processes have gone."""
        self._leave(stop=True)
