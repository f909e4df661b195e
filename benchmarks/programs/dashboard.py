"""How long each of the dashboard's views waits for its data, in a session of 1,000,000 tasks.

A view's time is that of all its requests, one after another, while the session is live. The server
keeps no answers, and its first requests count.
"""

import json
import urllib.parse
import urllib.request

import measure
import ray
from ray.util import state

BATCH, BATCHES = measure.scaled(10_000), 100
PAGE_ROWS = 50
TOTALS = ("summary/tasks", {"limit": 1})
"""Every view of tasks asks for this first."""


@ray.remote
def parse(number):
    if number % 1000 == 0:
        print(f"Parsing record {number}.")


@ray.remote
def score(number):
    pass


@ray.remote(retry_exceptions=True, max_retries=1)
def upload(number):
    if number % 100 == 0:
        raise ConnectionError(f"Record {number} was refused.")


@ray.remote(num_cpus=0)
class Index:
    def add(self, number):
        pass


def run_tasks():
    index = Index.remote()
    calls = [parse.remote, score.remote, upload.remote, index.add.remote]
    for batch in range(BATCHES):
        call = calls[batch % len(calls)]
        ray.wait([call(number) for number in range(BATCH)], num_returns=BATCH)
    counts = state.summarize_tasks()["cluster"]  # It waits for the writer.
    assert counts["total_tasks"] + counts["total_actor_tasks"] > BATCH * BATCHES
    return index


def views(ask):
    """Each view's kind, name and requests. `ask` finds the ids and totals that they need."""
    yield "first", "sessions", [("/api/sessions", {}), ("/api/changes", {})]
    yield "first", "overview", [("changes", {}), ("", {}), ("overview", {})]
    for page in ("train", "data", "serve"):
        yield "first", page, [(page, {})]
    yield "first", "tasks by function", [("summary/tasks", {})]
    yield "first", "actors", [("summary/actors", {}), ("actors", {"order_by": "-actor_id"})]
    [actor] = ask("actors")["rows"]
    [failed] = ask("tasks", filter="state=FAILED", limit=1)["rows"]
    [middle] = ask("tasks", order_by="-duration_ms", offset=BATCH, limit=1)["rows"]
    calls = [f"actor_id={actor['actor_id']}", "type=ACTOR_TASK"]
    for filters in (
        [],
        ["state=FAILED"],
        ["state=FINISHED"],
        ["name=parse"],
        ["name*=load", "state=FINISHED"],
        ["name*=absent"],
        [f"duration_ms>{middle['duration_ms']}"],
        ["duration_ms>0"],
        [f"worker_id={failed['worker_id']}"],
        calls,
    ):
        for order in ("task_id", "creation_time_ms", "duration_ms"):
            for order_by in (f"-{order}", order):
                query = {"filter": filters, "order_by": order_by, "limit": PAGE_ROWS}
                yield "list", f"{filters} by {order_by}", [TOTALS, ("tasks", query)]
        last = max(0, ask("tasks", filter=filters, limit=1)["total"] - PAGE_ROWS)
        for order_by in ("-task_id", "-duration_ms"):
            query = {"filter": filters, "order_by": order_by, "limit": PAGE_ROWS, "offset": last}
            yield "last", f"{filters} by {order_by}, last page", [TOTALS, ("tasks", query)]
    yield "timeline", "timeline", [TOTALS, ("timeline", {})]
    whole = ask("timeline", limit=1)
    for share in (0.5, 0.01):
        since = whole["end_ms"] - share * (whole["end_ms"] - whole["start_ms"])
        query = {"since_ms": since, "until_ms": whole["end_ms"]}
        yield "timeline", f"timeline, the last {share:.0%}", [TOTALS, ("timeline", query)]
    task, worker = f"tasks/{failed['task_id']}", f"workers/{failed['worker_id']}"
    yield "one", "a task", [(task, {}), (f"{task}/log", {}), (f"{worker}/log", {})]
    path = f"actors/{actor['actor_id']}"
    query = {"filter": calls, "order_by": "-task_id", "limit": PAGE_ROWS}
    yield "one", "an actor", [(path, {}), (f"{path}/log", {}), ("tasks", query)]


def client(link):
    """A function that asks the dashboard whose link this is."""
    parts = urllib.parse.urlsplit(link)
    headers = {"Authorization": f"Bearer {parts.query.removeprefix('token=')}"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, **query):
        if not path.startswith("/"):
            path = f"/api{parts.fragment}/{path}".removesuffix("/")
        url = f"http://{parts.netloc}{path}?{urllib.parse.urlencode(query, doseq=True)}"
        with opener.open(urllib.request.Request(url, headers=headers)) as response:
            return response.read() if path == "/" else json.load(response)

    return ask


def view_times_ms(ask):
    def follow(requests):
        for path, query in requests:
            ask(path, **query)

    ask("/")  # As a browser does, before it asks for any data.
    return {
        (kind, name): 1000 * measure.seconds(follow, requests)
        for kind, name, requests in views(ask)
    }


def slowest_ms(times):
    """By kind of view."""
    return {
        f"{kind}_ms": max(ms for (each, _), ms in times.items() if each == kind)
        for kind, _ in times
    }


if __name__ == "__main__":
    context = ray.init(num_cpus=measure.CPUS, include_dashboard=True)
    index = run_tasks()
    times = view_times_ms(client(context.dashboard_url))
    for (_, name), ms in sorted(times.items(), key=lambda each: -each[1]):
        print(f"{ms:6.0f} ms  {name}")
    measure.report(**slowest_ms(times))
