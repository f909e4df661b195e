"""The reconciler against a pretend world: no processes and no clock."""

import itertools
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from sunglint.serve._control import messages as m
from sunglint.serve._control.growth import PLACEMENT_PATIENCE_S
from sunglint.serve._control.ingresses import ingress_nodes
from sunglint.serve._control.status import overview
from sunglint.serve._control.view import views
from sunglint.serve.config import AutoscalingConfig
from tests.serve.world import World, app, cpus_of, deploying, deployment, node

HISTORIES = int(os.environ.get("SUNGLINT_SERVE_HISTORIES", "200"))
SCALING = {"autoscaling_config": AutoscalingConfig(min_replicas=0, max_replicas=8)}


def test_a_deploy_ends_only_when_every_replica_is_ready():
    world = World()
    world.tell(deploying(app("v1", deployment(replicas=2))))
    world.finish_start()
    assert world.ended == {}
    assert world.status() == ("DEPLOYING", "A replica of 'Model' is waiting for a node.")
    world.finish_start()
    assert (world.ended, world.status()) == ({"v1": None}, ("RUNNING", ""))


def test_with_room_the_old_version_serves_until_the_new_one_is_wholly_ready():
    world = World(cpus=4)
    world.deploy(app("v1", deployment(replicas=2)))
    world.tell(deploying(app("v2", deployment(replicas=2))))
    world.finish_start()
    assert (world.serving(), world.stopping) == (["v1", "v1"], [])
    world.finish_start()
    assert (world.serving(), len(world.stopping)) == (["v2", "v2"], 2)


def test_without_room_replicas_are_replaced_one_at_a_time():
    world = World(cpus=2)
    world.deploy(app("v1", deployment(replicas=2)))
    world.tell(deploying(app("v2", deployment(replicas=2))))
    seen = [world.serving()]
    for step in (world.finish_stop, world.finish_start) * 2:
        step()
        seen.append(world.serving())
    assert seen == [["v1"], ["v1"], ["v2"], ["v2"], ["v2", "v2"]]


def test_a_version_that_fails_beside_the_old_one_leaves_it_untouched():
    world = World()
    world.deploy(app("v1"))
    before = set(world.alive)
    world.tell(deploying(app("v2")))
    world.finish_start(error="boom")
    world.settle()
    assert world.ended["v2"] == "A replica of 'Model' failed to start: boom"
    assert (set(world.alive), world.status()) == (before, ("DEPLOY_FAILED", world.ended["v2"]))


def test_a_version_that_fails_in_place_of_the_old_one_brings_it_back():
    world = World(cpus=1)
    world.deploy(app("v1"))
    world.tell(deploying(app("v2")))
    world.finish_stop()
    world.finish_start(error="boom")
    assert (world.choice().exists, world.choice().error) == (True, None)
    world.settle()
    assert world.serving() == ["v1"]


@pytest.mark.parametrize(
    ("error", "serving"), [("boom", [["v1"], []]), (None, [["v2"], ["x"]])], ids=["fails", "works"]
)
def test_the_old_versions_room_is_kept_from_others_until_the_deploy_ends(error, serving):
    world = World(cpus=2)
    world.deploy(app("v1", deployment(cpus=2)))
    world.tell(deploying(app("v2")), deploying(app("x", name="other")))
    world.finish_stop()
    assert world.starting == ["Model#2"]
    world.finish_start(error=error)
    world.settle()
    assert [world.serving(), world.serving(app="other")] == serving
    assert error is None or "other work leaves 0 CPUs" in world.ended["x"]


@pytest.mark.parametrize("neighbour", ["app", "other"])
def test_a_scale_up_does_not_take_the_room_of_a_replica_that_is_being_replaced(neighbour):
    world, greedy, top = World(cpus=2), deployment(**SCALING), deployment("Top")
    if neighbour == "app":
        world.deploy(app("v1", greedy, top))
    else:
        world.deploy(app("v1", greedy))
        world.deploy(app("x", top, name="other"))
    world.scale(2)
    world.tell(m.Failed("Top#2", "killed"))
    world.settle()
    assert sorted(world.alive) == ["Model#1", "Top#3"]


def test_two_deploys_that_each_need_the_others_room_both_end():
    def on(zone, name):
        return app(name + zone, deployment(labels={"zone": zone}), name=name)

    world = World(nodes=[node(1, zone, {"zone": zone}) for zone in "ab"])
    world.tell(deploying(on("a", "x"), on("b", "y")))
    world.settle()
    world.tell(deploying(on("b", "x"), on("a", "y")))
    world.settle()
    assert sorted(world.ended) == ["xa", "xb", "ya", "yb"]
    assert [len(world.serving(app=name)) for name in "xy"] == [1, 1]


