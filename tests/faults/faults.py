"""The kinds of fault. A freeze and a full disk last a while, so other faults come during them."""

import contextlib
import functools
import threading
import time

import psutil

import sunglint
from tests.faults import disk, family
from tests.faults.programs import Lane
from tests.faults.promises import wait_until_none
from tests.faults.victims import ROLES, Victims, freeze

LONGEST_S = 0.8
"""Of a freeze, a full disk or a node's notice. No timeout of Sunglint's or Ray's is as short."""


class Faults:
    def __init__(self, scene, chance):
        self._scene, self._log, self._chance = scene, scene.log, chance
        self._victims = Victims(scene, chance)
        self._lasting = {}
        self.kinds = {f"kill {role}": functools.partial(self._kill, role) for role in ROLES} | {
            "kill node": self._kill_node,
            "drain node": self._drain_node,
            "freeze worker": self._freeze_worker,
            "freeze any process": self._freeze_any,
        }
        if scene.disk.is_mount():
            self.kinds["fill disk"] = self._fill_disk

    def make(self, kind):
        self.kinds[kind](kind)

    def wait_for_the_lasting(self):
        while self._lasting:
            self._lasting.popitem()[1].join()

    def _kill(self, role, kind):
        process = self._victims.seize(role)
        with self._log.during(kind, process.pid), contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
            wait_until_none(lambda: family.is_alive(process) and f"{process.pid} has not died")

    def _kill_node(self, kind):
        with self._replacing_a_node() as node_id, self._log.during(kind, node_id):
            self._scene.cluster.remove_node(node_id)
            self._wait_for_its_end(node_id)

    def _drain_node(self, kind):
        with self._replacing_a_node() as node_id, self._log.during(kind, node_id):
            self._scene.cluster.drain_node(node_id, self._chance.uniform(0.1, LONGEST_S))
            self._wait_for_its_end(node_id)

    @contextlib.contextmanager
    def _replacing_a_node(self):
        nodes = self._scene.nodes
        yield nodes.pop(self._chance.randrange(len(nodes)))
        nodes.append(self._scene.add_node())

    def _wait_for_its_end(self, node_id):
        def is_alive():
            return any(node["NodeID"] == node_id and node["Alive"] for node in sunglint.nodes())

        wait_until_none(lambda: is_alive() and f"the node {node_id} has not gone")

    def _freeze_worker(self, kind):
        role = self._chance.choice(ROLES)
        self._thaw_later(kind, role, self._victims.seize(role))

    def _freeze_any(self, kind):
        """One of the session's oldest: the engine's own processes, and the history's writer."""
        process = self._chance.choice(list(filter(family.is_alive, self._scene.founders)))
        with contextlib.suppress(psutil.NoSuchProcess):
            freeze(process)
        self._thaw_later(kind, "", process)

    def _thaw_later(self, kind, role, process):
        seconds = self._chance.uniform(0.1, LONGEST_S)

        def wait_and_thaw():
            time.sleep(seconds)
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()

        with self._log.during(kind, f"{role} {family.describe(process)} for {seconds:.2f} s"):
            self._start(object(), wait_and_thaw)

    def _fill_disk(self, kind):
        seconds, is_full = self._chance.uniform(0.1, LONGEST_S), threading.Event()

        def keep_full():
            with self._log.during(kind, f"{seconds:.2f} s"), disk.full(self._scene.disk) as top_up:
                is_full.set()
                deadline = time.monotonic() + seconds
                while time.monotonic() < deadline:
                    top_up()
                    time.sleep(0.01)

        if earlier := self._lasting.get(kind):
            earlier.join()
        self._start(kind, keep_full)
        wait_until_none(lambda: self._scene.catch_up() or (not is_full.is_set() and "not full"))

    def _start(self, key, work):
        lane = self._lasting[key] = Lane("fault", work)
        self._scene.lanes.append(lane)
        lane.start()
