"""Checks a whole config, without importing anything that it names, and reports every fault."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from sunglint.core.environment import as_dict, parse_environment
from sunglint.core.options import Check
from sunglint.core.specs import Environment
from sunglint.serve._autoscaling.config import AutoscalingPolicy
from sunglint.serve._definition import options
from sunglint.serve._definition.checks import (
    check_flag,
    check_mapping,
    check_name,
    check_route_prefix,
    refuse_others,
)
from sunglint.serve._definition.settings import (
    HTTPOptions,
    LoggingConfig,
    ProxyLocation,
    check_grpc_is_off,
    check_proxy_location,
)
from sunglint.serve._files.document import ConfigError, Document, Path

_MOST_FAULTS = 20
_SIZING = ("num_replicas", "autoscaling_config")


@dataclass
class AppConfig:
    entry: dict[str, Any]
    """As it was written."""
    import_path: str
    name: str = "default"
    route_prefix: str | None = "/"
    runtime_env: Environment = field(default_factory=Environment)
    args: dict[str, Any] = field(default_factory=dict)
    deployments: list[dict[str, Any]] = field(default_factory=list)
    autoscaling_policy: dict[str, Any] | None = None
    logging_config: LoggingConfig | None = None
    external_scaler_enabled: bool = False


@dataclass
class ServeConfig:
    document: Document
    applications: list[AppConfig]
    proxy_location: ProxyLocation | None = None
    http_options: HTTPOptions | None = None
    logging_config: LoggingConfig | None = None


def check_config(document: Document) -> ServeConfig:
    if document.data is None:
        raise ConfigError(
            f"{document.name} is empty. It needs a list of applications, each with an import_path."
        )
    checker = _Checker(document)
    config = checker.file()
    if checker.faults:
        more = len(checker.faults) - _MOST_FAULTS
        lines = checker.faults[:_MOST_FAULTS] + [f"And {more} more."] * (more > 0)
        raise ConfigError("\n".join(lines))
    return config


def check_import_path(value: Any, name: str = "import_path") -> str:
    module, colon, attribute = check_name(value, name).rpartition(":" if ":" in value else ".")
    is_file = attribute == "py" if colon == "." else module.endswith(".py")
    if (
        is_file
        or not re.fullmatch(r"\w[\w.-]*", module)
        or not re.fullmatch(r"\w[\w.]*", attribute)
    ):
        raise ValueError(
            f"{name} must name a module and an application in it, such as main:app for the "
            f"variable app in main.py, unlike {value!r}."
        )
    return str(value)


def _check_list(value: Any, name: str) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError(f'{name} must be a list, each entry starting with "- ", not {value!r}.')
    return value


def _check_policy(value: Any, name: str) -> dict[str, Any]:
    """Left as data: pickling the policy itself would import it outside its environment."""
    return AutoscalingPolicy._of(value, name).model_dump()


_FILE_KEYS: dict[str, Check] = {
    "applications": _check_list,
    "proxy_location": check_proxy_location,
    "http_options": HTTPOptions._parse,
    "logging_config": LoggingConfig._parse,
    # These two have no effect.
    "grpc_options": check_grpc_is_off,
    "config_id": check_name,
}
_FILE_UNSUPPORTED = {"target_capacity": 100, "tracing_config": {}, "controller_options": {}}
_APP_KEYS: dict[str, Check] = {
    "name": check_name,
    "import_path": check_import_path,
    "route_prefix": check_route_prefix,
    "runtime_env": parse_environment,
    "args": check_mapping,
    "deployments": _check_list,
    "autoscaling_policy": _check_policy,
    "logging_config": LoggingConfig._parse,
    "external_scaler_enabled": check_flag,
}
_BELONGS_ELSEWHERE = {
    "host": "the file's http_options",
    "port": "the file's http_options",
    "import_path": "an entry of the list applications",
    "route_prefix": "an entry of the list applications",
} | dict.fromkeys(
    options.OPTIONS.keys() - _APP_KEYS.keys(), "an entry of an application's list deployments"
)


class _Checker:
    def __init__(self, document: Document) -> None:
        self.faults: list[str] = []
        self._document = document

    def file(self) -> ServeConfig:
        data = self._document.data
        values = self._keys(data, (), "the file", _FILE_KEYS, _FILE_UNSUPPORTED, "applications")
        entries = enumerate(values.get("applications", ()))
        apps = {index: self._app(entry, ("applications", index)) for index, entry in entries}
        for key in ("name", "route_prefix"):
            given = {index: getattr(app, key) for index, app in apps.items() if app}
            self._refuse_twins(given, ("applications",), key)
        settings = {k: values.get(k) for k in ("proxy_location", "http_options", "logging_config")}
        return ServeConfig(self._document, [app for app in apps.values() if app], **settings)

    def _app(self, entry: Any, path: Path) -> AppConfig | None:
        faults_before = len(self.faults)
        values = self._keys(entry, path, "an application", _APP_KEYS, {}, "import_path")
        names = {}
        for index, override in enumerate(values.get("deployments", ())):
            names[index] = self._deployment(override, (*path, "deployments", index))
        self._refuse_twins(names, (*path, "deployments"), "name")
        if len(self.faults) > faults_before:
            return None
        values["deployments"] = list(map(_with_absolute_paths, values.get("deployments", ())))
        # Null gives every other key its default, but means "no route" here.
        return AppConfig(entry, **values | {"route_prefix": entry.get("route_prefix", "/")})

    def _deployment(self, entry: Any, path: Path) -> str | None:
        """Return its name, if it has one."""
        if not self._is_mapping(entry, path, "a deployment", "name"):
            return None
        _read_memory_as_a_number(entry.get("ray_actor_options"))
        groups = [{key: value} for key, value in entry.items() if key not in _SIZING]
        for group in (*groups, {key: entry[key] for key in _SIZING if key in entry}):
            with self._noting(path, group):
                _refuse_misplaced(group, options.OPTIONS)
                options.updated({}, group)
        name = entry.get("name")
        return name if isinstance(name, str) else None

    def _keys(
        self,
        entry: Any,
        path: Path,
        owner: str,
        checks: Mapping[str, Check],
        unsupported: Mapping[str, Any],
        required: str,
    ) -> dict[str, Any]:
        """The checked values of those keys that are sound and not null."""
        values = {}
        if self._is_mapping(entry, path, owner, required):
            for key, value in entry.items():
                with self._noting(path, {key: value}):
                    _refuse_misplaced({key: value}, checks)
                    refuse_others({key: value}, owner, checks, unsupported)
                    if value is not None and key in checks:
                        values[key] = checks[key](value, key)
        return values

    def _is_mapping(self, entry: Any, path: Path, owner: str, required: str) -> bool:
        if not isinstance(entry, dict):
            self._note(path, f"{owner.capitalize()} must be keys and values, not {entry!r:.80}.")
            return False
        if entry.get(required) is None:
            self._note(path, f"{owner.capitalize()} needs the key {required!r}.")
        return True

    def _refuse_twins(self, values: Mapping[int, str | None], path: Path, key: str) -> None:
        first: dict[str, int] = {}
        for index, value in values.items():
            if value is not None and first.setdefault(value, index) != index:
                fault = f"{path[-1]}[{first[value]}] already has the {key} {value!r}."
                self._note((*path, index, key), fault)

    @contextlib.contextmanager
    def _noting(self, path: Path, keys: dict[Any, Any]) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            self._note((*path, *(_blamed(str(error), keys) or list(keys)[:1])), str(error))

    def _note(self, path: Path, fault: str) -> None:
        self.faults.append(self._document.describe(path, fault))


def _refuse_misplaced(given: Mapping[Any, Any], valid: Mapping[str, Any]) -> None:
    for key in given:
        if key not in valid and key in _BELONGS_ELSEWHERE:
            raise ValueError(f"{key!r} belongs in {_BELONGS_ELSEWHERE[key]}.")


def _read_memory_as_a_number(actor_options: Any) -> None:
    """To PyYAML, 2e9 is text."""
    memory = actor_options.get("memory") if isinstance(actor_options, dict) else None
    if isinstance(memory, str) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d+", memory):
        actor_options["memory"] = float(memory)


def _with_absolute_paths(override: dict[str, Any]) -> dict[str, Any]:
    """It is applied in the application's working_dir, but its paths were meant from here."""
    actor_options = override.get("ray_actor_options") or {}
    if not actor_options.get("runtime_env"):
        return override
    environment = as_dict(parse_environment(actor_options["runtime_env"]))
    return override | {"ray_actor_options": actor_options | {"runtime_env": environment}}


def _blamed(message: str, value: Any, depth: int = 6) -> Path:
    """The way into `value` to the key that an error's message names first."""
    if not isinstance(value, dict) or not depth:
        return ()
    statement = re.split("Did you mean|Choose from|, not ", message)[0]
    found = []
    for key, inner in value.items():
        if mention := re.search(rf"(?<!\w){re.escape(str(key))}(?!\w)", statement):
            found.append((mention.start(), (key, *_blamed(message, inner, depth - 1))))
        elif deeper := _blamed(message, inner, depth - 1):
            found.append((len(statement), (key, *deeper)))
    return min(found, key=lambda each: each[0])[1] if found else ()
