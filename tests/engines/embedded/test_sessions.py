"""A session starts anywhere, keeps to itself, and ends without a trace."""

import gc
import os
import shutil
import stat
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest

import sunglint as ray
from sunglint.exceptions import ActorHandleNotFoundError, GetTimeoutError, RayError

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@ray.remote
def call(function, *args):
    return function(*args)


@ray.remote
class Actor:
    def call(self, function, *args):
        return function(*args)


def exercise():
    actor = Actor.remote()
    refs = [call.remote(len, ray.put(bytes(1_000_000))), actor.call.remote(int, "2")]
    assert [ref.future().result(30) for ref in refs] == [1_000_000, 2]
    return actor


def test_a_script_needs_neither_init_nor_a_main_guard(launch):
    program = launch("""
        print("top level ran")
        OFFSET = 1

        class Custom(Exception):
            pass

        def helper(x):
            return x + OFFSET

        @ray.remote
        def task(x):
            if x is None:
                raise Custom
            return helper(x)

        print(ray.is_initialized(), ray.get(task.remote(1)), ray.is_initialized())
        try:
            ray.get(task.remote(None))
        except Custom:
            print("caught")
    """)
    assert program.finish() == ["top level ran", "False 2 True", "caught"]
    assert program.stderr == ""


def test_workers_have_the_drivers_imports_folder_and_environment(run, tmp_path):
    (tmp_path / "sibling.py").write_text("def where(): import os; return os.getcwd()")
    lines = run("""
        import sibling
        os.environ["SETTING"] = "on"
        ray.init(num_cpus=1)
        print(ray.get(ray.remote(lambda: (sibling.where(), os.environ["SETTING"])).remote()))
    """)
    assert lines == [str((str(tmp_path.resolve()), "on"))]


def test_a_users_file_with_a_standard_modules_name_does_not_break_the_engine(run, tmp_path):
    (tmp_path / "cwd").mkdir()
    for name in ("socket", "select", "random", "sqlite3", "pickle"):
        (tmp_path / "cwd" / f"{name}.py").write_text("raise SystemExit('shadowed')")
    lines = run("os.chdir('cwd'); print(ray.get(ray.remote(lambda: 1).remote(), timeout=30))")
    assert lines == ["1"]


def test_init_and_shutdown_can_be_repeated_without_leaking(shared_memory):
    def cycle():
        with ray.init(num_cpus=2) as context:
            name = ray.get_runtime_context().get_session_name()
            exercise()
        assert not Path(context["session_dir"]).exists()
        assert not shared_memory(name).exists()
        gc.collect()
        me = psutil.Process()
        return set(me.children(recursive=True)), threading.active_count(), me.num_fds()

    children = set(psutil.Process().children(recursive=True))
    first = cycle()
    assert first[0] <= children
    assert [cycle() for _ in range(4)] == [first] * 4
    assert not ray.is_initialized()


def test_refs_and_handles_of_an_ended_session_are_refused(start):
    start()
    actor, ref = exercise(), ray.put("old")
    ray.shutdown()
    start()
    fresh = [ray.put("new") for _ in range(10)]
    with pytest.raises(ActorHandleNotFoundError):
        ray.get(actor.call.remote(int), timeout=20)
    for use in (lambda: ref, lambda: call.remote(str, ref), lambda: call.remote(ray.get, [ref])):
        with pytest.raises((RayError, ValueError), match="session") as caught:
            ray.get(use(), timeout=20)
        assert not isinstance(caught.value, GetTimeoutError)
    ref = actor = caught = None
    gc.collect()
    assert ray.get(fresh) == ["new"] * 10


def test_a_session_outlives_the_thread_that_started_it(start):
    thread = threading.Thread(target=lambda: (start(), exercise()))
    thread.start()
    thread.join()
    exercise()


def test_a_session_opens_no_network_socket(launch):
    program = launch("""
        actor = ray.remote(type("Actor", (), {})).remote()
        ray.get([actor.__ray_ready__.remote(), ray.remote(lambda: 1).remote()])
        print("up", flush=True)
        input()
    """)
    program.read()
    processes = [psutil.Process(program.process.pid), *program.descendants()]
    assert len(processes) >= 4
    assert [found for each in processes for found in each.net_connections("inet")] == []


