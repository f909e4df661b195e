"""Prints every public name, option, command and dashboard route, one a line, with its parameters.

    python tests/promises/public_api.py > tests/promises/public_api.txt

The frameworks are replaced by empty stand-ins, and only what Sunglint's own source defines is
listed. So the text depends neither on what is installed nor on the version of Python.
"""

import ast
import enum
import functools
import importlib
import inspect
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import typer

import sunglint
from sunglint import cli
from sunglint.cli.app import build_app as build_commands

ROOT = Path(sunglint.__file__).parent
INTERNAL = {"cli", "core", "dashboard", "engines", "history", "metrics"}
FRAMEWORKS = {"accelerate", "lightgbm", "lightning", "pytorch_lightning", "torch"}
FRAMEWORKS |= {"transformers", "xgboost"}
# Special methods that give users no syntax of their own.
PLUMBING = {"init", "new", "post_init", "init_subclass", "del", "repr", "str", "dir", "hash"}
PLUMBING |= {"reduce", "reduce_ex", "getstate", "setstate", "copy", "deepcopy", "mro_entries"}
PLUMBING |= {"getattr", "getattribute", "setattr", "delattr"}
# Classes that users are given and never build, so their constructors may change.
GIVEN = {"ActorClass", "ActorHandle", "ActorMethod", "RemoteFunction", "Records", "Application"}
GIVEN |= {"DataIterator", "Dataset", "GroupedData", "MaterializedDataset", "Deployment"}
GIVEN |= {"DeploymentHandle", "DeploymentResponse", "DeploymentResponseGenerator"}
GIVEN |= {"ReplicaContext", "TrainContext", "Worker", "WorkerGroup"}


class StandIn(ModuleType):
    """A package in which a capitalised name is an empty class, and any other is a package."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name[0].isupper():
            body = {"__module__": self.__name__, "__class_getitem__": lambda cls, item: cls}
            setattr(self, name, type(name, (), body))
        else:
            setattr(self, name, StandIn(f"{self.__name__}.{name}"))
        return vars(self)[name]


class StandInFinder:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in FRAMEWORKS:
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return StandIn(spec.name)

    def exec_module(self, module):
        module.__file__ = __file__


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).partition(".")[0] == "sunglint"


def literal(value):
    """Only values whose text is the same everywhere are spelt out."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    return repr(value) if isinstance(value, bool | int | float | str | None) else "..."


class Text(str):
    __repr__ = str.__str__


def parameters(function, skip=0):
    bare = [
        each.replace(
            annotation=each.empty,
            default=each.empty if each.default is each.empty else Text(literal(each.default)),
        )
        for each in list(inspect.signature(function).parameters.values())[skip:]
    ]
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    return f"{inspect.Signature(bare)}{' async' * is_async}"


@functools.cache
def classes_in(module):
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}


def attributes(cls):
    """Those that the class declares, or that its constructor sets."""
    yield from inspect.get_annotations(cls)
    for method in getattr(classes_in(cls.__module__).get(cls.__name__), "body", ()):
        if getattr(method, "name", None) in ("__init__", "__post_init__"):
            for node in ast.walk(method):
                match node:
                    case ast.Attribute(ast.Name("self"), name, ast.Store()):
                        yield name


def is_syntax(name, function):
    """Not the special methods that Python generates, which differ between its versions."""
    is_written_here = function.__code__.co_filename.startswith(str(ROOT))
    return is_written_here and name.endswith("__") and name.strip("_") not in PLUMBING


def members(cls):
    found = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        found |= {name: "" for name in attributes(base) if not name.startswith("_")}
        for name, member in vars(base).items():
            function = member.__func__ if isinstance(member, classmethod | staticmethod) else member
            is_method = inspect.isfunction(function)
            if not name.startswith("_"):
                is_bound = not isinstance(member, staticmethod)
                found[name] = parameters(function, skip=is_bound) if is_method else ""
            elif is_method and is_syntax(name, function):
                found[name] = parameters(function, skip=1)
    if issubclass(cls, enum.Enum):
        found |= {name: f" = {literal(each.value)}" for name, each in cls.__members__.items()}
    return found


