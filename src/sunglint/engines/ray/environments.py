"""Sunglint's environments as Ray's `runtime_env`."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayError

from sunglint.core.specs import Environment
from sunglint.engines.ray import internals
from sunglint.engines.ray.link import Link
from sunglint.exceptions import RuntimeEnvSetupError

_KEEP_S = 600


def as_runtime_env(environment: Environment, modules: Sequence[str] = ()) -> dict[str, Any]:
    """`pip` is left out: it is checked in the worker, and never installed."""
    fields = {
        "env_vars": dict(environment.env_vars),
        "working_dir": environment.working_dir,
        "py_modules": [*environment.py_modules, *modules],
    }
    return {key: value for key, value in fields.items() if value}


class Environments:
    """Uploads the folders of tasks and actors, and keeps them there. Thread-safe."""

    def __init__(self, link: Link, base: dict[str, Any] | None = None) -> None:
        """`base` goes under every call, where the job was started without it."""
        self._link = link
        self._lock = threading.Lock()
        self._kept: set[str] = set()
        self._base = self._upload(base or {})

    def for_call(self, own: Environment) -> dict[str, Any] | None:
        """What to lay over the environment that Ray passes from a caller to its calls."""
        fields = self._upload(as_runtime_env(own))
        if "py_modules" in fields:
            # The list replaces the caller's, which may hold Sunglint itself.
            inherited = ray.get_runtime_context().runtime_env.get("py_modules") or []
            fields["py_modules"] += [*self._base.get("py_modules", ()), *inherited]
            fields["py_modules"] = list(dict.fromkeys(fields["py_modules"]))
        if "env_vars" in fields:
            fields["env_vars"] = self._base.get("env_vars", {}) | fields["env_vars"]
        return self._base | fields or None

    def _upload(self, fields: dict[str, Any]) -> dict[str, Any]:
        if "working_dir" not in fields and "py_modules" not in fields:
            return fields
        with self._lock:
            try:
                fields = internals.upload(fields)
            except (RayError, ValueError, OSError) as error:
                raise RuntimeEnvSetupError(str(error)) from None
            if not self._kept:
                threading.Thread(target=self._keep, name="sunglint-uploads", daemon=True).start()
            self._kept.update(fields.get("py_modules", ()))
            self._kept.update(filter(None, [fields.get("working_dir")]))
        return fields

    def _keep(self) -> None:
        # Ray deletes an upload after ten minutes, unless a job's own runtime_env names it.
        while True:
            time.sleep(_KEEP_S / 3)
            if self._link.closed:
                return
            for address in list(self._kept):
                internals.keep_uploaded(address, _KEEP_S)
