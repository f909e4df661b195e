"""A simulated cluster that carries out the reconciler's commands, and builders of its inputs."""

import collections
import pickle

from sunglint.core.engine import NodeInfo
from sunglint.core.labels import Selector
from sunglint.core.specs import Placement
from sunglint.serve._control import messages as m
from sunglint.serve._control.reconciler import Reconciler
from sunglint.serve._control.routes import routes
from sunglint.serve._control.status import overview
from sunglint.serve._definition.specs import AppSpec, DeploymentSpec
from sunglint.serve._routing.table import Address, Destination, Table, choose


def node(cpus, node_id="n", labels=None, alive=True, address="127.0.0.1", drain_deadline=None):
    return NodeInfo(
        node_id, alive, address, "host", {"CPU": cpus}, {}, labels or {}, drain_deadline
    )


def deployment(name="Model", replicas=1, cpus=1, calls=(), labels=None, **options):
    placement = Placement((("CPU", cpus),) if cpus else (), (Selector.parse(labels),))
    calls = frozenset(calls)
    return DeploymentSpec(name, num_replicas=replicas, placement=placement, calls=calls, **options)


def app(version, *deployments, name="app", prefix=None):
    return AppSpec(name, version, prefix, deployments or (deployment(),))


def deploying(*specs):
    return m.Deploy(specs)


def cpus_of(start):
    return dict(start.deployment.placement.resources).get("CPU", 0)


class World:
    """Stands in for the engine and the replicas. A test says when each command is done."""

    def __init__(self, cpus=2, can_grow=False, nodes=None):
        self.nodes = nodes or [node(cpus)]
        self.reconciler = Reconciler(self.nodes, can_grow)
        self.now = 0.0
        self.alive = {}
        self.where = {}
        self.told = {}
        self.starting = []
        self.updating = []
        self.stopping = []
        self.records = []

    @property
    def ended(self):
        return self.reconciler.outcomes

    def tell(self, *events):
        for command in self.reconciler.handle(events, self.now):
            self.carry_out(command)

    def carry_out(self, command):
        match command:
            case m.Start(replica_id):
                self.alive[replica_id] = command
                self.starting.append(replica_id)
            case m.Build(replica_id, _, briefing):
                self.told[replica_id] = briefing
            case m.Update(replica_id, briefing):
                assert replica_id not in self.updating + self.starting
                self.told[replica_id] = briefing
                self.updating.append(replica_id)
            case m.Stop(replica_id):
                assert replica_id not in self.stopping
                self.stopping.append(replica_id)
                self.starting = [each for each in self.starting if each != replica_id]
                self.updating = [each for each in self.updating if each != replica_id]
            case m.Record():
                self.records.append(command)

    def restart_controller(self):
        """What is under way is forgotten, and must all be asked for again."""
        before = [set(each) for each in (self.starting, self.updating, self.stopping)]
        self.reconciler = pickle.loads(pickle.dumps(self.reconciler))
        asked = collections.defaultdict(set)
        for command in self.reconciler.outstanding():
            asked[type(command)].add(command.replica_id)
        assert [asked[m.Start] | asked[m.Build], asked[m.Update], asked[m.Stop]] == before
        assert set().union(*asked.values()) == set(self.alive)

    def place(self, replica_id):
        start = self.alive[replica_id]
        free = {
            each.node_id: each.total["CPU"]
            - sum(cpus_of(self.alive[r]) for r, at in self.where.items() if at == each.node_id)
            for each in self.nodes
            if each.drain_deadline is None and each.node_id not in start.avoid
            if any(
                selector.matches(each.labels) for selector in start.deployment.placement.selectors
            )
        }
        self.where[replica_id] = at = max(free, key=free.get)
        assert free[at] >= cpus_of(start)
        self.tell(m.Placed(replica_id, at))

    def finish_start(self, index=0, error=None):
        replica_id = self.starting[index]
        if replica_id not in self.where:
            self.place(replica_id)
        if replica_id in self.starting:
            self.starting.remove(replica_id)
            ready = m.Ready(replica_id, Address("n", ""))
            self.tell(m.Failed(replica_id, error) if error else ready)

    def finish_update(self, index=0, error=None):
        self.tell(m.Updated(self.updating.pop(index), error))

    def finish_stop(self, index=0):
        replica_id = self.stopping.pop(index)
        for known in (self.alive, self.where, self.told):
            known.pop(replica_id, None)
        self.tell(m.Stopped(replica_id))

    def wake(self):
        self.now = self.reconciler.wake_at()
        self.tell()

    def change_nodes(self, *nodes):
        self.nodes = nodes
        self.tell(m.NodesChanged(nodes))

    def step(self):
        if self.stopping:
            self.finish_stop()
        elif self.updating:
            self.finish_update()
        elif self.starting:
            self.finish_start()
        elif self.reconciler.wake_at() is not None:
            self.wake()
        else:
            return False
        return True

    def settle(self):
        assert not all(self.step() for _ in range(1000))

    def deploy(self, spec):
        self.tell(deploying(spec))
        self.settle()

    def scale(self, count):
        self.tell(m.Scale("app", "Model", count))

    def choice(self, name=None, version=None, app="app"):
        apps = {name: routes(each) for name, each in self.reconciler.apps.items()}
        return choose(Table(0, b"", apps), Destination(app, name, version))

    def serving(self, *args, **kwargs):
        return sorted(route.version for route in self.choice(*args, **kwargs).usable)

    def status(self):
        shown = overview(self.reconciler.apps["app"])
        return shown.status, shown.message

    def model(self):
        shown = overview(self.reconciler.apps["app"]).deployments["Model"]
        return shown.status, shown.status_trigger, shown.replica_states

    def ranks(self):
        return {
            replica_id: (told.rank.rank, told.rank.node_rank, told.rank.local_rank, told.world_size)
            for replica_id, told in self.told.items()
        }