def constructor(cls):
    if issubclass(cls, enum.Enum) or cls.__name__ in GIVEN:
        return ""
    if is_ours(cls.__init__) or hasattr(cls, "__dataclass_fields__"):
        return parameters(cls.__init__, skip=1)
    is_record = hasattr(cls, "_fields") or hasattr(cls, "__struct_fields__")
    return parameters(cls) if is_record else ""


def public_modules():
    for path in ROOT.rglob("*.py"):
        parts = [
            part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__"
        ]
        if not (INTERNAL & set(parts[:1]) or any(part.startswith("_") for part in parts)):
            yield ".".join(["sunglint", *parts])


def python_lines():
    exports = []
    for module in sorted(public_modules(), key=lambda name: (name.count("."), name)):
        loaded = importlib.import_module(module)
        exports.append((module, loaded))
        exports += [(f"{module}.{n}", getattr(loaded, n)) for n in getattr(loaded, "__all__", ())]
    first_names = {}
    for name, thing in exports:
        if inspect.ismodule(thing):
            yield f"{name} module"
        elif not (callable(thing) and is_ours(thing)):
            yield name
        elif first_names.setdefault(id(thing), name) != name:
            yield f"{name} is {first_names[id(thing)]}"
        elif inspect.isclass(thing):
            exported = [each for _, each in exports if inspect.isclass(each)]
            bases = [
                base.__name__
                for base in thing.__mro__[1:]
                if base in exported
                or base.__module__.partition(".")[0] in FRAMEWORKS
                or (base.__module__ == "builtins" and base not in (object, BaseException))
            ]
            yield f"{name}{constructor(thing)} class{' < ' * bool(bases)}{', '.join(bases)}"
            yield from (f"{name}.{member}{text}" for member, text in members(thing).items())
        else:
            yield name + parameters(thing)


def option_lines():
    """The names that calls take as `**options`."""
    from sunglint.core.options import OPTIONS, Kind
    from sunglint.serve._definition import options as deployments

    for name, option in OPTIONS.items():
        for kind in (kind for kind in Kind if kind in option.kinds):
            yield f"{kind.name.lower()} option {name} = {literal(option.default)}"
    for name, option in deployments.OPTIONS.items():
        yield f"deployment option {name} = {literal(option.default)}"


def command_lines(command, path):
    positional = [each for each in command.params if each.param_type_name == "argument"]
    usage = [
        each.name.upper() + "..." * (each.nargs == -1) + "?" * (not each.required)
        for each in positional
    ]
    yield f"{path}({', '.join(usage)})"
    for option in command.params:
        if option not in positional:
            value = "" if option.is_flag else f"({literal(option.default)})"
            yield from (f"{path} {flag}{value}" for flag in option.opts + option.secondary_opts)
    for name, child in getattr(command, "commands", {}).items():
        yield from command_lines(child, f"{path} {name}")


def route_lines():
    from sunglint.dashboard._api.table import SESSION_ROUTES
    from sunglint.dashboard._server.app import build_app
    from sunglint.dashboard._server.catalog import Catalog

    functions = {f"/api/sessions/{{session}}{path}": each for path, each in SESSION_ROUTES.items()}
    functions["/api/sessions"] = Catalog.page
    for route in build_app(Catalog(None)).routes:
        function = functions.get(route.path)
        yield f"GET {route.path}{parameters(function, skip=1) if function else ''}"


if __name__ == "__main__":
    sys.meta_path.insert(0, StandInFinder())
    from sunglint.train import _frameworks

    _frameworks.require_framework = lambda part, module: None
    commands = typer.main.get_command(build_commands(cli.COMMANDS))
    parts = python_lines(), option_lines(), command_lines(commands, "$ sunglint"), route_lines()
    for lines in parts:
        print(*sorted(set(lines)), sep="\n")
