"""How a pool of actors grows, shrinks and shares out its work."""

import os
import sys
import threading

import pytest

import sunglint
from sunglint import data
from sunglint.core.preloading import slow_modules
from sunglint.data._execution import pool
from sunglint.exceptions import ActorUnschedulableError

pytestmark = [
    pytest.mark.usefixtures("shared_session"),
    pytest.mark.parametrize("engine", ["embedded"], indirect=True),
]


class Same:
    def __call__(self, batch):
        return batch


def blocks(count, rows=1):
    return data.range(count * rows, override_num_blocks=count)


def actors_of(dataset):
    return dataset._last_run[0]().operators[-1].actors


def test_idle_actors_are_given_up_down_to_the_minimum(tmp_path, monkeypatch, eventually):
    monkeypatch.setattr(pool, "IDLE_S", 0)
    monkeypatch.setattr(pool, "_IDLE_PER_START", 0)

    def gate(batch):
        eventually((tmp_path / "open").exists)
        return batch

    strategy = data.ActorPoolStrategy(min_size=1, max_size=3, initial_size=3)
    dataset = blocks(4).map_batches(gate).map_batches(Same, compute=strategy)

    def open_once_shrunk():
        eventually(lambda: dataset._last_run and dataset._last_run[0]().operators)
        eventually(lambda: actors_of(dataset) == 1)
        (tmp_path / "open").touch()

    threading.Thread(target=open_once_shrunk).start()
    assert len(dataset.take_all()) == 4
    assert dataset._last_run[0]().operators[-1].peak_actors == 3


def test_actors_with_nothing_left_to_do_end_while_the_last_one_works(eventually):
    class Last:
        def __call__(self, batch):
            eventually(lambda: sunglint.available_resources().get("widget") == 1)
            return batch

    dataset = blocks(1).materialize().map_batches(Last, concurrency=2, resources={"widget": 1})
    assert len(dataset.take_all()) == 1


def test_one_block_is_shared_among_the_actors_in_whole_batches(tmp_path, eventually):
    class Meet:
        def __call__(self, batch):
            (tmp_path / str(os.getpid())).touch()
            eventually(lambda: len(os.listdir(tmp_path)) == 2)
            return {"first": batch["id"][:1], "rows": [len(batch["id"])]}

    dataset = blocks(1, rows=205).map_batches(Meet, batch_size=10, concurrency=2)
    assert dataset.take_all() == [{"first": n, "rows": min(10, 205 - n)} for n in range(0, 205, 10)]


@pytest.mark.parametrize("together", [False, True])
def test_threads_are_in_the_class_together_only_if_that_is_asked_for(together):
    class Meet:
        def __init__(self):
            self.barrier = threading.Barrier(2, timeout=30 if together else 0.1)

        def __call__(self, batch):
            try:
                return {"met": [self.barrier.wait() >= 0]}
            except threading.BrokenBarrierError:
                return {"met": [False]}

    strategy = data.ActorPoolStrategy(
        size=1, max_concurrent_calls_per_actor=2, enable_true_multi_threading=together
    )
    dataset = blocks(2).materialize().map_batches(Meet, compute=strategy)
    assert dataset.take_all() == [{"met": together}] * 2


def test_a_pool_that_starts_too_slowly_can_be_made_an_error():
    class Never(Same):
        def __init__(self):
            threading.Event().wait()

    dataset = blocks(1).map_batches(Never)
    dataset.context.wait_for_min_actors_s = 0.01
    with pytest.raises(TimeoutError, match=r"Only 0 of the 1 actors of MapBatches\(Never\)"):
        dataset.take_all()


def test_a_pool_is_released_before_the_second_half_of_an_exchange(eventually):
    def when_released(batch):
        eventually(lambda: sunglint.available_resources().get("widget") == 2)
        return batch

    dataset = blocks(4).map_batches(Same, concurrency=2, resources={"widget": 1})
    dataset = dataset.sort("id", descending=True).map_batches(when_released)
    assert [row["id"] for row in dataset.take_all()] == [3, 2, 1, 0]
    names = [operator.name for operator in dataset._last_run[0]().operators]
    assert names[:2] == ["ReadRange", "MapBatches(Same)"]
    assert names[-1].endswith("MapBatches(when_released)")


def test_options_can_be_chosen_for_each_actor():
    class Tell:
        def __call__(self, batch):
            return {"held": [sunglint.get_runtime_context().get_assigned_resources()["widget"]]}

    dataset = blocks(1).map_batches(Tell, ray_remote_args_fn=lambda: {"resources": {"widget": 2}})
    assert dataset.take_all() == [{"held": 2}]


def test_only_slow_modules_that_the_class_uses_and_the_driver_has_are_preloaded(monkeypatch):
    for name in ("torch", "timm"):
        monkeypatch.setitem(sys.modules, name, sys.modules.get(name, pytest))
    monkeypatch.delitem(sys.modules, "transformers", raising=False)

    class Model:
        weights = sunglint.put(1)

        def __init__(self):
            import timm.models  # noqa: F401
            import transformers  # noqa: F401

    assert slow_modules([Model]) == ("timm",)


@pytest.mark.parametrize(
    ("caps", "most"),
    [({}, 6), ({"max_input_bytes_per_actor": 16}, 2), ({"max_num_outputs_per_actor": 3}, 3)],
    ids=str,
)
def test_an_actor_is_given_as_many_calls_as_its_caps_allow(monkeypatch, caps, most):
    in_flight, start = [], pool.ActorPool.start

    def counted(self, *arguments):
        in_flight.append(len(self._owners) + 1)
        return start(self, *arguments)

    monkeypatch.setattr(pool.ActorPool, "start", counted)
    strategy = data.ActorPoolStrategy(size=1, max_tasks_in_flight_per_actor=6, **caps)
    dataset = blocks(12).materialize().map_batches(Same, compute=strategy)
    dataset.context.target_max_block_size = 1000
    assert len(dataset.take_all()) == 12
    assert max(in_flight) == most


def test_a_pool_that_fits_on_no_node_is_named():
    with pytest.raises(ActorUnschedulableError, match=r"MapBatches\(Same\) needs 99 CPUs"):
        blocks(1).map_batches(Same, num_cpus=99).take_all()


def test_excluded_resources_are_left_to_others(caplog):
    dataset = blocks(4).map_batches(Same, concurrency=4)
    dataset.context.execution_options.exclude_resources = data.ExecutionResources(cpu=3)
    assert len(dataset.take_all()) == 4
    assert dataset._last_run[0]().operators[-1].peak_actors == 1
    assert "There is room for 1" in caplog.text
