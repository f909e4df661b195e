"""tools/loopback-only gives its command a network with nothing in it but loopback."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

TOOL = [sys.executable, str(Path(__file__).parents[2] / "tools" / "loopback-only")]
NETWORK = ["readlink", "/proc/self/ns/net"]


@pytest.fixture(scope="module", autouse=True)
def _isolation_is_possible():
    probe = isolated("true")
    if probe.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(probe.stderr)


def outside():
    """The environment of a caller that is not under the tool, as this suite may be."""
    return {name: value for name, value in os.environ.items() if name != "SUNGLINT_LOOPBACK_ONLY"}


def isolated(*command):
    return subprocess.run([*TOOL, *command], env=outside(), capture_output=True, text=True)


def test_its_own_servers_can_be_reached_and_the_callers_cannot():
    with socket.create_server(("127.0.0.1", 0)) as callers:
        source = f"""if True:
            import errno, psutil, socket
            print([name for name, link in psutil.net_if_stats().items() if link.isup])
            print(errno.errorcode[socket.socket().connect_ex({callers.getsockname()})])
            own = socket.create_server(("127.0.0.1", 0))
            print(socket.socket().connect_ex(own.getsockname()))
        """
        assert isolated(sys.executable, "-c", source).stdout == "['lo']\nECONNREFUSED\n0\n"


def test_the_command_is_told_and_gets_a_home_that_is_removed_afterwards():
    script = 'echo "$SUNGLINT_LOOPBACK_ONLY" "$RAY_USAGE_STATS_ENABLED" "$HOME"; ls "$HOME"'
    told, statistics, home, content = isolated("sh", "-c", script).stdout.split()
    assert (told, statistics, content) == ("1", "0", "ray_bootstrap_config.yaml")
    assert not os.path.exists(home)


def test_a_nested_call_stays_in_the_same_network():
    script = 'readlink /proc/self/ns/net; "$@"'
    outer, inner = isolated("sh", "-c", script, "sh", *TOOL, *NETWORK).stdout.split()
    assert outer == inner != os.readlink("/proc/self/ns/net")


@pytest.mark.parametrize(
    ("command", "status"),
    [(["sh", "-c", "exit 3"], 3), (["sh", "-c", "kill -9 $$"], 137), (["./absent"], 127), ([], 2)],
)
def test_the_status_is_what_a_shell_would_give(command, status):
    assert isolated(*command).returncode == status


def test_termination_is_passed_on_to_the_command():
    command = [*TOOL, "sh", "-c", "echo ready; exec sleep 60"]
    with subprocess.Popen(command, env=outside(), stdout=subprocess.PIPE) as tool:
        tool.stdout.readline()
        tool.terminate()
        assert tool.wait() == 128 + signal.SIGTERM


def test_nothing_is_started_where_it_cannot_isolate():
    # A process with a second thread is refused a user namespace, and `nobody` has no other way.
    source = f"""if True:
        import os, runpy, sys, threading
        main = runpy.run_path({TOOL[1]!r})["main"]
        if os.geteuid() == 0:
            os.setuid(65534)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        sys.exit(main(["echo", "started"]))
    """
    done = subprocess.run(
        [sys.executable, "-c", source], env=outside(), capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (125, "")
    assert "cannot isolate the network" in done.stderr
