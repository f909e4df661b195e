"""Whichever process dies, nothing hangs and nothing is left behind."""

import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import sunglint as ray
from sunglint.exceptions import (
    ActorDiedError,
    GetTimeoutError,
    RayError,
    RaySystemError,
    WorkerCrashedError,
)

BUSY_SESSION = """
    import ctypes, subprocess
    context = ray.init(num_cpus=2)

    def spin(marker):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.Popen(["sleep", "60"])
        if os.fork():
            open(marker, "w").close()
        ctypes.PyDLL(None).sleep(60)  # Holds the GIL.

    @ray.remote
    class Spinner:
        def spin(self):
            spin("actor")

    stored = ray.put(bytes(5_000_000))
    refs = [ray.remote(spin).remote("task"), Spinner.remote().spin.remote()]
    while not (os.path.exists("task") and os.path.exists("actor")):
        time.sleep(0.01)
    print(context["session_dir"])
    print(ray.get_runtime_context().get_session_name(), flush=True)
    if input() == "raise":
        raise RuntimeError
"""


@pytest.mark.parametrize("end", ["SIGKILL", "SIGKILL to its group", "SIGTERM", "exit", "raise"])
def test_nothing_outlives_the_driver(launch, eventually, running, shared_memory, end):
    program = launch(BUSY_SESSION)
    folders = [Path(program.read()), shared_memory(program.read())]
    processes = program.descendants()
    assert len(processes) >= 6
    if end.startswith("SIG"):
        kill = os.killpg if end.endswith("group") else os.kill
        kill(program.process.pid, getattr(signal, end.split()[0]))
    else:
        program.write(end)
    program.process.wait(20)
    # The promise is 2 s. The rest is for a loaded machine, and far short of the workers' 60 s.
    eventually(lambda: not running(processes), timeout=10)
    eventually(lambda: not any(folder.exists() for folder in folders), timeout=10)


def node_process():
    """The process that this driver started: every other one descends from it."""
    worker = psutil.Process(ray.get(ray.remote(lambda: os.getpid()).remote()))
    lineage = [worker, *worker.parents()]
    return lineage[lineage.index(psutil.Process()) - 1]


def test_when_the_node_dies_every_waiting_call_raises(start, eventually, running, shared_memory):
    start(num_cpus=3)

    @ray.remote
    class Sleeper:
        def sleep(self):
            time.sleep(60)

    @ray.remote
    def stream():
        yield time.sleep(60)

    folder = shared_memory(ray.get_runtime_context().get_session_name())
    node, sleeper = node_process(), Sleeper.remote()
    ray.get([sleeper.__ray_ready__.remote(), ray.put(bytes(5_000_000))])
    task, method = ray.remote(lambda: time.sleep(60)).remote(), sleeper.sleep.remote()
    items = stream.remote()
    eventually(lambda: ray.available_resources().get("CPU", 0) < 3)  # So that the group must wait.
    group = ray.util.placement_group([{"CPU": 3}])
    waits = [
        lambda: ray.get(task),
        lambda: ray.get(method),
        lambda: ray.get(ray.wait([task])[0]),
        lambda: ray.get(next(items)),
        lambda: ray.get(group.ready()),
        lambda: task.future().result(),
    ]
    processes = psutil.Process().children(recursive=True)
    processes = [each for each in processes if each.create_time() >= node.create_time()]
    threads = ThreadPoolExecutor(len(waits))
    futures = [threads.submit(wait) for wait in waits]
    ray.wait([task], timeout=0.2)
    node.kill()
    for future in futures:
        assert isinstance(future.exception(20), RaySystemError | ActorDiedError)
    threads.shutdown()
    with pytest.raises(RaySystemError):
        ray.get(ray.remote(lambda: 1).remote(), timeout=20)
    eventually(lambda: not running(processes), timeout=10)
    ray.shutdown()
    assert not folder.exists()
    start()
    assert ray.get(ray.remote(lambda: 1).remote()) == 1


def test_killing_any_process_of_the_session_never_hangs_it(start, eventually, running):
    @ray.remote
    class Fresh:
        pass

    position, count = 0, 1
    while position < count:
        before = set(psutil.Process().children(recursive=True))
        start(num_cpus=1)
        ray.get(ray.remote(lambda: 1).remote())
        processes = sorted(set(psutil.Process().children(recursive=True)) - before, key=str)
        count = len(processes)
        processes[min(position, count - 1)].kill()
        try:
            outcome = ray.get(Fresh.remote().__ray_ready__.remote(), timeout=20)
        except RayError as error:
            outcome = error
        assert not isinstance(outcome, GetTimeoutError), processes[position]
        ray.shutdown()
        eventually(lambda processes=processes: not running(processes), timeout=10)
        position += 1


