"""Deployments that size themselves: live load, custom policies, faults and explanations."""

import asyncio
import concurrent.futures
import contextlib
import functools
import json
import os
import re
import signal
import threading
import time

import httpx
import psutil
import pytest

import sunglint
from sunglint import serve
from sunglint.cli import main
from sunglint.cli.history_options import reading
from sunglint.core import session
from sunglint.serve._autoscaling import custom, journal, sender
from sunglint.serve._control.launch import CONTROLLER_NAME, NAMESPACE
from sunglint.serve._files.config import check_config
from sunglint.serve._files.deploying import deploy_config
from sunglint.serve._files.document import read_document
from sunglint.serve.autoscaling_policy import merge_windows

AT_ONCE = {"upscale_delay_s": 0, "downscale_delay_s": 0, "look_back_period_s": 0.3}

PAIR_APP = """
from sunglint import serve

scaled = serve.deployment(autoscaling_config={"max_replicas": 3}, ray_actor_options={"num_cpus": 0})

@scaled
def back():
    pass

@scaled
class front:
    def __init__(self, back):
        pass

def together(contexts):
    return {key: len(contexts) if key.name == "front" else "more" for key in contexts}, None

app = front.bind(back.bind())
"""
PAIR_YAML = """
proxy_location: Disabled
applications:
  - import_path: pair_app:app
    route_prefix: null
    autoscaling_policy: {policy_function: "pair_app:together"}
"""


def deploy(target, *arguments, name="default", **settings):
    deployment = serve.deployment(
        name="d",
        ray_actor_options={"num_cpus": 0},
        autoscaling_config={"max_replicas": 4, **settings},
    )
    return serve.run(deployment(target).bind(*arguments), name=name, route_prefix=None)


def status(app="default", deployment="d"):
    return serve.status().applications[app].deployments[deployment]


def has(count, app="default", deployment="d"):
    expected = {"RUNNING": count} if count else {}
    return lambda: status(app, deployment).replica_states == expected


def says(text, app="default", deployment="d"):
    return lambda: text in status(app, deployment).message


def in_controller(function):
    controller = sunglint.get_actor(CONTROLLER_NAME, NAMESPACE)
    return sunglint.get(controller.__ray_call__.remote(function))


