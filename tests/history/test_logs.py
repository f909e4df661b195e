import pytest

from sunglint.history import logs
from sunglint.history.events import ActorState, LogChunk
from sunglint.history.reader import History, HistoryError


@pytest.fixture
def history(store, make):
    """Worker 7 runs a task, and then becomes an actor, which restarts on worker 8."""
    return store(
        [
            make.worker(7, pid=70),
            make.worker(8, pid=80, node=4),
            make.attempt(1),
            make.attempt(5, actor_id=5),
            make.attempt(5, actor_id=5, attempt_number=1, worker_id=8),
            ActorState(5, 1.0, "ALIVE", "A", 1, 1, None, "space", False, 1, 8, None),
            LogChunk(7, "out", 4, 2.0, b"c\nd\n", 1, 0),
            LogChunk(7, "out", 0, 1.0, b"a\nb\n", 1, 0),
            LogChunk(7, "out", 0, 1.0, b"a\nb\n", 1, 0),
            LogChunk(7, "err", 0, 1.5, b"oops\n", 1, 0),
            LogChunk(7, "out", 8, 3.0, b"first life\n", None, 0),
            LogChunk(8, "out", 0, 4.0, b"second life\n", 5, 1),
        ]
    )


def text(history, source, stream="out", **options):
    return b"".join(logs.read(history, source, stream, **options))


def test_a_task_s_log_is_in_order_and_without_repeats(history):
    task = logs.of_task(history, "1", 0)
    assert text(history, task) == b"a\nb\nc\nd\n"
    assert text(history, task, "err") == b"oops\n"
    assert text(history, task, None) == b"a\nb\noops\nc\nd\n"


@pytest.mark.parametrize(
    ("tail", "expected"), [(0, b""), (1, b"d\n"), (3, b"b\nc\nd\n"), (9, b"a\nb\nc\nd\n")]
)
def test_tail_counts_lines(history, tail, expected):
    assert text(history, logs.of_task(history, "1", 0), tail=tail) == expected


def test_a_tail_finds_a_chunk_that_older_ones_were_stored_after(history, monkeypatch):
    monkeypatch.setattr(logs, "_MOST_LATE", 1)
    assert text(history, logs.of_task(history, "1", 0), tail=1) == b"d\n"
    assert text(history, logs.of_session(), tail=10**30) == text(history, logs.of_session())


def test_an_actor_s_log_spans_its_lives_and_nothing_before_them(history):
    assert text(history, logs.of_actor(history, "5")) == b"first life\nsecond life\n"


def test_a_listed_name_opens_its_log(history):
    name = "worker-0000000000000008-0000000000000001-80.out"
    assert logs.file_names(history, "4", None, "*.out") == {"worker_out": [name]}
    assert text(history, logs.of_worker(history, filename=name)) == b"second life\n"
    with pytest.raises(HistoryError, match="There is no log"):
        logs.of_worker(history, filename="../history.sqlite3")


def test_following_yields_new_lines_and_ends_with_a_killed_session(start_writer, make):
    writer = start_writer()
    writer.send([make.worker(), LogChunk(7, "out", 0, 1.0, b"a\n", None, 0)])
    writer.sync()
    with History(writer.folder) as history:
        source = logs.of_worker(history, pid=4242)
        lines = logs.read(history, source, "out", follow=True, interval=0.01)
        assert next(lines) == b"a\n"
        writer.send([LogChunk(7, "out", 2, 2.0, b"b\n", None, 0)])
        assert next(lines) == b"b\n"
        writer.process.kill()
        assert list(lines) == []
