"""The panels of the four dashboards."""

from __future__ import annotations

from sunglint.dashboard._grafana.model import Dashboard, Panel, Variable, chosen
from sunglint.dashboard._grafana.promql import Query, Series
from sunglint.metrics.definition import Definition
from sunglint.metrics.definitions import core, data, serve, train

_COLOURS = {
    "INITIALIZING": "light-purple",
    "SCHEDULING": "blue",
    "RESCHEDULING": "orange",
    "RUNNING": "green",
    "PREEMPTING": "yellow",
    "RESTARTING": "red",
    "RESIZING": "purple",
    "SHUTTING_DOWN": "gray",
    "DEPLOY_FAILED": "red",
    "UNHEALTHY": "orange",
    "UPDATING": "blue",
    "UPSCALING": "purple",
    "DOWNSCALING": "light-purple",
    "HEALTHY": "green",
}


def dashboards() -> list[Dashboard]:
    return [_core(), _train(), _data(), _serve()]


def _core() -> Dashboard:
    node = Variable("node", core.RESOURCES, "NodeId")
    tasks, resources = chosen(core.TASKS), chosen(core.RESOURCES, node)
    ended = "FINISHED|FAILED"
    used = resources.where("State", "=", "USED")
    panels = [
        Panel(
            "Unfinished tasks",
            "Task attempts that wait or run, by state.",
            [tasks.where("State", "!~", ended).level("State")],
            "stacked",
        ),
        Panel(
            "Tasks ending",
            "Attempts that finish or fail each second, by function.",
            [tasks.where("State", "=~", ended).rate("Name", "State")],
        ),
        Panel("Actors", core.ACTORS.description, [chosen(core.ACTORS).level("State")], "stacked"),
        Panel(
            "Placement groups",
            core.PLACEMENT_GROUPS.description,
            [chosen(core.PLACEMENT_GROUPS).level("State")],
            "stacked",
        ),
        Panel(
            "Resources in use",
            "The share of each resource that tasks and actors have reserved.",
            [used.level("Name").share_of(resources.level("Name"))],
        ),
        Panel("Nodes", core.NODES.description, [chosen(core.NODES).level(core.SESSION)]),
        Panel(
            "Object store",
            core.STORE_MEMORY.description,
            [
                chosen(core.STORE_MEMORY, node).level("Location"),
                chosen(core.STORE_AVAILABLE, node).level().named("free"),
            ],
        ),
        Panel(
            "History and metrics",
            "Events each second. Dropped events and refused measurements are lost.",
            [
                chosen(core.EVENTS_STORED).rate().named("stored"),
                chosen(core.EVENTS_DROPPED).rate().named("dropped"),
                chosen(core.METRICS_REFUSED).rate().named("refused"),
            ],
        ),
    ]
    return Dashboard("Core", [node], panels)


def _train() -> Dashboard:
    menus = [
        Variable("run", train.CONTROLLER_STATE, train.RUN_NAME),
        Variable("id", train.CONTROLLER_STATE, train.RUN_ID),
    ]
    run = (train.RUN_NAME, train.RUN_ID)
    rank = (train.RUN_NAME, train.RANK)

    def of(definition: Definition) -> Series:
        return chosen(definition, *menus)

    codes = {state: code for code, state in enumerate(train.LIVE_STATES, 1)}
    is_in = {each: of(train.CONTROLLER_STATE).where(train.STATE, "=", each) for each in codes}
    coded = [f"{codes[each]} * {is_in[each].level(*run).above_zero().text}" for each in codes]
    panels = [
        _states(
            "Controller state",
            'A row for each run. States shorter than a scrape show only in "Time in each state".',
            Query(" or ".join(coded), run, "count"),
            codes,
        ),
        Panel(
            "Time in each state",
            train.STATE_TIME.description,
            [of(train.STATE_TIME).peak(train.RUN_NAME, train.STATE)],
            "bars",
        ),
        Panel(
            "Worker group start time",
            train.GROUP_START_TIME.description,
            [of(train.GROUP_START_TIME).level(*run)],
        ),
        Panel(
            "Worker group shutdown time",
            train.GROUP_SHUTDOWN_TIME.description,
            [of(train.GROUP_SHUTDOWN_TIME).level(*run)],
        ),
        Panel(
            "Restarts",
            train.RESTARTS.description,
            [of(train.RESTARTS).level(train.RUN_NAME, train.CAUSE)],
        ),
        Panel("Goodput", train.GOODPUT.description, [of(train.GOODPUT).level(*run)]),
        Panel(
            "Step time by rank",
            "A rank's mean time between reports. One above the others holds them all up.",
            [of(train.STEP_TIME).rate(*rank).divided_by(of(train.STEPS).rate(*rank))],
        ),
        Panel(
            "Time in report()",
            "Each rank's seconds in this attempt: in all, waiting for the others, and uploading.",
            [
                of(train.REPORT_TIME).level(*rank).named("in all"),
                of(train.CHECKPOINT_SYNC_TIME).level(*rank).named("waiting"),
                of(train.CHECKPOINT_TRANSFER_TIME).level(*rank).named("uploading"),
            ],
        ),
    ]
    return Dashboard("Train", menus, panels)


