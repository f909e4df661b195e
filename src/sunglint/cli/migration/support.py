"""Finds a program's uses of what Sunglint lacks, by looking each name up in Sunglint itself.

The program is only read, never run. Names are followed through imports and plain assignments, and
datasets through the calls that return them.
"""

from __future__ import annotations

import ast
import dataclasses
import importlib
import inspect
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import sunglint
from sunglint.cli.migration.imports import is_rays
from sunglint.core import environment, options, session
from sunglint.core.ray_alias import sunglint_name

# Calls that take the name of a module, or of something in one, as text.
_TAKE_NAMES = frozenset({"import_module", "__import__", "importorskip", "patch", "find_spec"})
_REFUSED_VALUES = {"num_returns": "dynamic"}
# Sunglint's functions gather under these names the arguments of Ray's that they do not act on.
_LEFTOVERS = ("others", "unsupported")


class Finding(NamedTuple):
    line: int
    message: str


class _Known(NamedTuple):
    name: str
    """As Ray spells it."""
    value: Any
    is_instance: bool = False
    """The expression is an instance of `value`."""


class SupportCheck(ast.NodeVisitor):
    """Checks one file. A notebook's cells share their names, so they go through the same one."""

    def __init__(self) -> None:
        self._names: dict[str, _Known | None] = {}
        self._findings: set[Finding] = set()

    def check(self, tree: ast.Module) -> list[Finding]:
        self._findings = set()
        # A function may use a name that is imported further down.
        for node in tree.body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self.visit(node)
        self.visit(tree)
        return sorted(self._findings)

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            name = alias.asname or alias.name.partition(".")[0]
            self._names[name] = self._module(alias.name, alias) if is_rays(alias.name) else None
            if alias.asname is None and is_rays(alias.name):
                self._names[name] = _Known("ray", sunglint)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        name = node.module if node.level == 0 else None
        module = self._module(name, node) if name and is_rays(name) else None
        for alias in node.names:
            if alias.name != "*":
                self._names[alias.asname or alias.name] = self._member(module, alias.name, alias)

    def visit_Assign(self, node: ast.Assign) -> None:
        known = self.visit(node.value)
        for target in node.targets:
            self.visit(target)
            if isinstance(target, ast.Name):
                self._names[target.id] = known

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> None:
        outer, self._names = self._names, dict(self._names)
        for decorator in getattr(node, "decorator_list", ()):
            self.visit(decorator)
        self.generic_visit(node)
        self._names = outer

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def visit_arg(self, node: ast.arg) -> None:
        self.generic_visit(node)
        self._names[node.arg] = None

    def visit_Name(self, node: ast.Name) -> _Known | None:
        if not isinstance(node.ctx, ast.Load):
            self._names[node.id] = None
        return self._names.get(node.id)

    def visit_Attribute(self, node: ast.Attribute) -> _Known | None:
        return self._member(self.visit(node.value), node.attr, node)

    def visit_Call(self, node: ast.Call) -> _Known | None:
        called = self.visit(node.func)
        for argument in (*node.args, *node.keywords):
            self.visit(argument)
        last_name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
        text = _constant(node.args[0]) if node.args else None
        if last_name in _TAKE_NAMES and isinstance(text, str) and is_rays(text):
            self._add(node, f"{text!r} names Ray in a string, which is left as it is")
        if called is not None and callable(called.value):
            self._check_arguments(called, node)
            return _result_of(called)
        if last_name == "options":
            for keyword in node.keywords:
                if keyword.arg in options.UNSUPPORTED:
                    self._add(keyword, f"the option {keyword.arg} is not supported")
                self._check_value(keyword)
        return None

    def _check_arguments(self, called: _Known, node: ast.Call) -> None:
        accepted = _accepted_keywords(called.value)
        for keyword in node.keywords:
            if keyword.arg is None or _constant(keyword.value, ...) is None:
                continue
            if accepted is not None and keyword.arg not in accepted:
                self._add(keyword, f"{called.name}({keyword.arg}=...) is not supported")
            else:
                self._check_value(keyword)
        if called.value is sunglint.init:
            named = (keyword.value for keyword in node.keywords if keyword.arg == "address")
            if any(str(_constant(each)).startswith("ray://") for each in (*node.args[:1], *named)):
                self._add(node, "Ray Client (a ray:// address) is not supported")

    def _check_value(self, keyword: ast.keyword) -> None:
        value = _constant(keyword.value)
        if keyword.arg in _REFUSED_VALUES and value == _REFUSED_VALUES[keyword.arg]:
            self._add(keyword, f"{keyword.arg}={value!r} is not supported")
        if keyword.arg == "runtime_env" and isinstance(keyword.value, ast.Dict):
            for key in filter(None, keyword.value.keys):
                try:
                    environment.parse_environment({_constant(key, "env_vars"): None})
                except ValueError:
                    self._add(key, f"runtime_env[{_constant(key)!r}] is not supported")

    def _module(self, name: str, node: ast.stmt | ast.expr | ast.alias) -> _Known | None:
        try:
            return _Known(name, importlib.import_module(sunglint_name(name)))
        except ImportError as error:
            if (error.name or "").partition(".")[0] in ("sunglint", "ray"):
                self._add(node, f"{name} is not supported")
            else:
                self._add(node, f"{name} was not checked: {error}")
            return None

    def _member(self, owner: _Known | None, name: str, node: ast.expr | ast.alias) -> _Known | None:
        if owner is None or not isinstance(owner.value, ModuleType | type):
            return None
        full_name = f"{owner.name}.{name}"
        try:
            return _Known(full_name, getattr(owner.value, name))
        except (AttributeError, ImportError):
            if isinstance(owner.value, ModuleType):
                return self._module(full_name, node)
        if not (owner.is_instance and name in _instance_fields(owner.value)):
            self._add(node, f"{full_name} is not supported")
        return None

    def _add(self, node: ast.stmt | ast.expr | ast.alias | ast.keyword, message: str) -> None:
        # In a chain of calls over several lines, an attribute's name is at its end.
        line = node.end_lineno if isinstance(node, ast.Attribute) else node.lineno
        self._findings.add(Finding(line or node.lineno, message))


