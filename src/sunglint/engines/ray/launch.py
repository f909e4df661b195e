"""Connects this process to Ray: as a worker, or as a driver that joins a cluster or starts one."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import time
from collections.abc import Iterator
from typing import Any

import msgspec
import ray
from msgspec import Struct, structs

from sunglint.core import session
from sunglint.core.engine import SessionConfig
from sunglint.core.specs import Environment, NodeSpec
from sunglint.engines.ray import (
    environments,
    internals,
    link,
    output,
    relay,
    reports,
    scope,
    shipping,
)
from sunglint.engines.ray.engine import RayEngine
from sunglint.engines.ray.reporter import Reporter
from sunglint.engines.ray.reports import Job
from sunglint.engines.ray.scope import Scope
from sunglint.exceptions import AuthenticationError

OWN_CLUSTER_KEY = "own-cluster"
_KNOCK_S = 2


class OwnCluster(Struct, frozen=True):
    """What Sunglint notes in a Ray that it starts, for the drivers that join it."""

    can_grow: bool
    package: str = shipping.PACKAGE
    """Where its workers import Sunglint from."""


def connect(config: SessionConfig) -> RayEngine:
    if internals.in_worker():
        return _bind_worker()
    address = _address(config)
    starts_ray = address == "local" and not ray.is_initialized()
    with contextlib.ExitStack() as undo:
        base_environment = None
        if ray.is_initialized():
            _refuse_node_arguments(config, "This process is already connected to Ray")
            if config.namespace not in (None, ray.get_runtime_context().namespace):
                raise ValueError("Ray is already connected. Give the namespace to its own init().")
            own = _own_cluster(None)
            modules = undo.enter_context(_modules_to_ship(own))
            base_environment = environments.as_runtime_env(config.environment, modules)
        else:
            undo.callback(ray.shutdown, wait_for_processes=True)
            own = _start(config) if starts_ray else _join(config, address)
            internals.silence_log_printer()
        engine = _begin_job(config, own, base_environment, undo)
        engine.session = structs.replace(engine.session, ends_with_this_process=starts_ray)
        return engine


def node_arguments(node: NodeSpec) -> dict[str, Any]:
    cpus = node.num_cpus
    if cpus is not None and not cpus.is_integer():
        raise ValueError(f"On Ray, a node's num_cpus must be a whole number, not {cpus}.")
    return {
        "num_cpus": None if cpus is None else int(cpus),
        "num_gpus": node.num_gpus,
        "object_store_memory": node.object_store_memory,
        "resources": dict(node.resources) or None,
        "labels": dict(node.labels) or None,
    }


@contextlib.contextmanager
def environment_for_ray() -> Iterator[None]:
    """What the processes of a Ray that Sunglint starts inherit."""
    with _variables(RAY_USAGE_STATS_ENABLED="0", RAY_process_group_cleanup_enabled="1"):
        yield


def _bind_worker() -> RayEngine:
    reporter = scope.worker_reporter(ray.get_runtime_context().get_job_id())
    scope.ambient = scope.ambient or Scope(reporter, Environment())
    engine = RayEngine(reporter.job, environments.Environments(link.current))
    session.bind_worker(engine)
    return engine


def _address(config: SessionConfig) -> str:
    address = config.address
    if address in (None, "auto"):
        address = os.environ.get("RAY_ADDRESS") or address
    if address and "://" in address:
        raise ValueError(
            f"Sunglint cannot connect to {address}: Ray Client and the dashboard's address are not "
            "supported. Run the program on a node of the cluster, with `ray job submit` or with "
            "the head's host:port as its address."
        )
    return address or "local"


def _start(config: SessionConfig) -> OwnCluster:
    with environment_for_ray(), internals.without_dashboard():
        arguments = node_arguments(config.node) | {"_memory": config.node.memory}
        _init(config, "local", [], include_dashboard=False, **arguments)
    own = OwnCluster(can_grow=False)
    internals.remember(OWN_CLUSTER_KEY, reports.encode(own))
    return own


def _join(config: SessionConfig, address: str) -> OwnCluster | None:
    _refuse_node_arguments(config, f"The cluster at {address} has its nodes already")
    address = internals.resolve_address(address, config.temp_dir)
    _check_listening(address)
    try:
        own = _own_cluster(internals.open_client(address))
    except ray.exceptions.AuthenticationError as error:
        raise AuthenticationError(
            f"The Ray cluster at {address} needs its token. Set RAY_AUTH_TOKEN or "
            f"RAY_AUTH_TOKEN_PATH, or copy ~/.ray/auth_token from its head. Ray says: {error}"
        ) from None
    except (ray.exceptions.RayError, OSError) as error:
        raise ConnectionError(f"No Ray cluster answers at {address}. Ray says: {error}") from None
    # Ray refuses a runtime_env field that `ray job submit` has set too, so the lists are joined.
    submitted = internals.submitted_job_modules()
    override = {"RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"} if submitted else {}
    with _modules_to_ship(own) as modules, _variables(**override):
        _init(config, address, [*submitted, *modules])
    return own


def _check_listening(address: str) -> None:
    """Ray would go on trying a closed port in silence. All other trouble is left to it."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _KNOCK_S).close()
    except ConnectionRefusedError:
        raise ConnectionError(
            f"No Ray cluster answers at {address}: nothing listens there. Give the address that "
            "`ray start --head` printed."
        ) from None
    except (OSError, ValueError, OverflowError):
        pass


