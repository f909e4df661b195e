"""The reconciler against a pretend world: no processes and no clock."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sunglint.core.engine import NodeInfo
from sunglint.core.labels import Selector
from sunglint.core.specs import Placement
from sunglint.serve._control import reconciler as r
from sunglint.serve._definition.specs import AppSpec, DeploymentSpec
from sunglint.serve._routing.table import Address, Destination, Table, choose


def node(cpus, node_id="n", labels=None, alive=True):
    return NodeInfo(node_id, alive, "127.0.0.1", "host", {"CPU": cpus}, {}, labels or {})


def deployment(name="Model", replicas=1, cpus=1, calls=(), labels=None):
    placement = Placement((("CPU", cpus),) if cpus else (), (Selector.parse(labels),))
    return DeploymentSpec(name, num_replicas=replicas, placement=placement, calls=frozenset(calls))


def app(version, *deployments, name="app", prefix=None):
    return AppSpec(name, version, prefix, deployments or (deployment(),))


class World:
    def __init__(self, cpus=2, can_grow=False):
        self.reconciler = r.Reconciler([node(cpus)], can_grow)
        self.now = 0.0
        self.alive = {}
        self.starting = []
        self.stopping = []
        self.ended = {}
        self.wakes = []

    def tell(self, event):
        for command in self.reconciler.handle(event, self.now):
            match command:
                case r.Start(replica_id):
                    self.alive[replica_id] = command
                    self.starting.append(replica_id)
                case r.Stop(replica_id):
                    self.stopping.append(replica_id)
                    self.starting = [each for each in self.starting if each != replica_id]
                case r.DeployEnded(version, error):
                    assert version not in self.ended
                    self.ended[version] = error
                case r.Wake(at):
                    self.wakes.append(at)

    def finish_start(self, index=0, error=None):
        replica_id = self.starting.pop(index)
        self.tell(r.Placed(replica_id, "n"))
        self.tell(r.Failed(replica_id, error) if error else r.Ready(replica_id, Address("n", "")))

    def finish_stop(self, index=0):
        replica_id = self.stopping.pop(index)
        del self.alive[replica_id]
        self.tell(r.Stopped(replica_id))

    def wake(self):
        self.now = max(self.now, self.wakes.pop(0))
        self.tell(r.Woken())

    def settle(self):
        while self.starting or self.stopping or self.wakes:
            if self.stopping:
                self.finish_stop()
            elif self.starting:
                self.finish_start()
            else:
                self.wake()

    def deploy(self, spec):
        self.tell(r.Deploy(spec))
        self.settle()

    def choice(self, name=None, version=None, app="app"):
        apps = {name: each.routes() for name, each in self.reconciler.apps.items()}
        return choose(Table(0, b"", apps), Destination(app, name, version))

    def serving(self, *args, **kwargs):
        return sorted(route.version for route in self.choice(*args, **kwargs).usable)

    def status(self):
        return self.reconciler.apps["app"].status()


def test_a_deploy_ends_only_when_every_replica_is_ready():
    world = World()
    world.tell(r.Deploy(app("v1", deployment(replicas=2))))
    world.finish_start()
    assert world.ended == {}
    assert world.status() == ("DEPLOYING", "A replica of 'Model' is waiting for a node.")
    world.finish_start()
    assert (world.ended, world.status()) == ({"v1": None}, ("RUNNING", ""))


def test_with_room_the_old_version_serves_until_the_new_one_is_wholly_ready():
    world = World(cpus=4)
    world.deploy(app("v1", deployment(replicas=2)))
    world.tell(r.Deploy(app("v2", deployment(replicas=2))))
    world.finish_start()
    assert (world.serving(), world.stopping) == (["v1", "v1"], [])
    world.finish_start()
    assert (world.serving(), len(world.stopping)) == (["v2", "v2"], 2)


def test_without_room_replicas_are_replaced_one_at_a_time():
    world = World(cpus=2)
    world.deploy(app("v1", deployment(replicas=2)))
    world.tell(r.Deploy(app("v2", deployment(replicas=2))))
    seen = [world.serving()]
    for step in (world.finish_stop, world.finish_start) * 2:
        step()
        seen.append(world.serving())
    assert seen == [["v1"], ["v1"], ["v2"], ["v2"], ["v2", "v2"]]


def test_a_version_that_fails_beside_the_old_one_leaves_it_untouched():
    world = World()
    world.deploy(app("v1"))
    before = set(world.alive)
    world.tell(r.Deploy(app("v2")))
    world.finish_start(error="boom")
    world.settle()
    assert world.ended["v2"] == "A replica of 'Model' failed to start: boom"
    assert (set(world.alive), world.status()) == (before, ("DEPLOY_FAILED", world.ended["v2"]))


def test_a_version_that_fails_in_place_of_the_old_one_brings_it_back():
    world = World(cpus=1)
    world.deploy(app("v1"))
    world.tell(r.Deploy(app("v2")))
    world.finish_stop()
    world.finish_start(error="boom")
    assert (world.choice().exists, world.choice().error) == (True, None)
    world.settle()
    assert world.serving() == ["v1"]


def test_a_caller_keeps_its_own_version_of_a_callee_which_outlives_it():
    def pair(version):
        return app(version, deployment("Child", cpus=0), deployment("Top", cpus=0, calls=["Child"]))

    world = World()
    world.deploy(pair("v1"))
    world.tell(r.Deploy(pair("v2")))
    assert world.serving("Child", "v2") == []
    world.finish_start()
    assert (world.serving("Child", "v2"), world.serving("Child")) == (["v2"], ["v1"])
    world.finish_start()
    assert (world.serving("Child", "v1"), world.serving("Child")) == (["v1"], ["v2"])
    assert world.stopping == ["Top#2"]
    world.finish_stop()
    assert world.stopping == ["Child#1"]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (
            app("x", deployment(replicas=2), name="other"),
            "needs 1 CPU for each of 2 replicas. Its node has 2 CPUs, and other work leaves 1 CPU.",
        ),
        (app("x", deployment(cpus=3)), "needs 3 CPUs for its replica. Its node has 2 CPUs. "),
        (app("x", deployment(labels={"zone": "z"})), "labelled {'zone': 'z'}, and there is none"),
        (app("x", name="other", prefix="/a"), "'app' already has the route_prefix '/a'"),
    ],
)
def test_a_deploy_that_cannot_work_is_refused_and_changes_nothing(second, message):
    world = World()
    world.deploy(app("v1", prefix="/a"))
    world.tell(r.Deploy(second))
    assert message in world.ended["x"]
    assert (list(world.reconciler.apps), world.status()) == (["app"], ("RUNNING", ""))
    assert (world.starting, world.stopping) == ([], [])


def test_where_nodes_can_join_a_deploy_waits_and_says_for_what():
    world = World(cpus=0, can_grow=True)
    world.tell(r.Deploy(app("v1")))
    world.now = 1000
    world.tell(r.Stalled("Model#1", "No CPU."))
    assert (world.ended, world.status()) == ({}, ("DEPLOYING", "No CPU."))


def test_a_deploy_gives_up_on_resources_that_other_work_keeps():
    world = World()
    world.tell(r.Deploy(app("v1")))
    world.now = r.PLACEMENT_PATIENCE_S - 1
    world.tell(r.Stalled("Model#1", "No CPU."))
    assert world.ended == {}
    world.now += 1
    world.tell(r.Stalled("Model#1", "No CPU."))
    assert (world.ended, world.stopping) == ({"v1": "No CPU."}, ["Model#1"])


def test_a_replacement_that_keeps_failing_backs_off_and_fails_requests_meanwhile():
    world = World()
    world.deploy(app("v1"))
    world.now = 100.0
    world.tell(r.Failed("Model#1", "killed"))
    assert world.choice().error is None
    world.finish_stop()
    times = [world.now]
    for _ in range(9):
        world.finish_start(error="boom")
        world.finish_stop()
        assert (world.starting, world.status()[0]) == ([], "UNHEALTHY")
        assert "boom" in world.choice().error
        world.wake()
        times.append(world.now)
    assert [b - a for a, b in itertools.pairwise(times)] == [0.25, 0.5, 1, 2, 4, 8, 16, 30, 30]
    world.settle()
    assert (world.status(), world.choice().error) == (("RUNNING", ""), None)


def test_a_replica_of_a_lost_node_returns_when_a_node_joins():
    world = World()
    world.deploy(app("v1"))
    world.tell(r.NodesChanged([node(2, alive=False), node(0, "head")]))
    world.tell(r.Failed("Model#1", "node lost"))
    world.settle()
    assert "needs 1 CPU" in world.choice().error
    world.tell(r.NodesChanged([node(2)]))
    world.settle()
    assert world.serving() == ["v1"]


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.randoms(use_true_random=True))
def test_any_history_stays_within_the_cpus_ends_every_deploy_and_reaches_the_target(random):
    world, asked = World(cpus=4), []
    for step in range(60):
        name, roll = random.choice("ab"), random.random()
        if roll < 0.15:
            child = deployment("Child", random.randint(1, 2), random.randint(0, 2))
            top = deployment("Top", random.randint(1, 2), random.randint(0, 1), ["Child"])
            asked.append(f"v{step}")
            world.tell(r.Deploy(app(asked[-1], child, top, name=name)))
        elif roll < 0.18:
            world.tell(r.Delete(name))
        elif roll < 0.23 and world.alive:
            world.tell(r.Failed(random.choice(list(world.alive)), "killed"))
        elif roll < 0.3 and world.wakes:
            world.wake()
        elif roll < 0.7 and world.starting:
            error = "boom" if random.random() < 0.1 else None
            world.finish_start(random.randrange(len(world.starting)), error)
        elif world.stopping:
            world.finish_stop(random.randrange(len(world.stopping)))
        held = [dict(start.deployment.placement.resources) for start in world.alive.values()]
        assert sum(each.get("CPU", 0) for each in held) <= 4
    world.settle()
    assert sorted(world.ended) == sorted(asked)
    for name, each in world.reconciler.apps.items():
        assert not each.deleting
        for spec in each.target.deployments if each.target else ():
            assert world.serving(spec.name, app=name) == [each.target.version] * spec.num_replicas
    targets = {each.target.version for each in world.reconciler.apps.values() if each.target}
    assert {start.app.version for start in world.alive.values()} == targets
