"""Nothing that a dataset causes runs outside its selector, as the history shows."""

import inspect
import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import pytest

import sunglint
from sunglint import data
from sunglint.data import preprocessors
from sunglint.data._execution import placement
from sunglint.data.expressions import col
from sunglint.data.grouped_data import GroupedData
from sunglint.util import placement_group, placement_group_table, remove_placement_group, state
from sunglint.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from . import placement_recipes as recipes

A, B = {"zone": "a"}, {"zone": "b"}
SESSIONS_OWN_ACTOR = "SharingCoordinator"
"""It serves all subclusters, and handles no rows."""
CONTRADICTION = r"asks for zone='a', but .* is bound to zone='b'"


class History:
    """The tasks and actors' constructors that have been submitted since it was last asked."""

    def __init__(self):
        self._seen = set()
        self._job = [("job_id", "=", sunglint.get_runtime_context().get_job_id())]
        self._earlier_actors = {actor.actor_id for actor in self._actors()}
        self.news()

    def _actors(self):
        return state.list_actors(filters=self._job, limit=10_000)

    def news(self):
        tasks = state.list_tasks(filters=self._job, detail=True, limit=10_000)
        assert tasks.next_offset is None
        fresh = [task for task in tasks if task.task_id not in self._seen]
        self._seen |= {task.task_id for task in fresh}
        return fresh

    def places(self):
        """Each node that ran something, and each selector that let the engine choose a node."""
        tasks = self.news()
        nodes = {(task.node_id, task.name) for task in tasks if task.node_id}
        selectors = {
            (task.label_selector.get("zone"), task.name)
            for task in tasks
            if task.type != "ACTOR_TASK"
        }
        actors = {
            (actor.node_id, actor.class_name)
            for actor in self._actors()
            if actor.node_id and actor.actor_id not in self._earlier_actors
            if actor.class_name != SESSIONS_OWN_ACTOR
        }
        return nodes | selectors | actors


def assert_all_in_b(history, cluster):
    places = history.places()
    assert {place for place in places if place[0] not in (cluster.zones["b"], "b")} == set()
    return {name for place, name in places if place == cluster.zones["b"]}


def bound(dataset, selector):
    dataset.context.execution_options.label_selector = selector
    return dataset


def public(cls):
    return {name for name in dir(cls) if not name.startswith("_")}


def consume(result):
    if isinstance(result, data.Dataset | data.DataIterator):
        list(result.iter_rows())
    elif isinstance(result, Iterable) and not isinstance(result, str):
        for each in result:
            if isinstance(each, data.Dataset | data.DataIterator):
                consume(each)


def zone_reporter():
    return lambda *_: {"zone": [sunglint.get_runtime_context().get_node_labels().get("zone")]}


def zones(dataset):
    return [row["zone"] for row in dataset.take_all()]


def test_every_public_call_has_a_recipe():
    functions = {name for name in data.__all__ if inspect.isfunction(getattr(data, name))}
    assert set(recipes.READERS) == functions
    assert set(recipes.DATASET) == public(data.Dataset) | public(data.MaterializedDataset)
    assert set(recipes.GROUPED_DATA) == public(GroupedData)
    assert set(recipes.DATA_ITERATOR) == public(data.DataIterator)
    assert set(recipes.PREPROCESSORS) == set(preprocessors.__all__)


@pytest.mark.timeout(400)  # Over a hundred executions, which are slow on a busy Ray.
def test_no_public_call_runs_anything_outside_the_subcluster(cluster, tmp_path):
    kit, history = recipes.Kit(tmp_path, B), History()
    built = [recipe(kit) for recipe in recipes.READERS.values()]
    assert history.news() == []

    for dataset in built:
        assert kit.bound(dataset).schema().names
        assert dataset.count() == len(dataset.map_batches(lambda batch: batch).take_all()) > 0
    tables = (recipes.DATASET, recipes.GROUPED_DATA, recipes.DATA_ITERATOR, recipes.PREPROCESSORS)
    for table in tables:
        for recipe in table.values():
            consume(recipe(kit))
    ran = assert_all_in_b(history, cluster)
    assert ran >= {"ListFiles", "InspectFiles", "Zip", "ToPandas", "PoolWorker"}


