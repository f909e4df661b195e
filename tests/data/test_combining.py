"""`union`, `zip` and `mix`."""

import functools
import itertools
import os

import pytest

from sunglint import data

pytestmark = pytest.mark.usefixtures("shared_session")
embedded_only = pytest.mark.parametrize("engine", ["embedded"], indirect=True)


def numbers(start, stop, blocks=2):
    dataset = data.range(stop - start, override_num_blocks=blocks)
    return dataset.map_batches(lambda batch: {"id": batch["id"] + start})


def ids(dataset):
    return [row["id"] for row in dataset.iter_rows()]


def test_the_three_can_be_nested():
    both = numbers(0, 4).union(numbers(4, 6, blocks=1).materialize())
    mixed = numbers(10, 14, blocks=4).mix(numbers(20, 22), weights=[2, 1])
    assert [(row["id"], row["id_1"]) for row in both.zip(mixed).take_all()] == list(
        enumerate([10, 20, 11, 12, 21, 13])
    )


@embedded_only
def test_a_union_that_is_asked_to_preserve_order_takes_blocks_in_turn_as_ray_does():
    first = data.range(4, override_num_blocks=2)
    first.context.execution_options.preserve_order = True
    assert ids(first.union(numbers(10, 16, blocks=3))) == [0, 1, 10, 11, 2, 3, 12, 13, 14, 15]


@embedded_only
def test_a_union_of_very_many_starts_only_those_that_are_reached(tmp_path):
    def note(batch, number):
        (tmp_path / str(number)).touch()
        return batch

    parts = [data.range(1).map_batches(note, fn_args=[number]) for number in range(1100)]
    rows = functools.reduce(data.Dataset.union, parts).iter_rows()
    assert len(list(itertools.islice(rows, 3))) == 3
    assert 3 <= len(os.listdir(tmp_path)) < 20


@embedded_only
@pytest.mark.parametrize("blocks", [(1, 7, 3), (5, 5, 5), (9, 2, 1)], ids=str)
def test_zip_aligns_rows_whatever_the_blocks(blocks):
    first, second, third = (numbers(100 * n, 100 * n + 20, each) for n, each in enumerate(blocks))
    first.context.execution_options.resource_limits.object_store_memory = 1
    assert first.zip(second, third).take_all() == [
        {"id": n, "id_1": 100 + n, "id_2": 200 + n} for n in range(20)
    ]


@embedded_only
def test_zip_says_which_dataset_is_shorter():
    with pytest.raises(ValueError, match="Dataset 2 has 5, and dataset 1 has more"):
        data.range(6).zip(data.range(5)).take_all()


@embedded_only
def test_the_columns_survive_when_there_are_no_rows():
    nothing = data.range(0)
    assert nothing.zip(nothing).materialize().schema().names == ["id", "id_1"]
    assert nothing.union(nothing).materialize().schema().names == ["id"]
    assert nothing.mix(nothing).materialize().schema().names == ["id"]


@embedded_only
def test_mix_can_stop_with_its_shortest_dataset():
    shortest = data.MixStoppingCondition.STOP_ON_SHORTEST
    mixed = numbers(0, 90, blocks=90).mix(numbers(100, 102), stopping_condition=shortest)
    assert ids(mixed) == [0, 100, 1, 101, 2]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda ds: ds.union([ds]), TypeError, "union takes Datasets, and was given a list"),
        (lambda ds: ds.mix(ds, weights=[1]), ValueError, "2 datasets and 1 weights"),
        (lambda ds: ds.mix(ds, weights=[1, 0]), ValueError, "above 0"),
        (lambda ds: ds.mix(ds, stopping_condition="soon"), ValueError, "MixStoppingCondition"),
    ],
)
@embedded_only
def test_bad_arguments_are_refused_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call(data.range(1))
