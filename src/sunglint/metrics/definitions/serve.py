"""Every metric of Serve, declared once, under Ray's names."""

from __future__ import annotations

from sunglint.metrics.definition import Definition

DEPLOYMENT = ("deployment", "application")
REPLICA = (*DEPLOYMENT, "replica")
_BATCH = (*REPLICA, "function_name")
_ROUTER = (*DEPLOYMENT, "handle", "actor_id")
_HTTP = ("route", "method", "application")

_LATENCY_MS = (
    *(1, 2, 5, 10, 20, 50, 100, 200, 300, 400, 500),
    *(1000, 2000, 5000, 10_000, 60_000, 120_000, 300_000, 600_000),
)
_LIFECYCLE_MS = (
    *(5, 20, 50, 100, 250, 500),
    *(1000, 2000, 5000, 10_000, 20_000, 30_000, 60_000, 120_000, 240_000),
)

DEPLOYMENT_STATUS_CODES = {
    "DEPLOY_FAILED": 1,
    "UNHEALTHY": 2,
    "UPDATING": 3,
    "UPSCALING": 4,
    "DOWNSCALING": 5,
    "HEALTHY": 6,
}
APPLICATION_STATUS_CODES = {
    "DEPLOY_FAILED": 1,
    "UNHEALTHY": 2,
    "NOT_STARTED": 3,
    "DELETING": 4,
    "DEPLOYING": 5,
    "RUNNING": 6,
}


def _counter(name: str, description: str, tag_keys: tuple[str, ...]) -> Definition:
    return Definition(f"serve_{name}", "counter", "count", description, tag_keys)


def _gauge(name: str, description: str, tag_keys: tuple[str, ...]) -> Definition:
    return Definition(f"serve_{name}", "gauge", "count", description, tag_keys)


def _latency(
    name: str, description: str, tag_keys: tuple[str, ...], buckets: tuple[int, ...] = _LATENCY_MS
) -> Definition:
    return Definition(f"serve_{name}", "histogram", "milliseconds", description, tag_keys, buckets)


def _legend(codes: dict[str, int]) -> str:
    return ", ".join(f"{code} {name}" for name, code in codes.items()) + "; 0 once deleted."


# The ingress.

HTTP_REQUESTS = _counter("num_http_requests", "HTTP requests ended.", (*_HTTP, "status_code"))
HTTP_ERRORS = _counter(
    "num_http_error_requests", "HTTP requests that ended with 400 or above.", (*_HTTP, "error_code")
)
DEPLOYMENT_HTTP_ERRORS = _counter(
    "num_deployment_http_error_requests",
    "HTTP requests for a deployment that ended with 400 or above.",
    (*_HTTP, "error_code", "deployment"),
)
HTTP_LATENCY = _latency(
    "http_request_latency_ms", "From a request's arrival to its end.", (*_HTTP, "status_code")
)
HTTP_ONGOING = _gauge(
    "num_ongoing_http_requests", "HTTP requests in progress.", ("node_id", "node_ip_address")
)

# Routers: one in each process that calls a deployment.

ROUTER_REQUESTS = _counter("num_router_requests", "Calls made.", (*_ROUTER, "route"))
ROUTER_QUEUED = _gauge("deployment_queued_queries", "Calls that wait for a replica.", _ROUTER)
ROUTER_AT_REPLICAS = _gauge(
    "num_ongoing_requests_at_replicas", "Calls that replicas are working on.", _ROUTER
)

# Replicas.

REQUESTS = _counter(
    "deployment_request_counter", "Calls that returned or were cancelled.", (*REPLICA, "route")
)
ERRORS = _counter(
    "deployment_error_counter", "Calls that raised.", (*REPLICA, "route", "exception_type")
)
PROCESSING_LATENCY = _latency(
    "deployment_processing_latency_ms", "A call's time in its replica.", (*REPLICA, "route")
)
PROCESSING = _gauge("replica_processing_queries", "Calls in progress.", REPLICA)
UTILIZATION = Definition(
    "serve_replica_utilization_percent",
    "gauge",
    "percent",
    "The share of max_ongoing_requests in use over the last second.",
    REPLICA,
)
REPLICA_STARTS = _counter("deployment_replica_starts", "Replicas that began to start.", REPLICA)
INITIALIZATION_LATENCY = _latency(
    "replica_initialization_latency_ms",
    "The constructor and the first reconfigure().",
    DEPLOYMENT,
    _LIFECYCLE_MS,
)
RECONFIGURE_LATENCY = _latency("replica_reconfigure_latency_ms", "reconfigure().", DEPLOYMENT)
AUTOSCALING_STATS_FAILURES = _counter(
    "record_autoscaling_stats_failed",
    "Calls of record_autoscaling_stats() that raised.",
    (*REPLICA, "exception_name"),
)

