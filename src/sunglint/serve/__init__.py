"""Serves classes and functions over HTTP and through handles, with Ray Serve's API."""

# The extra is checked before anything that needs it is imported.
# ruff: noqa: E402

import importlib
from typing import TYPE_CHECKING

from sunglint.core.extras import require_extra

require_extra("serve", "starlette", "uvicorn", "uvloop", "httptools", "websockets")

from sunglint.serve import batching, config, context, exceptions, handle, metrics, multiplex, schema
from sunglint.serve._api import (
    RunTarget,
    delete,
    get_app_handle,
    get_deployment_handle,
    run,
    run_many,
    shutdown,
    shutdown_async,
    start,
    status,
)
from sunglint.serve._definition.ingress import ingress
from sunglint.serve.batching import batch
from sunglint.serve.config import HTTPOptions
from sunglint.serve.context import get_replica_context
from sunglint.serve.deployment import Application, Deployment, deployment
from sunglint.serve.multiplex import get_multiplexed_model_id, multiplexed

__all__ = [
    "Application",
    "Deployment",
    "HTTPOptions",
    "RunTarget",
    "batch",
    "batching",
    "config",
    "context",
    "delete",
    "deployment",
    "exceptions",
    "get_app_handle",
    "get_deployment_handle",
    "get_multiplexed_model_id",
    "get_replica_context",
    "handle",
    "ingress",
    "metrics",
    "multiplex",
    "multiplexed",
    "run",
    "run_many",
    "schema",
    "shutdown",
    "shutdown_async",
    "start",
    "status",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("api", "autoscaling_policy"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(
            f"Sunglint does not provide serve.{name}. docs/serve.md lists what it does."
        )
