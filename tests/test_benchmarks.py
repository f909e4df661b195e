"""The benchmarks run, at a tiny size, and their arithmetic is right. No test judges a speed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT)
    from benchmarks import chart, report
    from benchmarks.workloads import WORKLOADS, Workload, cost, outcome, rate


@pytest.fixture
def bench(tmp_path):
    def bench(*arguments):
        saved = tmp_path / "figures.json"
        options = ["--rounds", "1", "--scale", "0.005", "--timeout", "100", "--json", saved]
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks", *options, *arguments],
            cwd=ROOT,
            capture_output=True,
            text=True,
        )
        return done, json.loads(saved.read_text())["results"] if saved.exists() else None

    return bench


def cells(table):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]


@pytest.mark.parametrize("name", [name for name in WORKLOADS if not WORKLOADS[name].download])
def test_each_workload_reports_all_of_its_figures(bench, name):
    if name == "serve" and not shutil.which("wrk") and not os.environ.get("CI"):
        pytest.skip("needs the program wrk")
    done, results = bench(name, "--on", "sunglint,pool")
    assert done.returncode == 0, done.stderr
    (figures,) = results[name]["sunglint"]
    assert figures.keys() == WORKLOADS[name].figures.keys()
    assert all(figure.title in done.stdout for figure in WORKLOADS[name].figures.values())


@pytest.mark.ray
def test_the_same_program_runs_on_ray(bench):
    done, results = bench("wait", "--on", "sunglint,ray")
    assert done.returncode == 0, done.stderr
    assert results["wait"]["ray"][0]["results"] > 0
    assert "Sunglint vs Ray" in done.stdout


def test_a_program_that_overruns_is_shown_as_failed(bench):
    done, results = bench("start", "--on", "sunglint", "--scale", "1", "--timeout", "0.5")
    assert (done.returncode, results) == (1, {"start": {"sunglint": None}})
    assert "start.py was still running after 0.5 s" in done.stderr
    assert "failed" in done.stdout


def test_an_unknown_workload_is_refused_with_the_known_ones(bench):
    done, _ = bench("stat")
    assert done.returncode == 2
    assert "'stat' is not one of: start, core" in done.stderr


def test_ratios_are_of_medians_and_above_one_where_sunglint_is_better():
    workload = Workload("", {}, {"rate": rate("rate"), "time": cost("time"), "cpu": cost("cpu")})
    trials = {
        "sunglint": [{"rate": each, "time": 2, "cpu": 0} for each in (900, 1000, 1900)],
        "ray": [{"rate": 100, "time": 5, "cpu": 8}],
        "pool": [{"rate": 2000}],
    }
    header, _, *rows = cells(report.table(workload, trials))
    assert header[4:] == ["Sunglint vs Ray", "Sunglint vs ProcessPoolExecutor"]
    assert rows == [
        ["rate", "1,000 ±50%", "100", "2,000", "10x", "0.5x"],
        ["time", "2 ±0%", "5", "", "2.5x", ""],
        ["cpu", "0", "8", "", "", ""],
    ]


def test_an_outcome_is_shown_whole_and_must_match_to_the_last_digit():
    trials = {
        "sunglint": [{"loss": 0.1234567891}] * 2,
        "ray": [{"loss": 0.1234567891}],
        "torchrun": [{"loss": 0.1234567892}],
    }
    *_, row = cells(report.table(Workload("", {}, {"loss": outcome("loss")}), trials))
    assert row[1:] == ["0.1234567891", "0.1234567891", "0.1234567892", "the same", "DIFFERENT"]


def test_the_chart_has_a_bar_for_each_figure_that_both_have_and_shows_a_loss(tmp_path):
    results = {
        "start": {
            "sunglint": [{"since_launch_s": each, "idle_mb": 2400} for each in (0.1, 0.2, 0.9)],
            "ray": [{"since_launch_s": 6, "idle_mb": 1200}],
        },
        "serve": {"sunglint": [{"per_s_64": 12_345}], "ray": [{"per_s_64": 1234.5}]},
        "train": {"sunglint": [{"first_step_s": 1, "recovery_s": 1}], "ray": None},
    }
    assert list(chart.bars(results)) == [
        ("First result", 30, "0.2 against 6 s"),
        ("Idle memory", 0.5, "2,400 against 1,200 MB"),
        ("Serve: empty requests", 10, "12,300 against 1,230 a second"),
    ]
    (tmp_path / "figures.json").write_text(json.dumps({"results": results}))
    assert chart.main(tmp_path / "figures.json", tmp_path / "chart.svg") is None
    assert "30x (0.2 against 6 s)" in (tmp_path / "chart.svg").read_text()
    assert all(key in WORKLOADS[name].figures for name, key, *_ in chart.SHOWN)