def _constant(node: ast.expr, default: Any = None) -> Any:
    return node.value if isinstance(node, ast.Constant) else default


def _accepted_keywords(function: Any) -> set[str] | None:
    """None where any may be."""
    if function in (sunglint.remote, sunglint.method):
        return set(options.OPTIONS)
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return None
    rest = next((each.name for each in parameters.values() if each.kind is each.VAR_KEYWORD), None)
    if function is sunglint.init:
        return {*parameters, *session.NO_EFFECT}
    if (function.__module__, function.__name__) == (
        "sunglint.serve._definition.deployment",
        "deployment",
    ):
        return {*parameters, *sys.modules["sunglint.serve._definition.options"].OPTIONS}
    if dataclasses.is_dataclass(function) and function.__module__.startswith("sunglint.serve"):
        return {each.name for each in dataclasses.fields(function)}
    return set(parameters) if rest is None or rest in _LEFTOVERS else None


def _result_of(called: _Known) -> _Known | None:
    """What a function of the data library returns, if that is one of its own classes."""
    function = called.value
    if inspect.isfunction(function) and function.__module__.startswith("sunglint.data"):
        name = str(function.__annotations__.get("return")).partition("[")[0]
        home = sunglint.data.grouped_data if name == "GroupedData" else sunglint.data
        if isinstance(result := getattr(home, name, None), type):
            return _Known(name, result, is_instance=True)
    return None


def _instance_fields(cls: type) -> Iterator[str]:
    for base in cls.__mro__:
        yield from vars(base).get("__annotations__", ())
        yield from getattr(getattr(vars(base).get("__init__"), "__code__", None), "co_names", ())
