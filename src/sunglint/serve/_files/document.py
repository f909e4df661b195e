"""A YAML file as plain data that can say on which line each of its keys stands."""

from __future__ import annotations

from collections.abc import Hashable
from itertools import chain
from typing import Any, NamedTuple

import yaml

Path = tuple[Any, ...]
"""Keys and list positions, from the top of a document."""

_LARGEST_BYTES = 16 * 2**20
_MOST_REPEATED_BYTES = 4 * 2**20
_BYTES_PER_VALUE = 16
_DEEPEST = 64
_LONGEST_INT = 1000
_NO_BREAK_HINT = " The file has a no-break space, which YAML does not take for a space."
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
        if r"\xa0" in fault:
            fault += _NO_BREAK_HINT
        if self.name is None:
            return fault
        place = self.name if self.root is None else f"{self.name}:{_line(self.root, path)}"
        steps = "".join(f"[{step}]" if type(step) is int else f".{step}" for step in path)
        return ": ".join(filter(None, (place, steps.lstrip("."), fault)))


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, and values that no later step could walk or send."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._depth = self._repeated_bytes = 0
        self._measures: dict[yaml.Node, tuple[int, int]] = {}
        """Each finished node's size and height, with its aliases written out."""

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if self._depth == _DEEPEST:
            raise _fault(f"values are nested more than {_DEEPEST} deep", event)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        assert node is not None
        if not isinstance(event, yaml.AliasEvent):
            self._measures[node] = self._measure(node)
            return node
        if node not in self._measures:
            raise _fault(f"*{event.anchor} is inside the value that it stands for", event)
        size, height = self._measures[node]
        self._repeated_bytes += size
        if self._repeated_bytes > _MOST_REPEATED_BYTES:
            raise _fault(f"aliases repeat more than {_MOST_REPEATED_BYTES >> 20} MiB", event)
        if self._depth + height > _DEEPEST:
            raise _fault(f"values are nested more than {_DEEPEST} deep", event)
        return node

    def _measure(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return _BYTES_PER_VALUE + len(node.value), 1
        is_list = isinstance(node, yaml.SequenceNode)
        inner = [self._measures[each] for each in (node.value if is_list else chain(*node.value))]
        height = 1 + max((height for _, height in inner), default=0)
        return _BYTES_PER_VALUE + sum(size for size, _ in inner), height

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        try:
            # JSON escapes an emoji as two halves, which PyYAML would leave apart.
            node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise _fault(f"{node.value!r:.60} holds half of a character", node) from None
        if node.tag.endswith(":int") and len(node.value) > _LONGEST_INT:
            raise _fault(f"a number has more than {_LONGEST_INT} digits", node)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            kind = node.tag.rpartition(":")[2]
            shown = f"{node.value!r:.60}" if isinstance(node, yaml.ScalarNode) else "this"
            raise _fault(f"{shown} is not a valid {kind}. If it is text, quote it", node) from None

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[Hashable, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _fault("a key is a list or a mapping. Quote text such as {{ name }}", key)
            if key.tag != _MERGE:
                if first := lines.get((key.tag, key.value)):
                    # YAML would keep the last in silence.
                    raise _fault(f"{key.value!r} is given twice, here and on line {first}", key)
                lines[key.tag, key.value] = key.start_mark.line + 1
        return node


def _fault(problem: str, where: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)


def read_document(path: str) -> Document:
    try:
        with open(path, "rb") as file:
            content = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > _LARGEST_BYTES:
        raise ConfigError(f"{path} is larger than a config may be, {_LARGEST_BYTES >> 20} MiB.")
    return parse_document(content, path)


def parse_document(content: bytes, path: str) -> Document:
    """`path` is what errors call it."""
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
            hint = _NO_BREAK_HINT
        raise ConfigError(f"{path}:{line}: This is not valid YAML: {problem}.{hint}") from None
    except (ValueError, OverflowError):  # The scanner's, for such as "\UFFFFFFFF".
        fault = "an escape or a number is out of range"
        raise ConfigError(f"{path}:{loader.line + 1}: This is not valid YAML: {fault}.") from None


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
