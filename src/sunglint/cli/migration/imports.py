"""The edits that make a program's imports of Ray import Sunglint, under the same names."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from sunglint.cli.migration.sources import Edit, Passage
from sunglint.core.ray_alias import sunglint_name

_GAP = r"(?:\s|\\)*"


def is_rays(module: str | None) -> bool:
    return module is not None and module.partition(".")[0] == "ray"


def import_edits(passage: Passage) -> Iterator[Edit]:
    # Where the top level has imported `ray` itself, `import ray.data` need not bind it again.
    bound_from = min(
        (
            node.lineno
            for node in passage.tree.body
            if isinstance(node, ast.Import)
            and any((each.name, each.asname) == ("ray", None) for each in node.names)
        ),
        default=float("inf"),
    )
    for node in ast.walk(passage.tree):
        if isinstance(node, ast.ImportFrom) and node.level == 0 and is_rays(node.module):
            assert node.module is not None
            start = passage.start_of(node) + len("from")
            yield _rename(passage, start, node.module, sunglint_name(node.module))
        elif isinstance(node, ast.Import):
            for alias in node.names:
                if is_rays(alias.name):
                    text = sunglint_name(alias.name)
                    if alias.asname is None and alias.name == "ray":
                        text += " as ray"
                    elif alias.asname is None and node.lineno < bound_from:
                        text += ", sunglint as ray"
                    yield _rename(passage, passage.start_of(alias), alias.name, text)


def _rename(passage: Passage, start: int, module: str, text: str) -> Edit:
    dotted = rf"{_GAP}\.{_GAP}".join([r"\w+"] * len(module.split(".")))
    found = re.compile(f"{_GAP}({dotted})").match(passage.code, start)
    assert found is not None
    return passage.edit(*found.span(1), text)
