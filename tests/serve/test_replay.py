"""`sunglint serve replay`: its simulation, the traces that it reads, and what it prints."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

import sunglint
from sunglint import serve
from sunglint.cli import main
from sunglint.serve._autoscaling.decision import Decision
from sunglint.serve._replay import traces
from sunglint.serve._replay.rivals import FixedSize, KnativeRule
from sunglint.serve._replay.simulation import Request, Setting, simulate
from sunglint.serve.config import AutoscalingConfig

ROWS = [(0, 0.5), (1.25, 1500), (61, 2)]


class Scripted:
    def __init__(self, *steps):
        self._steps = list(steps)

    def decide(self, observation, now):
        due = self._steps and self._steps[0][0] <= now
        size = self._steps.pop(0)[1] if due else observation.target
        return Decision(size, "", {}, self._steps[0][0] if self._steps else None)


@pytest.fixture
def trace(tmp_path):
    def write(content):
        path = tmp_path / "trace.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def replay(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["serve", "replay", *map(str, arguments)])
        return ended.value.code, *capsys.readouterr()

    return run


def test_requests_wait_for_a_slot_in_order_and_a_full_queue_rejects():
    outcome = simulate([Request(0, 2)] * 6, FixedSize(), 1, Setting(1, 2, max_queued_requests=3))
    assert (outcome.waits, outcome.rejected) == ([0, 0, 2, 2, 4], 1)
    assert outcome.wait_percentiles(50, 100) == [2, 4]


def test_a_replica_is_paid_for_while_it_starts_and_drains_and_starting_ones_stop_first():
    requests = [Request(0, 20), Request(0, 10), Request(29, 1)]
    policy = Scripted((1, 2), (5, 3), (6, 2), (8, 1))
    outcome = simulate(requests, policy, 1, Setting(startup_s=3, max_ongoing_requests=1))
    assert outcome.waits == [0, 4, 0]
    # The first drains until 20, the second runs from 1 to the end, and the third never starts.
    assert outcome.replica_seconds == 20 + 29 + 1


def test_knative_panics_at_a_burst_holds_for_a_minute_and_then_halves():
    requests = [Request(100.5, 10)] * 32 + [Request(300, 0)]
    sizes = simulate(
        requests, KnativeRule(AutoscalingConfig(max_replicas=64)), 1, Setting(0, 99)
    ).sizes
    assert [size for _, size in sizes] == [1, 4, 10, 15, 16, 8, 4, 2, 1]
    assert 60 < sizes[5][0] - sizes[2][0] < 63


@pytest.mark.parametrize(
    "content",
    [
        "time,service_s\n10,0.5\n11.25,1500\n71,2\n",
        "time,service_s\r\n71,2\r\n\r\n10,0.5\r\n11.25,1500\r\n,\r\n".encode("utf-8-sig"),
        "time\tservice_s\n10\t0.5\n11.25\t1 500\n71\t2".encode("utf-16"),
        "sep=;\nCafé, March\n\nTime;Duration (s)\n10;0,5\n11,25;1.500\n71;2\n".encode("cp1252"),
        'id, ts, duration_ms\na, 1700000000000, 500\nb, 1700000001250, "1,500,000"\n'
        "c, 1700000061000, 2000\n",
        "TIMESTAMP,service\n2023-11-16 23:59:59.0000000,.5\n2023-11-17 00:00:00.2500000,1500\n"
        "2023-11-17 00:01:00,2\n",
        "time,service\n2024-03-31T01:59:00+01:00,.5\n2024-03-31T00:59:01.25Z,1500\n"
        "2024-03-31T03:00:01+0200,2\n",
        "time,service\n1/2/24 11:59:00 AM,.5\n1/2/24 11:59:01.25 AM,1500\n1/2/24 12:00:01 PM,2\n",
        "time;service\n31.01.2024 23:59:00;0,5\n31.01.2024 23:59:01,25;1500\n01.02.2024 0:00:01;2",
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(trace, content):
    assert traces.read_csv(trace(content)) == ROWS


@pytest.mark.parametrize(
    ("service", "seconds"),
    [("0.3", 0.3), ("Out tokens", 8), ("(In + 2 * out_tokens) / 4 - 1", 28), ("-In*-2", 200)],
)
def test_service_times_come_from_a_constant_a_column_or_a_formula(trace, service, seconds):
    assert traces.read_csv(trace("t,In,Out tokens\n5,100,8\n"), service) == [(0, seconds)]


@pytest.mark.parametrize(
    ("content", "service", "message"),
    [
        ("t,a\n1,1\n\n2,x\n", "a", "line 4: a is 'x', which is not a number"),
        ("t,a\n1,1\nnan,1\n", "a", "line 3: t is 'nan', which is not a number"),
        ("t,a\nsoon,1\n", "a", "line 2: t is 'soon', which is not seconds or a time"),
        ("t,a\n1,1\n2\n", "a", "line 3: it has 1 fields, and the header has 2"),
        ("t,a\n1,1\n2,0,5\n", "a", "line 3: it has 3 fields, and the header has 2"),
        ('t,a,b\n1,1,"x\ny"\n2,-1,z\n', "a", "line 4: the service time is -1 s"),
        ('t,a,b\n1,1,"x\n2,1,z\n', "a", "line 2: this is not CSV"),
        ('t,a\n1,"1,500"\n', "a", "line 2: .* the comma may mark thousands or decimals"),
        ("t;a\n1;512\n2;1.500\n", "a", "line 3: .* the point may mark thousands or decimals"),
        ("t\n45246.76\n45246.77\n", "1", "line 2: .* may be a spreadsheet's date"),
        ("t\n1\n# a remark\n#N/A\n", "1", "line 4: t is '#N/A'"),
        ("t\n1/2/24 1:00\n1/3/24 1:00\n", "1", "line 3: .* day may come before or after"),
        ("t\n2024-02-28 1:00\n2024-02-30 1:00\n", "1", "line 3: .* not a time in the form"),
        ("t\n2024-02-28 1:00\n2024-02-28 1:00Z\n", "1", "line 3: .* not a time in the form"),
        ("t\n1\n2\n9999999\n3\n", "1", "line 4: .* longer than the 7 days"),
        ("t\n" + "1\n" * 6, "1", "line 7: a trace may hold at most 5 requests"),
        ("t\n" + "1" * 200, "1", "a trace may be at most"),
        ("t\n", "1", "it holds no requests"),
        ("when,a\n1,1\n", "a", "Say with --time-column .*: when, a"),
        ("t,a\n1,1\n", None, "Give each request's seconds with --service"),
        ("t,tokens\n1,1\n", "token", "no column 'token'. Did you mean 'tokens'"),
        *[("t,a\n1,1\n", bad, "is not a number, a column") for bad in ("a*a", "1/0", "f(a)", "")],
    ],
)
def test_a_bad_trace_is_refused_with_its_line(trace, monkeypatch, content, service, message):
    monkeypatch.setattr(traces, "MOST_REQUESTS", 5)
    monkeypatch.setattr(traces, "MOST_BYTES", 100)
    with pytest.raises(ValueError, match=message):
        traces.read_csv(trace(content), service)


def test_the_command_compares_four_rules_under_a_serve_config(trace, replay, tmp_path):
    config = tmp_path / "serve.yaml"
    config.write_text(
        "applications:\n- import_path: main:app\n  deployments:\n  - name: Model\n"
        "    max_ongoing_requests: 1\n    autoscaling_config: {max_replicas: 4}\n"
    )
    arguments = trace("0\n0\n0\n0\n"), "--service=10", "--startup=2", "--config", config
    code, out, _ = replay(*arguments, "--fixed=2", "--format=json")
    rows = [(row["rule"], row["replica_seconds"], row["max_wait_s"]) for row in json.loads(out)]
    assert (code, rows) == (
        0,
        [("Sunglint", 20, 12), ("Ray", 10, 30), ("Knative", 20, 12), ("Fixed at 2", 20, 10)],
    )
    assert "4.0 ongoing over the last" in replay(*arguments, "--decisions")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config", "{max_replica: 3}"], "Did you mean 'max_replicas'?"),
        (["--config", "{a: ["], "not valid YAML"),
        (["--startup", "-1"], "The start-up time must be a number from 0"),
        (["--max-ongoing-requests", "0"], "max_ongoing_requests must be at least 1"),
        (["--session", "other"], "Give a TRACE or --session, not both."),
    ],
)
def test_the_command_names_a_bad_argument(trace, replay, arguments, message):
    code, out, err = replay(trace("t,service\n1,1\n"), *arguments)
    assert (code, out) == (2, "")
    assert message in err


def test_the_plot_has_a_panel_for_each_rule(trace, replay, tmp_path):
    pytest.importorskip("matplotlib")
    plot = tmp_path / "replay.svg"
    assert replay(trace("t,service\n1,1\n9,1\n"), "--plot", plot)[0] == 0
    for rule in ("Sunglint", "Ray", "Knative", "Fixed at 1"):
        assert f"{rule}: 9 replica-seconds" in plot.read_text()


@pytest.mark.parametrize(
    ("rows", "form"),
    [("45246.5\n45246.75", "days"), ("0\n21600000", "ms"), ("1 May 6h\n1 May 12h", "%d %b %Hh")],
)
def test_the_column_and_the_form_of_the_times_can_be_given(trace, rows, form):
    assert traces.read_csv(trace(f"when\n{rows}"), "1", "when", form) == [(0, 1), (21600, 1)]


def test_a_past_session_is_replayed_with_its_own_settings(no_serve_yet, gate, replay, eventually):
    door, quick = gate(), {"look_back_period_s": 0.1, "downscale_delay_s": 0.2}

    @serve.deployment(
        autoscaling_config={"max_replicas": 2, "target_ongoing_requests": 3} | quick,
        max_ongoing_requests=3,
        ray_actor_options={"num_cpus": 0},
    )
    async def model():
        await door.enter.remote()

    def replicas():
        return serve.status().applications["default"].deployments["model"].replica_states

    serve.start(proxy_location="Disabled")
    handle = serve.run(model.bind(), route_prefix=None)
    responses = [handle.remote() for _ in range(6)]
    # Only a second replica lets them all in.
    sunglint.get(door.until.remote(6))
    door.open.remote()
    assert [each.result() for each in responses] == [None] * 6
    eventually(lambda: replicas() == {"RUNNING": 1})
    serve.shutdown()
    code, out, err = replay("--format=json")
    assert code == 0, err
    assert re.search(r"^6 requests in .* target 3, 3 a replica, 1 to 2 replicas$", err, re.M)
    assert [row["rule"] for row in json.loads(out)][:3] == ["Sunglint", "Ray", "Knative"]


@pytest.mark.ray
def test_our_version_of_rays_rule_decides_as_rays_function_does(trace):
    waves = (step / 2 for step in range(1200))
    rows = [f"{at}\n" * max(0, round(6 * math.sin(at / 25))) for at in waves]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.traces_ray", trace("".join(rows)), "1.3"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("met: 0 of") == 4
    assert "(0 changes)" not in done.stdout
