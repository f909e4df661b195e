"""`sunglint serve`, as run from a terminal, on files that were written for Ray."""

import concurrent.futures
import contextlib
import os
import signal
import subprocess
import sys

import httpx
import pytest
import yaml

from sunglint import cli
from sunglint.cli.serve import serve as commands
from sunglint.core import ray_alias

MAIN = """\
import asyncio, os
from ray import serve

import words

@serve.deployment(ray_actor_options={"num_cpus": 0}, user_config={"mark": "."})
class Greeter:
    def __init__(self, who):
        self.who = who

    def reconfigure(self, config):
        self.mark = config["mark"]

    async def __call__(self, request):
        if name := request.query_params.get("need"):
            return {}[name]
        if gate := request.query_params.get("gate"):
            open(gate + ".entered", "w").close()
            while not os.path.exists(gate):
                await asyncio.sleep(0.01)
        return {"text": f"{words.HELLO} {self.who}{self.mark}", "pid": os.getpid()}

app = Greeter.bind(os.environ.get("WHO", "world"))

def build(args):
    return Greeter.bind(args["who"])
"""


class Terminal:
    """A folder with an application in it, and a home that no other test's session is in."""

    def __init__(self, folder, stack):
        self.folder = folder
        self._stack = stack
        self._options = {
            "cwd": folder,
            "env": os.environ | {"SUNGLINT_HOME": str(folder / ".home")},
            "text": True,
        }
        self.write("main.py", MAIN)
        self.write("words.py", "HELLO = 'hello'")

    def write(self, name, content):
        text = content if isinstance(content, str) else yaml.safe_dump(content, sort_keys=False)
        # In one step, so that a watcher never sees half of it.
        (self.folder / "draft").write_text(text)
        (self.folder / "draft").replace(self.folder / name)

    def run(self, line, status=0):
        command = [sys.executable, "-m", "sunglint", *line.split()]
        ended = subprocess.run(command, capture_output=True, timeout=120, **self._options)
        assert ended.returncode == status, ended.stderr
        return ended.stderr if status else ended.stdout

    def launch(self, line):
        command = [sys.executable, "-m", "sunglint", *line.split()]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, **self._options)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def start_session(self):
        self.run("start --num-cpus 2")
        self._stack.callback(self.run, "stop")


@pytest.fixture
def terminal(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Terminal(tmp_path, stack)


def read_until(process, text):
    said = ""
    while text not in said:
        line = process.stderr.readline()
        assert line, f"It ended without saying {text!r}:\n{said}"
        said += line
    return said


def test_each_command_has_an_example_of_itself():
    for command in commands.registered_commands:
        name = command.name or command.callback.__name__
        assert f"sunglint serve {name}" in command.callback.__doc__.partition("Example")[2]


def test_run_is_found_from_elsewhere_drains_at_sigterm_and_leaves_its_tracebacks(
    terminal, port, client, eventually
):
    server = terminal.launch(f"serve run main:build who=you --name hi --http-port {port}")
    read_until(server, f"Application 'hi' is running at http://127.0.0.1:{port}/")
    status = yaml.safe_load(terminal.run("serve status --name hi"))
    assert status["deployments"]["Greeter"]["replica_states"] == {"RUNNING": 1}
    assert client.get("/?need=absent", headers={"x-request-id": "lost-1"}).status_code == 500
    gate = terminal.folder / "gate"
    with concurrent.futures.ThreadPoolExecutor() as threads:
        held = threads.submit(client.get, "/", params={"gate": str(gate)})
        try:
            eventually(gate.with_suffix(".entered").exists)
            server.send_signal(signal.SIGTERM)
            read_until(server, "Stopping")
            eventually(lambda: not _answers(client))
        finally:
            gate.touch()
        assert held.result().json()["text"] == "hello you."
    assert server.wait() == 0
    assert "KeyError: 'absent'" in terminal.run("logs").partition("Request lost-1")[2]


def _answers(client):
    try:
        return client.get("/").status_code == 200
    except httpx.TransportError:
        return False


def test_reload_follows_an_imported_module_and_outlives_a_broken_edit(terminal, port, client):
    server = terminal.launch(f"serve run main:app --reload --http-port {port}")
    read_until(server, "is running")
    terminal.write("words.py", "HELLO = (")
    assert "SyntaxError" in read_until(server, "goes on serving")
    assert client.get("/").json()["text"] == "hello world."
    terminal.write("words.py", "from ray import serve; serve.run(serve.deployment(dict).bind())")
    assert "calls serve.run() while it is being" in read_until(server, "goes on serving")
    terminal.write("words.py", "from ray import serve; serve.shutdown()")
    assert "calls serve.shutdown() while it is being" in read_until(server, "goes on serving")
    terminal.write("words.py", "import ray; ray.init(); HELLO = 'howdy'")
    assert "main:app calls init(), which has no effect" in read_until(server, "is running")
    assert client.get("/").json()["text"] == "howdy world."
    assert terminal.run("serve shutdown --yes") == "Serve has stopped.\n"
    assert server.wait() == 0


LATE_SHUTDOWN = """
import sys
from sunglint import cli
from sunglint.serve._control import ending

def get_when_told(ref, get=ending.get):
    sys.stdin.read()
    return get(ref)

ending.get = get_when_told
cli.main(["serve", "shutdown", "--yes"])
"""


def test_shutdown_succeeds_though_the_session_ends_before_it_has_its_answer(terminal, port):
    server = terminal.launch(f"serve run main:app --http-port {port}")
    read_until(server, "is running")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, **terminal._options}
    with subprocess.Popen([sys.executable, "-c", LATE_SHUTDOWN], **pipes) as stopper:
        assert server.wait() == 0
        assert (stopper.communicate()[0], stopper.returncode) == ("Serve has stopped.\n", 0)


