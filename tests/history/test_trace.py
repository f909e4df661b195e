import io
import json

from sunglint.history import trace


def test_every_attempt_is_in_the_trace_and_overlaps_get_their_own_track(store, make):
    history = store(
        [
            make.definition(),
            make.worker(),
            make.attempt(1, at=10.0, took=5),
            make.attempt(2, "FAILED", at=11.0, took=1),
            make.attempt(2, at=20.0, took=2, attempt_number=1),
            make.attempt(3, "PENDING_ARGS_AVAIL", at=30.0),
        ]
    )
    file = io.BytesIO()
    assert trace.write(history, file) == 4
    track = "worker:0000000000000007 pid 4242"
    assert [
        (event["ph"], event["tid"], event["ts"], event.get("dur"), event["args"]["state"])
        for event in json.loads(file.getvalue())
    ] == [
        ("i", "work", 30e6, None, "PENDING_ARGS_AVAIL"),
        ("X", track, 13e6, 5e6, "FINISHED"),
        ("X", f"{track} (2)", 14e6, 1e6, "FAILED"),
        ("X", track, 23e6, 2e6, "FINISHED"),
    ]


def test_a_session_without_tasks_gives_an_empty_trace(store, make):
    file = io.BytesIO()
    assert trace.write(store([make.job()]), file) == 0
    assert json.loads(file.getvalue()) == []