def _data() -> Dashboard:
    by = (data.DATASET, data.OPERATOR)
    menus = [Variable(tag, data.ROWS_OUT, tag) for tag in by]

    def rate(definition: Definition) -> list[Query]:
        return [chosen(definition, *menus).rate(*by)]

    def level(title: str, definition: Definition) -> Panel:
        return Panel(title, definition.description, [chosen(definition, *menus).level(*by)])

    panels = [
        Panel("Rows", "Rows that each operator gives in a second.", rate(data.ROWS_OUT)),
        Panel("Bytes", "Bytes that each operator gives in a second.", rate(data.BYTES_OUT)),
        Panel(
            "Tasks at work",
            "Seconds of work in each second, counted as tasks finish.",
            rate(data.BUSY_TIME),
        ),
        level("Tasks in flight", data.TASKS_IN_FLIGHT),
        level("Memory held", data.HELD_BYTES),
        level("Actors", data.ACTORS),
        level("Rows so far", data.ROWS_OUT),
        level("Retries", data.RETRIES),
    ]
    return Dashboard("Data", menus, panels)


def _serve() -> Dashboard:
    application = Variable("application", serve.DEPLOYMENT_STATUS, "application")
    deployment = Variable("deployment", serve.DEPLOYMENT_STATUS, "deployment")
    by = (application.tag, deployment.tag)

    def of(definition: Definition) -> Series:
        return chosen(definition, application, deployment)

    def levels(**named: Definition) -> list[Query]:
        return [of(definition).level(*by).named(name) for name, definition in named.items()]

    http = chosen(serve.HTTP_REQUESTS, application)
    failed = http.where("status_code", "=~", "5..")
    http_latency = chosen(serve.HTTP_LATENCY, application)
    panels = [
        Panel(
            "HTTP requests",
            "Requests that end each second, by status.",
            [http.rate(application.tag, "status_code")],
            "stacked",
        ),
        Panel(
            "HTTP server errors",
            "The share of requests that end with 5xx.",
            [failed.rate(application.tag).share_of(http.rate(application.tag))],
        ),
        Panel(
            "HTTP latency",
            serve.HTTP_LATENCY.description,
            [http_latency.percentile(each, application.tag) for each in (50, 90, 99)],
        ),
        Panel(
            "Latency in replicas",
            serve.PROCESSING_LATENCY.description,
            [of(serve.PROCESSING_LATENCY).percentile(each, *by) for each in (50, 99)],
        ),
        Panel(
            "Calls",
            "Calls each second, by HTTP or by handle.",
            [
                of(serve.REQUESTS).rate(*by).named("returned"),
                of(serve.ERRORS).rate(*by, "exception_type"),
            ],
        ),
        Panel(
            "Queued and running calls",
            "Calls that wait for a replica, and calls that one is working on.",
            levels(queued=serve.ROUTER_QUEUED, running=serve.PROCESSING),
        ),
        Panel(
            "Replicas",
            "Those ready; and with autoscaling, the number wanted, decided on and allowed.",
            levels(
                ready=serve.REPLICA_HEALTHY,
                wanted=serve.AUTOSCALING_DESIRED_REPLICAS,
                target=serve.AUTOSCALING_TARGET_REPLICAS,
                maximum=serve.AUTOSCALING_MAX_REPLICAS,
            ),
        ),
        _states(
            "Deployment status",
            "A row for each deployment.",
            # The sum of two sessions' codes would be a third status.
            of(serve.DEPLOYMENT_STATUS).level(*by, core.SESSION).above_zero(),
            serve.DEPLOYMENT_STATUS_CODES,
        ),
        Panel(
            "Replicas lost",
            serve.HEALTH_CHECK_FAILURES.description,
            [of(serve.HEALTH_CHECK_FAILURES).level(*by)],
        ),
        Panel(
            "Replica start time",
            serve.REPLICA_STARTUP_LATENCY.description,
            [of(serve.REPLICA_STARTUP_LATENCY).percentile(90, *by)],
        ),
    ]
    return Dashboard("Serve", [application, deployment], panels)


def _states(title: str, description: str, query: Query, codes: dict[str, int]) -> Panel:
    states = {code: (name, _COLOURS[name]) for name, code in codes.items()}
    return Panel(title, description, [query], "states", states)
