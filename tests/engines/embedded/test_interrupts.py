"""Ctrl-C raises KeyboardInterrupt, and harms nothing."""

import os
import signal

import pytest


def test_ctrl_c_at_a_terminal_interrupts_get_and_spares_the_workers(launch):
    program = launch("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ray.init(num_cpus=2)

        @ray.remote(max_retries=0)
        def slow():
            open("started", "w").close()
            while not os.path.exists("go"):
                time.sleep(0.01)
            return "finished"

        @ray.remote
        class Actor:
            pass

        actor, ref = Actor.remote(), slow.remote()
        ray.get(actor.__ray_ready__.remote())
        while not os.path.exists("started"):
            time.sleep(0.01)
        for block in (ray.get, lambda ref: ray.wait([ref])):
            try:
                ray.wait([ref], timeout=0.01)
                print("waiting", flush=True)
                block(ref)
            except KeyboardInterrupt:
                print("interrupted", flush=True)
        open("go", "w").close()
        print(ray.get([ref, actor.__ray_ready__.remote(), slow.remote()]))
    """)
    for _ in range(2):
        assert program.read() == "waiting"
        os.killpg(program.process.pid, signal.SIGINT)
        assert program.read() == "interrupted"
    assert program.finish() == ["['finished', True, 'finished']"]
    assert program.stderr == ""


OPERATIONS = {
    "submit": "pending.append((i, echo.remote(i))); len(pending) > 50 and check()",
    "round trip": "assert ray.get(echo.remote(i), timeout=20) == i",
    "actor call": "assert ray.get(actor.echo.remote(i), timeout=20) == i",
    "put": "assert ray.get(ray.put(bytes([i % 256]) * 300_000), timeout=20)[-1] == i % 256",
    "large argument": "assert ray.get(actor.echo.remote([i, b'x' * 90_000]), timeout=20)[0] == i",
    "wait": "assert ray.wait([echo.remote(i), echo.remote(ray.put(i))], timeout=20)[0]",
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_interrupts_at_random_moments_leave_the_session_sound(run, operation):
    lines = run(f"""
        import faulthandler, random
        faulthandler.dump_traceback_later(60, exit=True)
        ray.init(num_cpus=2)

        @ray.remote
        def echo(value):
            return value

        @ray.remote
        class Actor:
            def echo(self, value):
                return value

        def check():
            while pending:
                expected, ref = pending.pop()
                assert ray.get(ref, timeout=20) == expected

        def operate(i):
            {OPERATIONS[operation]}

        def interrupt(*_):
            if armed:
                raise KeyboardInterrupt

        actor, pending, armed, interrupts = Actor.remote(), [], False, 0
        for i in range(60):
            operate(i)
        # Python drops an interrupt that lands in a finaliser.
        sys.unraisablehook = lambda _: None
        signal.signal(signal.SIGALRM, interrupt)
        moments = random.Random(0)
        while interrupts < 300:
            try:
                try:
                    armed = True
                    signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-5, 1e-3))
                    for i in range(i + 1, i + 200):
                        operate(i)
                finally:
                    armed = False
            except KeyboardInterrupt:
                interrupts += 1
        check()
        print(ray.get([echo.remote(1), actor.echo.remote(2), ray.put(3)], timeout=20))
        # Both CPUs must come free, or a task is stuck half submitted.
        print(ray.get(echo.options(num_cpus=2).remote(4), timeout=20))
    """)
    assert lines == ["[1, 2, 3]", "4"]


def test_a_signal_handler_may_make_remote_calls(run):
    lines = run("""
        import faulthandler
        faulthandler.dump_traceback_later(40, exit=True)
        ray.init(num_cpus=2)
        echo, answers = ray.remote(lambda value: value), []

        def on_alarm(*_):
            answers.append(ray.get(echo.remote("alarm"), timeout=20))
            if len(answers) < 300:
                signal.setitimer(signal.ITIMER_REAL, 0.0003)

        ray.get(echo.remote(0))
        signal.signal(signal.SIGALRM, on_alarm)
        on_alarm()
        while len(answers) < 300:
            assert ray.get([echo.remote(i) for i in range(5)], timeout=20) == list(range(5))
        print(set(answers))
    """)
    assert lines == ["{'alarm'}"]


def test_a_remote_call_may_come_wherever_a_loop_of_the_client_turns(run):
    # Python runs signal handlers there: after the loop's test, and before its body.
    lines = run("""
        import faulthandler, random, sys
        faulthandler.dump_traceback_later(60, exit=True)
        ray.init(num_cpus=2)
        echo, answers, chance = ray.remote(lambda value: value), [], random.Random(0)

        def on_call(frame, *_):
            last = -1

            def on_line(frame, *_):
                nonlocal last
                if frame.f_lasti < last and chance.random() < 0.3:
                    answers.append(ray.get(echo.remote("nested"), timeout=20))
                    ray.nodes()
                last = frame.f_lasti
                return on_line

            return on_line if "embedded/client/" in frame.f_code.co_filename else None

        sys.settrace(on_call)
        while len(answers) < 500:
            assert ray.get([echo.remote(i) for i in range(5)], timeout=20) == list(range(5))
            ray.nodes()  # A request takes the dropped refs along.
        sys.settrace(None)
        print(set(answers))
    """)
    assert lines == ["{'nested'}"]


@pytest.mark.parametrize(
    ("action", "outcome"),
    [("open('go', 'w').close(); ray.get(ref)", "finished"), ("ray.shutdown()", "RaySystemError")],
)
@pytest.mark.parametrize("timeout", [None, 60])
def test_get_goes_on_after_a_signal_handler_has_used_the_session(run, action, outcome, timeout):
    lines = run(f"""
        import faulthandler
        faulthandler.dump_traceback_later(20, exit=True)

        @ray.remote
        def slow():
            while not os.path.exists("go"):
                time.sleep(0.01)
            return "finished"

        def on_alarm(*_):
            {action}

        ref = slow.remote()
        ray.nodes()
        signal.signal(signal.SIGALRM, on_alarm)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            print(ray.get(ref, timeout={timeout}))
        except Exception as error:
            print(type(error).__name__)
    """)
    assert lines == [outcome]
