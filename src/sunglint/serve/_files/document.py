"""A YAML file as plain data that can say on which line each of its keys stands."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import yaml

Path = tuple[Any, ...]
"""Keys and list positions, from the top of a document."""

_LARGEST_BYTES = 16 * 2**20
_MERGE = "tag:yaml.org,2002:merge"


class ConfigError(ValueError):
    """A config cannot be deployed as it is. The message has a line for each fault."""


class Document(NamedTuple):
    data: Any
    name: str | None = None
    """None for what was given on the command line."""
    root: yaml.Node | None = None

    def describe(self, path: Path, fault: str) -> str:
        """Such as "serve.yaml:7: applications[0].name: FAULT"."""
        if self.name is None:
            return fault
        place = self.name if self.root is None else f"{self.name}:{_line(self.root, path)}"
        steps = "".join(f"[{step}]" if type(step) is int else f".{step}" for step in path)
        return ": ".join(filter(None, (place, steps.lstrip("."), fault)))


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, of which YAML would keep the last in silence."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[Hashable, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE:
                if first := lines.get((key.tag, key.value)):
                    problem = f"{key.value!r} is given twice, here and on line {first}"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.tag, key.value] = key.start_mark.line + 1
        return node


def read_document(path: str) -> Document:
    try:
        with open(path, "rb") as file:
            content = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > _LARGEST_BYTES:
        raise ConfigError(f"{path} is larger than a config may be, {_LARGEST_BYTES >> 20} MiB.")
    try:
        loader = _Loader(content)
        root = loader.get_single_node()
        return Document(None if root is None else loader.construct_document(root), path, root)
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"{path} is not text in UTF-8 or UTF-16: {error.reason} at position {error.position}. "
            "Save it as UTF-8."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, (error.context, error.problem)))
        hint = " Indent with spaces, not tabs." if r"'\t'" in problem else ""
        if not hint and "\N{NO-BREAK SPACE}".encode() in content:
            hint = " The file has a no-break space, which YAML does not take for a space."
        raise ConfigError(f"{path}:{line}: This is not valid YAML: {problem}.{hint}") from None
    except (ValueError, RecursionError) as error:  # Such as a date that does not exist.
        raise ConfigError(f"{path} is not valid YAML: {error}.") from None


def _line(node: yaml.Node, path: Path) -> int:
    """The line of the last step of `path` that the document has."""
    marked = node
    for step in path:
        if isinstance(node, yaml.SequenceNode) and type(step) is int:
            marked = node = node.value[step]
        elif isinstance(node, yaml.MappingNode):
            pairs = [(key, value) for key, value in node.value if key.value == str(step)]
            if not pairs:
                break
            marked, node = pairs[-1]
    return int(marked.start_mark.line) + 1
