"""`on_error=`: rows on which a function fails are kept, once each, and counted."""

import os
import signal

import pytest

from sunglint import data

pytestmark = pytest.mark.usefixtures("shared_session")

TEXTS = ["1", "x", "3", "4", "x", "x", "7", "y"]


def texts():
    return data.from_items([{"text": text} for text in TEXTS], override_num_blocks=3)


def messages(bad):
    return sorted((row["text"], row["_error"]["type"]) for row in bad.to_dataset().take_all())


def halfway(row):
    yield {"text": row["text"]}
    int(row["text"])


CALLS = {
    "map": lambda ds, bad: ds.map(lambda row: {"text": str(int(row["text"]))}, on_error=bad),
    "flat_map": lambda ds, bad: ds.flat_map(halfway, on_error=bad),
    "filter": lambda ds, bad: ds.filter(lambda row: int(row["text"]), on_error=bad),
    "map_batches": lambda ds, bad: ds.map_batches(
        lambda batch: {"text": [str(int(text)) for text in batch["text"]]}, on_error=bad
    ),
}


@pytest.mark.parametrize("call", CALLS)
def test_bad_rows_are_kept_with_their_errors_once_however_often_the_dataset_runs(call, caplog):
    bad = data.BadRows()
    dataset = CALLS[call](texts(), bad)
    for _ in range(2):
        assert [row["text"] for row in dataset.take_all()] == ["1", "3", "4", "7"]
    assert messages(bad) == [("x", "ValueError")] * 3 + [("y", "ValueError")]
    assert caplog.text.count("set aside 4 bad rows (4 ValueError)") == 2
    error = bad.to_dataset().take(1)[0]["_error"]
    assert error["message"].startswith("invalid literal for int()")
    assert __file__ in error["traceback"]
    assert "user_function.py" not in error["traceback"]


def test_a_bad_row_is_kept_once_though_its_worker_dies_later(tmp_path, caplog):
    def fragile(row):
        if row["id"] == 900 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {"id": row["id"], "inverse": 1 / (row["id"] % 100)}

    source = data.range(1000, override_num_blocks=1)
    source.context.target_max_block_size = 2000
    bad = data.BadRows()
    rows = source.map(fragile, on_error=bad).take_all()
    assert [row["id"] for row in rows] == [n for n in range(1000) if n % 100]
    assert sorted(row["id"] for row in bad.to_dataset().take_all()) == list(range(0, 1000, 100))
    assert "set aside 10 bad rows" in caplog.text


def test_a_limit_fails_the_run_and_shows_the_error():
    assert CALLS["map"](texts(), data.BadRows(limit=4)).count() == 4
    with pytest.raises(data.TooManyBadRowsError, match=r"limit=3(.|\n)*invalid literal"):
        CALLS["map"](texts(), data.BadRows(limit=3)).count()


def test_a_dataset_that_runs_elsewhere_keeps_its_bad_rows_in_a_folder(tmp_path):
    (shard,) = CALLS["map"](texts(), data.BadRows(tmp_path / "bad")).streaming_split(1)
    assert [len(list(shard.iter_rows())) for _ in range(2)] == [4, 4]
    assert CALLS["map"](texts().repartition(1), data.BadRows(tmp_path / "bad")).count() == 4
    assert [text for text, _ in messages(data.BadRows(tmp_path / "bad"))] == ["x", "x", "x", "y"]
    assert data.BadRows(tmp_path / "unused").count() == 0

    (shard,) = CALLS["map"](texts(), data.BadRows()).streaming_split(1)
    with pytest.raises(ValueError, match=r"made in another process.*BadRows\(path\)"):
        list(shard.iter_rows())