def test_shutdown_wakes_a_thread_that_waits(session):
    ref = ray.remote(lambda: time.sleep(60)).remote()
    with ThreadPoolExecutor(1) as threads:
        future = ref.future()
        waiting = threads.submit(ray.get, ref)
        ray.wait([ref], timeout=0.2)
        ray.shutdown()
        assert isinstance(waiting.exception(20), RaySystemError)
        assert isinstance(future.exception(20), RaySystemError)


@pytest.mark.parametrize("name", ["SIGSEGV", "SIGKILL", "SIGTERM"])
def test_a_death_by_signal_names_the_task_the_signal_and_the_attempts(session, name):
    @ray.remote(max_retries=2)
    def fragile():
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), getattr(signal, name))
        time.sleep(60)

    with pytest.raises(WorkerCrashedError, match="fragile") as caught:
        ray.get(fragile.remote(), timeout=30)
    assert name in str(caught.value)
    assert caught.match(r"3 (attempts|times)")


def test_a_kill_is_put_down_to_memory_only_if_the_kernel_counted_one(
    run, in_mount_namespace, tmp_path
):
    counters = [tmp_path / "cgroup/memory.events", tmp_path / "cgroup/memory/memory.oom_control"]
    counters[1].parent.mkdir(parents=True)
    for counter in counters:
        counter.write_text("oom 0\noom_kill 5\n")
    for_memory, other = run(
        f"""
        @ray.remote(max_retries=0)
        def glutton(kills):
            for counter in {list(map(str, counters))}:
                with open(counter, "w") as file:
                    file.write(f"oom 0\\noom_kill {{kills}}\\n")
            os.kill(os.getpid(), signal.SIGKILL)

        for _ in range(2):
            print(repr(glutton.remote(6).future().exception(30)))
        """,
        prefix=in_mount_namespace("mount --bind cgroup /sys/fs/cgroup"),
    )
    assert re.match(r"OutOfMemoryError.*glutton.*1 attempt.*SIGKILL.*memory", for_memory)
    assert re.match(r"WorkerCrashedError.*SIGKILL", other)
    assert "memory" not in other


def test_an_actors_death_names_its_class_and_its_exit_status(session):
    @ray.remote
    class Fragile:
        def exit(self):
            os._exit(42)

    with pytest.raises(ActorDiedError, match=r"(?s)Fragile.*42"):
        ray.get(Fragile.remote().exit.remote(), timeout=30)


def test_a_death_is_seen_although_a_forked_child_still_holds_the_workers_sockets(session):
    def die_leaving_a_child():
        if os.fork() == 0:
            time.sleep(60)
        os._exit(1)

    @ray.remote
    class Parent:
        def die(self):
            die_leaving_a_child()

    with pytest.raises(WorkerCrashedError):
        ray.get(ray.remote(max_retries=0)(die_leaving_a_child).remote(), timeout=20)
    with pytest.raises(ActorDiedError):
        ray.get(Parent.remote().die.remote(), timeout=20)


def test_an_idle_workers_death_costs_no_task_an_attempt(session, eventually):
    pid = ray.remote(max_retries=0)(lambda: os.getpid())
    for _ in range(3):
        worker = ray.get(pid.remote(), timeout=20)
        os.kill(worker, signal.SIGKILL)
        eventually(lambda worker=worker: not psutil.pid_exists(worker))
        ray.nodes()


def test_a_worker_that_leaves_a_thread_running_still_ends(session, eventually, running):
    @ray.remote
    class Untidy:
        def start(self):
            threading.Thread(target=time.sleep, args=(60,)).start()
            return os.getpid()

    actor = Untidy.remote()
    process = psutil.Process(ray.get(actor.start.remote()))
    del actor
    eventually(lambda: not running([process]), timeout=20)


def test_every_task_finishes_while_workers_are_killed_at_random(session):
    @ray.remote(max_retries=-1)
    def risky(value, *_):
        if os.urandom(1)[0] < 4:
            os.kill(os.getpid(), signal.SIGKILL)
        return value

    @ray.remote(max_retries=-1)
    def parent(i):
        return ray.get(risky.remote(ray.put(bytes([i]) * 200_000), risky.remote(0)))[-1]

    refs = [risky.remote(i) for i in range(1000)] + [parent.remote(i) for i in range(50)]
    assert ray.get(refs, timeout=90) == [*range(1000), *range(50)]
