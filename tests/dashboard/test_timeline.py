"""Which attempts a timeline keeps when they do not all fit."""

from sunglint.dashboard._api.timeline import timeline
from sunglint.dashboard._server.catalog import Catalog

from .test_api import _attempt, _record


def test_failures_do_not_crowd_out_all_other_attempts(tmp_path, monkeypatch):
    monkeypatch.setenv("SUNGLINT_HOME", str(tmp_path))
    failed = [_attempt(seconds, "FAILED", ("WORKER_DIED", "")) for seconds in range(1, 6)]
    _record("crowded", *failed, *map(_attempt, range(6, 9)))

    def seconds_kept(limit):
        with Catalog(None).open("crowded") as history:
            bars = timeline(history, limit=limit)["bars"]
        return [(bar["end_ms"] - bar["start_ms"]) / 1000 for bar in bars]

    assert seconds_kept(4) == [4, 5, 7, 8]
    assert seconds_kept(8) == [1, 2, 3, 4, 5, 6, 7, 8]
