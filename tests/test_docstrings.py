"""Every public function, class, method and property has a docstring."""

import enum
import functools
import importlib
import inspect
from pathlib import Path

import sunglint

PACKAGE = Path(sunglint.__file__).parent
INTERNAL = {"cli", "core", "dashboard", "engines", "history", "metrics"}
NEED_FRAMEWORKS = {"huggingface", "lightgbm", "lightning", "torch", "xgboost"}


def public_modules(*, of_frameworks):
    for file in sorted(PACKAGE.rglob("*.py")):
        parts = file.relative_to(PACKAGE.parent).with_suffix("").parts
        parts = parts[:-1] if file.stem == "__init__" else parts
        is_private = INTERNAL.intersection(parts[1:2]) or any(each[0] == "_" for each in parts)
        if not is_private and of_frameworks == bool(NEED_FRAMEWORKS.intersection(parts)):
            yield importlib.import_module(".".join(parts))


def is_ours(value):
    is_code = inspect.isfunction(value) or inspect.isclass(value)
    return is_code and value.__module__.partition(".")[0] == "sunglint"


def has_docstring(value):
    """Not counting what `dataclass`, `NamedTuple` and `Enum` make up."""
    made_up = (f"{value.__name__}(", inspect.getdoc(enum.Enum), "An enumeration.")
    return bool(value.__doc__) and not value.__doc__.startswith(made_up)


def function_of(member):
    if isinstance(member, functools.cached_property):
        return member.func
    return member.fget if isinstance(member, property) else getattr(member, "__func__", member)


def documented_methods(cls):
    """An override may rely on the docstring of what it overrides."""
    if getattr(cls, "_is_protocol", False):
        return  # Its methods are somebody else's.
    for name in (each for each in dir(cls) if each[0] != "_"):
        versions = [function_of(vars(base)[name]) for base in cls.__mro__ if name in vars(base)]
        if versions and inspect.isfunction(versions[0]) and is_ours(versions[0]):
            yield name, any(callable(each) and each.__doc__ for each in versions)


def docstrings_in(modules):
    """Whether each public call has one."""
    documented = {}
    for module in modules:
        for name in getattr(module, "__all__", ()):
            if is_ours(value := getattr(module, name)):
                place = f"{value.__module__}.{value.__qualname__}"
                documented[place] = has_docstring(value)
                if inspect.isclass(value):
                    documented |= {f"{place}.{k}": v for k, v in documented_methods(value)}
    return documented


def test_every_public_call_has_a_docstring():
    documented = docstrings_in(public_modules(of_frameworks=False))
    assert len(documented) > 500
    assert [place for place, has_one in documented.items() if not has_one] == []
