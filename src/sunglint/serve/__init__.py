"""Serves classes and functions over HTTP and through handles, with Ray Serve's API."""

from typing import TYPE_CHECKING

from sunglint.core.extras import require_extra

require_extra("serve", "starlette", "uvicorn", "uvloop", "httptools")

from sunglint.serve import batching, config, context, exceptions, handle, metrics, multiplex, schema  # noqa: E402  # noqa: E402
from sunglint.serve._api import (  # noqa: E402
    delete,
    get_app_handle,
    get_deployment_handle,
    run,
    shutdown,
    start,
    status,
)
from sunglint.serve._definition.deployment import Application, Deployment, deployment  # noqa: E402
from sunglint.serve.batching import batch  # noqa: E402
from sunglint.serve.config import HTTPOptions  # noqa: E402
from sunglint.serve.context import get_replica_context  # noqa: E402
from sunglint.serve.multiplex import get_multiplexed_model_id, multiplexed  # noqa: E402

__all__ = [
    "Application",
    "Deployment",
    "HTTPOptions",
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
    "metrics",
    "multiplex",
    "multiplexed",
    "run",
    "schema",
    "shutdown",
    "start",
    "status",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise AttributeError(
            f"Sunglint does not provide serve.{name}. docs/serve.md lists what it does."
        )
