"""One real session with something for every page, held open by a process of its own.

    with scenario.running(folder) as live:  # Its history goes to SUNGLINT_HOME.
        live.name, live.folder, live.facts

Nodes: a head without CPUs, and one of 2 CPUs in each of SUBCLUSTERS.
Tasks: SQUARES of `square`; one `broken`; one `flaky`, which succeeds at its second attempt; one
named HOSTILE, which prints that; and one `stranded`, pending for want of a node.
Actors: a `Keeper` named HOSTILE, which printed that and is alive.
Train: RUN_NAME, whose rank 1 is killed before step CRASH_AT; it recovers, and validates once.
Data: DATASET_NAME, of ROWS rows, on the subcluster "ingest"; "branched", a union and a join;
and a dataset that fails.
Serve: the application APP, where `Front` (fixed, behind HTTP) calls `Model` (scaled from 1 to 3).
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import sunglint

HOSTILE = '<img src=x onerror="window.hacked=1"><b>bold</b>'
SUBCLUSTERS = ("ingest", "training")
SQUARES = 40
RUN_NAME, STEPS, CRASH_AT, CHECKPOINT_EVERY = "<i>digits & co", 24, 14, 6
DATASET_NAME, ROWS = f"images {HOSTILE}", 4000
APP, REQUESTS, BAD_REQUESTS = "shop", 60, 3


class Live(NamedTuple):
    name: str
    folder: Path
    """The session's, with its history."""
    facts: dict
    """address, metrics_url, serve_url, run_path, `nodes` by subcluster, `tasks` and `actors` by
    name. All ids are hexadecimal."""


@contextlib.contextmanager
def running(scratch, metrics=False):
    """The session lives until the block ends. With `metrics`, it has an endpoint."""
    told = Path(scratch, "facts.json")
    read_end, write_end = os.pipe()
    command = [sys.executable, __file__, str(told), str(write_end), *["metrics"] * metrics]
    with (
        Path(scratch, "output").open("w+") as output,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, pass_fds=[write_end]
        ),
        os.fdopen(read_end) as ready,
    ):
        os.close(write_end)
        assert ready.readline(), Path(output.name).read_text()
        facts = json.loads(told.read_text())
        yield Live(facts["name"], Path(facts["folder"]), facts)


def _on(subcluster):
    return {"ray-subcluster": subcluster}


def _core(scratch):
    @sunglint.remote
    def square(number):
        time.sleep(0.005)
        return number * number

    @sunglint.remote(max_retries=0)
    def broken():
        print("\x1b[32m10%\r50%\rabout to\x1b[0m break\r")
        raise ValueError(HOSTILE + "\nSome advice follows, as it does in CUDA's errors." * 20)

    @sunglint.remote(retry_exceptions=True, max_retries=1)
    def flaky(mark):
        if not mark.exists():
            mark.touch()
            raise ConnectionError("The first try fails.")

    @sunglint.remote(name=HOSTILE)
    def hostile():
        print(HOSTILE)

    @sunglint.remote(label_selector=_on("absent"))
    def stranded():
        pass

    @sunglint.remote(num_cpus=0)
    class Keeper:
        def speak(self):
            print(HOSTILE)

    sunglint.get([square.remote(number) for number in range(SQUARES)])
    refs = {}
    for name, submit in [
        ("broken", broken.remote),
        ("flaky", lambda: flaky.remote(scratch / "tried")),
        (HOSTILE, hostile.remote),
    ]:
        refs[name] = submit()
        sunglint.wait([refs[name]])
    keeper = Keeper.options(name=HOSTILE).remote()
    sunglint.get(keeper.speak.remote())
    refs["stranded"] = stranded.remote()
    return refs, keeper


def _train(scratch):
    from sunglint import train
    from sunglint.train.data_parallel_trainer import DataParallelTrainer

    def loop():
        rank, first = train.get_context().get_world_rank(), 1
        if checkpoint := train.get_checkpoint():
            with checkpoint.as_directory() as folder:
                first = int(Path(folder, "step").read_text()) + 1
        print(f"rank {rank} starts at step {first} {HOSTILE}")
        for step in range(first, STEPS + 1):
            if (first, step, rank) == (1, CRASH_AT, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.01 + 0.02 * rank)
            metrics = {"loss": 1 / step, "eval": {"accuracy": step / 25}, "note": "text"}
            metrics[HOSTILE] = {3: float("nan"), 4: float("inf")}.get(step, step % 5)
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "step").write_text(str(step))
                saves = rank == 0 and step % CHECKPOINT_EVERY == 0
                saved = train.Checkpoint(folder) if saves else None
                train.report(metrics, saved, validation=saves and step == STEPS)

    def validate(checkpoint):
        return {"score": 0.75}

    return DataParallelTrainer(
        loop,
        scaling_config=train.ScalingConfig(num_workers=2, label_selector=_on("training")),
        run_config=train.RunConfig(
            RUN_NAME, str(scratch / "runs"), failure_config=train.FailureConfig(max_failures=1)
        ),
        validation_config=train.ValidationConfig(validate),
    ).fit()


