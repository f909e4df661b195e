"""The export, as a real Prometheus and promtool take it."""

import asyncio
import contextlib
import json
import math
import os
import re
import shutil
import subprocess
import tempfile
import threading
import time

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import sunglint
from sunglint import serve, train
from sunglint.cli import main
from sunglint.dashboard._grafana.alerts import rules
from sunglint.metrics.definitions import core
from sunglint.train.data_parallel_trainer import DataParallelTrainer
from tests.ports import reserve_port

SCRAPE_S = 0.5
WINDOW_S = 2  # Grafana's $__rate_interval is at least four scrapes.
RUN = "run (1) + it's [odd]"


@pytest.fixture(autouse=True)
def _programs():
    if not (shutil.which("prometheus") and shutil.which("promtool")):
        reason = "needs the programs prometheus and promtool (Debian's prometheus)"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def export(folder, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main(["metrics", "export", str(folder), *map(str, arguments)])
    return folder / "prometheus" / "prometheus.yml"


def promtool(*arguments, stdin=""):
    done = subprocess.run(["promtool", *arguments], input=stdin, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def metrics_url():
    return sunglint.init(ignore_reinit_error=True).metrics_url


@pytest.mark.parametrize("name", ["plain", "a b: 'c' #é $HOME", "[a]*?\\"])
def test_promtool_accepts_the_config_and_finds_its_rules_in_any_folder(tmp_path, name):
    (token := tmp_path / f"{name}.token").write_text("secret")
    config = export(tmp_path / name, "--target", "127.0.0.1:8080", "--token-file", token)
    status, said = promtool("check", "config", config)
    assert (status, re.findall(r"(\d+) rules found", said)) == (0, ["4"]), said


UP = {'up{job="j", instance="i"}': "1x40"}
RUN_TAGS = {"SessionName": "s", "ray_train_run_name": "r", "ray_train_run_id": "1"}
DEPLOYMENT = {"SessionName": "s", "application": "a", "deployment": "d"}


def series(name, values, **tags):
    labels = ", ".join(f'{key}="{value}"' for key, value in tags.items())
    return {f'{name}{{job="j", instance="i", {labels}}}': values}


def restarts(values, cause="system"):
    return series("ray_train_restarts_total", values, ray_train_restart_cause=cause, **RUN_TAGS)


def served(**values):
    named = (series(f"ray_serve_{name}", each, **DEPLOYMENT) for name, each in values.items())
    return {key: value for each in named for key, value in each.items()}


def scaled(wanted, target="4x40"):
    return served(
        autoscaling_desired_replicas=wanted,
        autoscaling_target_replicas=target,
        autoscaling_max_replicas="4x40",
    )


def dropped(values):
    return series("sunglint_history_events_dropped_total", values, SessionName="s")


# Each series has a value a minute, and the alerts are read at minute 30.
ALERTS = {
    "SunglintTrainCrashLoop": (
        RUN_TAGS,
        {
            "three crashes": UP | restarts("_x25 1 2 3x10"),
            "all three before the counter's first scrape": UP | restarts("_x29 3x10"),
            "Prometheus is new": restarts("_x25 50+2x10"),
        },
        {
            "two crashes": UP | restarts("_x25 1 2x10"),
            "long ago": UP | restarts("9x40"),
            "before Prometheus ran": restarts("_x25 9x10"),
            "before scrapes failed for a while": UP | restarts("9x13 _x8 9x15"),
            "preemptions": UP | restarts("0+1x40", "preemption"),
            "resizes": UP | restarts("0+1x40", "resize"),
        },
    ),
    "SunglintServeCrashLoop": (
        DEPLOYMENT,
        {
            "three deaths": UP | served(health_check_failures_total="_x25 1 2 3x10"),
            "no replica can start": served(deployment_status="1x40"),
        },
        {
            "one death": UP
            | served(health_check_failures_total="_x25 1x10", deployment_status="6x40")
        },
    ),
    "SunglintDeploymentAtMaximum": (
        DEPLOYMENT,
        {"it wants more": scaled("9x40")},
        {
            "the maximum is enough": scaled("4x40"),
            "a burst": scaled("2x24 9x15"),
            "still growing": scaled("9x40", target="3x40"),
        },
    ),
    "SunglintEventsDropped": (
        {"SessionName": "s"},
        {"one event": UP | dropped("0x27 1x10")},
        {"none": UP | dropped("0x40"), "long ago": UP | dropped("0 7x40")},
    ),
}


def test_each_alert_fires_when_it_should_and_only_then(tmp_path):
    config = export(tmp_path, "--target", "127.0.0.1:8080")
    tests = []
    for rule in rules():
        tags, firing, quiet = ALERTS[rule["alert"]]
        summary = rule["annotations"]["summary"]
        for tag, value in tags.items():
            summary = summary.replace(f"{{{{ $labels.{tag} }}}}", value)
        alert = {"exp_labels": tags | rule["labels"], "exp_annotations": {"summary": summary}}
        for name, inputs in (firing | quiet).items():
            check = {"eval_time": "30m", "alertname": rule["alert"]}
            tests.append(
                {
                    "name": name,
                    "interval": "1m",
                    "input_series": [{"series": key, "values": inputs[key]} for key in inputs],
                    "alert_rule_test": [check | {"exp_alerts": [alert] if name in firing else []}],
                }
            )
    suite = config.with_name("tests.yml")
    suite.write_text(yaml.safe_dump({"rule_files": ["sunglint-alerts.yml"], "tests": tests}))
    status, said = promtool("test", "rules", suite)
    assert status == 0, said


class Prometheus:
    def __init__(self, client):
        self._client = client
        self._began = time.time()

    def ask(self, path, **parameters):
        answer = self._client.get(f"/api/v1/{path}", params=parameters)
        assert answer.status_code == 200, (answer.text, parameters)
        return answer.json()["data"]

    def is_ready(self):
        try:
            return self._client.get("/-/ready").status_code == 200
        except httpx.ConnectError:
            return False

    def values(self, query, instant=False):
        """Every number that a panel would draw."""
        if instant:
            points = [each["value"] for each in self.ask("query", query=query)["result"]]
        else:
            span = {"start": self._began, "end": time.time(), "step": SCRAPE_S}
            found = self.ask("query_range", query=query, **span)["result"]
            points = [point for each in found for point in each["values"]]
        return [float(value) for _, value in points if math.isfinite(float(value))]


@pytest.fixture
def prometheus(tmp_path, start, eventually):
    """A server that scrapes this test's session, by the config exported to `tmp_path`."""
    start(num_cpus=4, metrics_export_port=0)
    config = export(tmp_path, "--target", metrics_url(), "--scrape-interval", SCRAPE_S)
    address = f"127.0.0.1:{reserve_port()}"
    command = ["prometheus", f"--config.file={config}", f"--web.listen-address={address}"]
    with (
        subprocess.Popen([*command, f"--storage.tsdb.path={tmp_path / 'tsdb'}"]) as server,
        httpx.Client(base_url=f"http://{address}", trust_env=False, verify=False) as client,
    ):
        try:
            eventually((prometheus := Prometheus(client)).is_ready)
            yield prometheus
        finally:
            server.kill()


def interpolate(text, chosen):
    """Fill in variables as Grafana's Prometheus source does for a menu of several choices."""
    values = {
        "__rate_interval": f"{WINDOW_S}s",
        "__rate_interval_ms": str(WINDOW_S * 1000),
        "__range": "1800s",
        **chosen,
    }
    return re.sub(r"\$(\w+)", lambda match: values[match[1]], text)


def pick_everything(prometheus, dashboard):
    """The variables' values with each entry of each menu ticked. An empty menu gives "()"."""
    chosen = {}
    for menu in dashboard["templating"]["list"][1:]:
        selector, tag = re.fullmatch(r"label_values\((.*), (\w+)\)", menu["query"]).groups()
        entries = prometheus.ask(
            f"label/{tag}/values", **{"match[]": interpolate(selector, chosen)}
        )
        escaped = (re.sub(r"[$^*{}\[\]'+?.()|]", r"\\\\\g<0>", each) for each in entries)
        chosen[menu["name"]] = f"({'|'.join(escaped)})"
    return chosen


def empty_panels(prometheus, dashboard):
    everything = {menu["name"]: menu.get("allValue") for menu in dashboard["templating"]["list"]}
    return {
        (dashboard["title"], panel["title"], target["legendFormat"])
        for chosen in (everything, pick_everything(prometheus, dashboard))
        for panel in dashboard["panels"]
        for target in panel["targets"]
        if not prometheus.values(interpolate(target["expr"], chosen), target["instant"])
    }


def run_a_dataset(folder):
    class FailsOnce:
        def __call__(self, batch):
            if not (folder / "failed").exists():
                (folder / "failed").touch()
                os._exit(1)
            return batch

    rows = sunglint.data.range(800, override_num_blocks=8).map_batches(FailsOnce, concurrency=1)
    rows.set_name("rows")
    for _ in rows.iter_batches(batch_size=100, prefetch_batches=0):
        time.sleep(0.11)  # A slow reader, for whom output is held.


@contextlib.contextmanager
def serving():
    """An HTTP client for a deployment that has answered, raised, and is losing its replica."""
    port = reserve_port()
    serve.start(http_options={"port": port})

    @serve.deployment(
        autoscaling_config={"max_replicas": 2},
        ray_actor_options={"num_cpus": 0},
        health_check_period_s=0.1,
    )
    class Model:
        is_sick = False

        def check_health(self):
            assert not self.is_sick

        def sicken(self):
            self.is_sick = True

        def __call__(self, request):
            return {"GET": "fine"}[request.method]

    handle = serve.run(Model.bind())
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, verify=False) as web:
        assert [web.get("/").status_code, web.put("/").status_code] == [200, 500]
        handle.sicken.remote().result()
        yield web


def test_every_panel_gets_data_from_a_live_session(prometheus, tmp_path, eventually):
    @sunglint.remote(num_cpus=0)
    class Gate:
        def __init__(self):
            self.opened = asyncio.Event()

        async def wait(self):
            await self.opened.wait()

        async def open(self):
            self.opened.set()

    def crash_once_and_wait():
        has_crashed = train.get_checkpoint() is not None
        with tempfile.TemporaryDirectory() as folder:
            train.report({}, checkpoint=train.Checkpoint.from_directory(folder))
        if not has_crashed:
            raise RuntimeError("the one crash")
        sunglint.get(gate.wait.remote())

    gate = Gate.remote()
    trainer = DataParallelTrainer(
        crash_once_and_wait,
        run_config=train.RunConfig(
            name=RUN, storage_path=str(tmp_path), failure_config=train.FailureConfig(max_failures=1)
        ),
    )
    # Counts from before Prometheus watched have no time, and so no rate.
    eventually(lambda: prometheus.values(f"up offset {WINDOW_S}s"))
    (fitting := threading.Thread(target=trainer.fit)).start()
    try:
        run_a_dataset(tmp_path)
        with serving() as web:
            eventually(lambda: prometheus.values("ray_serve_health_check_failures_total"))
            # A replica's gauges come with its first call, and the first replica's went with it.
            assert web.get("/").status_code == 200
            paths = sorted(tmp_path.glob("grafana/dashboards/*"))
            dashboards = [json.loads(path.read_text()) for path in paths]
            assert len(dashboards) == 4
            for dashboard in dashboards:
                with contextlib.suppress(AssertionError):
                    eventually(lambda each=dashboard: not empty_panels(prometheus, each), 20)
                assert empty_panels(prometheus, dashboard) == set()
            check_values(prometheus, dashboards)
            check_exposition()
    finally:
        gate.open.remote()
        fitting.join()


def check_values(prometheus, dashboards):
    def drawn(title, index=0):
        ((dashboard, panel),) = [
            (each, panel)
            for each in dashboards
            for panel in each["panels"]
            if panel["title"] == title
        ]
        chosen = pick_everything(prometheus, dashboard)
        return panel, prometheus.values(interpolate(panel["targets"][index]["expr"], chosen))

    # The one exception, which `rate()` would show as 0.
    assert max(drawn("Calls", 1)[1]) == 1 / WINDOW_S
    assert max(drawn("Restarts")[1]) == 1
    panel, codes = drawn("Controller state")
    (mapping,) = panel["fieldConfig"]["defaults"]["mappings"]
    assert "RUNNING" in {mapping["options"][f"{code:g}"]["text"] for code in codes}


def check_exposition():
    text = httpx.get(metrics_url(), trust_env=False, verify=False).text
    status, said = promtool("check", "metrics", stdin=text)
    # 3 is for style alone. Ray's names break these rules, and dashboards for Ray use them.
    style = "in 'snake_case'|not contain abbreviated units|not include type 'counter'"
    assert status in (0, 3), said
    assert [line for line in said.splitlines() if not re.search(style, line)] == []
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    tags = {each.name: set(each.labels) - {core.SESSION} for each in samples}
    assert {each.name: tags[each.exported_name] for each in core.ALL} == {
        each.name: set(each.tag_keys) for each in core.ALL
    }
