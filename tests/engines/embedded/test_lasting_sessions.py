"""`sunglint start` opens a session that several drivers join and leave."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import sunglint as ray
from sunglint.exceptions import ActorDiedError

COUNTER = """
        @ray.remote
        class Counter:
            count = 0

            def add(self):
                self.count += 1
                return self.count

            def call(self, function):
                return function()
"""


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "sunglint", *arguments], capture_output=True, text=True, timeout=60
    )


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("SUNGLINT_HOME", str(tmp_path / "home"))


@pytest.fixture
def started(_own_home):
    result = command("start", "--num-cpus", "3")
    assert result.returncode == 0, result.stderr
    yield
    ray.shutdown()
    command("stop")


def test_joining_when_nothing_runs_says_how_to_start_a_session():
    with pytest.raises(ConnectionError, match="sunglint start"):
        ray.init(address="auto")
    assert not ray.is_initialized()


def test_status_shows_the_session_and_stop_ends_all_of_it(
    started, launch, eventually, running, shared_memory
):
    driver = launch("""
        print(ray.init(address="auto")["session_dir"])
        print(ray.get_runtime_context().get_session_name())
        actor = ray.remote(type("Actor", (), {})).options(lifetime="detached").remote()
        print(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())), flush=True)
        try:
            ray.get(ray.remote(lambda: time.sleep(60)).remote())
        except ray.exceptions.RaySystemError:
            print("ended")
    """)
    folders = [Path(driver.read()), shared_memory(driver.read())]
    actor = psutil.Process(int(driver.read()))
    born = psutil.Process().create_time()
    processes = [actor, *(each for each in actor.parents() if each.create_time() > born)]
    status = command("status")
    assert (status.returncode, "CPU" in status.stdout, "3" in status.stdout) == (0, True, True)
    assert command("start").returncode != 0

    assert command("stop").returncode == 0
    assert not running(processes)
    assert not any(folder.exists() for folder in folders)
    assert driver.finish() == ["ended"]
    with pytest.raises(ConnectionError):
        ray.init(address="auto")


def test_a_drivers_work_ends_with_it_except_detached_actors(started, launch, eventually, running):
    driver = launch(
        COUNTER
        + """
        ray.init(address="auto", namespace="team")
        kept = Counter.options(name="kept", lifetime="detached", max_restarts=1).remote()
        owned = Counter.options(name="owned", num_cpus=1).remote()
        group = ray.util.placement_group([{"CPU": 1}])
        ray.get([kept.add.remote(), group.ready()])
        sleepers = [ray.remote(lambda: time.sleep(60)).remote() for _ in range(3)]
        print(ray.get(owned.call.remote(lambda: os.getpid())), flush=True)
        input()
        """
    )
    process = psutil.Process(int(driver.read()))
    ray.init(address="auto", namespace="team")
    kept, owned = ray.get_actor("kept"), ray.get_actor("owned")
    assert ray.get([kept.add.remote(), owned.add.remote()]) == [2, 1]
    eventually(lambda: "CPU" not in ray.available_resources())

    driver.process.kill()
    eventually(lambda: ray.available_resources().get("CPU") == 3)
    eventually(lambda: not running([process]))
    with pytest.raises(ActorDiedError):
        ray.get(owned.add.remote(), timeout=30)
    assert ray.get(kept.add.remote()) == 3

    # A detached actor still starts tasks, and restarts, once its creator has gone.
    assert (
        ray.get(kept.call.remote(lambda: ray.get(ray.remote(lambda: 5).remote())), timeout=30) == 5
    )
    ray.kill(kept, no_restart=False)
    add = kept.add.options(max_task_retries=-1)
    eventually(lambda: ray.get(add.remote(), timeout=30) == 1)


def test_drivers_keep_their_own_code_names_and_output(started, launch, tmp_path):
    drivers = {}
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "settings.py").write_text(f"def name(): return {name!r}")
        drivers[name] = launch(
            COUNTER
            + f"""
        sys.path.insert(0, os.path.abspath({name!r}))
        import settings
        ray.init()
        assert ray.cluster_resources()["CPU"] == 3
        counter = Counter.options(name="same").remote()
        ray.get(counter.add.remote())
        print("joined", flush=True)
        input()
        ray.get([ray.remote(lambda: print(settings.name())).remote() for _ in range(10)])
        """
        )
    for driver in drivers.values():
        assert driver.read() == "joined"
    for driver in drivers.values():
        driver.write()
    for name, driver in drivers.items():
        assert [line.split()[-1] for line in driver.finish()] == [name] * 10


def test_a_driver_that_joins_cannot_resize_the_session_but_can_start_its_own(started):
    with pytest.raises(ValueError, match="num_cpus"):
        ray.init(address="auto", num_cpus=1)
    with ray.init(address="local", num_cpus=1):
        assert ray.cluster_resources()["CPU"] == 1


def test_a_session_that_was_killed_does_not_block_the_next(started, eventually, running):
    with ray.init(address="auto"):
        worker = psutil.Process(ray.get(ray.remote(lambda: os.getpid()).remote()))
        born = psutil.Process().create_time()
        lineage = [each for each in worker.parents() if each.create_time() > born]
    lineage[-1].kill()
    eventually(lambda: not running([worker, *lineage]))
    with ray.init():
        assert ray.get(ray.remote(lambda: 1).remote()) == 1
    assert command("start", "--num-cpus", "1").returncode == 0
