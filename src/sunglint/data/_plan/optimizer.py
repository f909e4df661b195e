"""Rewrites a plan into one with the same rows and less work. Each rule is a pure function."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

from sunglint.data._plan.compute import TaskPoolStrategy
from sunglint.data._plan.nodes import Limit, Map, Node, Scan


def merge_limits(node: Node) -> Node:
    if isinstance(node, Limit) and isinstance(node.input, Limit):
        return Limit(node.input.input, min(node.rows, node.input.rows))
    return node


def skip_partitions_past_limit(node: Node) -> Node:
    if not (isinstance(node, Limit) and isinstance(scan := node.input, Scan) and not scan.steps):
        return node
    known = itertools.accumulate(partition.rows or 0 for partition in scan.partitions)
    for count, rows in enumerate(known, 1):
        if rows >= node.rows and count < len(scan.partitions):
            kept = scan.partitions[:count]
            return Limit(replace(scan, partitions=kept, min_blocks=count), node.rows)
    return node


def fuse_tasks(node: Node) -> Node:
    """Run neighbours in one task, so that the blocks between them are never stored."""
    if not (isinstance(node, Map) and isinstance(before := node.input, Map | Scan)):
        return node
    if not isinstance(node.compute, TaskPoolStrategy) or node.needs_min_rows:
        return node
    if (before.compute, before.request) != (node.compute, node.request):
        return node
    if isinstance(before, Scan) and len(before.partitions) < before.min_blocks:
        return node  # One large file would leave the map on one CPU.
    return replace(before, steps=before.steps + node.steps)


RULES: tuple[Callable[[Node], Node], ...] = (merge_limits, skip_partitions_past_limit, fuse_tasks)


def optimize(node: Node) -> Node:
    if isinstance(node, Map | Limit):
        node = replace(node, input=optimize(node.input))
    for rule in RULES:
        node = rule(node)
    return node