def test_a_delete_waits_for_a_first_replica_but_no_longer_than_the_graceful_timeout():
    world = World()
    world.deploy(app("v1", deployment(replicas=0, graceful_shutdown_timeout_s=7, **SCALING)))
    world.tell(m.Delete("app"))
    world.scale(1)
    assert (world.choice().closed, world.choice().worth_waiting) == (True, True)
    assert (world.status()[0], world.starting) == ("DELETING", ["Model#1"])
    world.wake()
    assert (world.now, world.stopping, world.choice().worth_waiting) == (7, ["Model#1"], False)


def test_a_deleted_application_keeps_nothing_from_the_next_deploy():
    world = World(cpus=1)
    world.deploy(app("v1", deployment(replicas=0, **SCALING), prefix="/"))
    world.scale(1)
    world.tell(m.Delete("app"), deploying(app("x", name="other", prefix="/")))
    world.settle()
    assert (list(world.reconciler.apps), world.ended["x"]) == (["other"], None)


def test_a_caller_keeps_its_own_version_of_a_callee_which_outlives_it():
    def pair(version):
        return app(version, deployment("Child", cpus=0), deployment("Top", cpus=0, calls=["Child"]))

    world = World()
    world.deploy(pair("v1"))
    world.tell(deploying(pair("v2")))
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
    world.tell(deploying(second))
    assert message in world.ended["x"]
    assert (list(world.reconciler.apps), world.status()) == (["app"], ("RUNNING", ""))
    assert (world.starting, world.stopping) == ([], [])


def test_where_nodes_can_join_a_deploy_waits_and_says_for_what():
    world = World(cpus=0, can_grow=True)
    world.tell(deploying(app("v1")))
    world.now = 1000
    world.tell(m.Stalled("Model#1", "No CPU."))
    assert (world.ended, world.status()) == ({}, ("DEPLOYING", "No CPU."))


@pytest.mark.parametrize("loading_s", [0, 30])
def test_a_deploy_gives_up_on_resources_that_other_work_keeps(loading_s):
    world = World()
    world.tell(deploying(app("v1")))
    world.now = loading_s + PLACEMENT_PATIENCE_S - 1
    world.tell(m.Stalled("Model#1", "No CPU.", loading_s))
    assert world.ended == {}
    world.now += 1
    world.tell(m.Stalled("Model#1", "No CPU.", loading_s))
    assert (world.ended, world.stopping) == ({"v1": "No CPU."}, ["Model#1"])


def test_a_replacement_that_keeps_failing_backs_off_and_fails_requests_meanwhile():
    world = World()
    world.deploy(app("v1"))
    world.now = 100.0
    world.tell(m.Failed("Model#1", "killed"))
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


def test_requests_wait_through_replacements_that_die_as_they_start_until_the_fifth_try():
    world = World(cpus=8)
    world.deploy(app("v1", deployment(replicas=8)))
    world.now, pauses, errors = 100.0, [], []
    for _ in range(7):
        for replica_id in list(world.alive):
            world.tell(m.Failed(replica_id, "Its node was lost.", died=True))
        while world.stopping:
            world.finish_stop()
        errors.append(world.choice().error is not None)
        assert world.status()[0] == "UNHEALTHY"
        before = world.now
        if not world.starting:
            world.wake()
        pauses.append(world.now - before)
    assert (pauses, errors) == ([0, 0.25, 0.5, 1, 2, 4, 8], [False] * 5 + [True] * 2)
    world.settle()
    assert (world.status(), world.choice().error) == (("RUNNING", ""), None)


def test_a_replica_of_a_lost_node_returns_when_a_node_joins():
    world = World()
    world.deploy(app("v1"))
    world.tell(m.NodesChanged([node(2, alive=False), node(0, "head")]))
    world.tell(m.Failed("Model#1", "node lost"))
    world.settle()
    assert "needs 1 CPU" in world.choice().error
    world.tell(m.NodesChanged([node(2)]))
    world.settle()
    assert world.serving() == ["v1"]


