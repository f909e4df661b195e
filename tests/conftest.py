"""Fixtures that every test folder shares.

A process has one session at a time. `shared_session` and `cluster` leave theirs open for the next
test that wants the same, and `start` closes whatever is open. The Ray processes behind them
outlive that connection, because they take ten seconds to start. What lasts has a SUNGLINT_HOME of
its own, or it would be other tests' "live session".
"""

import gc
import itertools
import os
import shutil
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest

import sunglint
from sunglint.core import session as core_session
from sunglint.core.resources import node_spec

ENGINES = ("embedded", "ray")
SHARED_NODE = {"num_cpus": 4, "num_gpus": 2, "resources": {"widget": 2}, "labels": {"zone": "a"}}
RAY_STORE_BYTES = 400_000_000

_left_open = {}
"""The engine that a fixture left connected, by what it is connected to."""


def pytest_addoption(parser):
    parser.addoption("--engine", choices=ENGINES, help="leave out the tests of the other engine")


def pytest_configure(config):
    config.addinivalue_line("markers", "ray: starts Ray, so runs only under tools/loopback-only")
    # The caller's shell must not send the suite to a real cluster.
    for name in ("RAY_ADDRESS", "SUNGLINT_ENGINE"):
        os.environ.pop(name, None)
    # At the low priority that Ray gives them, workers starve on a busy machine.
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
    # Set before any S3 client exists, here or in a worker: none may look for a cloud's metadata.
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def pytest_collection_modifyitems(config, items):
    def engine_of(item):
        if item.get_closest_marker("ray"):
            return "ray"
        return item.callspec.params.get("engine") if hasattr(item, "callspec") else None

    if chosen := config.getoption("engine"):
        others = [item for item in items if engine_of(item) not in (None, chosen)]
        config.hook.pytest_deselected(items=others)
        items[:] = [item for item in items if engine_of(item) in (None, chosen)]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("ray") and not _on_a_private_network():
        reason = "Ray is started only under tools/loopback-only, as `make test-ray` does"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def _on_a_private_network():
    addresses = (each.address for link in psutil.net_if_addrs().values() for each in link)
    outward = [each for each in addresses if not each.startswith(("127.", "::1", "00:00"))]
    return not outward and os.environ.get("RAY_USAGE_STATS_ENABLED") == "0"


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keep the suite away from the user's history and sessions."""
    os.environ["SUNGLINT_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(autouse=True)
def _no_session_left_by_others(request):
    """A test that does not ask for a lasting session does not find one open."""
    if not {"shared_session", "cluster"} & set(request.fixturenames):
        _close_if_left_open(*_left_open)


def _connect(key, **arguments):
    if core_session.current is None or _left_open.get(key) is not core_session.current:
        sunglint.shutdown()
        _left_open.clear()
        sunglint.init(**arguments)
        _left_open[key] = core_session.current


def _close_if_left_open(key=None):
    if key in _left_open and _left_open.pop(key) is core_session.current:
        sunglint.shutdown()


@pytest.fixture
def start():
    """`start(**init_arguments)` opens a session that ends with the test."""

    def start(**arguments):
        _close_if_left_open(*_left_open)
        sunglint.init(**{"num_cpus": 2, **arguments})

    yield start
    sunglint.shutdown()


@pytest.fixture
def session(start):
    """A session with 2 CPUs."""
    start()


@pytest.fixture(scope="session", params=["embedded", pytest.param("ray", marks=pytest.mark.ray)])
def engine(request):
    """Each engine's name in turn. Its scope makes pytest run one engine's tests together."""
    return request.param


@pytest.fixture(scope="session")
def ray_address(tmp_path_factory):
    """The address of a Ray with one SHARED_NODE, started by Sunglint in another process."""
    program = (
        "import signal, sys, sunglint\n"
        "signal.signal(signal.SIGINT, signal.SIG_IGN)\n"  # As in a script's background job.
        f"context = sunglint.init(engine='ray', object_store_memory={RAY_STORE_BYTES},\n"
        f"                        **{SHARED_NODE!r})\n"
        "print(context['address'], flush=True)\n"
        "sys.stdin.read()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    variables = os.environ | {"SUNGLINT_HOME": str(tmp_path_factory.mktemp("holder-home"))}
    with subprocess.Popen([sys.executable, "-c", program], env=variables, **pipes) as holder:
        address = holder.stdout.readline().strip()
        assert address, "Ray did not start"
        yield address
        _close_if_left_open(("shared", "ray"))


@pytest.fixture(scope="session")
def _shared_arguments(engine, request):
    if engine == "ray":
        yield {"address": request.getfixturevalue("ray_address")}
    else:
        yield {"address": "local", **SHARED_NODE}
    _close_if_left_open(("shared", engine))


@pytest.fixture
def shared_session(engine, _shared_arguments):
    """A session with one SHARED_NODE that other tests use too. Its value is the engine's name.

    No node can join it. Leave it as it was: kill your actors and remove your groups.
    """
    _connect(("shared", engine), engine=engine, **_shared_arguments)
    return engine


class LabelledCluster:
    """A head with no CPUs, and two nodes of 2 CPUs whose ids are `zones["a"]` and `zones["b"]`."""

    def __init__(self, engine):
        self.engine = engine
        self._store = RAY_STORE_BYTES // 2 if engine == "ray" else None
        head = node_spec(num_cpus=0, num_gpus=0, object_store_memory=self._store)
        self._cluster = core_session.load_engine(engine).start_cluster(head)
        self._usable = set()
        self._added = set()
        self.address = self._cluster.address
        self.head_id = self._cluster.head_id
        self.zones = {}

    def add_node(self, **arguments):
        """Add a node, with the arguments of `init`, and return its id."""
        defaults = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": self._store}
        node_id = self._cluster.add_node(node_spec(**defaults | arguments))
        self._usable.add(node_id)
        self._added.add(node_id)
        return node_id

    def remove_node(self, node_id):
        self._usable.discard(node_id)
        self._added.discard(node_id)
        self._cluster.remove_node(node_id)

    def drain_node(self, node_id, deadline_s=60):
        self._usable.discard(node_id)
        self._cluster.drain_node(node_id, deadline_s)

    def remove_others(self):
        for node_id in self._added - (self._usable & set(self.zones.values())):
            self.remove_node(node_id)

    def restore_zones(self):
        for zone in "ab":
            if self.zones.get(zone) not in self._usable:
                self.zones[zone] = self.add_node(num_cpus=2, labels={"zone": zone})

    def shutdown(self):
        self._cluster.shutdown()


@pytest.fixture(scope="session")
def _labelled_cluster(engine, private_home, tmp_path_factory):
    _close_if_left_open(*_left_open)
    home = str(tmp_path_factory.mktemp("cluster-home"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SUNGLINT_HOME", home)
        cluster = LabelledCluster(engine)
    cluster.home = home
    yield cluster
    _close_if_left_open(("cluster", engine))
    cluster.shutdown()


@pytest.fixture
def cluster(engine, _labelled_cluster, monkeypatch, eventually):
    """A LabelledCluster, with this process connected to it. Its nodes are put back afterwards.

    Other tests use it too, so `nodes()` may list dead ones.
    """
    monkeypatch.setenv("SUNGLINT_HOME", _labelled_cluster.home)
    _labelled_cluster.restore_zones()
    _connect(("cluster", engine), engine=engine, address=_labelled_cluster.address)

    def every_cpu_is_free():
        if not (is_free := sunglint.available_resources().get("CPU") == 4):
            gc.collect()  # An earlier test's actors may live on in a cycle.
        return is_free

    eventually(every_cpu_is_free)  # Ray learns late of what was freed, and of a new node's CPUs.
    yield _labelled_cluster
    _labelled_cluster.remove_others()


@pytest.fixture
def eventually():
    """`eventually(check)` returns check()'s first true value, or fails the test."""

    def eventually(check, timeout=30):
        deadline = time.monotonic() + timeout
        while not (value := check()):
            assert time.monotonic() < deadline, f"still false after {timeout} s: {check}"
            time.sleep(0.01)
        return value

    return eventually


class S3:
    """A client's view of the S3 server: `filesystem` is pyarrow's, and `bucket` exists."""

    access_key, secret_key = "test-access-key", "test-secret-key"
    region, bucket = "us-east-1", "test-bucket"

    def __init__(self, endpoint):
        from pyarrow.fs import S3FileSystem

        self.endpoint = endpoint
        self.filesystem = S3FileSystem(
            access_key=self.access_key,
            secret_key=self.secret_key,
            region=self.region,
            endpoint_override=endpoint,
            scheme="http",
            allow_bucket_creation=True,
        )
        self._numbers = itertools.count()

    def new_path(self):
        """A path on `filesystem` that no other test uses."""
        return f"{self.bucket}/test-{next(self._numbers)}"

    def uri(self, path):
        """The URI of a path on `filesystem`, with the keys and the server's address in it."""
        options = f"endpoint_override={self.endpoint}&scheme=http&region={self.region}"
        return f"s3://{self.access_key}:{self.secret_key}@{path}?{options}"

    def new_uri(self):
        return self.uri(self.new_path())


@pytest.fixture(scope="session")
def s3(tmp_path_factory, pytestconfig):
    """An S3 for a real MinIO server on loopback, which the whole session shares."""
    installed_by_ci = pytestconfig.rootpath / ".venv-programs" / "bin"
    if not (minio := shutil.which("minio") or shutil.which("minio", path=installed_by_ci)):
        reason = "needs the program minio (conda-forge's minio-server; .ci/run installs it)"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    home = tmp_path_factory.mktemp("minio")
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        endpoint = f"127.0.0.1:{vacant.getsockname()[1]}"
    settings = {
        "HOME": str(home),
        "MINIO_ROOT_USER": S3.access_key,
        "MINIO_ROOT_PASSWORD": S3.secret_key,
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
    }
    command = [minio, "server", "--address", endpoint, home / "data"]
    with subprocess.Popen(
        command, env=settings, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as server:
        try:
            said = list(itertools.takewhile(lambda line: "API:" not in line, server.stdout))
            assert server.poll() is None, "".join(["minio did not start:\n", *said])
            # It would stall once the pipe was full.
            threading.Thread(target=server.stdout.read, daemon=True).start()
            client = S3(endpoint)
            client.filesystem.create_dir(client.bucket)
            yield client
        finally:
            server.kill()
