"""What is measured, and on what.

To add a workload, write a plain Ray program in `programs/` that ends with `measure.report(...)`,
and give it a row in WORKLOADS. It reaches Ray through the one line `import ray`.
"""

import os
import sys
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Contender:
    title: str
    launcher: tuple[str, ...] = ()
    """Python's arguments ahead of the program."""
    import_line: str = "import ray"
    variables: dict[str, str] = field(default_factory=dict)
    needs: str | None = None
    """A package that may use the network, and so is started only in a private one."""
    packages: str | None = None
    """A folder that `make bench` fills, for a peer whose dependencies clash with ours."""


@dataclass(frozen=True)
class Figure:
    title: str
    more_is_better: bool | None
    """None for a result, which should be the very same on every contender."""


@dataclass(frozen=True)
class Workload:
    title: str
    programs: dict[str, str]
    """The file in `programs/` that each contender runs."""
    figures: dict[str, Figure]
    download: tuple[str, list[str]] | None = None
    """A model on the Hugging Face Hub, and the files of it that the programs read."""


SUNGLINT = "sunglint"

CONTENDERS = {
    SUNGLINT: Contender("Sunglint", launcher=("-m", "sunglint", "run")),
    "ray": Contender("Ray", needs="ray"),
    "ray-tuned": Contender(
        "Ray, tuned",
        variables={"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1", "RAY_SERVE_ENABLE_HA_PROXY": "1"},
        needs="ray",
    ),
    "mosec": Contender("mosec", needs="mosec"),
    "pool": Contender("ProcessPoolExecutor"),
    "ray-engine": Contender(
        "Sunglint on Ray",
        import_line="import sunglint as ray",
        variables={"SUNGLINT_ENGINE": "ray"},
        needs="ray",
    ),
    "torchrun": Contender(
        "torchrun",
        launcher=(
            *("-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=3"),
            *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        ),
        needs="torch",
    ),
    "polars": Contender("Polars", needs="polars"),
    "daft": Contender(
        "Daft",
        variables={"DO_NOT_TRACK": "1", "DAFT_PROGRESS_BAR": "0"},
        needs="daft",
        packages=os.path.join(sys.prefix, "daft"),
    ),
    "by-hand": Contender("Two plain processes"),
}


def rate(title):
    return Figure(title, more_is_better=True)


def cost(title):
    return Figure(title, more_is_better=False)


def outcome(title):
    return Figure(title, more_is_better=None)


