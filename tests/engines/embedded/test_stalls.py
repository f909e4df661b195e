"""Work that cannot run says why, and work that can does not flood the machine."""

import os
import re
import time

import psutil
import pytest

import sunglint as ray
from sunglint.exceptions import TaskUnschedulableError


def test_actors_that_hold_every_cpu_cause_one_warning_that_names_them(launch, eventually):
    program = launch("""
        ray.init(num_cpus=2)

        @ray.remote(num_cpus=1)
        class Hoarder:
            pass

        @ray.remote
        def starved():
            return "ran"

        hoarders = [Hoarder.remote() for _ in range(2)]
        ray.get([hoarder.__ray_ready__.remote() for hoarder in hoarders])
        refs = [starved.remote() for _ in range(20)]
        print("submitted", flush=True)
        input()
        refs += [starved.remote() for _ in range(20)]
        assert ray.wait(refs, timeout=1.5)[0] == []
        ray.kill(hoarders[0])
        print(set(ray.get(refs)))
    """)
    assert program.read() == "submitted"
    warning = eventually(lambda: "Hoarder" in program.stderr and program.stderr, timeout=10)
    assert "starved" in warning
    assert re.search(r"[12] CPU", warning)
    program.write()
    assert program.finish() == ["{'ran'}"]
    assert program.stderr == warning


def test_asking_for_64_cpus_on_2_fails_even_before_the_arguments_are_ready(session):
    never = ray.remote(lambda: time.sleep(60)).remote()
    greedy = ray.remote(num_cpus=64)(lambda _: None)
    with pytest.raises(TaskUnschedulableError, match=r"(?s)64 CPUs.*2 CPUs"):
        ray.get(greedy.remote(never), timeout=20)


def test_40_tasks_that_each_wait_on_5_children_use_at_most_12_workers(session):
    @ray.remote
    def child():
        return os.getpid()

    @ray.remote
    def parent():
        return [os.getpid(), *ray.get([child.remote() for _ in range(5)])]

    families = ray.get([parent.remote() for _ in range(40)], timeout=60)
    assert [len(family) for family in families] == [6] * 40
    assert len({pid for family in families for pid in family}) <= 12


def test_recursion_far_deeper_than_the_cpu_count_finishes(start):
    start(num_cpus=1)

    @ray.remote
    def fibonacci(n):
        return n if n < 2 else sum(ray.get([fibonacci.remote(n - 1), fibonacci.remote(n - 2)]))

    assert ray.get(fibonacci.remote(10), timeout=60) == 55


def test_tasks_that_wait_for_each_other_outside_the_engine_all_get_a_cpu(session, tmp_path):
    @ray.remote
    def meet(mine, theirs):
        if mine:
            (tmp_path / mine).touch()
            while not (tmp_path / theirs).exists():
                time.sleep(0.001)

    for i in range(10):
        # The quick calls invite the engine to queue the next two on one worker.
        quick = [meet.remote(None, None) for _ in range(200)]
        pair = [meet.remote(f"a{i}", f"b{i}"), meet.remote(f"b{i}", f"a{i}")]
        ray.get(quick + pair, timeout=30)


def test_a_wide_task_is_not_starved_by_a_stream_of_narrow_ones(session):
    narrow = ray.remote(lambda: time.sleep(0.005))
    stream = [narrow.remote() for _ in range(8)]
    wide = ray.remote(num_cpus=2)(lambda: None).remote()
    for _ in range(500):
        if ray.wait([wide], timeout=0)[0]:
            return
        stream = [*ray.wait(stream)[1], narrow.remote()]
    pytest.fail("500 later tasks ran before the wide one")


def test_many_actors_start_and_end(session, eventually, running):
    @ray.remote
    class Small:
        def pid(self):
            return os.getpid()

    actors = [Small.remote() for _ in range(60)]
    processes = {psutil.Process(pid) for pid in ray.get([actor.pid.remote() for actor in actors])}
    assert len(processes) == 60
    del actors
    eventually(lambda: not running(processes))