@linux_only
def test_the_sessions_folders_and_sockets_are_private_whatever_the_umask(launch, shared_memory):
    program = launch("""
        os.umask(0)
        print(ray.init(num_cpus=1)["session_dir"])
        actor, ref = ray.remote(type("Actor", (), {})).remote(), ray.put(bytes(5_000_000))
        ray.get(actor.__ray_ready__.remote())
        print(ray.get_runtime_context().get_session_name(), flush=True)
        input()
    """)
    folders = [Path(program.read()), shared_memory(program.read())]
    sockets = {c.laddr for each in program.descendants() for c in each.net_connections("unix")}
    # An abstract socket has no permissions at all.
    assert not [name for name in sockets if name.startswith("@")]
    folders += [Path(name).parent for name in sockets if name and not name.startswith("/proc/")]
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in folders} == {0o700}


def test_a_forked_child_of_the_driver_leaves_the_session_alone(run):
    lines = run("""
        import multiprocessing
        ray.init(num_cpus=1)
        ref = ray.put(bytes(5_000_000))
        actor = ray.remote(type("Actor", (), {})).remote()
        ray.get(actor.__ray_ready__.remote())
        if (child := os.fork()) == 0:
            del ref, actor
            sys.exit()
        os.waitpid(child, 0)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(abs, [-1]))
            print(ray.get([ray.remote(len).remote(ref), actor.__ray_ready__.remote()]))
            ray.shutdown()
    """)
    assert lines == ["[1]", "[5000000, True]"]


def test_a_forked_child_does_not_keep_a_killed_drivers_session_alive(launch, eventually, running):
    program = launch("""
        ray.get(ray.remote(lambda: 1).remote())
        if (child := os.fork()) == 0:
            sys.stdin.read()
            os._exit(0)
        print(child, flush=True)
        time.sleep(60)
    """)
    child = psutil.Process(int(program.read()))
    processes = program.descendants()
    program.process.kill()
    eventually(lambda: running(processes) == [child], timeout=10)
    program.process.stdin.close()


def test_a_session_works_in_a_jupyter_kernel(tmp_path, eventually, running):
    from jupyter_client.manager import KernelManager

    def execute(cell):
        shown = []

        def show(message):
            if message["msg_type"] == "stream":
                shown.append(message["content"]["text"])

        reply = client.execute_interactive(cell, output_hook=show, timeout=60)["content"]
        assert reply["status"] == "ok", reply
        return "".join(shown)

    sockets = tempfile.mkdtemp()  # Shorter than tmp_path.
    kernel = KernelManager(transport="ipc", ip=f"{sockets}/kernel")
    kernel.start_kernel(cwd=str(tmp_path), env=os.environ | {"IPYTHONDIR": str(tmp_path)})
    client = kernel.client()
    client.start_channels()
    try:
        client.wait_for_ready(60)
        execute("import time, sunglint as ray\nray.init(num_cpus=2)")
        for version in ("first", "second"):
            execute(f"@ray.remote\ndef greet(): print('from the {version} task'); return 1")
            assert f"from the {version} task" in execute("ray.get(greet.remote())")
        assert "awaited 1" in execute("print('awaited', await greet.remote())")

        started = tmp_path / "started"
        client.execute(
            "actor = ray.remote(type('Actor', (), {})).remote()\n"
            "ray.get(actor.__ray_ready__.remote())\n"
            "ray.get(ray.remote(lambda: (open('started', 'w'), time.sleep(60))).remote())",
            stop_on_error=False,
        )
        eventually(started.exists)
        kernel.interrupt_kernel()
        assert client.get_shell_msg(timeout=30)["content"]["ename"] == "KeyboardInterrupt"
        assert "True" in execute("print(ray.get(actor.__ray_ready__.remote()))")
        processes = psutil.Process(kernel.provisioner.pid).children(recursive=True)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
        shutil.rmtree(sockets)
    eventually(lambda: not running(processes), timeout=10)