WORKLOADS = {
    "start": Workload(
        "Starting, and then doing nothing",
        {SUNGLINT: "start.py", "ray": "start.py"},
        {
            "since_launch_s": cost("first result, from launching Python (s)"),
            "since_first_line_s": cost("first result, from the first line (s)"),
            "idle_mb": cost("idle memory (MB)"),
            "idle_cpu": cost("idle CPU (% of a core)"),
            "processes": cost("processes"),
        },
    ),
    "core": Workload(
        "Tasks, actors and objects",
        {SUNGLINT: "core.py", "ray": "core.py", "pool": "pool.py", "ray-engine": "core.py"},
        {
            "tasks": rate("tasks a second"),
            "task_round_trips": rate("task round trips a second"),
            "actor_calls": rate("actor calls a second"),
            "actor_round_trips": rate("actor round trips a second"),
            "new_actors": rate("new actors a second"),
            "shared_gb": rate("100 MB arrays shared (GB/s)"),
        },
    ),
    "wait": Workload(
        "10,000 results taken one at a time with wait",
        {SUNGLINT: "wait.py", "ray": "wait.py"},
        {"results": rate("results a second")},
    ),
    "backlog": Workload(
        "100,000 and 1,000,000 tasks queued behind busy workers",
        {SUNGLINT: "backlog.py"},
        {
            "short_us": cost("a task in the short queue (µs)"),
            "long_us": cost("a task in the long queue (µs)"),
            "long_over_short": cost("long over short"),
            "long_bytes": cost("a task in the long queue (bytes)"),
        },
    ),
    "batches": Workload(
        "1,000,000 tasks in 100 batches",
        {SUNGLINT: "batches.py"},
        {
            "early_mb": cost("memory after 10 batches (MB)"),
            "halfway_mb": cost("memory after 50 batches (MB)"),
            "final_mb": cost("memory after 100 batches (MB)"),
            "tasks": rate("tasks a second"),
        },
    ),
    "history": Workload(
        "The state API after 200,000 tasks",
        {SUNGLINT: "history.py", "ray": "history.py"},
        {
            "counted": rate("tasks counted (%)"),
            "failures_found": rate("failures found (%)"),
            "summary_ms": cost("summary (ms)"),
            "list_ms": cost("list of failures (ms)"),
        },
    ),
    "recording": Workload(
        "What the history of 1,000,000 tasks costs",
        {SUNGLINT: "recording.py"},
        {
            "dropped": cost("rows dropped"),
            "tasks": rate("tasks a second"),
            "throughput_lost": cost("throughput lost to the history (%)"),
            "bytes_a_task": cost("a task on disk (bytes)"),
            "slowest_page_ms": cost("slowest of six pages (ms)"),
            "p99_beside_loop_ms": cost("round trip beside a busy loop, p99 (ms)"),
            "p99_beside_queries_ms": cost("round trip beside constant queries, p99 (ms)"),
        },
    ),
    "dashboard": Workload(
        "The dashboard's slowest views of 1,000,000 tasks, each asked for the first time",
        {SUNGLINT: "dashboard.py"},
        {
            "first_ms": cost("a page as it opens (ms)"),
            "list_ms": cost("attempts, filtered and sorted (ms)"),
            "last_ms": cost("their last page (ms)"),
            "timeline_ms": cost("the timeline, whole or zoomed (ms)"),
            "one_ms": cost("one task or actor, with its log (ms)"),
        },
    ),
    "actors": Workload(
        "500 actors alive at once",
        {SUNGLINT: "actors.py"},
        {
            "all_ready_s": cost("until all have answered (s)"),
            "each_mb": cost("memory an actor (MB)"),
        },
    ),
    "data": Workload(
        "Pipelines over 20,000,000 rows of Parquet",
        {SUNGLINT: "data.py", "ray": "data.py", "polars": "data_polars.py", "daft": "data_daft.py"},
        {
            "map_s": cost("map and write (s)"),
            "group_s": cost("group (s)"),
            "sort_s": cost("sort and write (s)"),
            "ingest_s": cost("ingest in batches of 1,024 (s)"),
            "tiny_s": cost("map and sum 1,000 rows (s)"),
        },
    ),
    "growth": Workload(
        "Ten times the rows, and ten times the files",
        {SUNGLINT: "data_growth.py"},
        {
            "map_growth": cost("a map of 60,000,000 rows over one of 6,000,000"),
            "sort_growth": cost("a sort of 60,000,000 rows over one of 6,000,000"),
            "few_files_ms": cost("a small file among 1,000 (ms)"),
            "many_files_ms": cost("a small file among 10,000 (ms)"),
        },
    ),
    "budget": Workload(
        "4 GB through a budget of 256 MB",
        {SUNGLINT: "data_budget.py"},
        {
            "map_mb": cost("peak memory of a map (MB)"),
            "map_s": cost("the map (s)"),
            "sort_mb": cost("peak memory of a sort (MB)"),
            "sort_s": cost("the sort (s)"),
        },
    ),
    "subclusters": Workload(
        "Datasets beside each other, on two subclusters of 4 CPUs",
        {SUNGLINT: "subclusters.py"},
        {
            "ingest_change": cost("change in ingest while the other subcluster is full (%)"),
            "equal_share": rate("share of one of two datasets on a subcluster (%)"),
            "late_share": rate("share of one that starts late (%)"),
            "long_share": rate("share of one with tasks ten times as long (%)"),
            "elsewhere_share": rate("share of one in another process (%)"),
        },
    ),
    "inference": Workload(
        "ResNet-18 on 1,600 JPEG files, starting included",
        {SUNGLINT: "inference.py", "ray": "inference.py", "by-hand": "inference_by_hand.py"},
        {"images": rate("images a second"), "labels": outcome("digest of the labels")},
        download=("timm/resnet18.a1_in1k", ["model.safetensors"]),
    ),
    "train": Workload(
        "40 steps of DDP on two workers, of which one is killed three times",
        {SUNGLINT: "train.py", "ray": "train.py", "torchrun": "torchrun.py"},
        {
            "first_step_s": cost("first step, from launching Python (s)"),
            "recovery_s": cost("from a worker's death to the next step (s)"),
            "step_ms": cost("a step and its checkpoint (ms)"),
            "final_loss": outcome("final loss"),
        },
    ),
    "serve": Workload(
        "Serving handlers that do nothing",
        dict.fromkeys((SUNGLINT, "ray", "ray-tuned"), "serving.py") | {"mosec": "serving_mosec.py"},
        {
            "first_reply_s": cost("first reply, from launching Python (s)"),
            "per_s_1": rate("requests a second, 1 connection"),
            "p50_ms_1": cost("p50, 1 connection (ms)"),
            "p99_ms_1": cost("p99, 1 connection (ms)"),
            "per_s_64": rate("requests a second, 64 connections"),
            "p50_ms_64": cost("p50, 64 connections (ms)"),
            "p99_ms_64": cost("p99, 64 connections (ms)"),
            "megabytes": rate("1 MB bodies echoed a second, 4 connections"),
            "http_chunks": rate("chunks streamed a second over HTTP"),
            "handle_items": rate("items streamed a second through a handle"),
            "handle_round_trips": rate("handle round trips a second"),
            "from_zero_s": cost("first reply from zero replicas (s)"),
        },
    ),
    "scaling": Workload(
        "Autoscaling with the defaults, up to 4 replicas",
        {SUNGLINT: "autoscaling.py", "ray": "autoscaling.py"},
        {
            "full_size_s": cost("10 clients of a 0.3 s handler, until 4 replicas (s)"),
            "replicas_woken": rate("replicas that share 100 calls made at zero"),
            "backlog_s": cost("until those calls are answered (s)"),
        },
    ),
    "tick": Workload(
        "The autoscaler with new reports from 1,000 replicas and 100 handles",
        {SUNGLINT: "autoscaling_tick.py"},
        {
            "tick_ms": cost("a tick (ms)"),
            "slowest_tick_ms": cost("the slowest tick (ms)"),
            "report_us": cost("storing a report (µs)"),
        },
    ),
    "embedding": Workload(
        "all-MiniLM-L6-v2 behind HTTP, in batches of up to 32",
        {SUNGLINT: "embedding.py", "ray": "embedding.py"},
        {
            "per_s": rate("sentences a second"),
            "of_alone": rate("of the model's rate with no server (%)"),
            "p50_ms": cost("p50 (ms)"),
            "p99_ms": cost("p99 (ms)"),
        },
        download=(
            "sentence-transformers/all-MiniLM-L6-v2",
            ["model.safetensors", "config.json", "tokenizer*.json"],
        ),
    ),
}
