"""Several nodes on one machine, to divide it up or to try placement and node loss."""

from __future__ import annotations

import atexit
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from sunglint.core import session
from sunglint.core.engine import LocalCluster
from sunglint.core.resources import check_amount, node_spec
from sunglint.core.spelling import suggestion

__all__ = ["Cluster"]

_NODE_ARGUMENTS = ("num_cpus", "num_gpus", "memory", "object_store_memory", "resources", "labels")
_NO_EFFECT = frozenset({"_system_config", "include_dashboard", "dashboard_port", "node_name"})


class Node(NamedTuple):
    """What `add_node` returns."""

    node_id: str

    @property
    def unique_id(self) -> str:
        return self.node_id


class Cluster:
    """A session whose nodes come and go on request. The first node is the head.

    Join it with `init(address=cluster.address)`.
    """

    def __init__(
        self,
        initialize_head: bool = False,
        connect: bool = False,
        head_node_args: Mapping[str, Any] | None = None,
        shutdown_at_exit: bool = True,
        *,
        engine: str | None = None,
    ) -> None:
        if connect and not initialize_head:
            raise RuntimeError("connect=True needs initialize_head=True: there is nothing to join.")
        self.head_node: Node | None = None
        self.worker_nodes: set[Node] = set()
        self._engine = engine
        self._shutdown_at_exit = shutdown_at_exit
        self._cluster: LocalCluster | None = None
        self._pid = os.getpid()
        if initialize_head:
            self.add_node(**(head_node_args or {}))
        if connect:
            self.connect()

    @property
    def address(self) -> str | None:
        """What to give `init` to join this cluster; None while it has no head."""
        return None if self._cluster is None else self._cluster.address

    gcs_address = address

    def connect(self, namespace: str | None = None) -> None:
        """Call `init` on this cluster."""
        session.init(self._running().address, namespace=namespace, engine=self._engine)

    def add_node(self, wait: bool = True, **node_args: Any) -> Node:
        """Add a node with `num_cpus` (1), `num_gpus` (0), `memory`, `resources` and `labels`."""
        for name in node_args.keys() - _NO_EFFECT - set(_NODE_ARGUMENTS):
            hint = suggestion(name, _NODE_ARGUMENTS)
            raise TypeError(f"add_node() has no argument {name!r}. {hint}")
        given = {name: node_args[name] for name in _NODE_ARGUMENTS if name in node_args}
        spec = node_spec(**{"num_cpus": 1, "num_gpus": 0, **given})
        if self._cluster is None:
            self._cluster = session.load_engine(self._engine).start_cluster(spec)
            if self._shutdown_at_exit:
                atexit.register(self.shutdown)
            self.head_node = Node(self._cluster.head_id)
            return self.head_node
        node = Node(self._cluster.add_node(spec))
        self.worker_nodes.add(node)
        return node

    def remove_node(self, node: Node, allow_graceful: bool = True) -> None:
        """Kill what runs on the node. Work that may be retried moves elsewhere."""
        self._running().remove_node(_id_of(node))
        self.worker_nodes.discard(Node(_id_of(node)))

    def drain_node(self, node: Node, deadline_s: float = 30.0) -> None:
        """Announce a preemption: the node takes no new work, and goes after `deadline_s`."""
        self._running().drain_node(_id_of(node), check_amount(deadline_s, "deadline_s"))

    def wait_for_nodes(self, timeout: float = 30) -> None:
        """Returns at once, since `add_node` returns only when its node has joined."""

    def list_all_nodes(self) -> list[Node]:
        """The head, and the nodes that have not been passed to `remove_node`."""
        return [*filter(None, [self.head_node]), *sorted(self.worker_nodes)]

    def shutdown(self) -> None:
        """End every node. If this process has joined the cluster, it leaves first."""
        cluster, self._cluster = self._cluster, None
        if cluster is None or os.getpid() != self._pid:
            return
        atexit.unregister(self.shutdown)
        self.head_node, self.worker_nodes = None, set()
        try:
            if session.current is not None and session.current.session.address == cluster.address:
                session.shutdown()
        finally:
            cluster.shutdown()

    def _running(self) -> LocalCluster:
        if self._cluster is None:
            raise RuntimeError("This cluster has no head node. Call add_node() first.")
        return self._cluster


def _id_of(node: Node | str) -> str:
    return node if isinstance(node, str) else node.node_id
