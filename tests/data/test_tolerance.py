"""What becomes of a task whose function raises."""

import gc
import os

import pytest

import sunglint
from sunglint import data
from sunglint.data._execution.tolerance import tries_again
from sunglint.data._plan.compute import Request
from sunglint.exceptions import RayTaskError
from sunglint.util import state

embedded_only = pytest.mark.parametrize("engine", ["embedded"], indirect=True)


def fails_on_odd(batch):
    if batch["id"][0] % 2:
        raise KeyError("odd")
    return batch


def four_blocks(fn, **settings):
    dataset = data.range(4, override_num_blocks=4).map_batches(lambda batch: fn(batch))
    for name, value in settings.items():
        setattr(dataset.context, name, value)
    return dataset


@pytest.mark.parametrize(
    ("settings", "retry_on", "on_actors", "retries"),
    [
        ({}, False, True, 0),
        ({}, True, False, 3),
        ({}, (OSError,), False, 3),
        ({}, (KeyError,), False, 0),
        ({"actor_task_retry_on_errors": [OSError]}, False, True, 3),
        ({"actor_task_retry_on_errors": True}, False, False, 0),
        ({"retried_map_errors": True}, False, False, 0),
        ({"retried_map_errors": True, "max_map_retries": 5}, False, False, 5),
        ({"retried_map_errors": ["(429"], "max_map_retries": 2}, False, False, 2),
        ({"retried_map_errors": [r"4\d\d"], "max_map_retries": 2}, False, False, 2),
        ({"retried_map_errors": ["(503"], "max_map_retries": 2}, False, False, 0),
    ],
)
def test_an_error_is_retried_as_often_as_the_settings_say(settings, retry_on, on_actors, retries):
    asked = Request(retry_on=retry_on), data.DataContext(**settings), on_actors
    error = TimeoutError("busy (429)")
    assert [n for n in range(1, 9) if tries_again(error, n, *asked)] == list(range(1, retries + 1))


def test_a_retried_error_loses_and_repeats_no_row(shared_session, tmp_path):
    def flaky(batch):
        if not (mark := tmp_path / str(batch["id"][0])).exists():
            mark.touch()
            raise OSError("busy")
        return batch

    dataset = four_blocks(flaky, retried_map_errors=["busy"], max_map_retries=1)
    assert dataset.take_all() == [{"id": n} for n in range(4)]
    assert dataset._last_run[0]().operators[-1].retries == 4


@embedded_only
def test_only_so_many_inputs_may_be_dropped(shared_session, caplog):
    assert four_blocks(fails_on_odd, max_errored_blocks=2).take_all() == [{"id": 0}, {"id": 2}]
    assert caplog.text.count("max_errored_blocks drops the rest of that input. KeyError") == 2
    with pytest.raises(KeyError):
        four_blocks(fails_on_odd, max_errored_blocks=1).take_all()


@embedded_only
def test_a_failure_to_write_is_never_pardoned(shared_session, tmp_path):
    four_blocks(fails_on_odd, max_errored_blocks=-1).write_parquet(tmp_path / "some")
    assert data.read_parquet(tmp_path / "some").take_all() == [{"id": 0}, {"id": 2}]
    unwritable = four_blocks(lambda batch: {"empty": [{}]}, max_errored_blocks=-1)
    with pytest.raises(RayTaskError):
        unwritable.write_parquet(tmp_path / "none")
    assert os.listdir(tmp_path) == ["some"]


@embedded_only
def test_the_original_error_can_be_had(shared_session):
    with pytest.raises(KeyError) as caught:
        four_blocks(fails_on_odd, raise_original_map_exception=True).take_all()
    assert type(caught.value) is KeyError
    assert "fails_on_odd" in str(caught.value.__cause__)


@embedded_only
@pytest.mark.parametrize(
    ("wrong", "cause"),
    [(lambda batch: 1 / 0, "ZeroDivisionError"), (lambda batch: [1], "list")],
    ids=["raises", "wrong shape"],
)
def test_one_error_names_the_operator_the_file_and_the_cause(
    shared_session, tmp_path, wrong, cause
):
    def check(batch):
        return wrong(batch) if 2 in batch["id"] else batch

    for number in range(4):
        (tmp_path / f"{number}.csv").write_text(f"id\n{number}\n")
    with pytest.raises(RayTaskError) as caught:
        data.read_csv(tmp_path).map_batches(check).take_all()
    for part in ("MapBatches(check)", "2.csv", cause):
        assert part in str(caught.value)
    assert "1.csv" not in str(caught.value)


@embedded_only
def test_blocks_that_differ_in_their_columns_can_be_reported(shared_session, caplog):
    four_blocks(lambda batch: {f"c{batch['id'][0] // 3}": [1]}, enforce_schemas=True).take_all()
    assert "{c1: int64}" in caplog.text


def test_the_errors_of_other_tasks_are_not_reported_as_well(start, capfd, eventually, tmp_path):
    def fail_later(batch):
        if batch["id"][0]:
            eventually((tmp_path / "reading").exists)
            raise KeyError("one of several")
        return batch

    start(num_cpus=4)
    dataset = data.range(4, override_num_blocks=4).materialize().map_batches(fail_later)
    rows = iter(dataset.iter_batches(batch_size=1, prefetch_batches=0))
    next(rows)
    (tmp_path / "reading").touch()
    eventually(lambda: len(state.list_tasks(filters=[("state", "=", "FAILED")])) > 1)
    with pytest.raises(KeyError):
        list(rows)
    del rows
    gc.collect()
    sunglint.shutdown()
    assert "Unhandled error" not in capfd.readouterr().err
