"""A cluster that `ray start` made, on two machines that share no address and no temporary folder.

Each machine is a set of network, mount and process namespaces, and one cable joins them. The head
has neither Sunglint nor its dependencies, and drivers run on the other machine.
"""

import contextlib
import json
import os
import secrets
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import textwrap
import venv
from pathlib import Path

import psutil
import pytest

import sunglint

pytestmark = [pytest.mark.ray, pytest.mark.timeout(400)]

HEAD_IP, NODE_IP = "10.77.0.1", "10.77.0.2"
ADDRESS = f"{HEAD_IP}:6379"
TOKEN = secrets.token_hex(32)
ABSENT_FROM_THE_HEAD = ("sunglint", "msgspec", "cloudpickle", "tblib", "platformdirs")


class Machine:
    def __init__(self, python, scratch, stack):
        self.python, self.scratch = python, scratch
        private = ["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        setup = 'mount -t tmpfs tmpfs "$0" && ip link set lo up && echo ready && exec cat'
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        # Everything on the machine ends with this process, and it ends with its input.
        first = subprocess.Popen(["unshare", *private, "sh", "-c", setup, scratch], **pipes)
        stack.enter_context(first)
        assert first.stdout.readline() == b"ready\n"
        self.pid = psutil.Process(first.pid).children()[0].pid

    def run(self, *command, status=0, **variables):
        single_machine = ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "GLOO_SOCKET_IFNAME", "PYTHONPATH")
        inherited = {key: value for key, value in os.environ.items() if key not in single_machine}
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--pid"]
        # Ray's daemons would hold a pipe open.
        with tempfile.TemporaryFile("w+") as output:
            ended = subprocess.run(
                [*enter, "env", f"--chdir={self.scratch}", *map(str, command)],
                env=inherited | {"TMPDIR": self.scratch, "RAY_AUTH_TOKEN": TOKEN} | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                timeout=300,
            )
            output.seek(0)
            text = output.read()
        assert ended.returncode == status, text
        return text

    def ray(self, *arguments):
        return self.run(self.python, "-m", "ray.scripts.scripts", *arguments)

    def drive(self, program, *arguments, **options):
        program = textwrap.dedent(program)
        return self.run(self.python, "-c", program, *arguments, RAY_ADDRESS=ADDRESS, **options)


@pytest.fixture(scope="module")
def head_packages(tmp_path_factory):
    """The site-packages of a virtual environment that has all of ours but Sunglint's own."""
    root = tmp_path_factory.mktemp("head")
    venv.create(root, symlinks=True)
    [packages] = root.glob("lib/*/site-packages")
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if not any(name in entry.name.lower() for name in ABSENT_FROM_THE_HEAD):
            (packages / entry.name).symlink_to(entry)
    return packages


