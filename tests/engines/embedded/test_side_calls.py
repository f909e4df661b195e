"""Calls that reach an actor while its main thread is busy."""

import threading

import sunglint


def test_a_concurrency_groups_calls_never_wait_for_the_readers_pause(session):
    @sunglint.remote(concurrency_groups={"side": 1})
    class Busy:
        def __init__(self):
            self.stopped = threading.Event()

        def work(self):
            from sunglint.engines.embedded.client import connection

            connection._TICK_S = 3600  # So that any pause would be a hang.
            self.stopped.wait()

        @sunglint.method(concurrency_group="side")
        def echo(self, value):
            return value

        @sunglint.method(concurrency_group="side")
        def stop(self):
            self.stopped.set()

    busy = Busy.remote()
    working = busy.work.remote()
    assert [sunglint.get(busy.echo.remote(n), timeout=30) for n in range(20)] == list(range(20))
    sunglint.get([busy.stop.remote(), working], timeout=30)