def test_what_a_function_submits_stays_in_the_subcluster(cluster):
    report = zone_reporter()

    def submit_everything(batch):
        task = sunglint.remote(num_cpus=0)(report)
        parent = sunglint.remote(num_cpus=0)(lambda: sunglint.get(task.remote()))

        @sunglint.remote
        class Actor:
            def ask(self):
                return sunglint.get(task.remote())

        actor = Actor.remote()
        with ThreadPoolExecutor(1) as threads:
            from_thread = threads.submit(task.remote).result()
        prefers_a = NodeAffinitySchedulingStrategy(batch["a"][0], soft=True)
        anywhere = [{"label_selector": {}}]
        refs = [
            from_thread,
            parent.remote(),
            actor.ask.remote(),
            task.options(scheduling_strategy=prefers_a).remote(),
            task.options(label_selector={"disk": "ssd"}, fallback_strategy=anywhere).remote(),
        ]
        found = [answer["zone"][0] for answer in sunglint.get(refs)]
        found += zones(bound(data.range(1), None).map_batches(report))
        group = placement_group([{"CPU": 0.5}])
        sunglint.get(group.ready())
        (node,) = placement_group_table(group)["bundles_to_node_id"].values()
        remove_placement_group(group)
        return {"zone": [*found, node]}

    history = History()
    dataset = bound(data.from_items([{"a": cluster.zones["a"]}]), B)
    assert zones(dataset.map_batches(submit_everything)) == [*"bbbbbb", cluster.zones["b"]]
    assert_all_in_b(history, cluster)

    def in_own_group():
        groups.append(placement_group([{"CPU": 1}]))
        return {"scheduling_strategy": PlacementGroupSchedulingStrategy(groups[-1])}

    groups = []
    assert zones(dataset.map_batches(report, ray_remote_args_fn=in_own_group)) == ["b"]
    for group in groups:
        remove_placement_group(group)

    # The same workers may run ordinary tasks next, whose selector is not inherited.
    elsewhere = sunglint.remote(label_selector=A)(report)
    ordinary = sunglint.remote(label_selector=B)(lambda: sunglint.get(elsewhere.remote()))
    assert sunglint.get([ordinary.remote() for _ in range(4)]) == [{"zone": ["a"]}] * 4


def test_a_function_that_asks_to_leave_is_refused_but_may_call_an_actor_outside(cluster):
    report = zone_reporter()
    outsider = sunglint.remote(type("Outsider", (), {"report": report}))
    actor = outsider.options(label_selector=A).remote()
    group = placement_group([{"CPU": 1}], bundle_label_selector=[A])
    sunglint.get(group.ready())
    on_a = NodeAffinitySchedulingStrategy(cluster.zones["a"], soft=False)
    in_group = PlacementGroupSchedulingStrategy(group)

    def try_to_leave(batch):
        task, errors = sunglint.remote(report), []
        for attempt in (
            task.options(label_selector=A).remote,
            task.options(fallback_strategy=[{"label_selector": A}]).remote,
            task.options(scheduling_strategy=on_a).remote,
            task.options(scheduling_strategy=in_group).remote,
            outsider.options(label_selector=A).remote,
            lambda: placement_group([{"CPU": 1}], bundle_label_selector=[A]),
            lambda: bound(data.range(1), A).take_all(),
        ):
            try:
                errors.append(f"Allowed: {attempt()}")
            except ValueError as error:
                errors.append("zone='a'" in str(error) and "zone='b'" in str(error) and "Refused")
        return {"zone": [*map(str, errors), *sunglint.get(actor.report.remote())["zone"]]}

    try:
        assert zones(bound(data.range(1), B).map_batches(try_to_leave)) == ["Refused"] * 7 + ["a"]
    finally:
        remove_placement_group(group)
        sunglint.kill(actor)


def test_what_a_source_or_sink_submits_stays_in_the_subcluster_even_from_the_driver(cluster):
    task, found = sunglint.remote(num_cpus=0)(zone_reporter()), []

    def ask():
        return sunglint.get(task.remote())

    class Source(data.Datasource):
        def get_read_tasks(self, parallelism):
            planned = ask()
            return [data.ReadTask(lambda: [planned, ask()], None)]

    class Sink(data.Datasink):
        def on_write_start(self):
            found.extend(ask()["zone"])

        def write(self, blocks, ctx):
            return [zone for block in blocks for zone in block["zone"].to_pylist()] + ask()["zone"]

        def on_write_complete(self, result):
            found.extend([*result.write_returns[0], *ask()["zone"]])

    history = History()
    bound(data.read_datasource(Source()), B).repartition(1).write_datasink(Sink())
    assert found == ["b"] * 5
    assert_all_in_b(history, cluster)
    assert sunglint.get(task.options(label_selector=A).remote()) == {"zone": ["a"]}


def test_a_contradiction_is_an_error_before_anything_runs(cluster, tmp_path):
    kit, history = recipes.Kit(tmp_path, B), History()
    leaves = kit.files.union(kit.files.map(lambda row: row, label_selector=A))
    falls_out = kit.files.map(lambda row: row, fallback_strategy=[{"label_selector": A}])
    for use in (
        *(leaves.count, leaves.schema, leaves.input_files, leaves.materialize),
        lambda: leaves.sort("id").take(),
        lambda: leaves.streaming_split(2),
        lambda: kit.files.write_csv(tmp_path / "out", ray_remote_args={"label_selector": A}),
        kit.bound(data.read_parquet(kit.path("in.parquet"), label_selector=A)).count,
    ):
        with pytest.raises(ValueError, match=CONTRADICTION):
            use()
    with pytest.raises(ValueError, match=f"A fallback of Map.* {CONTRADICTION}"):
        falls_out.take()
    on_a = NodeAffinitySchedulingStrategy(cluster.zones["a"], soft=False)
    with pytest.raises(ValueError, match=r"pinned to .* has zone='a', .* bound to zone='b'"):
        kit.files.map(lambda row: row, scheduling_strategy=on_a).take()
    assert history.news() == []
    assert not (tmp_path / "out").exists()


