"""The cluster of one campaign, and what its workloads and its faults share."""

import os

import sunglint
from sunglint.cluster_utils import Cluster
from tests.faults import notes
from tests.faults.log import FaultLog
from tests.ports import reserve_port

NODES, NODE_CPUS = 2, 3
STORE_BYTES = 200_000_000


class Scene:
    def __init__(self, engine, folder):
        self.engine, self.folder = engine, folder
        self.disk, self.stop_file = folder / "disk", folder / "stop"
        self.log = FaultLog(folder / "faults.log")
        self.port = reserve_port()
        self.listeners, self.lanes = [], []
        self.excuses = {"No space left on device": {"fill disk"}}
        """The words of each error that may end a job, and the faults that allow it."""
        if engine == "ray":  # There a node's blocks go with it, and none is computed twice.
            self.excuses["needs blocks that were lost"] = {"kill node", "drain node"}
        self._notes = notes.Reader(folder / "notes")
        self._stopped = False
        os.environ[notes.VARIABLE] = str(folder / "notes")
        os.environ["SUNGLINT_HOME"] = str(self.disk / "home")
        if engine == "embedded":  # What Ray does when its own folder is full is not ours to test.
            (self.disk / "tmp").mkdir()
            os.environ["TMPDIR"] = str(self.disk / "tmp")

    def start(self):
        head = {"num_cpus": 0, "object_store_memory": STORE_BYTES}
        self.cluster = Cluster(True, head_node_args=head, engine=self.engine)
        self.head_id = self.cluster.head_node.node_id
        self.nodes = [self.add_node() for _ in range(NODES)]
        sunglint.init(self.cluster.address, engine=self.engine)

    def add_node(self):
        return self.cluster.add_node(num_cpus=NODE_CPUS, object_store_memory=STORE_BYTES).node_id

    def catch_up(self):
        """Read the new notes, and raise if they or the workloads show a broken promise."""
        for note in self._notes.news():
            for hear in self.listeners:
                hear(note)
        for lane in self.lanes:
            if lane.error:
                raise lane.error

    def goes_on(self, _):
        return not self._stopped

    def stop_work(self):
        self._stopped = True
        self.stop_file.touch()