def _init(config: SessionConfig, address: str, modules: list[str], **arguments: Any) -> None:
    ray.init(
        address,
        namespace=config.namespace,
        runtime_env=environments.as_runtime_env(config.environment, modules) or None,
        job_config=internals.job_config(
            [] if config.environment.working_dir else shipping.import_paths()
        ),
        logging_level=logging.WARNING,
        log_to_driver=True,
        _temp_dir=config.temp_dir,
        **arguments,
    )


def _begin_job(
    config: SessionConfig,
    own: OwnCluster | None,
    base_environment: dict[str, Any] | None,
    undo: contextlib.ExitStack,
) -> RayEngine:
    from sunglint.engines.ray.collector import Collector

    job_id = ray.get_runtime_context().get_job_id()
    name = f"{time.strftime('session_%Y-%m-%d_%H-%M-%S')}_{os.getpid()}_{os.urandom(2).hex()}"
    endpoint = None
    if config.metrics_port is not None:
        from sunglint.metrics.launch import start_endpoint

        endpoint = start_endpoint(config.metrics_port, name)
    job = Job(
        job_id,
        name,
        shared_disk=own is not None,
        can_grow=own is None or own.can_grow,
        metrics_url=None if endpoint is None else endpoint.url,
        has_dashboard=own is None,
        has_relay=True,
    )
    internals.remember(reports.job_key(job_id), reports.encode(job))
    link.current = connection = link.Link(can_close=True)
    uploads = environments.Environments(connection, base_environment)
    mailbox = relay.start(job_id, uploads.for_call(Environment()))
    collector = Collector(job, mailbox, endpoint)
    reporter = Reporter(job, collector.deliver)
    # Where the program connected to Ray itself, Ray's own printer is still there.
    if config.log_to_driver and base_environment is None:
        undo.callback(internals.listen_to_logs("show", output.show))
    undo.callback(internals.listen_to_logs("record", collector.deliver_logs))
    for step in (collector.close, reporter.stop, reporter.flush, connection.close):
        undo.callback(step)
    scope.ambient = Scope(reporter, config.environment)

    def sync(timeout: float) -> bool:
        reporter.flush()
        return collector.sync(timeout)

    ending = contextlib.ExitStack()
    engine = RayEngine(job, uploads, sync=sync, end=ending.close)
    # Keeps the relay until the connection has ended, or Ray would print each late report's failure.
    ending.callback(lambda: mailbox)
    ending.push(undo.pop_all())
    return engine


def _own_cluster(client: Any) -> OwnCluster | None:
    note = internals.recall(OWN_CLUSTER_KEY, client)
    return None if note is None else msgspec.msgpack.decode(note, type=OwnCluster)


def _modules_to_ship(own: OwnCluster | None) -> contextlib.AbstractContextManager[list[str]]:
    if own is not None and own.package == shipping.PACKAGE:
        return contextlib.nullcontext([])
    return shipping.staged()


def _refuse_node_arguments(config: SessionConfig, reason: str) -> None:
    if given := [
        name for name in NodeSpec.__struct_fields__ if getattr(config.node, name) not in (None, {})
    ]:
        raise ValueError(f"{reason}, so init() cannot set {' or '.join(given)}.")


@contextlib.contextmanager
def _variables(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
