"""What a dataset says about itself: stats, progress, the history, metrics and its description."""

import io
import os
import pty
import re
import subprocess
import sys
import time
import types

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from prometheus_client.parser import text_string_to_metric_families

import sunglint as ray
from sunglint.data._execution.figures import ExecutionFigures, OperatorFigures
from sunglint.data._insight import progress, stats
from sunglint.data.expressions import col
from sunglint.util import state
from tests.ports import reserve_port


def figures(*operators, wall_s=4.0, consumer_s=0.0, ending="FINISHED", name=None):
    return ExecutionFigures("id", name, ending, 0, wall_s, consumer_s, 100, {}, operators)


def test_the_headline_names_the_slowest_operator_its_slowest_step_and_a_busy_consumer():
    read = OperatorFigures("Read->Map(f)", busy_s=6, step_s=[("Read", 2), ("Map(f)", 4)])
    assert stats.headline(figures(read, OperatorFigures("Write", busy_s=2), consumer_s=3)) == (
        "The dataset finished in 4.0 s. The slowest operator is Read->Map(f), with 75% of the "
        "tasks' time; Map(f) alone has 50%. Its consumer was busy, and not waiting for it, 75% of "
        "the time."
    )


# On Ray a new worker imports pandas within its first step, which can take longer than any nap.
@pytest.mark.parametrize("engine", ["embedded"], indirect=True)
def test_stats_blame_the_pool_that_took_the_time(shared_session):
    class Slow:
        def __call__(self, batch):
            time.sleep(0.5)
            return batch

    dataset = ray.data.range(100).map_batches(Slow, concurrency=1).filter(expr=col("id") < 10)
    assert "has not run" in dataset.stats()
    text = dataset.materialize().stats()
    assert "The slowest operator is MapBatches(Slow)" in text
    assert re.findall(r"Out: (\d+) rows", text) == ["100", "100", "10"]
    assert "on 1 actor" in text


def test_a_log_gets_plain_lines_at_growing_intervals_and_a_quick_run_none(capsys):
    read = OperatorFigures("Select(\x1b[2J)", rows_out=1500, rows_expected=6000)
    shown = progress.Progress()
    for second in range(50):
        shown.show(figures(read, wall_s=second, ending="RUNNING", name="train"))
    shown.end(figures(wall_s=50, name="train"))
    progress.Progress().end(figures(read))
    assert capsys.readouterr().err.splitlines() == [
        *(
            rf"Dataset 'train', after {second}.0 s: Select(\x1b[2J): 1,500 of 6,000 rows"
            for second in (10, 20, 40)
        ),
        "Dataset 'train' finished in 50.0 s.",
    ]


@pytest.mark.parametrize("enabled", [True, False])
def test_a_terminal_gets_bars_and_its_cursor_back(enabled):
    program = (
        "import time, sunglint as ray\n"
        "ray.init(num_cpus=2)\n"
        f"ray.data.DataContext.get_current().enable_progress_bars = {enabled}\n"
        "def nap(batch):\n"
        "    time.sleep(0.3)\n"
        "    return batch\n"
        "print(ray.data.range(80, override_num_blocks=8).map_batches(nap).count())\n"
    )
    ours, theirs = pty.openpty()
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "120", "PYTHONIOENCODING": "utf-8"}
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=variables) as child:
        os.close(theirs)
        screen = b""
        with open(ours, "rb", buffering=0) as terminal:
            try:
                while chunk := terminal.read(65536):
                    screen += chunk
            except OSError:  # How Linux says that the other end has closed.
                pass
        assert child.stdout.read() == b"80\n"
    text = screen.decode()
    if enabled:
        assert re.search(r"MapBatches\(nap\).*━.* of 8 tasks", text)
        assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l")
        assert "The dataset finished in" in text.splitlines()[-1]
    else:
        assert text == ""


@pytest.mark.parametrize("stdout", ["closed", "a tee with only write and flush"])
def test_bars_are_drawn_whatever_became_of_stdout(stdout, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    closed = io.StringIO()
    closed.close()
    with monkeypatch.context() as patch:
        patch.setenv("TERM", "xterm")
        patch.setattr(sys, "stderr", screen := Terminal())
        tee = types.SimpleNamespace(write=len, flush=lambda: None)
        patch.setattr(sys, "stdout", closed if stdout == "closed" else tee)
        shown = progress.Progress()
        shown.show(figures(OperatorFigures("Read"), ending="RUNNING"))
        shown.end(figures())
    assert "0 rows" in screen.getvalue()
    assert screen.getvalue().endswith("The dataset finished in 4.0 s.\n")


def test_each_execution_is_in_the_history_with_its_operators(shared_session, eventually):
    def fail(batch):
        raise KeyError("no such thing")

    dataset = ray.data.range(30).map_batches(lambda batch: batch)
    dataset.set_name(name := f"recorded-{os.urandom(4).hex()}")
    dataset.materialize()
    with pytest.raises(KeyError):
        dataset.map_batches(fail).materialize()

    def recorded():
        filters = [("kind", "=", "data.state")]
        events = state.list_events(filters=filters, order_by="time_ms", limit=100_000)
        ours = [event["fields"] for event in events if event["fields"]["name"] == name]
        return len(ours) == 4 and ours

    _, finished, _, failed = events = eventually(recorded)
    assert [each["state"] for each in events] == ["RUNNING", "FINISHED", "RUNNING", "FAILED"]
    [operator] = finished["operators"]
    assert (operator["name"], operator["rows_out"]) == (finished["slowest"], 30)
    assert "no such thing" in failed["error"]


def test_metrics_add_up_over_epochs_and_gauges_return_to_zero(start, eventually):
    port = reserve_port()
    start(metrics_export_port=port)

    class Nap:
        def __call__(self, batch):
            time.sleep(0.1)
            return batch

    dataset = ray.data.range(40).map_batches(Nap, concurrency=1)
    dataset.set_name("train")
    for _ in range(2):
        dataset.materialize()

    def scraped():
        text = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
        wanted = {"dataset": "train", "operator": "MapBatches(Nap)"}.items()
        values = {
            sample.name: sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if wanted <= sample.labels.items()
        }
        return values.get("ray_data_output_rows_total"), values.get("ray_data_actors")

    eventually(lambda: scraped() == (80, 0))


def test_a_dataset_knows_its_files_columns_and_size(shared_session, tmp_path):
    paths = [str(tmp_path / name) for name in ("a.parquet", "b.parquet")]
    for path in paths:
        pq.write_table(pa.table({"x": [1, 2, 3]}), path)
    both = ray.data.read_parquet(paths[0]).union(ray.data.read_parquet(paths[1]))
    assert both.input_files() == both.materialize().input_files() == paths
    assert ray.data.range(5).input_files() == []
    assert both.columns() == ["x"]
    assert both.filter(expr=col("x") > 1).count() == 4
    assert ray.data.range(1000).size_bytes() == 8000
    with pytest.raises(NotImplementedError, match=r"materialize\(\)"):
        both.num_blocks()


def test_repr_and_explain_describe_a_plan_without_starting_anything(capsys):
    dataset = ray.data.range(5).union(ray.data.range(7).limit(2)).limit(3)
    dataset.set_name("small")
    expected = "Dataset(name='small', Union[ReadRange, ReadRange -> Limit(2)] -> Limit(3))"
    assert repr(dataset) == expected
    dataset.explain()
    assert "Optimised" in capsys.readouterr().out
    for _ in range(2000):
        dataset = dataset.limit(3)
    assert "(1990 more)" in repr(dataset)
    assert not ray.is_initialized()