def test_a_deployment_grows_and_shrinks_to_zero_with_rays_statuses():
    world = World()
    world.deploy(app("v1", deployment(replicas=0, **SCALING)))
    assert (world.ended, world.choice().exists, world.choice().error) == ({"v1": None}, True, None)
    seen = [world.model()]
    for count in (2, 0):
        world.scale(count)
        seen.append(world.model())
        assert world.status() == ("RUNNING", "")
        world.settle()
        seen.append(world.model())
    assert seen == [
        ("HEALTHY", "CONFIG_UPDATE_COMPLETED", {}),
        ("UPSCALING", "AUTOSCALING", {"STARTING": 2}),
        ("HEALTHY", "UPSCALE_COMPLETED", {"RUNNING": 2}),
        ("DOWNSCALING", "AUTOSCALING", {"STOPPING": 2}),
        ("HEALTHY", "DOWNSCALE_COMPLETED", {}),
    ]
    sizes = [each.fields["target"] for each in world.records if each.kind == "serve.deployment"]
    assert [size for size, _ in itertools.groupby(sizes)] == [0, 2, 0]


def test_starting_replicas_are_stopped_before_ready_ones():
    world = World(cpus=4)
    world.deploy(app("v1", deployment(**SCALING)))
    world.scale(4)
    world.now = 3.0
    world.finish_start(2)
    world.place("Model#2")
    world.scale(2)
    [view] = views(world.reconciler.apps["app"])
    assert world.stopping == ["Model#3", "Model#2"]
    assert (view.target, view.ready, view.starting) == (2, ("Model#1", "Model#4"), ())
    assert view.startup_s == (0, 3)


def test_a_scale_up_that_cannot_fit_holds_what_it_has_and_says_why():
    world = World()
    world.deploy(app("v1", deployment(**SCALING)))
    world.scale(5)
    world.settle()
    assert (world.model(), world.status()[0]) == (
        ("UPSCALING", "AUTOSCALING", {"RUNNING": 2}),
        "RUNNING",
    )
    message = overview(world.reconciler.apps["app"]).deployments["Model"].message
    assert "needs 1 CPU for each of 5 replicas. Its node has 2 CPUs. " in message
    world.deploy(app("v2", deployment(**SCALING)))
    assert (world.ended["v2"], world.serving()) == (None, ["v2", "v2"])
    world.change_nodes(node(2), node(4, "big"))
    world.settle()
    assert world.model() == ("HEALTHY", "CONFIG_UPDATE_COMPLETED", {"RUNNING": 5})


def configured(version, config, replicas=5, **options):
    options = {"code_version": "same", "user_config": config} | options
    return app(version, deployment(replicas=replicas, cpus=0, **options))


def test_unchanged_code_is_reconfigured_in_waves_and_resized_without_a_restart():
    world = World()
    world.deploy(configured("v1", b"old"))
    before = set(world.alive)
    world.tell(deploying(configured("v2", b"new", 6, max_ongoing_requests=9)))
    assert (world.updating, world.starting, world.stopping) == (["Model#1"], ["Model#6"], [])
    assert (len(world.serving()), world.model()[2]["UPDATING"]) == (5, 1)
    world.settle()
    assert (world.ended["v2"], set(world.alive)) == (None, before | {"Model#6"})
    assert {(told.spec.user_config, told.world_size) for told in world.told.values()} == {
        (b"new", 6)
    }
    assert [route.max_ongoing_requests for route in world.choice().usable] == [9] * 6


def test_a_reconfigure_that_raises_fails_the_deploy_and_the_old_config_returns():
    world = World()
    world.deploy(configured("v1", b"old"))
    before = set(world.alive)
    world.tell(deploying(configured("v2", b"bad")))
    world.finish_update()
    world.finish_update(error="boom")
    assert world.reconciler.apps["app"].restoring
    world.settle()
    assert world.ended["v2"] == "A replica of 'Model' refused its user_config: boom"
    assert (set(world.alive), {told.spec.user_config for told in world.told.values()}) == (
        before,
        {b"old"},
    )


def test_a_user_config_is_taken_back_only_by_a_restart():
    world = World()
    world.deploy(configured("v1", None, 1))
    world.tell(deploying(configured("v2", b"bad", 1)))
    world.finish_update(error="boom")
    world.settle()
    assert {key: told.spec.user_config for key, told in world.told.items()} == {"Model#2": None}


def test_a_reconfigure_that_hangs_does_not_hold_up_the_next_deploy():
    world = World()
    world.deploy(configured("v1", b"old", 1))
    world.tell(deploying(configured("v2", b"hangs", 1)))
    world.tell(deploying(configured("v3", b"good", 1)))
    world.finish_start()
    assert (world.ended["v3"], world.stopping) == (None, ["Model#1"])


