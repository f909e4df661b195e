"""What a worker process is like: its output, its threads, and how it was started."""

import os
import random
import subprocess
import sys

import pytest

import sunglint as ray
from sunglint.engines.embedded.startup import can_fork
from sunglint.exceptions import RayError


@ray.remote
def call(function, *args):
    return function(*args)


@ray.remote
class Actor:
    def call(self, function, *args):
        return function(*args)


@pytest.mark.parametrize("caller", ["ray.remote(say)", "Actor.remote().say"])
@pytest.mark.parametrize("attempt", range(2))
def test_a_line_printed_just_before_the_driver_exits_is_shown(run, caller, attempt):
    lines = run(f"""
        def say(*_):
            print("last words")

        Actor = ray.remote(type("Actor", (), {{"say": say}}))
        ray.get({caller}.remote())
    """)
    assert [line.endswith("last words") for line in lines] == [True]


def test_every_kind_of_output_reaches_the_right_stream(launch):
    program = launch("""
        import logging, subprocess

        @ray.remote
        def talk():
            print("python é")
            print("complaint", file=sys.stderr)
            logging.warning("logged")
            os.write(1, b"descriptor \\xff\\n")
            subprocess.run(["echo", "subprocess"])
            print("unfinished", end="")

        ray.get(talk.remote())
    """)
    shown = "\n".join(program.finish())
    for text in ("python é", "descriptor", "subprocess", "unfinished"):
        assert (shown.count(text), program.stderr.count(text)) == (1, 0)
    for text in ("complaint", "logged"):
        assert (shown.count(text), program.stderr.count(text)) == (0, 1)


def test_a_flood_of_lines_arrives_whole_and_in_order(run):
    lines = run("""
        ray.init(num_cpus=2)

        @ray.remote
        def flood(name):
            for i in range(5000):
                print(f"<{name}{i}>")

        ray.get([flood.remote(name) for name in "ab"])
    """)
    words = [line.split()[-1] for line in lines]
    for name in "ab":
        assert [word for word in words if word[1] == name] == [f"<{name}{i}>" for i in range(5000)]


def test_a_crashing_workers_last_line_is_shown(run):
    lines = run("""
        ray.wait([ray.remote(max_retries=0)(lambda: (print("about to die"), os._exit(1))).remote()])
    """)
    assert [line.endswith("about to die") for line in lines] == [True]


def test_output_is_shown_while_the_task_runs_and_the_driver_is_elsewhere(launch):
    program = launch("""
        ref = ray.remote(lambda: (print("progress"), time.sleep(60))).remote()
        input()
    """)
    assert program.read().endswith("progress")


def test_log_to_driver_can_be_turned_off(run):
    lines = run("""
        ray.init(num_cpus=1, log_to_driver=False)
        print(ray.get(ray.remote(lambda: print("x" * 1_000_000) or "done").remote()))
    """)
    assert lines == ["done"]


def test_a_worker_does_not_read_the_drivers_input(launch):
    program = launch("print(repr(ray.get(ray.remote(lambda: sys.stdin.read()).remote())), input())")
    program.write("mine")
    assert program.finish() == ["'' mine"]


@pytest.mark.parametrize("preload", [[], ["numpy"]], ids=["plain", "preloaded"])
def test_blas_threads_follow_a_tasks_cpus(start, monkeypatch, preload):
    def threads():
        import numpy  # noqa: F401
        import threadpoolctl

        pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
        return os.environ["OMP_NUM_THREADS"], pools

    if len(os.sched_getaffinity(0) if sys.platform == "linux" else ()) < 2:
        pytest.skip("needs OpenBLAS and 2 CPUs")
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    start()
    for cpus, expected in ((1, 1), (2, 2), (0.5, 1), (0, 1)):
        found = ray.get(call.options(num_cpus=cpus, _preload=preload).remote(threads))
        assert found == (str(expected), {expected})