BATCHES = _counter("batches_processed", "Batches run.", _BATCH)
BATCH_QUEUE = _gauge("batch_queue_length", "Calls that wait for a batch.", _BATCH)
BATCH_WAIT = _latency("batch_wait_time_ms", "How long a batch's first call waited.", _BATCH)
BATCH_EXECUTION = _latency("batch_execution_time_ms", "How long a batch ran.", _BATCH)
BATCH_SIZE = Definition(
    "serve_actual_batch_size",
    "histogram",
    "count",
    "A batch's calls, or its size by batch_size_fn.",
    _BATCH,
    tuple(2**power for power in range(11)),
)
BATCH_UTILIZATION = Definition(
    "serve_batch_utilization_percent",
    "histogram",
    "percent",
    "A batch's share of max_batch_size.",
    _BATCH,
    (5, *range(10, 100, 10), 95, 99, 100),
)

MODELS = _gauge("num_multiplexed_models", "Models loaded.", REPLICA)
MODEL_LOAD_LATENCY = _latency("multiplexed_model_load_latency_ms", "Loading a model.", REPLICA)
MODEL_UNLOAD_LATENCY = _latency(
    "multiplexed_model_unload_latency_ms", "Unloading a model.", REPLICA
)

# The controller.

DEPLOYMENT_STATUS = _gauge("deployment_status", _legend(DEPLOYMENT_STATUS_CODES), DEPLOYMENT)
APPLICATION_STATUS = _gauge(
    "application_status", _legend(APPLICATION_STATUS_CODES), ("application",)
)
REPLICA_HEALTHY = _gauge("deployment_replica_healthy", "Replicas that are ready.", DEPLOYMENT)
HEALTH_CHECK_FAILURES = _counter(
    "health_check_failures", "Replicas that died or failed a health check.", DEPLOYMENT
)
REPLICA_STARTUP_LATENCY = _latency(
    "replica_startup_latency_ms",
    "From asking for a replica until it is ready.",
    DEPLOYMENT,
    _LIFECYCLE_MS,
)
REPLICA_SHUTDOWN_DURATION = _latency(
    "replica_shutdown_duration_ms",
    "From telling a replica to stop until it is gone.",
    DEPLOYMENT,
    _LIFECYCLE_MS,
)

# The autoscaler.

AUTOSCALING_TARGET_REPLICAS = _gauge(
    "autoscaling_target_replicas", "The number of replicas decided on.", DEPLOYMENT
)
AUTOSCALING_DESIRED_REPLICAS = _gauge(
    "autoscaling_desired_replicas", "What the policy wants, before delays and bounds.", DEPLOYMENT
)
AUTOSCALING_MAX_REPLICAS = _gauge(
    "autoscaling_max_replicas", "The most replicas allowed. Ray lacks this one.", DEPLOYMENT
)
AUTOSCALING_TOTAL_REQUESTS = _gauge(
    "autoscaling_total_requests", "Queued and running calls, as the policy saw them.", DEPLOYMENT
)
AUTOSCALING_TARGET_ONGOING_REQUESTS = _gauge(
    "autoscaling_target_ongoing_requests", "The calls wanted for each replica.", DEPLOYMENT
)
AUTOSCALING_POLICY_TIME = Definition(
    "serve_autoscaling_policy_execution_time_ms",
    "gauge",
    "milliseconds",
    "How long the last decision took.",
    (*DEPLOYMENT, "policy_scope"),
)
REPLICA_METRICS_DELAY = _latency(
    "autoscaling_replica_metrics_delay_ms", "A replica's load report, in transit.", DEPLOYMENT
)
HANDLE_METRICS_DELAY = _latency(
    "autoscaling_handle_metrics_delay_ms", "A caller's load report, in transit.", DEPLOYMENT
)

ALL = tuple(each for each in tuple(globals().values()) if isinstance(each, Definition))
