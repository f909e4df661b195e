"""Checks that a local folder is the same folder on every node that will write to it."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any

from sunglint.core import objects, session
from sunglint.core.confinement import current_bounds
from sunglint.core.decorator import remote
from sunglint.core.engine import NodeInfo
from sunglint.core.labels import Selector
from sunglint.core.refs import ObjectRef
from sunglint.core.strategies import NodeAffinitySchedulingStrategy
from sunglint.exceptions import RayError

RunOnNode = Callable[[str, Callable[[str], bool], str], ObjectRef[Any]]
"""Takes a node's id, a function and its argument, and starts that call on that node."""

_PROBE_TIMEOUT_S = 120


def require_shared_folder(
    folder: str | os.PathLike[str],
    what: str,
    *,
    label_selector: Mapping[str, str] | None = None,
    takes_uris: bool = True,
    run_on_node: RunOnNode | None = None,
) -> None:
    """Raise ValueError unless each live node that the selector matches sees `folder`.

    The folder must exist here. `what` names it for the user, such as "storage_path". Where the
    engine promises a shared disk, this does nothing.
    """
    engine = session.engine()
    if engine.capabilities.shared_disk:
        return
    selector, own = Selector.parse(label_selector), engine.identity().node_id
    bounds = current_bounds()
    others = [
        node
        for node in engine.nodes()
        if _takes_work(node) and node.node_id != own
        if selector.matches(node.labels) and bounds.matches(node.labels)
    ]
    if not others:
        return

    folder = os.path.abspath(folder)
    marker = os.path.join(folder, f".sunglint-probe-{os.urandom(8).hex()}")
    with open(marker, "x"):
        pass
    try:
        probes = [(run_on_node or _run_on_node)(node.node_id, _sees, marker) for node in others]
        _, silent = objects.wait(probes, num_returns=len(probes), timeout=_PROBE_TIMEOUT_S)
        if silent:
            for probe in silent:
                objects.cancel(probe)
            names = [
                node.hostname for node, probe in zip(others, probes, strict=True) if probe in silent
            ]
            raise TimeoutError(
                f"Could not check that every node sees {what} ({folder}): "
                f"{', '.join(names)} did not answer in {_PROBE_TIMEOUT_S} s."
            )
        blind = list(itertools.compress(others, map(_is_blind, others, probes)))
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(marker)
    if blind:
        listed = ", ".join(f"{node.hostname} (node {node.node_id[:8]})" for node in blind)
        raise ValueError(
            f"{what} is {folder}, which is on this machine but not on {listed}. What is written "
            "there would be lost. Use a folder that every node mounts"
            f"{', or a URI such as s3://' if takes_uris else ''}."
        )


def _takes_work(node: NodeInfo) -> bool:
    return node.alive and node.drain_deadline is None


def _is_blind(node: NodeInfo, probe: ObjectRef[Any]) -> bool:
    try:
        return not objects.get(probe)
    except RayError:
        if any(n.node_id == node.node_id and _takes_work(n) for n in session.engine().nodes()):
            raise
        return False  # It has gone meanwhile, and so will write nothing.


def _run_on_node(node_id: str, function: Callable[[str], bool], path: str) -> ObjectRef[Any]:
    pinned = NodeAffinitySchedulingStrategy(node_id, soft=False)
    probe: ObjectRef[Any] = remote(num_cpus=0, scheduling_strategy=pinned)(function).remote(path)
    return probe


def _sees(marker: str) -> bool:
    # Listing the folder makes an NFS client drop what it has cached about it.
    with contextlib.suppress(OSError):
        os.listdir(os.path.dirname(marker))
    return os.path.exists(marker)