def test_a_redeployed_file_changes_only_what_it_must(terminal, port, client, eventually):
    config = yaml.safe_load(terminal.run("serve build main:app main:app"))
    first, second = config["applications"]
    assert first["deployments"] == [
        {"name": "Greeter", "ray_actor_options": {"num_cpus": 0}, "user_config": {"mark": "."}}
    ]
    config["http_options"]["port"] = port
    first["runtime_env"] = {"env_vars": {"WHO": "env"}}
    terminal.write("s.yaml", config)
    assert "Run `sunglint start` first" in terminal.run("serve deploy s.yaml", status=1)
    terminal.start_session()
    terminal.run("serve deploy s.yaml")
    before = client.get("/app1").json()
    assert (before["text"], client.get("/app2").json()["text"]) == ("hello env.", "hello world.")

    first["deployments"][0]["user_config"] = {"mark": "!"}
    second["deployments"][0]["name"] = "Greter"
    terminal.write("s.yaml", config)
    refusal = terminal.run("serve deploy s.yaml", status=1)
    assert "[1].deployments[0].name: main:app has no deployment 'Greter'. Did you mean" in refusal
    assert client.get("/app1").json() == before

    config["applications"] = [first]
    first["deployments"][0]["autoscaling_config"] = {"max_replicas": 2}
    terminal.write("s.yaml", config)
    terminal.run("serve deploy s.yaml")
    assert client.get("/app1").json() == before | {"text": "hello env!"}
    assert client.get("/-/routes").json() == {"/app1": "app1"}
    assert yaml.safe_load(terminal.run("serve config")) == first

    first["deployments"][0] |= {"autoscaling_config": None, "num_replicas": 2}
    terminal.write("s.yaml", config)
    terminal.run("serve deploy s.yaml")
    pids = set()
    eventually(lambda: pids.add(client.get("/app1").json()["pid"]) or len(pids) == 2)
    assert before["pid"] in pids

    terminal.write("words.py", "HELLO = 'good day'")
    terminal.run("serve deploy s.yaml")
    assert client.get("/app1").json()["text"] == "good day env!"


def test_a_script_that_deploys_itself_when_imported_is_refused_in_its_replica(terminal):
    terminal.write(
        "script.py",
        "from ray import serve\n"
        "def helper(): ...\n"
        "serve.run(serve.deployment(lambda: helper()).bind(), route_prefix=None)\n",
    )
    assert "calls serve.run() while it is being" in terminal.run("serve run script:app", status=1)


def test_flags_that_a_modules_own_init_would_defeat_are_refused(terminal):
    terminal.write("words.py", "import ray; ray.init()")
    refusal = terminal.run("serve run main:app --metrics-export-port 0", status=1)
    assert "main:app starts its own session" in refusal


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("run absent.yaml", 2, "Cannot read absent.yaml"),
        ("run absent.yaml --name a", 2, "--name goes with an import path"),
        ("run main.py", 2, "such as main:app"),
        ("run main:app who", 2, "KEY=VALUE"),
        ("run main:app --reload --non-blocking", 2, "drop --non-blocking"),
        ("run main:app --runtime-env-json {", 2, "not valid JSON"),
        ("run main:app --app-dir absent", 2, "must be a folder"),
        ("status --address http://localhost:8265", 2, "looks like Ray's dashboard"),
        ("status", 1, "Serve is not running"),
    ],
)
def test_a_mistake_is_a_message_and_an_exit_status(
    line, status, message, terminal, monkeypatch, capsys
):
    monkeypatch.chdir(terminal.folder)
    monkeypatch.setenv("SUNGLINT_HOME", str(terminal.folder / ".home"))
    monkeypatch.setattr(ray_alias, "activate", lambda: None)  # It would outlast the test.
    with pytest.raises(SystemExit) as ended:
        cli.main(["serve", *line.split()])
    assert (ended.value.code, message in capsys.readouterr().err) == (status, True)


@pytest.mark.ray
def test_the_commands_work_on_a_ray_cluster(terminal, ray_address, port, client):
    at = f"--address {ray_address}"
    application = {
        "import_path": "main:app",
        "runtime_env": {"working_dir": ".", "env_vars": {"WHO": "Ray"}},
    }
    config = {"http_options": {"port": port}, "applications": [application]}
    terminal.write("s.yaml", config)
    terminal.write("main.py", MAIN.replace("from ray import", "from sunglint import"))
    try:
        terminal.run(f"serve deploy s.yaml {at}")
        before = client.get("/").json()
        assert before["text"] == "hello Ray."
        application["deployments"] = [{"name": "Greeter", "user_config": {"mark": "!"}}]
        terminal.write("s.yaml", config)
        terminal.run(f"serve deploy s.yaml {at}")
        assert client.get("/").json() == before | {"text": "hello Ray!"}
    finally:
        stopped = terminal.run(f"serve shutdown --yes {at}")
    assert stopped == "Serve has stopped.\n"
