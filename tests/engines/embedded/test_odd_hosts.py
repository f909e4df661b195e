"""A session works in cramped containers, and in programs that have changed their own process."""

import os
import sys
import time
from pathlib import Path

import pytest

from sunglint.engines.embedded.node import machine

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

WORK = """
        @ray.remote
        class Actor:
            def size(self, data):
                print("measuring é", file=sys.stderr)
                return len(data)

        def work():
            ask = ray.remote(lambda actor, data: ray.get(actor.size.remote(data)))
            return ray.get(ask.remote(Actor.remote(), ray.put(bytes(5_000_000))), timeout=30)
"""


@pytest.mark.parametrize("name", ["x" * 150, "a folder, with é"], ids=["long", "odd"])
def test_any_tmpdir_works_and_is_left_empty(run, tmp_path, name):
    (folder := tmp_path / name).mkdir()
    source = f"""{WORK}
        ray.init(num_cpus=1, object_store_memory=1_000_000)
        print(work())
    """
    assert run(source, TMPDIR=str(folder)) == ["5000000"]
    assert list(folder.iterdir()) == []


@linux_only
def test_a_program_pinned_to_one_cpu_reports_one(run):
    lines = run(f"""{WORK}
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(ray.cluster_resources()["CPU"], work())
    """)
    assert lines == ["1.0 5000000"]


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")


def test_a_cgroup_quota_limits_the_sessions_cpus(run, tmp_path, in_mount_namespace):
    version_1 = {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}
    write_files(tmp_path / "cgroup", version_1 | {"cpu.max": "100000 100000"})
    prefix = in_mount_namespace("mount --bind cgroup /sys/fs/cgroup")
    assert run("print(ray.cluster_resources()['CPU'])", prefix=prefix) == ["1.0"]


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "1600000 100000"}, 8),
        ("0::/pod/app", {"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "max 100000"}, 2),
        (
            "2:cpu,cpuacct:/not/mounted",
            {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "50000"},
            4,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_cpus_are_the_least_of_affinity_and_every_quota_above_us(
    tmp_path, monkeypatch, membership, files, cpus
):
    write_files(tmp_path, files)
    read = machine._read
    monkeypatch.setattr(machine, "_CGROUP_ROOT", str(tmp_path))
    monkeypatch.setattr(
        machine, "_read", lambda path: membership if path == "/proc/self/cgroup" else read(path)
    )
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    assert machine.cpus() == cpus


HABITS = {
    "closes its standard streams": "os.closerange(0, 3); sys.stdout = sys.stderr = None",
    "ignores SIGCHLD": "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
    "blocks every signal": "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
    "sets a socket timeout": "import socket; socket.setdefaulttimeout(1e-6)",
    "deleted its folder": "os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')",
    "has a strict stderr": "sys.stderr.reconfigure(encoding='ascii', errors='strict')",
    "has odd bytes in its environment": "os.environb[b'ODD'] = b'\\xff'",
    "has a Path in sys.path": "import pathlib; sys.path.append(pathlib.Path('.'))",
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_session_works_in_a_program_that(run, tmp_path, habit):
    result = tmp_path / "result"
    run(f"""{WORK}
        {HABITS[habit]}
        try:
            crash = ray.remote(max_retries=0)(lambda: os._exit(3)).remote()
            outcome = work(), "status 3" in str(crash.future().exception(30))
        except Exception as error:
            outcome = error
        with open({str(result)!r}, "w") as file:
            file.write(repr(outcome))
    """)
    assert result.read_text() == "(5000000, True)"


def test_a_session_raises_no_warning_in_pythons_development_mode(launch):
    program = launch(WORK + "        print(work())", PYTHONDEVMODE="1", PYTHONWARNINGS="error")
    assert program.finish() == ["5000000"]
    assert [line.split()[-2:] for line in program.stderr.splitlines()] == [["measuring", "é"]]


def test_a_low_limit_on_open_files_is_raised_or_named(run):
    lines = run("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 128))
        ray.init(num_cpus=1)
        Actor = ray.remote(type("Actor", (), {}))
        actors = [Actor.remote() for _ in range(60)]
        errors = [actor.__ray_ready__.remote().future().exception(30) for actor in actors]
        print(errors[:12] == [None] * 12, all("open files" in str(e) for e in errors if e))
        for actor in actors:
            ray.kill(actor)
        print(ray.get(ray.remote(lambda: "recovered").remote(), timeout=30))
    """)
    assert lines == ["True True", "recovered"]


def test_a_reader_of_the_output_that_has_gone_does_not_stop_the_work(launch):
    program = launch("""
        input()
        talk = ray.remote(lambda: print("x" * 100_000) or 1)
        print(sum(ray.get([talk.remote() for _ in range(5)], timeout=30)), file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    """)
    program.process.stdout.close()
    program.write()
    assert (program.process.wait(60), program.stderr) == (0, "5\n")


def test_large_messages_in_both_directions_at_once_do_not_deadlock(run):
    lines = run("""
        ray.init(num_cpus=2)
        echo = ray.remote(lambda data: data)
        actor = ray.remote(type("Actor", (), {"echo": lambda self, data: data})).remote()
        refs = [call.remote(bytes(90_000)) for call in (echo, actor.echo) * 300]
        print(sum(map(len, ray.get(refs, timeout=60))))
    """)
    assert lines == [str(600 * 90_000)]


@linux_only
def test_an_idle_session_never_wakes(launch, eventually):
    program = launch(f"""{WORK}
        actor = Actor.remote()
        print(work(), ray.get(actor.size.remote([])), flush=True)
        input()
    """)
    program.read()

    def wake_ups():
        pids = [program.process.pid, *(process.pid for process in program.descendants())]
        files = [file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/status")]
        return [file.read_text().partition("voluntary_ctxt_switches")[2] for file in files]

    def quiet_for_a_second():
        try:
            before = wake_ups()
            time.sleep(1.1)
            return wake_ups() == before
        except OSError:  # A process was still ending.
            return False

    eventually(quiet_for_a_second, timeout=20)
