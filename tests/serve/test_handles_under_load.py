"""Real processes calling at once, overload, deaths, and callers that borrow a link."""

import asyncio
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import sunglint
from sunglint import serve
from sunglint.exceptions import ActorDiedError
from sunglint.serve._routing import client as _client
from sunglint.serve._routing import loan as _loan
from sunglint.serve.exceptions import BackPressureError

light = serve.deployment(ray_actor_options={"num_cpus": 0})
pytestmark = pytest.mark.usefixtures("no_serve_yet")


def test_http_and_handles_in_several_processes_fill_every_slot_and_no_more(web):
    slots, total = 4, 48

    @sunglint.remote(num_cpus=0)
    class Turnstile:
        """Lets a call out only when every slot is taken, so an idle slot stops everything."""

        def __init__(self):
            self.inside, self.peaks, self.left = [], {}, total

        async def enter(self, pid):
            self.inside.append((pid, leave := asyncio.Event()))
            count = sum(each == pid for each, _ in self.inside)
            self.peaks[pid] = max(self.peaks.get(pid, 0), count)
            while self.inside and len(self.inside) >= min(slots, self.left):
                self.left -= 1
                self.inside.pop(self.left % len(self.inside))[1].set()
            await leave.wait()

        async def seen(self):
            return list(self.peaks.values())

    turnstile = Turnstile.remote()

    @light
    async def model(request=None):
        await turnstile.enter.remote(os.getpid())
        return "ok"

    def call_all(handle):
        return [each.result(timeout_s=60) for each in [handle.remote() for _ in range(12)]]

    handle = serve.run(model.options(num_replicas=2, max_ongoing_requests=2).bind())
    tasks = [sunglint.remote(num_cpus=0)(call_all).remote(handle) for _ in range(2)]
    with ThreadPoolExecutor(12) as pool:
        replies = [pool.submit(web.get, "/") for _ in range(12)]
        answers = [call_all(handle), *sunglint.get(tasks), [r.result().text for r in replies]]
    assert answers == [["ok"] * 12] * 4
    assert sunglint.get(turnstile.seen.remote()) == [2, 2]


def test_a_killed_replica_fails_the_calls_inside_it_and_no_others(gate):
    held = gate()

    @light
    async def model(key):
        await held.enter.remote((os.getpid(), key))
        return key

    options = model.options(num_replicas=2, max_ongoing_requests=2)
    handle = serve.run(options.bind(), route_prefix=None)
    responses = [handle.remote(key) for key in range(20)]
    entered = sunglint.get(held.until.remote(4))
    victim = entered[0][0]
    os.kill(victim, signal.SIGKILL)
    lost = {key for pid, key in entered if pid == victim}
    for key in lost:
        with pytest.raises(ActorDiedError):
            responses[key].result(timeout_s=60)
    held.open.remote()
    rest = sorted(set(range(20)) - lost)
    assert (len(lost), [responses[key].result(timeout_s=60) for key in rest]) == (2, rest)


def test_overload_is_rejected_while_the_accepted_calls_still_run(gate):
    held = gate()

    @light
    async def model(key):
        await held.enter.remote()
        return key

    options = model.options(max_ongoing_requests=3, max_queued_requests=2)
    handle = serve.run(options.bind(), route_prefix=None)
    responses = [handle.remote(key) for key in range(1000)]
    for response in responses[5:]:
        with pytest.raises(BackPressureError, match="max_queued_requests=2"):
            response.result(timeout_s=60)
    held.open.remote()
    assert [response.result() for response in responses[:5]] == [0, 1, 2, 3, 4]
    assert [handle.remote(key).result() for key in range(100)] == [*range(100)]


def test_handles_route_while_the_controller_restarts_and_then_follow_the_new_one(eventually):
    def version(number):
        return light(lambda: number).options(name="version").bind()

    handle = serve.run(version(1), route_prefix=None)

    @sunglint.remote(num_cpus=0)
    class Other:
        def call(self):
            return handle.remote().result(timeout_s=60)

    other = Other.remote()
    assert sunglint.get(other.call.remote()) == 1
    sunglint.kill(_client.current().controller, no_restart=False)
    assert sunglint.get([other.call.remote() for _ in range(50)]) == [1] * 50
    serve.run(version(2), route_prefix=None)
    eventually(lambda: sunglint.get(other.call.remote()) == 2)


