"""Imports the application that a config names, and builds it in its own environment."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import sys
import traceback
import typing
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from msgspec import structs

from sunglint.core import ray_alias, session
from sunglint.core.environment import overlay
from sunglint.core.remote_errors import frames_after
from sunglint.core.specs import Environment
from sunglint.core.spelling import suggestion
from sunglint.serve import _hosting
from sunglint.serve._autoscaling.config import AutoscalingPolicy
from sunglint.serve._definition.build import Builder, digest, is_users
from sunglint.serve._definition.deployment import Application, Deployment
from sunglint.serve._definition.specs import AppSpec
from sunglint.serve._files.config import AppConfig
from sunglint.serve._files.document import ConfigError


class Built(NamedTuple):
    spec: AppSpec
    warnings: list[str]


class ServeImporter:
    """An actor for one use, so that each import is fresh and has its application's environment."""

    def build(self, app: AppConfig, app_dir: str, alias_ray: bool, salt: str) -> Built | str:
        """Return the application, or why there is none. A new `salt` makes its code new."""
        sys.path.insert(len(sys.path) if app.runtime_env.working_dir else 0, app_dir)
        warnings: list[str] = []
        ignored = f"{app.import_path} calls init(), which has no effect: its session has started."
        _hosting.begin(on_init=lambda: warnings.append(ignored))
        if alias_ray:
            ray_alias.activate()
        inherited = Environment(env_vars=session.engine().identity().environment.env_vars)
        modules_before = set(sys.modules)
        try:
            application = load_application(app.import_path, app.args)
            sources = _sources(sys.modules.keys() - modules_before)
            builder = Builder(
                app.name,
                app.route_prefix,
                overlay(inherited, app.runtime_env),
                app.logging_config,
                app.external_scaler_enabled,
                overrides={each["name"]: each for each in app.deployments},
                code_version=digest(
                    app.import_path, repr(app.args), app.runtime_env, sources, salt
                ),
            )
            spec = structs.replace(builder.build(application), config=app.entry)
            if app.autoscaling_policy is not None:
                policy = AutoscalingPolicy._of(app.autoscaling_policy)
                spec = structs.replace(spec, autoscaling_policy=policy)
            _import_policies(spec)
        except (TypeError, ValueError) as error:
            return str(error)
        return Built(spec, warnings + builder.warnings())


def _import_policies(spec: AppSpec) -> None:
    configs = filter(None, (each.autoscaling_config for each in spec.deployments))
    for policy in filter(None, (spec.autoscaling_policy, *(each.policy for each in configs))):
        try:
            policy.get_policy()
        except Exception as error:
            raise ConfigError(
                f"The policy_function {policy.policy_function!r} cannot be imported: {error!r}"
            ) from None


def load_application(import_path: str, args: dict[str, Any]) -> Application:
    """Import an application, or a function that makes one from `args`."""
    found = _import(import_path)
    if inspect.isfunction(found):
        found = _call_builder(found, import_path, args)
        subject = f"{import_path} returned"
    elif args and isinstance(found, Application):
        raise ConfigError(
            f"{import_path} is already an application, so it takes no args. To pass some, name a "
            "function that takes them as a dict and returns an application."
        )
    else:
        subject = f"{import_path} is"
    if isinstance(found, Application):
        return found
    if isinstance(found, Deployment):
        raise ConfigError(f"{subject} a deployment, not an application. Use {found.name}.bind().")
    if type(found).__module__.startswith("ray.serve"):
        raise ConfigError(
            f"{subject} made with Ray's own Serve. On the Ray engine, change the file's imports "
            "with `sunglint migrate PATH --write`."
        )
    raise ConfigError(f"{subject} {found!r:.80}, not an application, which `.bind()` returns.")


def _import(import_path: str) -> Any:
    name, _, attributes = import_path.rpartition(":" if ":" in import_path else ".")
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise ConfigError(
                f"There is no module named {name!r}. Give its folder with --app-dir, "
                "or as the working_dir of the application's runtime_env."
            ) from None
        raise ConfigError(f"Importing {name} failed.\n{_users_traceback(error)}") from None
    try:
        return functools.reduce(getattr, attributes.split("."), module)
    except AttributeError:
        apps = [key for key, each in vars(module).items() if isinstance(each, Application)]
        hint = suggestion(attributes, apps) if apps else f"Add {attributes} = MyDeployment.bind()."
        raise ConfigError(f"The module {name} has no {attributes!r}. {hint}") from None


def _call_builder(builder: Callable[..., Any], import_path: str, args: dict[str, Any]) -> Any:
    parameters = list(inspect.signature(builder).parameters.values())
    if len(parameters) != 1:
        raise ConfigError(
            f"{import_path} must take one parameter, the application's args, "
            f"but it takes {len(parameters)}."
        )
    model = parameters[0].annotation
    if isinstance(model, str):
        model = _resolved_annotation(builder, parameters[0].name)
    if parse := getattr(model, "model_validate", None) or getattr(model, "parse_obj", None):
        try:
            args = parse(args)
        except ValueError as error:
            raise ConfigError(f"{import_path} does not accept these args: {error}") from None
    try:
        return builder(args)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"Calling {import_path} failed.\n{_users_traceback(error)}") from None


def _resolved_annotation(function: Callable[..., Any], parameter: str) -> Any:
    try:
        return typing.get_type_hints(function)[parameter]
    except NameError:  # It is imported for type checkers only.
        return None


def _users_traceback(error: BaseException) -> str:
    frames = frames_after(error, (__file__, "<frozen importlib", importlib.__file__))
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _sources(module_names: Iterable[str]) -> dict[str, bytes]:
    """The text of those modules that are the user's own."""
    sources = {}
    for name in module_names:
        path = inspect.getattr_static(sys.modules[name], "__file__", None)
        is_ours = name.partition(".")[0] in ("ray", "sunglint")
        if not is_ours and is_users(path) and path.endswith(".py") and os.path.isfile(path):
            with open(path, "rb") as file:
                sources[name] = file.read()
    return sources