def test_a_kept_ingress_takes_requests_until_the_one_in_front_of_it_is_ready():
    world, model = World(), deployment(cpus=0, code_version="same")
    world.deploy(app("v1", model))
    world.tell(deploying(app("v2", model, deployment("Top", cpus=0, calls=["Model"]))))
    assert [route.replica_id for route in world.choice().usable] == ["Model#1"]
    world.settle()
    assert [route.replica_id for route in world.choice().usable] == ["Top#2"]


@pytest.mark.parametrize(
    ("options", "most", "fewest_serving", "most_starting"),
    [
        ({}, 20, 10, 10),
        ({"max_surge_percent": 0}, 10, 9, 1),
        ({"max_surge_percent": 25}, 13, 10, 3),
        ({"rolling_update_percentage": 0.2}, 20, 10, 2),
        ({"max_surge_percent": 0, "rolling_update_percentage": 0.5}, 10, 5, 5),
    ],
)
def test_an_update_keeps_to_its_surge_and_its_waves(options, most, fewest_serving, most_starting):
    world = World()
    world.deploy(app("v1", deployment(replicas=10, cpus=0)))
    world.tell(deploying(app("v2", deployment(replicas=10, cpus=0, **options))))
    seen = []
    while not seen or world.step():
        seen.append((len(world.alive), len(world.serving()), len(world.starting)))
    alive, serving, starting = zip(*seen, strict=True)
    assert (max(alive), min(serving), max(starting)) == (most, fewest_serving, most_starting)
    assert world.serving() == ["v2"] * 10


@pytest.mark.parametrize(("failures", "error"), [(2, None), (3, "failed to start: boom")])
def test_a_constructor_is_tried_as_often_as_the_user_allows(failures, error):
    world = World()
    world.tell(deploying(app("v1", deployment(max_constructor_retry_count=3))))
    for _ in range(failures):
        while not world.starting:
            assert world.step()
        world.finish_start(error="boom")
    world.settle()
    assert world.ended == {"v1": error and f"A replica of 'Model' {error}"}


def test_no_node_holds_more_than_max_replicas_per_node_even_during_an_update():
    world = World(nodes=[node(8, "big"), node(1, "small")])
    for version in ("v1", "v2"):
        world.tell(deploying(app(version, deployment(replicas=2, max_replicas_per_node=1))))
        while world.step():
            assert len(set(world.where.values())) == len(world.where)
        assert world.serving() == [version] * 2
    world.deploy(app("v3", deployment(replicas=3, max_replicas_per_node=1)))
    assert (
        "needs 3 nodes for 3 replicas with max_replicas_per_node=1, and has 2" in world.ended["v3"]
    )


def test_a_replica_on_a_draining_node_serves_until_it_is_replaced():
    world = World()
    world.deploy(app("v1"))
    world.change_nodes(node(2, drain_deadline=100), node(2, "other"))
    assert world.model()[::2] == ("HEALTHY", {"PENDING_MIGRATION": 1, "STARTING": 1})
    assert (world.serving(), world.stopping) == (["v1"], [])
    world.finish_start()
    assert (world.serving(), world.stopping) == (["v1"], ["Model#1"])
    world.settle()
    assert (world.where, world.ranks()) == ({"Model#2": "other"}, {"Model#2": (0, 0, 0, 1)})


@pytest.mark.parametrize(("deadline", "leaves_at"), [(100, 80), (10, 5)])
def test_with_nowhere_to_go_it_leaves_in_time_to_finish_its_requests(deadline, leaves_at):
    world = World()
    world.deploy(app("v1"))
    world.change_nodes(node(2, drain_deadline=deadline), node(0, "head"))
    assert world.stopping == []
    world.wake()
    assert (world.now, world.stopping) == (leaves_at, ["Model#1"])


def test_a_replacement_gets_the_lost_ranks_and_a_downscale_closes_gaps():
    world = World(nodes=[node(2, "a"), node(2, "b")])
    world.deploy(app("v1", deployment(replicas=4, **SCALING)))
    first = world.ranks()
    assert list(first.values()) == [(0, 0, 0, 4), (1, 1, 0, 4), (2, 0, 1, 4), (3, 1, 1, 4)]
    world.tell(m.Failed("Model#1", "killed"))
    world.settle()
    first["Model#5"] = first.pop("Model#1")
    assert world.ranks() == first
    world.scale(2)
    world.settle()
    assert world.ranks() == {"Model#2": (1, 1, 0, 2), "Model#3": (0, 0, 0, 2)}


