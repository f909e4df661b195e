"""A digest of what decides a dataset's rows, the same in every process and on any cluster."""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from sunglint.core import uris
from sunglint.data._blocks import batches
from sunglint.data._blocks.block import count_rows, divide
from sunglint.data._execution.submitter import Submitter
from sunglint.data._expressions.expr import Expr
from sunglint.data._plan.nodes import (
    Exchange,
    Limit,
    Map,
    Mix,
    Node,
    Read,
    Stored,
    Union,
    Within,
    inputs_of,
    name_of,
)
from sunglint.data._plan.optimizer import settle
from sunglint.data._seeds import Seed
from sunglint.data._sources.file_source import FileSource
from sunglint.data._transforms.map_batches import MapBatches
from sunglint.data._transforms.sampling import ShuffleBatches
from sunglint.data._transforms.user_function import UserFunction
from sunglint.data.iterator import fetch

_SAMPLE = 16
"""How many items are looked at, at each end of a list or of stored rows."""
_DEEPEST = 4
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def fingerprint(plan: Node, submitter: Submitter) -> str:
    digest = hashlib.blake2b(digest_size=8)
    pending = [(settle(plan, submitter.context), submitter, False)]
    while pending:
        node, own, cuts_matter = pending.pop()
        if isinstance(node, Within):  # Where it runs makes no difference.
            pending.append((node.input, own.under(node.context), cuts_matter))
        else:
            pending += [(each, own, cuts_matter or _sees_cuts(node)) for each in inputs_of(node)]
            # The grain pins the blocks of every source but this one.
            cuts = cuts_matter and isinstance(node, Stored) and [p.rows for p in node.pieces]
            for fact in (name_of(node), len(inputs_of(node)), cuts, *_facts(node, own)):
                digest.update(_ADDRESS.sub("", ascii(fact)).encode())
    return digest.hexdigest()


def _sees_cuts(node: Node) -> bool:
    """Whether its rows, or their order, may depend on where its input's blocks end."""
    if isinstance(node, Map):
        return any(isinstance(step, MapBatches | ShuffleBatches) for step in node.steps)
    return not isinstance(node, Limit)


def _facts(node: Node, submitter: Submitter) -> Iterator[object]:
    match node:
        case Read(source=FileSource() as source):
            yield node.num_blocks, _fields(source.shuffle), _fields(source.file_format)
            for each in source._surveyed(submitter, node.request).fragments:
                yield uris.without_secrets(each.path), each.nbytes, each.rows
        case Read():
            yield node.num_blocks, _fields(node.source)
        case Stored():
            rows = count_rows(node.pieces)
            some = min(_SAMPLE, rows // 2)
            first, _, last = divide(node.pieces, [some, rows - 2 * some, some])
            yield rows
            for piece in (*first, *last):
                yield from map(_plain, batches.to_rows(fetch(piece)))
        case Map():
            yield node.exact_rows
            for step in node.steps:
                yield _fields(step)
                # A function that gives a row for each row can be mended without moving any.
                if not step.keeps_rows and isinstance(fn := getattr(step, "fn", 0), UserFunction):
                    yield _code(fn.fn)
        case Exchange():
            yield _fields(node.work)
        case Mix():
            yield node.weights, node.stops_on_shortest
        case Union():
            yield submitter.context.execution_options.preserve_order


def _fields(holder: Any) -> list[object]:
    fields = dataclasses.fields(holder) if dataclasses.is_dataclass(holder) else ()
    return [_plain(getattr(holder, field.name)) for field in fields]


def _plain(value: Any, depth: int = 0) -> object:
    """The value, as far as it is sure to read the same in another process."""
    if isinstance(value, str | bytes | int | float | np.generic | Expr):
        return value
    if isinstance(value, Seed):
        return value.value, value.changes
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.shape, value.flat[:_SAMPLE].tolist()
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple) and depth < _DEEPEST:
        ends = (*value[:_SAMPLE], *value[_SAMPLE:][-_SAMPLE:])
        return len(value), [_plain(item, depth + 1) for item in ends]
    return None


def _code(function: Any) -> object:
    code = getattr(function.__call__ if inspect.isclass(function) else function, "__code__", None)
    return code and (code.co_code, code.co_names, _plain(code.co_consts))
