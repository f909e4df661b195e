"""Several Ray nodes on this machine."""

from __future__ import annotations

import atexit
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from sunglint.core.specs import NodeSpec
from sunglint.engines.ray import internals, launch, reports
from sunglint.engines.ray.internals import NodeProcesses

_STORE_BYTES = 500_000_000
"""Ray's own default would give every node a third of the machine's memory."""
_REMOVAL_TIMEOUT_S = 60


class RayCluster:
    """Thread-safe."""

    def __init__(self, head: NodeSpec) -> None:
        self._lock = threading.RLock()
        self._nodes: dict[str, NodeProcesses] = {}
        self._deadlines: dict[str, threading.Timer] = {}
        # On Linux, Ray's processes die with the thread that started them. This one stays.
        self._parent = ThreadPoolExecutor(1, "sunglint-ray-nodes")
        self._head = self._start(head, None)
        self.address, self.head_id = self._head.address, self._head.node_id
        note = reports.encode(launch.OwnCluster(can_grow=True))
        internals.remember(launch.OWN_CLUSTER_KEY, note, self._head.client)
        atexit.register(self.shutdown)

    def add_node(self, spec: NodeSpec) -> str:
        with self._lock:
            node = self._start(spec, self._head)
            self._nodes[node.node_id] = node
            return node.node_id

    def remove_node(self, node_id: str) -> None:
        with self._lock:
            self._stop(self._find(node_id))
            deadline = time.monotonic() + _REMOVAL_TIMEOUT_S
            while self._head.is_alive(node_id):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"Ray has not noticed that the node {node_id} is gone.")
                time.sleep(0.05)

    def drain_node(self, node_id: str, deadline_s: float) -> None:
        with self._lock:
            self._find(node_id)
            self._head.announce_preemption(node_id, time.time() + deadline_s)
            if earlier := self._deadlines.get(node_id):
                earlier.cancel()
            timer = self._deadlines[node_id] = threading.Timer(deadline_s, self._expire, [node_id])
            timer.daemon = True
            timer.start()

    def shutdown(self) -> None:
        with self._lock:
            atexit.unregister(self.shutdown)
            for node in [*self._nodes.values(), self._head]:
                self._stop(node)
            self._parent.shutdown()

    def _start(self, spec: NodeSpec, head: NodeProcesses | None) -> NodeProcesses:
        arguments = launch.node_arguments(spec) | {"memory": spec.memory}
        arguments["object_store_memory"] = spec.object_store_memory or _STORE_BYTES
        with launch.environment_for_ray():
            return self._parent.submit(NodeProcesses, arguments, head).result()

    def _find(self, node_id: str) -> NodeProcesses:
        if node_id == self.head_id:
            raise ValueError("The head node cannot be removed. Shut the cluster down instead.")
        if node_id not in self._nodes:
            raise ValueError(f"This cluster has no node {node_id}.")
        return self._nodes[node_id]

    def _expire(self, node_id: str) -> None:
        with self._lock:
            if node_id in self._nodes:
                self.remove_node(node_id)

    def _stop(self, node: NodeProcesses) -> None:
        self._nodes.pop(node.node_id, None)
        if timer := self._deadlines.pop(node.node_id, None):
            timer.cancel()
        # A worker that is busy in C code would outlast its raylet.
        workers = []
        with contextlib.suppress(psutil.Error, KeyError):
            workers = psutil.Process(node.raylet_pid()).children(recursive=True)
        node.stop()
        for worker in workers:
            with contextlib.suppress(psutil.Error):
                worker.kill()