def test_applications_that_are_deployed_together_are_refused_together():
    world = World()
    world.deploy(app("v1", prefix="/"))
    pair = app("x", name="x", prefix="/"), app("y", name="y")
    world.tell(m.Deploy((*pair, app("z", name="z")), deleting=["app"]))
    assert len({world.ended[name] for name in "xyz"} - {None}) == 1
    assert (world.starting, world.stopping) == ([], [])
    world.tell(m.Deploy([structs.replace(each, version=each.name * 2) for each in pair], ["app"]))
    world.settle()
    assert (list(world.reconciler.apps), world.ended["xx"], world.ended["yy"]) == (
        ["x", "y"],
        None,
        None,
    )


def test_each_machine_gets_one_ingress_which_stays_where_it_is():
    nodes = [
        node(1, "home", address="a", drain_deadline=9),
        node(1, "beside home", address="a"),
        node(1, "has one", address="b"),
        node(1, "joined later", address="b"),
        node(1, "new", address="c"),
        node(1, "draining", address="d", drain_deadline=9),
        node(1, "dead", address="e", alive=False),
    ]
    assert ingress_nodes(nodes, "home", {"has one", "draining"}) == {"home", "has one", "new"}


def random_deployment(random, name, calls=()):
    cpus, limit = random.randint(0, 2 - len(calls)), random.choice([None, None, 2])
    return deployment(
        name,
        random.randint(1, 2),
        cpus,
        calls,
        code_version=f"{random.randint(0, 1)} {cpus}",
        user_config=random.choice([None, b"a", b"b"]),
        max_replicas_per_node=limit,
        max_surge_percent=random.choice([None, None, 0, 50]),
        rolling_update_percentage=random.choice([None, 1.0]),
        max_constructor_retry_count=random.choice([None, 2]),
        **random.choice([{}, SCALING]),
    )


@settings(max_examples=HISTORIES, deadline=None, derandomize=True, database=None)
@given(st.randoms(use_true_random=True))
def test_any_history_stays_within_its_limits_ends_every_deploy_and_reaches_the_target(random):
    world, asked = World(cpus=4), []
    for step in range(70):
        name, roll = random.choice("ab"), random.random()
        error = "boom" if random.random() < 0.1 else None
        if roll < 0.1:
            child, top = (
                random_deployment(random, "Child"),
                random_deployment(random, "Top", ["Child"]),
            )
            asked.append(app(f"v{step}", child, top, name=name))
            world.tell(deploying(asked[-1]))
        elif roll < 0.12:
            world.tell(m.Delete(name))
        elif roll < 0.2:
            for view in views(world.reconciler.apps[name]) if name in world.reconciler.apps else ():
                if view.spec.autoscaling_config:
                    world.tell(m.Scale(name, view.spec.name, random.randint(0, 4)))
        elif roll < 0.23 and world.alive:
            world.tell(m.Failed(random.choice(list(world.alive)), "killed", random.random() < 0.5))
        elif roll < 0.27:
            world.restart_controller()
            world.tell(*map(deploying, asked[-1:]))
        elif roll < 0.33 and world.reconciler.wake_at() is not None:
            world.wake()
        elif roll < 0.4 and (pending := sorted(set(world.starting) - set(world.where))):
            world.place(random.choice(pending))
        elif roll < 0.65 and world.starting:
            world.finish_start(random.randrange(len(world.starting)), error)
        elif roll < 0.85 and world.updating:
            world.finish_update(random.randrange(len(world.updating)), error)
        elif world.stopping:
            world.finish_stop(random.randrange(len(world.stopping)))
        assert sum(map(cpus_of, world.alive.values())) <= 4
    world.settle()
    assert sorted(world.ended) == sorted(each.version for each in asked)
    serving = set()
    for name, each in world.reconciler.apps.items():
        assert (each.deleting, each.deploying) == (False, False)
        for view in views(each):
            shown = overview(each).deployments[view.spec.name]
            assert len(view.ready) == view.target or " needs " in shown.message
            assert len(view.ready) <= min(view.target, view.spec.max_replicas_per_node or 99)
            told = [world.told[replica_id] for replica_id in view.ready]
            assert [(t.spec, t.world_size) for t in told] == [(view.spec, view.target)] * len(told)
            assert len({t.rank.rank for t in told}) == len(told)
            assert world.serving(view.spec.name, app=name) == [view.app.version] * len(told)
            serving.update(view.ready)
    assert set(world.alive) == serving
