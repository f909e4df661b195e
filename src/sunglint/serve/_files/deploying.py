"""Makes what runs agree with a config, once all of the config is known to be sound."""

from __future__ import annotations

import logging
from collections.abc import Iterator

from sunglint.core import ray_alias, session
from sunglint.core.actor_class import ActorClass
from sunglint.core.actor_handle import kill
from sunglint.core.environment import as_dict
from sunglint.core.objects import get, wait
from sunglint.core.options import Kind, Options
from sunglint.core.spelling import suggestion
from sunglint.core.strategies import NodeAffinitySchedulingStrategy
from sunglint.exceptions import RayError
from sunglint.serve import _deploying
from sunglint.serve._definition.specs import AppSpec
from sunglint.serve._files.config import AppConfig, ServeConfig
from sunglint.serve._files.document import ConfigError, Path
from sunglint.serve._files.importing import Built, ServeImporter

logger = logging.getLogger("sunglint.serve")


def deploy_config(
    config: ServeConfig, app_dir: str, *, prune: bool = True, salt: str = ""
) -> list[str]:
    """Deploy the config's applications, and return the names of those that it deleted.

    With `prune`, those are the ones that an earlier config had and this one lacks. A new `salt`
    restarts every replica.
    """
    specs, faults = [], []
    for index, app in enumerate(config.applications):
        built = _build(app, app_dir, salt)
        found = [((), built)] if isinstance(built, str) else _strangers(app, built.spec)
        for path, fault in found:
            faults.append(config.document.describe(("applications", index, *path), fault))
        if isinstance(built, Built):
            specs.append(built.spec)
            for warning in built.warnings:
                logger.warning("%s", warning)
    if faults:
        raise ConfigError("\n".join(faults))
    kept = {spec.name for spec in specs}
    deleting = [name for name in _deploying.configs() if prune and name not in kept]
    settings = _deploying.Settings(
        config.proxy_location, config.http_options, config.logging_config
    )
    _deploying.deploy(specs, deleting, settings)
    return deleting


def _build(app: AppConfig, app_dir: str, salt: str) -> Built | str:
    options = {
        "num_cpus": 0,
        "enable_task_events": False,
        "runtime_env": as_dict(app.runtime_env),
        # Here, where `app_dir` is.
        "scheduling_strategy": NodeAffinitySchedulingStrategy(
            session.engine().identity().node_id, soft=False
        ),
    }
    importer = ActorClass(ServeImporter, Options().updated(Kind.ACTOR, options)).remote()
    try:
        result = importer.build.remote(app, app_dir, ray_alias.is_installed(), salt)
        while not wait([result], timeout=_deploying.PROGRESS_S)[0]:
            logger.warning("Still importing %s. Does its module block?", app.import_path)
        built: Built | str = get(result)
        return built
    except RayError as error:
        return f"Importing {app.import_path} failed. {error}"
    finally:
        kill(importer)


def _strangers(app: AppConfig, spec: AppSpec) -> Iterator[tuple[Path, str]]:
    """The overrides that name no deployment of the application."""
    names = [deployment.name for deployment in spec.deployments]
    for index, override in enumerate(app.deployments):
        if (name := override["name"]) not in names:
            fault = f"{app.import_path} has no deployment {name!r}. {suggestion(name, names)}"
            yield ("deployments", index, "name"), fault