def test_a_dataset_copies_the_global_selector_once_and_its_own_covers_all_its_work(
    cluster, monkeypatch
):
    options = data.DataContext.get_current().execution_options
    monkeypatch.setattr(options, "label_selector", B)
    first = data.range(1)
    options.label_selector = A
    derived = first.map_batches(zone_reporter())
    stored = derived.materialize()
    assert zones(derived) == zones(stored.map_batches(zone_reporter())) == ["b"]
    assert zones(bound(derived, A)) == zones(bound(stored, A).map_batches(zone_reporter())) == ["a"]
    assert first.context.execution_options.label_selector == B


def test_an_operand_keeps_its_selector_and_one_with_none_takes_its_receivers(cluster):
    def placed(selector):
        return bound(data.range(1), selector).map_batches(zone_reporter())

    unbound = placed(None)
    unbound.context.max_errored_blocks = 1
    combined = bound(placed(A).union(placed(A), unbound), B)
    assert zones(combined) == ["b", "a", "b"]
    assert [row["zone"] for row in combined.streaming_split(1)[0].iter_rows()] == ["b", "a", "b"]


def test_stats_name_each_operators_nodes_and_their_labels(cluster):
    def side(selector):
        return bound(data.range(4, override_num_blocks=1), selector).with_column("n", col("id"))

    joined = side(B).join(side(A), "inner", 1, right_suffix="_a").select_columns("id")
    assert joined.materialize().count() == 4
    places = [
        [line.split(":")[0].strip() for line in operator.splitlines() if "On node" in line]
        for operator in joined.stats().split("\n\n")[1:]
    ]
    a, b = ([f"On node {cluster.zones[zone][:16]} (zone={zone})"] for zone in "ab")
    # The optimiser drops the unused column within the operand's own task.
    assert sorted(filter(None, places)) == sorted([a, b, b])


def test_operators_with_different_selectors_are_not_fused(cluster):
    report = zone_reporter()
    dataset = bound(data.range(1), {"zone": "in(a,b)"}).map_batches(report, label_selector=A)
    dataset = dataset.map(lambda row: {"zone": row["zone"] + report()["zone"][0]}, label_selector=B)
    assert zones(dataset) == ["ab"]


def test_a_selector_that_no_node_can_ever_match_lists_the_labels(start):
    start(labels={"zone": "a", "disk": "ssd"})
    labels = "and there is none. The nodes' labels are: disk='ssd'; zone='a'."
    with pytest.raises(ValueError, match=f"The dataset needs .* {{'zone': 'b'}}, {labels}"):
        bound(data.range(1), B).count()
    with pytest.raises(ValueError, match=f"Map.* needs .* {{'zone': 'b'}}, {labels}"):
        data.range(1).map(lambda row: row, label_selector=B).take()
    falls_back = {"label_selector": B, "fallback_strategy": [{"label_selector": A}]}
    assert zones(data.range(1).map_batches(zone_reporter(), **falls_back)) == ["a"]


@pytest.mark.parametrize("engine", ["embedded"], indirect=True, scope="session")
def test_each_wait_for_a_missing_node_begins_and_ends_with_the_labels(cluster, caplog, monkeypatch):
    monkeypatch.setattr(placement, "_REPEAT_AFTER_S", 0.1)
    dataset = data.range(1).map(lambda row: row, label_selector={"zone": "typo"})
    dataset.context.execution_no_progress_timeout_s = 0.1
    for _ in range(2):
        caplog.clear()
        with pytest.raises(TimeoutError, match=r"'typo'}, and there is none.* zone='a', 'b'"):
            dataset.take_all()
        assert "labels are: zone='a', 'b'. It waits" in caplog.text


def test_a_selector_that_no_node_matches_yet_warns_and_waits(cluster, caplog, eventually):
    dataset = bound(data.range(1), {"zone": "late"}).map_batches(zone_reporter())
    dataset.context.execution_no_progress_timeout_s = 120
    with caplog.at_level(logging.WARNING, "sunglint.data"), ThreadPoolExecutor(1) as threads:
        found = threads.submit(zones, dataset)
        eventually(lambda: "labels are: zone='a', 'b'. It waits" in caplog.text)
        cluster.add_node(labels={"zone": "late"})
        assert found.result() == ["late"]