@contextlib.contextmanager
def clients(count, handle):
    ended = threading.Event()

    def keep_calling():
        while not ended.is_set():
            handle.remote().result()

    threads = [threading.Thread(target=keep_calling) for _ in range(count)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        ended.set()
        for thread in threads:
            thread.join()


@pytest.fixture
def explain(capsys):
    def explain(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main(["serve", "explain", *arguments])
        assert (ending.value.code or 0) == status
        output = capsys.readouterr()
        return output.err if status else output.out

    return explain


@pytest.fixture
def on_each_engine(shared_session):
    serve.start(proxy_location="Disabled")
    yield
    serve.shutdown()


@pytest.fixture
def held(gate):
    """A deployment class whose calls wait at the gate that is bound into it."""

    class Held:
        def __init__(self, gate):
            self.gate = gate

        async def __call__(self):
            await self.gate.enter.remote(os.getpid())
            return os.getpid()

    return Held


@pytest.mark.usefixtures("on_each_engine")
def test_a_backlog_wakes_several_replicas_which_go_when_it_has(
    shared_session, held, gate, eventually
):
    gate, most = gate(), 2 if shared_session == "ray" else 4  # Ray's processes are slow to start.
    handle = deploy(held, gate, min_replicas=0, max_replicas=most, **AT_ONCE)
    assert has(0)()
    responses = [handle.remote() for _ in range(100)]
    assert len(set(sunglint.get(gate.until.remote(5 * most), timeout=90))) == most
    gate.open.remote()
    assert len({response.result() for response in responses}) == most
    eventually(has(0))


@pytest.mark.usefixtures("on_each_engine")
def test_a_custom_policy_gets_custom_metrics_its_arguments_and_its_state(eventually, explain):
    class Reporting:
        def record_autoscaling_stats(self):
            return {"backlog": 1.5, "bad": "many"}

    class ByBacklog:
        def __init__(self, most):
            self.most = most

        def __call__(self, context):
            calls = context.policy_state.get("calls", 0) + 1
            if calls < 3 or "backlog" not in context.aggregated_metrics:
                return context.target_num_replicas, {"calls": calls}
            means = context.aggregated_metrics["backlog"]
            assert set(means) <= set(context.running_replicas)
            latest = merge_windows(context.raw_metrics["backlog"], 1000)[-1]
            assert abs(latest.timestamp - context.current_time) < 2000
            return min(self.most, sum(means.values())), {"calls": calls}

    policy = {"policy_function": ByBacklog, "policy_kwargs": {"most": 2}}
    deploy(Reporting, policy=policy, upscale_delay_s=0, metrics_interval_s=0.1)
    eventually(has(2), timeout=90)
    reason = "1 → 2: the policy asked for 1.5; the replicas' metrics add up to backlog=1.5\n"
    eventually(lambda: reason in explain("default"))
    eventually(says("record_autoscaling_stats() gave 'bad': 'many'"))
    eventually(lambda: "policy" not in status().message)


@pytest.mark.usefixtures("no_serve_yet")
class TestEmbedded:
    def test_a_replica_of_a_deleted_application_still_wakes_what_it_calls(self, gate, eventually):
        async def relaying(gate, handle):
            await gate.enter.remote()
            return await handle.remote()

        gate, back = gate(), deploy(lambda: "awake", min_replicas=0)
        response = deploy(relaying, name="front").remote(gate, back)
        sunglint.get(gate.until.remote(1), timeout=60)
        serve.delete("front", _blocking=False)
        eventually(lambda: serve.status().applications["front"].status == "DELETING")
        gate.open.remote()
        assert response.result() == "awake"

    def test_ten_clients_bring_four_replicas_and_the_history_says_why(self, eventually, explain):
        async def slow():
            await asyncio.sleep(0.3)

        def load(controller):
            return controller._supervisor.autoscaler._scalers["burst", "d"].load

        handle = deploy(slow, name="burst")
        eventually(lambda: in_controller(lambda controller: load(controller).reporters()))
        with clients(10, handle):
            eventually(has(4, "burst"))
        assert re.search(
            r"  d  \d → 4: [\d.]+ ongoing over the last [\d.]+ s.*target 2", explain("burst")
        )
        assert "Did you mean 'burst'?" in explain("brust", status=1)
        # Reports that come after the delete are not kept.
        eventually(lambda: in_controller(lambda controller: load(controller).finished(60)) >= 10)
        serve.delete("burst")
        sunglint.shutdown()

        decisions = json.loads(explain("burst", "--format", "json"))
        assert (decisions[0]["from"], decisions[-1]["to"]) == (1, 4)
        assert decisions[0]["inputs"]["replicas_reporting"] == 1
        with reading(None, 30) as history:
            recorded = journal.recorded_load(history, "burst")["d"]
        assert (recorded.config, recorded.max_ongoing_requests) == ({"max_replicas": 4}, 5)
        assert sum(each.arrivals for each in recorded.intervals) >= 10
        assert max(each.peak for each in recorded.intervals) >= 10

    def test_requests_count_once_and_also_on_a_blocked_replica(self, tmp_path, eventually):
        seen, release = tmp_path / "seen", tmp_path / "release"

        async def blocking():
            while not release.exists():
                time.sleep(0.01)

        def watching(context):
            counts = context.total_running_requests, context.total_queued_requests
            with seen.open("a") as file:
                print(*(round(float(count), 3) for count in counts), file=file)
            return 1, {}

        def last_seen(*counts):
            return lambda: seen.exists() and seen.read_text().split()[-2:] == list(counts)

        handle = deploy(blocking, policy={"policy_function": watching}, **AT_ONCE)
        responses = [handle.remote()]
        eventually(last_seen("1.0", "0.0"))
        responses += [handle.remote() for _ in range(11)]
        eventually(last_seen("1.0", "11.0"))
        release.touch()
        assert [response.result() for response in responses] == [None] * 12
        eventually(last_seen("0.0", "0.0"))

    def test_the_queue_of_a_killed_process_stops_counting(self, held, gate, eventually):
        @sunglint.remote(num_cpus=0)
        class Caller:
            def flood(self, handle):
                self.responses = [handle.remote() for _ in range(50)]

        gate, caller = gate(), Caller.remote()
        caller.flood.remote(deploy(held, gate, max_replicas=2, **AT_ONCE))
        eventually(has(2))
        sunglint.kill(caller)
        eventually(has(1))

    def test_the_queue_of_a_killed_replica_stops_counting(self, held, gate, eventually):
        class Flooding:
            def __call__(self, handle):
                self.responses = [handle.remote() for _ in range(50)]
                return os.getpid()

            def lifelines(self):
                return len(sender.current()._lifeline)

        back = deploy(held, gate(), max_replicas=2, **AT_ONCE)
        front = deploy(Flooding, name="front", max_replicas=1)
        pid = front.remote(back).result()
        eventually(has(2))
        assert front.lifelines.remote().result() == 0  # On Ray, each would cost an actor.
        os.kill(pid, signal.SIGKILL)
        eventually(has(1))

    def test_a_new_controller_hears_of_requests_that_began_before_it(self, held, gate, eventually):
        gate = gate()
        handle = deploy(held, gate, max_replicas=2, **AT_ONCE)
        responses = [handle.remote() for _ in range(10)]
        sunglint.get(gate.until.remote(10), timeout=60)
        os.kill(in_controller(lambda _: os.getpid()), signal.SIGKILL)

        def ongoing(controller):
            scaler = controller._supervisor.autoscaler._scalers.get(("default", "d"))
            return scaler and (facts := scaler.facts()) and facts.ongoing

        eventually(lambda: in_controller(ongoing) == 10)
        assert has(2)()
        gate.open.remote()
        assert len({response.result() for response in responses}) == 2
        eventually(has(1))

    def test_a_bad_policy_holds_only_its_own_deployment_and_recovers(self, tmp_path, eventually):
        def following(context, orders):
            def order():
                return (tmp_path / orders).read_text()

            if order() == "exit":
                os._exit(3)
            if order() == "raise":
                raise LookupError("no such tariff")
            return json.loads(order()), {}

        def give(orders, order):
            (tmp_path / "next").write_text(order)
            (tmp_path / "next").replace(tmp_path / orders)

        for app in ("bad", "good"):
            give(app, "2")
            policy = {"policy_function": following, "policy_kwargs": {"orders": app}}
            deploy(lambda: None, name=app, policy=policy, initial_replicas=2, **AT_ONCE)
        for order, complaint, size in [
            ("raise", "following raised LookupError: no such tariff", 1),
            ("NaN", "must return a finite number of replicas, not nan", 2),
            ("exit", "lost its process", 1),
        ]:
            give("bad", order)
            eventually(says(complaint, "bad"))
            give("good", str(size))
            eventually(has(size, "good"))
            assert has(2, "bad")()
        give("bad", "1")
        eventually(has(1, "bad"))
        eventually(lambda: status("bad").message == "")

    def test_a_policy_that_spins_is_replaced_and_gets_its_state_back(self, tmp_path, eventually):
        def impatient(_):
            custom.SLOW_AFTER_S, custom.HUNG_AFTER_S = 0.1, 1

        def spins_once(context):
            if not (tmp_path / "watched").exists():
                return 1, {}
            if context.policy_state and not (tmp_path / "spun").exists():
                (tmp_path / "spun").touch()
                while True:
                    pass
            return context.policy_state.get("next", 1), {"next": 2}

        serve.start(proxy_location="Disabled")
        in_controller(impatient)
        deploy(lambda: None, policy={"policy_function": spins_once}, **AT_ONCE)
        (tmp_path / "watched").touch()
        eventually(says("answer"))
        eventually(has(2))
        eventually(lambda: status().message == "")

    def test_an_applications_policy_sizes_its_deployments_together(self, tmp_path, eventually):
        (tmp_path / "pair_app.py").write_text(PAIR_APP)
        (tmp_path / "pair.yaml").write_text(PAIR_YAML)
        deploy_config(
            check_config(read_document(str(tmp_path / "pair.yaml"))), str(tmp_path), prune=True
        )
        eventually(has(2, deployment="front"))
        eventually(says("must return a finite number of replicas, not 'more'", deployment="back"))
        assert (has(1, deployment="back")(), status(deployment="front").message) == (True, "")

    def test_a_policys_process_ends_with_a_redeploy_a_restart_or_a_delete(
        self, tmp_path, eventually
    ):
        def signing(context):
            (tmp_path / str(os.getpid())).touch()
            return 1, {}

        def only_the_last_of(count):
            pids = [int(each.name) for each in tmp_path.iterdir()]
            return len(pids) == count and sum(map(psutil.pid_exists, pids)) == 1

        for count in (1, 2):
            deploy(lambda: None, policy={"policy_function": signing})
            eventually(functools.partial(only_the_last_of, count))
        os.kill(in_controller(lambda _: os.getpid()), signal.SIGKILL)
        eventually(lambda: only_the_last_of(3))
        serve.delete("default")
        eventually(lambda: not any(psutil.pid_exists(int(e.name)) for e in tmp_path.iterdir()))

    def test_a_policy_that_cannot_be_imported_does_not_keep_its_deployment_asleep(self, eventually):
        policy = {"policy_function": "no_such_module:policy"}
        assert deploy(lambda: "awake", min_replicas=0, policy=policy).remote().result() == "awake"
        eventually(says("could not be loaded: ModuleNotFoundError"))

    def test_stats_that_raise_or_hang_are_shown_while_scaling_goes_on(self, gate, eventually):
        class Faulty:
            def __init__(self, gate):
                self.gate, self.hangs = gate, False

            async def __call__(self):
                self.hangs = True
                await self.gate.enter.remote()

            async def record_autoscaling_stats(self):
                if not self.hangs:
                    raise OSError("no sensor")
                await self.gate.enter.remote()
                return {}

        gate = gate()
        handle = deploy(Faulty, gate, max_replicas=2, **AT_ONCE)
        eventually(says("record_autoscaling_stats() raised OSError: no sensor"))
        responses = [handle.remote() for _ in range(10)]
        eventually(has(2))
        eventually(says("record_autoscaling_stats() has not returned after 2 s"))
        gate.open.remote()
        assert [response.result() for response in responses] == [None] * 10
        eventually(lambda: status().message == "")


def test_an_ingress_reports_its_queue_and_rejections_and_then_falls_silent(
    start, port, client, tmp_path, eventually
):
    entered, release = tmp_path / "entered", tmp_path / "release"

    @serve.deployment(
        max_ongoing_requests=1,
        max_queued_requests=1,
        ray_actor_options={"num_cpus": 0},
        autoscaling_config={"min_replicas": 0, "max_replicas": 1, **AT_ONCE},
    )
    def d():
        entered.touch()
        while not release.exists():
            time.sleep(0.01)

    def scraped(name):
        text = httpx.get(session.engine().session.metrics_url, trust_env=False, verify=False).text
        return sum(map(float, re.findall(rf"serve_autoscaling_{name}{{.*}} (\S+)", text)))

    def load(controller):
        load = controller._supervisor.autoscaler._scalers["default", "d"].load
        return load.finished(60), load.rejected(60)

    sunglint.shutdown()
    start(metrics_export_port=0)
    serve.start(http_options={"port": port})
    serve.run(d.bind())
    with concurrent.futures.ThreadPoolExecutor() as pool:
        replies = [pool.submit(client.get, "/")]
        eventually(lambda: scraped("target_replicas") == 1 and has(1)())
        eventually(entered.exists)  # The ingress hears of the replica after the controller does.
        replies.append(pool.submit(client.get, "/"))
        eventually(lambda: scraped("total_requests") == 2)
        assert [client.get("/").status_code for _ in range(3)] == [503] * 3
        release.touch()
        assert [reply.result().status_code for reply in replies] == [200, 200]
    eventually(lambda: in_controller(load) == (2, 3))
    eventually(has(0))
    assert scraped("handle_metrics_delay_ms_count") > 0

    def is_asleep(controller):
        return controller._supervisor.autoscaler._scalers["default", "d"]._tick_timer is None

    eventually(lambda: in_controller(is_asleep))
    serve.shutdown()
