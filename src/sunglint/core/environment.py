"""The `runtime_env` option: its checks, and how one environment is laid over another."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from sunglint.core.specs import Environment
from sunglint.core.spelling import suggestion

_SUPPORTED = ("env_vars", "working_dir", "py_modules", "pip", "uv")
# These tune how Ray uploads files; they change no result.
_NO_EFFECT = ("config", "excludes")
_UNSUPPORTED = (
    *("conda", "container", "image_uri", "java_jars", "nsight"),
    *("py_executable", "worker_process_setup_hook"),
)
_UNSENDABLE = "[\0\ud800-\udfff]"
"""The system takes no NUL, and workers are sent only what UTF-8 can hold."""


class RuntimeEnv(dict[str, Any]):
    """A `runtime_env` dict that is checked when it is made."""

    def __init__(self, **fields: Any) -> None:
        super().__init__({key: value for key, value in fields.items() if value is not None})
        parse_environment(self)

    def to_dict(self) -> dict[str, Any]:
        """A shallow copy, as a plain dict."""
        return dict(self)

    def env_vars(self) -> dict[str, str]:
        """A copy of the variables to set; empty if there are none."""
        return dict(self.get("env_vars", {}))

    def working_dir(self) -> str | None:
        """The folder as it was given, or None."""
        return self.get("working_dir")

    def py_modules(self) -> list[Any]:
        """The modules as they were given; empty if there are none."""
        return list(self.get("py_modules", []))


def parse_environment(value: Any, option: str = "runtime_env") -> Environment:
    if not isinstance(value, Mapping):
        raise TypeError(f"{option} must be a dict, not {value!r}.")
    for key in value:
        if key in _UNSUPPORTED:
            raise ValueError(
                f"Sunglint does not support {option}[{key!r}]. "
                "Start the program in the environment that it needs."
            )
        if key not in _SUPPORTED and key not in _NO_EFFECT:
            raise ValueError(f"{option} has no field {key!r}. {suggestion(str(key), _SUPPORTED)}")
    working_dir = value.get("working_dir")
    if working_dir is not None:
        working_dir = _local_path(working_dir, f"{option}['working_dir']")
        if not os.path.isdir(working_dir):
            raise ValueError(f"{option}['working_dir'] must be a folder; {working_dir} is a file.")
    modules = value.get("py_modules") or []
    if not isinstance(modules, list | tuple):
        raise TypeError(f"{option}['py_modules'] must be a list, not {modules!r}.")
    if value.get("pip") and value.get("uv"):
        raise ValueError(f"{option} takes either 'pip' or 'uv', not both.")
    return Environment(
        env_vars=_env_vars(value.get("env_vars") or {}, f"{option}['env_vars']"),
        working_dir=working_dir,
        py_modules=tuple(_local_path(each, f"{option}['py_modules']") for each in modules),
        pip=_requirements(value.get("pip") or value.get("uv") or [], f"{option}['pip']"),
    )


def overlay(parent: Environment, child: Environment) -> Environment:
    """The child's fields replace the parent's, except `env_vars`, which merge."""
    return Environment(
        env_vars=tuple(sorted((dict(parent.env_vars) | dict(child.env_vars)).items())),
        working_dir=child.working_dir or parent.working_dir,
        py_modules=child.py_modules or parent.py_modules,
        pip=child.pip or parent.pip,
        preload=child.preload,
        within=child.within or parent.within,
        threads=child.threads,
    )


def expand_variables(
    variables: tuple[tuple[str, str], ...], current: Mapping[str, str]
) -> dict[str, str]:
    """Replace `$NAME` and `${NAME}` by the value in `current`. An unset `${NAME}` is dropped."""

    def expand(match: re.Match[str]) -> str:
        unset = "" if re.fullmatch(r"\$\{[A-Z0-9_]+\}", match[0]) else match[0]
        return current.get(match[1] or match[2], unset)

    return {name: re.sub(r"\$(\w+)|\$\{(\w+)\}", expand, value) for name, value in variables}


def as_dict(environment: Environment) -> dict[str, Any]:
    fields = {
        "env_vars": dict(environment.env_vars),
        "working_dir": environment.working_dir,
        "py_modules": list(environment.py_modules),
        "pip": list(environment.pip),
    }
    return {key: value for key, value in fields.items() if value}


def unmet_requirements(requirements: tuple[str, ...]) -> list[str]:
    """Describe each requirement that this process's packages do not satisfy."""
    if not requirements:
        return []
    from sunglint.core.requirements import unmet

    return unmet(requirements)


def _env_vars(variables: Any, option: str) -> tuple[tuple[str, str], ...]:
    if not isinstance(variables, Mapping):
        raise TypeError(f"{option} must be a dict of strings, not {type(variables).__name__}.")
    for name, value in variables.items():
        # The value stays out of the message: it may be a secret.
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(f"{option}[{name!r}] must be a str, not {type(value).__name__}.")
        if not name or "=" in name or re.search(_UNSENDABLE, name + value):
            raise ValueError(
                f"{option}[{name!r}] is not a valid environment variable. That needs a name "
                "without '=', and UTF-8 text without NUL."
            )
    return tuple(sorted(variables.items()))


def _local_path(value: Any, option: str) -> str:
    if isinstance(value, ModuleType):
        value = next(iter(getattr(value, "__path__", ())), None) or value.__file__
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{option} takes paths, not {value!r}.")
    path: str = os.fspath(value)
    if "://" in path:
        raise ValueError(f"{option} takes local paths, not {path!r}. Download it first.")
    if re.search(_UNSENDABLE, path):
        raise ValueError(f"{option} takes paths in UTF-8 and without NUL, not {path!r}.")
    path = os.path.abspath(os.path.expanduser(path))
    if not os.path.exists(path):
        raise ValueError(f"{option}: {path} does not exist.")
    return path


def _requirements(value: Any, option: str) -> tuple[str, ...]:
    if not value:
        return ()
    # Imported late: it is slow to import, and few programs need it.
    from sunglint.core import requirements

    if isinstance(value, Mapping):
        if "packages" not in value:
            raise ValueError(f"As a dict, {option} needs the key 'packages'.")
        value = value["packages"]
    if isinstance(value, str | os.PathLike):
        return requirements.parse_file(_local_path(value, option), option)
    if not isinstance(value, list | tuple) or not all(isinstance(each, str) for each in value):
        raise TypeError(f"{option} must be a list of requirements or a file's path, not {value!r}.")
    return requirements.parse_lines(value, option)
