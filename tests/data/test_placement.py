"""Datasets on several nodes."""

import os

import pytest
from msgspec import structs

import sunglint
from sunglint import data
from sunglint.core import session as core_session
from sunglint.core.shared_storage import require_shared_folder
from sunglint.util.scheduling_strategies import NodeAffinitySchedulingStrategy


def in_zone(dataset, zone):
    dataset.context.execution_options.label_selector = {"zone": zone}
    return dataset


def test_a_datasets_selector_places_its_tasks_pools_and_splits(cluster, tmp_path):
    def note_node(batch):
        (tmp_path / sunglint.get_runtime_context().get_node_id()).touch()
        return batch

    class Note:
        def __call__(self, batch):
            return note_node(batch)

    dataset = in_zone(data.range(40, override_num_blocks=8), "b")
    dataset = dataset.map_batches(note_node).map_batches(Note, concurrency=2)
    assert sum(1 for shard in dataset.streaming_split(2) for _ in shard.iter_rows()) == 40
    assert os.listdir(tmp_path) == [cluster.zones["b"]]
    with pytest.raises(ValueError, match=r"asks for zone='a'.*bound to zone='b'"):
        dataset.map_batches(note_node, label_selector={"zone": "a"}).count()


def test_a_folder_that_a_node_cannot_see_is_refused_before_anything_is_written(
    cluster, tmp_path, monkeypatch
):
    engine = core_session.engine()
    separate_disks = structs.replace(engine.capabilities, shared_disk=False)
    monkeypatch.setattr(type(engine), "capabilities", property(lambda _: separate_disks), False)
    if not os.path.isdir("/proc/self/cwd"):
        pytest.skip("needs a path that differs between processes")
    require_shared_folder(tmp_path, "The folder")
    assert os.listdir(tmp_path) == []

    # An open descriptor of this process is a folder that no other process has.
    descriptor = os.open(tmp_path, os.O_RDONLY)
    try:
        with pytest.raises(ValueError, match=r"output folder is .* on this machine but not on"):
            data.range(4).write_parquet(f"/proc/self/fd/{descriptor}/out")
    finally:
        os.close(descriptor)
    assert os.listdir(tmp_path) == []


def test_datasets_that_are_combined_keep_their_own_selectors(cluster):
    def where(batch):
        return {"node": [sunglint.get_runtime_context().get_node_id()]}

    a, b = (in_zone(data.range(1), zone).map_batches(where) for zone in "ab")
    assert a.zip(b).take_all() == [{"node": cluster.zones["a"], "node_1": cluster.zones["b"]}]


def test_a_datasets_scheduling_strategy_places_the_operators_that_name_none(cluster):
    def where(batch):
        return {"node": [sunglint.get_runtime_context().get_node_id()]}

    a, b = (NodeAffinitySchedulingStrategy(cluster.zones[zone], soft=False) for zone in "ab")
    dataset = data.range(4, override_num_blocks=4)
    dataset.context.scheduling_strategy = b
    assert dataset.map_batches(where).take_all() == [{"node": b.node_id}] * 4
    assert dataset.map_batches(where, scheduling_strategy=a).take_all() == [{"node": a.node_id}] * 4