def _data():
    def decode(batch):
        return batch

    class Embed:
        def __call__(self, batch):
            time.sleep(0.06)
            return batch

    def explode(row):
        raise ValueError(HOSTILE)

    images = sunglint.data.range(ROWS, override_num_blocks=20).map_batches(decode)
    images = images.map_batches(Embed, concurrency=1)
    images.context.execution_options.label_selector = _on("ingest")
    images.set_name(DATASET_NAME)
    images.take_all()
    one, two = sunglint.data.range(1), sunglint.data.range(2)
    branched = one.union(two.map(decode)).join(two, "inner", num_partitions=1, on=("id",)).limit(9)
    branched.set_name("branched")
    branched.take_all()
    with contextlib.suppress(ValueError):
        sunglint.data.range(1).map(explode).take_all()


def _serve():
    from sunglint import serve

    @serve.deployment(
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=2,
        autoscaling_config={
            "max_replicas": 3,
            "target_ongoing_requests": 2,
            "upscale_delay_s": 0,
            "downscale_delay_s": 3600,
            "look_back_period_s": 0.3,
        },
    )
    class Model:
        async def __call__(self):
            await asyncio.sleep(0.1)

    @serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=8)
    class Front:
        def __init__(self, model):
            self.model = model

        async def __call__(self, request):
            if "bad" in request.query_params:
                raise ValueError(HOSTILE)
            await self.model.remote()
            return "ok"

    with socket.create_server(("127.0.0.1", 0)) as vacant:
        port = vacant.getsockname()[1]
    serve.start(http_options={"port": port})
    serve.run(Front.bind(Model.bind()), name=APP)
    url = f"http://127.0.0.1:{port}/"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(query):
        with contextlib.suppress(urllib.error.HTTPError), opener.open(url + query, timeout=60):
            pass

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(ask, [""] * REQUESTS + ["?bad=1"] * BAD_REQUESTS))
    return url


def _until(check):
    deadline = time.monotonic() + 60
    while not check():
        assert time.monotonic() < deadline, check
        time.sleep(0.05)


def _is_served():
    from sunglint import serve
    from sunglint.util import state

    traffic = state.list_events(filters=[("kind", "=", "serve.traffic")], limit=None)
    if sum(each.fields.get("requests", 0) for each in traffic) < 2 * REQUESTS + BAD_REQUESTS:
        return False
    model = serve.status().applications[APP].deployments["Model"]
    return model.replica_states == {"RUNNING": 3}


def _main(told, ready, metrics):
    from sunglint.core.resources import node_spec
    from sunglint.engines.embedded import launcher
    from sunglint.engines.embedded.client.admin import Admin
    from sunglint.history import folders
    from sunglint.util import state

    # `cluster_utils.Cluster` cannot be given a metrics port.
    head, port = node_spec(num_cpus=0, num_gpus=0), 0 if metrics else None
    cluster = Admin(launcher.start_session(head, can_grow=True, metrics_port=port))
    nodes = {
        name: cluster.add_node(node_spec(num_cpus=2, num_gpus=0, labels=_on(name)))
        for name in SUBCLUSTERS
    }
    context = sunglint.init(address=cluster.address)
    refs, _keeper = _core(told.parent)
    _data()
    result = _train(told.parent)
    url = _serve()
    _until(_is_served)
    tasks = {each.name: each.task_id for each in state.list_tasks(limit=None) if each.name in refs}
    actors = state.list_actors(filters=[("name", "=", HOSTILE)])
    name = sunglint.core.session.engine().session.name
    folder = next(each.path for each in folders.session_folders() if Path(each.path).name == name)
    facts = {"name": name, "folder": folder, "address": cluster.address, "nodes": nodes}
    facts |= {"metrics_url": context.metrics_url, "serve_url": url, "run_path": result.path}
    facts |= {"tasks": tasks, "actors": {HOSTILE: actors[0].actor_id}}
    told.write_text(json.dumps(facts))
    os.write(ready, b"ready\n")
    sys.stdin.read()
    sunglint.shutdown()
    cluster.shutdown()


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[2]), False)
    _main(Path(sys.argv[1]), int(sys.argv[2]), metrics="metrics" in sys.argv[3:])