@pytest.fixture
def borrower(monkeypatch, eventually):
    """A loan is made whatever the machine's load."""
    monkeypatch.setattr(_loan, "QUICK_S", 0.1)
    monkeypatch.setattr(_loan, "TERM_S", 0.2)

    @light
    class Echo:
        async def __call__(self, value=None):
            return value

        async def run(self, work):
            return work()

    handle = serve.run(Echo.bind(), route_prefix=None)

    def borrow(call):
        """Returns the response of `call(handle)`, made over a borrowed link."""

        def attempt():
            for _ in range(2 * _loan._STREAK):
                handle.remote().result()
            loan = _client.current().loan(handle._destination)
            if loan is None:
                return None
            count, response = len(loan.routes), call(handle)
            return len(loan.routes) > count and [response]

        return eventually(attempt)[0]

    return borrow


def test_a_borrower_gets_every_kind_of_answer(borrower):
    async def awaited(response):
        return await response

    for wait in (lambda response: response.result(), lambda r: asyncio.run(awaited(r))):
        assert wait(borrower(lambda handle: handle.remote("small"))) == "small"
        assert wait(borrower(lambda h: h.run.remote(lambda: bytes(2**20)))) == bytes(2**20)
        with pytest.raises(ZeroDivisionError):
            wait(borrower(lambda handle: handle.run.remote(lambda: 1 / 0)))
    with pytest.raises(ActorDiedError):
        borrower(lambda handle: handle.run.remote(lambda: os._exit(1))).result(timeout_s=60)


def test_a_call_that_its_borrower_never_waits_for_ends_all_the_same(borrower, eventually):
    response = borrower(lambda handle: handle.remote(1))
    eventually(lambda: response._call.endings)


@pytest.mark.parametrize("step", ["send", "_read"])
def test_a_signal_handler_can_wait_for_a_call_wherever_it_suspends_a_borrower(borrower, step):
    answers = []

    def interrupt(frame, event, argument):
        in_step = frame.f_code is getattr(_loan.Loan, step).__code__
        if in_step and event == "c_return" and argument.__name__ in ("send", "recv"):
            sys.setprofile(None)
            signal.raise_signal(signal.SIGUSR1)

    def call(handle):
        def handler(*_):
            answers.append(handle.remote("inner").result(timeout_s=20))

        before = signal.signal(signal.SIGUSR1, handler)
        sys.setprofile(interrupt)
        try:
            return handle.remote("outer").result(timeout_s=20)
        finally:
            sys.setprofile(None)
            signal.signal(signal.SIGUSR1, before)

    while not answers:
        assert borrower(call) == "outer"
    assert set(answers) == {"inner"}
    stopping = threading.Thread(target=serve.shutdown, daemon=True)
    stopping.start()
    stopping.join(15)  # The link that was set aside has closed.
    assert not stopping.is_alive()


def test_a_call_that_waited_for_an_argument_is_not_left_unread_on_a_loan(borrower):
    def call(handle):
        loan, first = _client.current().loan(handle._destination), handle.remote(1)
        first.result()
        before = len(loan.routes) if loan else 0
        assert handle.remote(first).result() == 1
        return loan and loan.routes[before:]

    assert borrower(call) == []


def test_a_borrower_whose_loop_stalls_holds_up_neither_its_call_nor_a_shutdown(borrower):
    loop = asyncio.new_event_loop()

    async def start_waiting(response):
        task = asyncio.ensure_future(response)
        await asyncio.sleep(0)
        return task

    response = borrower(lambda handle: handle.run.remote(lambda: threading.Event().wait(0.05)))
    waiting = loop.run_until_complete(start_waiting(response))
    stopping = threading.Thread(target=serve.shutdown, daemon=True)
    stopping.start()
    stopping.join(15)  # A replica gives up on its callers after 20 s.
    assert not stopping.is_alive()
    assert loop.run_until_complete(waiting) is False
    loop.close()


def test_quick_calls_from_threads_and_passing_loops_get_their_own_answers_and_leak_nothing(
    eventually,
):
    handle = serve.run(light(lambda key: key).options(name="echo").bind(), route_prefix=None)

    async def in_turn(keys):
        return [await handle.remote(key) for key in keys]

    def call(start):
        keys = range(start, start + 40)
        if start % 80:
            return asyncio.run(in_turn(keys))
        return [handle.remote(key).result() for key in keys]

    call(0)
    before = len(os.listdir("/dev/fd"))
    for threads in (1, 3):
        with ThreadPoolExecutor(threads) as pool:
            answers = [key for keys in pool.map(call, range(0, 800, 40)) for key in keys]
        assert answers == [*range(800)]
    eventually(lambda: len(os.listdir("/dev/fd")) <= before)
