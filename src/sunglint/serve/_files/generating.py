"""Makes the config that describes applications as their code declares them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from sunglint.serve._autoscaling.config import AutoscalingConfig
from sunglint.serve._definition.build import Builder
from sunglint.serve._definition.deployment import Deployment
from sunglint.serve._definition.settings import HTTPOptions, Settings
from sunglint.serve._files.config import check_import_path
from sunglint.serve._files.document import ConfigError
from sunglint.serve._files.importing import load_application


def generate_config(import_paths: Sequence[str]) -> dict[str, Any]:
    applications: list[dict[str, Any]] = []
    for number, import_path in enumerate(import_paths, 1):
        name = f"app{number}"
        builder = Builder(name, "/" if len(import_paths) == 1 else f"/{name}")
        builder.build(load_application(check_import_path(import_path), {}))
        applications.append(
            {
                "name": name,
                "route_prefix": builder.route_prefix,
                "import_path": import_path,
                "runtime_env": {},
                "deployments": [_entry(each) for each in builder.deployments.values()],
            }
        )
    http = HTTPOptions()
    return {"http_options": {"host": http.host, "port": http.port}, "applications": applications}


def _entry(deployment: Deployment) -> dict[str, Any]:
    entry = {"name": deployment.name}
    for name, value in deployment._options.items():
        if isinstance(value, AutoscalingConfig):
            value = value.model_dump(exclude_unset=True)
        elif isinstance(value, Settings):
            value = value.model_dump()
        try:
            plain = json.loads(json.dumps(value))
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"The {name} of {deployment.name!r} cannot be written as YAML: {error}."
            ) from None
        # JSON would turn the keys of a user's dict into text.
        entry[name] = value if name == "user_config" else plain
    return entry