def test_a_thread_count_that_the_user_set_is_kept(start, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    start()
    own = call.options(runtime_env={"env_vars": {"OMP_NUM_THREADS": "5"}})
    refs = [task.remote(lambda: os.environ["OMP_NUM_THREADS"]) for task in (call, own)]
    assert ray.get(refs) == ["7", "5"]


def test_gpus_are_handed_out_from_those_that_the_driver_may_see(start, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    start(num_gpus=2)
    actors = [Actor.options(num_gpus=1).remote() for _ in range(2)]
    refs = [actor.call.remote(lambda: os.environ["CUDA_VISIBLE_DEVICES"]) for actor in actors]
    assert sorted(ray.get(refs)) == ["3", "5"]


@pytest.fixture
def module(tmp_path, monkeypatch):
    """`module(name, source)` writes a module that workers can import."""
    monkeypatch.syspath_prepend(tmp_path)
    return lambda name, source: (tmp_path / f"{name}.py").write_text(source)


forks = pytest.mark.skipif(not can_fork(), reason="each worker is a new interpreter here")


@forks
def test_a_preloaded_module_is_imported_once_for_each_environment(module, start):
    module("slow_import", "import os; PID = os.getpid(); MODE = os.environ.get('MODE')")
    start()

    def imported():
        import slow_import

        return slow_import.PID, slow_import.MODE

    def load(**options):
        return ray.get(
            Actor.options(_preload=["slow_import"], **options).remote().call.remote(imported)
        )

    assert load() == load()
    assert load(runtime_env={"env_vars": {"MODE": "other"}})[1] == "other"


def test_workers_from_one_template_draw_different_random_numbers(session):
    def draw():
        import numpy
        import torch

        return random.random(), numpy.random.rand(), torch.rand(1).item(), torch.get_num_threads()

    pytest.importorskip("torch")
    preloaded = Actor.options(_preload=["numpy.random", "torch"], num_cpus=1)
    a, b = ray.get([preloaded.remote().call.remote(draw) for _ in range(2)])
    assert [x == y for x, y in zip(a, b, strict=True)] == [False, False, False, True]
    assert a[-1] == 1


def test_a_module_that_starts_a_thread_is_not_forked_from(module, start):
    module(
        "threaded",
        "import threading, time\n"
        "THREAD = threading.Thread(target=time.sleep, args=(60,), daemon=True)\n"
        "THREAD.start()",
    )
    start()
    alive = call.options(_preload=["threaded"]).remote(
        lambda: __import__("threaded").THREAD.is_alive()
    )
    assert ray.get(alive, timeout=30)


@pytest.mark.parametrize("source", ["raise RuntimeError", "import os; os._exit(1)"])
def test_a_preload_that_fails_is_only_a_hint(module, start, source):
    module("broken", source)
    start()
    assert ray.get(call.options(_preload=["absent", "broken"]).remote(int), timeout=30) == 0


def test_a_working_dir_that_vanished_fails_its_task_by_name(session, tmp_path):
    (folder := tmp_path / "vanishing").mkdir()
    task = call.options(runtime_env={"working_dir": folder})
    folder.rmdir()
    with pytest.raises(RayError, match="vanishing"):
        ray.get(task.remote(int), timeout=30)


def test_a_task_can_run_processes_of_its_own(session):
    def work():
        import multiprocessing

        results = [subprocess.run(["sh", "-c", "exit 3"]).returncode]
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                results += pool.map(abs, [-1])
        return results

    assert ray.get(call.remote(work), timeout=60) == [3, 1, 1]


def test_workers_can_be_started_by_exec_as_on_macos(launch, eventually, running):
    program = launch(
        """
        import numpy as np
        ray.init(num_cpus=2)

        @ray.remote(max_restarts=1, max_task_retries=1)
        class Actor:
            def total(self, array):
                if not ray.get_runtime_context().was_current_actor_reconstructed:
                    os.kill(os.getpid(), signal.SIGKILL)
                return int(array.sum()), hash("salted for each interpreter")

        @ray.remote(_preload=["json"])
        def nested(actor):
            print("printed")
            total, salt = ray.get(actor.total.remote(np.ones(500_000)))
            return total, salt != hash("salted for each interpreter")

        print(ray.get(nested.remote(Actor.remote()), timeout=60), flush=True)
        input()
        """,
        SUNGLINT_WORKER_START="exec",
        PYTHONHASHSEED="random",
    )
    assert {program.read().split("printed")[-1] for _ in range(2)} == {"", "(500000, True)"}
    processes = program.descendants()
    program.process.kill()
    eventually(lambda: not running(processes), timeout=10)
