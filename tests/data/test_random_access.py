"""Looking rows up by key."""

import math

import pytest

import sunglint
from sunglint import data


def test_rows_are_found_by_key_from_any_process_and_after_a_workers_death(shared_session):
    keys = [4.0, None, 1.0, math.nan, 3.0, 3.0, None, 3.0, 9.0, None]
    rows = [{"key": key, "n": n} for n, key in enumerate(keys)]
    index = data.from_items(rows, override_num_blocks=3).to_random_access_dataset("key", 4)

    wanted = [9, 0, 3, None, 2, 1, math.nan, 10, 4, 9]
    expected = [rows[8], None, rows[4], None, None, rows[2], None, None, rows[0], rows[8]]
    assert index.multiget(wanted) == expected
    assert sunglint.get([index.get_async(key) for key in wanted]) == expected
    assert sunglint.get(sunglint.remote(lambda: index.multiget(wanted)).remote()) == expected
    assert "- Num workers: 4\n" in index.stats()
    with pytest.raises(TypeError, match="'x' cannot be compared with the keys in 'key'"):
        index.get_async("x")

    sunglint.kill(index._workers[0], no_restart=False)
    assert index.multiget(wanted) == expected


def test_an_empty_dataset_finds_nothing_and_bad_arguments_are_named(session):
    assert data.range(0).to_random_access_dataset("id").multiget([0]) == [None]
    with pytest.raises(ValueError, match="num_workers"):
        data.range(1).to_random_access_dataset("id", 0)
    with pytest.raises(TypeError, match="key must be the name of one column"):
        data.range(1).to_random_access_dataset(["id"])
    with pytest.raises(ValueError, match="'di'"):
        data.range(1).to_random_access_dataset("di")