@pytest.fixture(scope="module")
def node(request):
    """The machine that is not the head. The head has the label role=head."""
    missing = [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]
    if missing or os.geteuid() != 0:
        reason = f"two network namespaces need {', '.join(missing) or 'root'}"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    head_python = request.getfixturevalue("head_packages").parents[2] / "bin" / "python"
    with contextlib.ExitStack() as stack:
        # Short, for the sake of Ray's sockets.
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="sg", dir="/tmp"))
        head, node = Machine(head_python, scratch, stack), Machine(sys.executable, scratch, stack)
        ends = [["cable", "netns", str(machine.pid)] for machine in (head, node)]
        subprocess.run(
            ["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]], check=True
        )
        for machine, ip in ((head, HEAD_IP), (node, NODE_IP)):
            machine.run("ip", "address", "add", f"{ip}/24", "dev", "cable")
            machine.run("ip", "link", "set", "cable", "up")
        assert "No module named" in head.run(head.python, "-c", "import sunglint", status=1)
        size = ("--num-cpus=2", "--object-store-memory=200000000", "--disable-usage-stats")
        as_head = ("--head", f"--dashboard-host={HEAD_IP}", "--labels=role=head")
        head.ray("start", *as_head, f"--node-ip-address={HEAD_IP}", *size)
        as_node = (f"--address={ADDRESS}", "--labels=role=node", '--resources={"driver": 1}')
        node.ray("start", *as_node, f"--node-ip-address={NODE_IP}", *size)
        yield node


def test_a_submitted_job_runs_on_a_node_without_sunglint_and_keeps_its_history(node, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (tmp_path / "extra").mkdir()
    (tmp_path / "extra" / "__init__.py").write_text("WORD = 'extra'")
    (project / "job.py").write_text(
        textwrap.dedent("""
        import numpy as np
        import sunglint as ray

        class Refusal(Exception): ...

        @ray.remote(label_selector={"role": "head"})
        class Far:
            def describe(self, array):
                import extra
                print("hello from the head")
                return ray.util.get_node_ip_address(), int(array.sum()), extra.WORD

            def refuse(self):
                raise Refusal

        far = Far.remote()
        print("result:", ray.get(far.describe.remote(ray.put(np.ones(500_000)))))
        try:
            ray.get(far.refuse.remote())
        except Refusal:
            print("caught in", ray.util.get_node_ip_address())
        """)
    )
    home = f"{node.scratch}/home"
    environment = {"py_modules": [str(tmp_path / "extra")], "env_vars": {"SUNGLINT_HOME": home}}
    output = node.ray(
        *("job", "submit", f"--address=http://{HEAD_IP}:8265", f"--working-dir={project}"),
        *(f"--runtime-env-json={json.dumps(environment)}", '--entrypoint-resources={"driver": 1}'),
        *("--", sys.executable, "job.py"),
    )
    assert f"result: ('{HEAD_IP}', 500000, 'extra')" in output
    assert f"ip={HEAD_IP}) hello from the head" in output
    assert f"caught in {NODE_IP}" in output
    listing = ("-m", "sunglint", "list", "tasks", "--format", "json")
    rows = json.loads(node.run(sys.executable, *listing, SUNGLINT_HOME=home))
    assert sorted((row["name"], row["state"]) for row in rows if row["worker_pid"]) == [
        ("Far.__init__", "FINISHED"),
        ("Far.describe", "FINISHED"),
        ("Far.refuse", "FAILED"),
    ]


def test_the_libraries_work_across_machines_and_refuse_a_folder_that_is_not_shared(node, tmp_path):
    program = """
        import json, sys, tempfile, urllib.request
        import sunglint as ray
        from sunglint import serve, train
        from sunglint.train.torch import TorchTrainer

        def loop():
            import torch
            rows = train.get_dataset_shard("train").iter_rows()
            total = torch.tensor(sum(row["id"] for row in rows))
            torch.distributed.all_reduce(total)
            addresses = [None, None]
            torch.distributed.all_gather_object(addresses, ray.util.get_node_ip_address())
            with tempfile.TemporaryDirectory() as folder:
                checkpoint = train.Checkpoint.from_directory(folder)
                train.report({"seen": [total.item(), sorted(addresses)]}, checkpoint=checkpoint)

        def fit(folder):
            return TorchTrainer(
                loop,
                datasets={"train": ray.data.range(100)},
                scaling_config=train.ScalingConfig(
                    num_workers=2, placement_strategy="STRICT_SPREAD"
                ),
                run_config=train.RunConfig(storage_path=folder),
            ).fit()

        for write in (fit, ray.data.range(10).write_parquet):
            try:
                write(tempfile.mkdtemp())
            except (ValueError, train.ControllerError) as error:
                print("refused:", error)
        print("trained:", fit(sys.argv[1]).metrics["seen"])

        @serve.deployment(ray_actor_options={"label_selector": {"role": "head"}})
        def where(request):
            return ray.util.get_node_ip_address()

        serve.run(where.bind())
        print("served:", urllib.request.urlopen("http://127.0.0.1:8000/").read().decode())
        serve.shutdown()
    """
    output = node.drive(program, tmp_path)
    refusals = [line for line in output.splitlines() if line.startswith("refused:")]
    assert ["on this machine but not on" in line for line in refusals] == [True, True], output
    assert f"trained: [4950, ['{HEAD_IP}', '{NODE_IP}']]" in output
    assert f"served: {HEAD_IP}" in output


def test_serve_answers_on_each_machine_and_outlives_the_program_that_started_it(node):
    deploying = """
        import signal
        import sunglint as ray
        from sunglint import serve

        @serve.deployment(ray_actor_options={"label_selector": {"role": "node"}})
        def back():
            return ray.util.get_node_ip_address()

        @serve.deployment(ray_actor_options={"label_selector": {"role": "head"}})
        class Front:
            def __init__(self, back):
                self.back = back

            async def __call__(self, request):
                size = len(await request.body())
                return f"{size} {ray.util.get_node_ip_address()} {await self.back.remote()}"

        serve.start(http_options={"host": "0.0.0.0"})
        serve.run(Front.bind(back.bind()))
        signal.raise_signal(signal.SIGTERM)
    """
    calling = """
        import os, sys, time, urllib.request
        import sunglint as ray
        from sunglint import serve
        from sunglint.serve._control.launch import CONTROLLER_NAME, NAMESPACE

        def ask_each_ingress():
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            for ip in sys.argv[1:]:
                print("served:", opener.open(f"http://{ip}:8000/", bytes(2**20)).read().decode())

        ask_each_ingress()
        controller = ray.get_actor(CONTROLLER_NAME, NAMESPACE)
        print("controller:", ray.get(controller.__ray_call__.remote(
            lambda _: ray.util.get_node_ip_address()
        )))
        ray.kill(controller, no_restart=False)
        ask_each_ingress()
        replicas = ray.get(controller.table.remote()).apps["default"].replicas
        [back] = [each for each in replicas if each.deployment == "back"]
        named = ray.util.list_named_actors(all_namespaces=True)
        [name] = [each["name"] for each in named if each["name"].endswith(back.replica_id)]
        folder = os.path.dirname(back.address.path)
        assert os.path.exists(folder)
        ray.kill(ray.get_actor(name, NAMESPACE))
        while os.path.exists(folder):
            time.sleep(0.05)
        ask_each_ingress()
        print("ingresses:", [status.value for status in serve.status().proxies.values()])
        serve.shutdown()
    """
    node.drive(deploying, status=signal.SIGTERM)  # Ray's handler exits with the signal's number.
    output = node.drive(calling, HEAD_IP, NODE_IP)
    assert output.count(f"served: {2**20} {HEAD_IP} {NODE_IP}") == 6, output
    assert f"controller: {HEAD_IP}" in output
    assert "ingresses: ['HEALTHY', 'HEALTHY']" in output


@pytest.mark.parametrize(
    ("files", "difference"),
    [
        (
            {"sunglint/__init__.py": "", "sunglint/_version.py": "__version__ = '0.0.1'"},
            f"the node has Sunglint 0.0.1 and the driver has {sunglint.__version__}",
        ),
        (
            {"msgspec-0.9.dist-info/METADATA": "Name: msgspec\nVersion: 0.9"},
            "the node has msgspec 0.9 and the driver has 0.",
        ),
    ],
    ids=["sunglint", "dependency"],
)
def test_a_mismatch_names_both_sides(node, head_packages, files, difference):
    program = """
        import sunglint as ray
        on_head = ray.remote(label_selector={"role": "head"})
        actor = on_head(type("Actor", (), {})).remote()
        for ref in (on_head(lambda: 0).remote(), actor.__ray_ready__.remote()):
            try:
                ray.get(ref, timeout=100)
            except ray.exceptions.RuntimeEnvSetupError as error:
                print("caught:", error)
    """
    for name, text in files.items():
        (head_packages / name).parent.mkdir(exist_ok=True)
        (head_packages / name).write_text(text)
    try:
        output = node.drive(program)
    finally:
        shutil.rmtree((head_packages / name).parent)
    caught = [line for line in output.splitlines() if line.startswith("caught:")]
    assert [difference in line for line in caught] == [True, True], output


@pytest.mark.parametrize("token", ["", "0" * 64], ids=["none", "wrong"])
def test_a_driver_without_the_clusters_token_is_told_so(node, tmp_path, token):
    program = "import sunglint; sunglint.init()"
    output = node.drive(program, status=1, HOME=str(tmp_path), RAY_AUTH_TOKEN=token)
    assert f"sunglint.exceptions.AuthenticationError: The Ray cluster at {ADDRESS}" in output
