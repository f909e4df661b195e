"""Checked, immutable descriptions of work: what `core` hands to an engine."""

from __future__ import annotations

import os
from typing import Any, Literal

from msgspec import Struct

from sunglint.core.labels import ANY_NODE, Selector

Resources = tuple[tuple[str, float], ...]
"""Amounts by name ("CPU", "GPU", "memory" or custom), sorted, with no zeros."""

Strategy = Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]

STREAMING = -1
"""The `num_returns` of a generator."""

UNLIMITED = -1


class Placement(Struct, frozen=True, array_like=True, cache_hash=True):
    """What a task or actor holds, and where it may run."""

    resources: Resources = ()
    selectors: tuple[Selector, ...] = (ANY_NODE,)
    """The label selector, then its fallbacks in order."""
    spread: bool = False
    node_id: str | None = None
    soft: bool = False
    """With `node_id`: go elsewhere if that node is gone or too small."""
    group_id: str | None = None
    bundle_index: int = -1
    capture_children: bool = False
    inherit_group: bool = True
    """No strategy was named, so a parent that captures its children decides the group."""


class Environment(Struct, frozen=True, array_like=True, cache_hash=True):
    """A `runtime_env`. It is laid over the environment of the process that submits the work."""

    env_vars: tuple[tuple[str, str], ...] = ()
    working_dir: str | None = None
    py_modules: tuple[str, ...] = ()
    pip: tuple[str, ...] = ()
    preload: tuple[str, ...] = ()
    """A hint, not inherited: slow imports that an engine may do once for many workers."""
    within: Selector = ANY_NODE
    """Binds the work, and all that it starts. See `confinement`."""
    threads: int = 0
    """A hint, not inherited: the size of maths libraries' thread pools. 0 follows the CPUs."""


class TaskSpec(Struct, frozen=True, array_like=True, cache_hash=True):
    """How to run a function, an actor's constructor or an actor's method."""

    name: str
    function_name: str
    """`module.function`, or `Class.method`."""
    num_returns: int = 1
    max_retries: int = 0
    retry_exceptions: bytes | None = None
    """A pickled tuple of the exception classes that are retried."""
    backpressure: int = UNLIMITED
    """How many items a generator may run ahead of its reader."""
    record: bool = True
    placement: Placement = Placement()
    environment: Environment = Environment()
    max_calls: int = 0
    method: str | None = None
    concurrency_group: str | None = None
    spill_above: int | None = None
    """A result that would take the store past this many bytes goes to disk. Ray ignores it."""


class ActorSpec(Struct, frozen=True, array_like=True):
    """An actor's life. Its constructor's `TaskSpec` holds the placement and environment."""

    class_name: str
    interface: bytes
    """Opaque to engines, which return it from `find_actor`."""
    name: str | None = None
    namespace: str | None = None
    get_if_exists: bool = False
    detached: bool = False
    max_restarts: int = 0
    is_async: bool = False
    max_concurrency: int = 1
    concurrency_groups: tuple[tuple[str, int], ...] = ()
    max_pending_calls: int = UNLIMITED
    ordered: bool = True


class GroupSpec(Struct, frozen=True, array_like=True):
    """A placement group: one selector for each bundle."""

    bundles: tuple[Resources, ...]
    selectors: tuple[Selector, ...]
    strategy: Strategy = "PACK"
    name: str = ""
    detached: bool = False


class NodeSpec(Struct, frozen=True):
    """A node to start. What is None is detected."""

    num_cpus: float | None = None
    num_gpus: int | None = None
    memory: int | None = None
    object_store_memory: int | None = None
    resources: dict[str, float] = {}
    labels: dict[str, str] = {}


class Code:
    """A function or class to ship. Copies share its `key`, so a worker loads it once."""

    __slots__ = ("engine_cache", "key", "target")

    def __init__(self, target: Any, key: bytes | None = None) -> None:
        self.target = target
        self.key = key or os.urandom(12)
        self.engine_cache: Any = None
        """Where an engine keeps the shipped form. It is not pickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, (self.target, self.key)
