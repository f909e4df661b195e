"""The one door through which a dataset starts remote work, so that its placement always holds."""

from __future__ import annotations

import functools
import importlib.util
import logging
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar, cast

from sunglint.core import actor_handle, objects, session
from sunglint.core.actor_handle import ActorHandle
from sunglint.core.decorator import remote
from sunglint.core.labels import Requirement, Selector
from sunglint.core.refs import ObjectRef, ObjectRefGenerator, Waitable
from sunglint.core.remote_function import RemoteFunction
from sunglint.core.shared_storage import require_shared_folder
from sunglint.core.strategies import NodeAffinitySchedulingStrategy
from sunglint.data._execution.allocation import Capacity
from sunglint.data._execution.errors import explained
from sunglint.data._execution.figures import Snapshot
from sunglint.data._plan.compute import Request
from sunglint.data.context import DataContext
from sunglint.exceptions import RayError, RayTaskError

T = TypeVar("T")
W = TypeVar("W", bound=Waitable)

logger = logging.getLogger("sunglint.data")

NO_RESOURCES = Request({"num_cpus": 0})
_FIRST_WARNING_S = 30.0
_LIMITED = {"cpu": "CPU", "gpu": "GPU", "memory": "memory"}
_BLOCKS_PER_CPU = 8
_DEFAULT_BUDGET = 512 * 2**20

_live: weakref.WeakSet[Submitter] = weakref.WeakSet()
_live_lock = threading.Lock()


class ExecutionTimeoutError(RayError, TimeoutError):
    """A dataset made no progress for `DataContext.execution_no_progress_timeout_s`."""


class Submitter:
    """Serves one execution of one dataset."""

    def __init__(
        self,
        context: DataContext,
        lent_cpus: float = 0,
        name: str | None = None,
        last_run: list[Snapshot] | None = None,
    ) -> None:
        self.name = name
        self.last_run = [] if last_run is None else last_run
        """Where the execution leaves its figures, in place of any earlier ones."""
        self.context = context._checked()
        self.selector = Selector.parse(self.context.execution_options.label_selector)
        self.engine = session.engine()
        self.pool_cpus = 0.0
        """What this execution's pools may hold, which other datasets in this process borrow."""
        self._lent_cpus = lent_cpus
        with _live_lock:
            _live.add(self)

    @property
    def connected(self) -> bool:
        """False once the session has ended, when any remote call would start another."""
        return session.current is self.engine

    @functools.cached_property
    def capacity(self) -> Capacity:
        total: Counter[str] = Counter()
        free = 0.0
        for node in self.engine.nodes():
            if node.alive and self.selector.matches(node.labels):
                total.update(node.total)
                free += node.available.get("CPU", 0)
        with _live_lock:
            pooled = sum(other.pool_cpus for other in _live if other.connected)
        free = min(free, total["CPU"] - pooled)
        lent = self._lent_cpus
        if not lent and free < 1:
            # The caller, or a dataset that it has paused, holds what this one would wait for.
            placement = self.engine.identity().placement
            lent = pooled + (dict(placement.resources).get("CPU", 0) if placement else 0)
        limits = {_LIMITED[k]: v for k, v in self.context._limits.items() if k in _LIMITED}
        return Capacity(dict(total), free, limits, lent, self.engine.capabilities.can_grow)

    @property
    def memory_budget(self) -> int:
        """How many bytes of blocks may wait between operators."""
        store = self.capacity.total.get("object_store_memory")
        default = store / 2 if store else _DEFAULT_BUDGET
        return int(self.context._limits.get("object_store_memory", default))

    @property
    def block_bytes(self) -> int:
        """The size of a full block: small enough for each CPU to have several in the budget."""
        context = self.context
        if context.target_max_block_size is None:
            return context._block_bytes
        fits = self.memory_budget // (_BLOCKS_PER_CPU * self.capacity.parallelism)
        return min(context.target_max_block_size, max(fits, context.target_min_block_size))

    def task(
        self,
        function: Callable[..., T],
        name: str,
        request: Request,
        *,
        borrows: bool = False,
        **options: Any,
    ) -> RemoteFunction[T]:
        placed = self._options(name, request, borrows)
        return _remote(function).options(name=name, **placed | options)  # type: ignore[no-any-return]

    def actor(
        self,
        cls: type[T],
        name: str,
        request: Request,
        *args: Any,
        borrows: bool = False,
        **options: Any,
    ) -> ActorHandle[T]:
        placed = self._options(name, request, borrows)
        remote_class = _remote(cast(Hashable, cls))
        return cast(ActorHandle[T], remote_class.options(**placed | options).remote(*args))

    def put(self, value: T) -> ObjectRef[T]:
        return objects.put(value)

    def run_each(
        self, function: Callable[..., T], name: str, request: Request, calls: Sequence[Any]
    ) -> list[T]:
        """Call `function(*arguments)` remotely for each of `calls`, and return the results."""
        return objects.get(self.finish_each(function, name, request, calls))

    def finish_each(
        self,
        function: Callable[..., Any],
        name: str,
        request: Request,
        calls: Sequence[Any],
        num_returns: int = 1,
    ) -> list[Any]:
        """As `run_each`, but return the refs. A task's last result is fetched to see it fail."""
        borrows = self.capacity.lent_cpus > 0
        task = self.task(function, name, request, borrows=borrows, num_returns=num_returns)
        results: list[Any] = []
        running: list[ObjectRef[Any]] = []
        try:
            while running or len(results) < len(calls):
                while len(running) < self.capacity.parallelism and len(results) < len(calls):
                    results.append(task.remote(*calls[len(results)]))
                    running.append(results[-1] if num_returns == 1 else results[-1][-1])
                done = self.wait(running, lambda: name)[0]
                running.remove(done)
                objects.get(done)
        except RayTaskError as error:
            raise explained(error, name) from None
        finally:
            for ref in running:
                self.cancel(ref)
        return results

    def wait(self, waitables: list[W], describe: Callable[[], str]) -> list[W]:
        """Wait until something is ready. A long wait is logged, and at last is an error."""
        patience = self.context._patience_s
        began, pause = time.monotonic(), _FIRST_WARNING_S
        while True:
            timeout = max(0.0, min(pause, began + patience - time.monotonic()))
            if ready := objects.wait(waitables, timeout=timeout, fetch_local=False)[0]:
                return ready
            waited = time.monotonic() - began
            nodes = [n for n in self.engine.nodes() if n.alive and self.selector.matches(n.labels)]
            message = (
                f"A dataset has waited {waited:.0f} s for {describe()}. "
                f"{sum(node.available.get('CPU', 0) for node in nodes):g} of "
                f"{sum(node.total.get('CPU', 0) for node in nodes):g} CPUs are free."
            )
            if waited >= patience:
                raise ExecutionTimeoutError(
                    f"{message} If it is only slow, raise "
                    "DataContext.execution_no_progress_timeout_s."
                )
            logger.warning(message)
            pause *= 2

    def cancel(self, task: ObjectRef[Any] | ObjectRefGenerator[Any]) -> None:
        if self.connected:
            objects.cancel(task)

    def kill(self, actor: ActorHandle[Any]) -> None:
        if self.connected:
            actor_handle.kill(actor)

    def require_shared_folder(self, folder: str, what: str) -> None:
        def run_on_node(node_id: str, function: Callable[[str], bool], path: str) -> Any:
            pinned = NodeAffinitySchedulingStrategy(node_id, soft=False)
            probe = self.task(function, "CheckFolder", NO_RESOURCES, scheduling_strategy=pinned)
            return probe.remote(path)

        require_shared_folder(
            folder, what, label_selector=self.selector.to_dict(), run_on_node=run_on_node
        )

    def check(self, name: str, request: Request) -> None:
        """Raise if an operator's placement contradicts the dataset's."""
        self._options(name, request, borrows=False)

    def _options(self, name: str, request: Request, borrows: bool) -> dict[str, Any]:
        # Naming a strategy keeps the work out of a placement group that captures its children.
        options = {"scheduling_strategy": "DEFAULT", **request.options}
        options["num_cpus"] = 0 if borrows else request.cpus
        options["label_selector"] = narrow(self.selector, options.get("label_selector"), name)
        options["fallback_strategy"] = [
            {"label_selector": narrow(self.selector, entry["label_selector"], name)}
            for entry in request.options.get("fallback_strategy", ())
        ]
        options["_preload"] = _preload()
        return options


def narrow(outer: Selector, inner: Mapping[str, str] | None, operator: str) -> dict[str, str]:
    """The selector that matches only the nodes that both match."""
    merged = {requirement.key: requirement for requirement in outer.requirements}
    for own in Selector.parse(inner).requirements:
        given = merged.get(own.key, own)
        if given.negated and own.negated:
            values = set(given.values) | set(own.values)
        else:
            allowed, other = (own, given) if given.negated else (given, own)
            values = {value for value in allowed.values if other.matches({own.key: value})}
        if not values:
            raise ValueError(
                f"{operator} asks for {own.key}={own.expression()!r}, but its dataset is bound "
                f"to {own.key}={given.expression()!r}."
            )
        merged[own.key] = Requirement(own.key, tuple(sorted(values)), given.negated and own.negated)
    return Selector(tuple(merged.values())).to_dict()


@functools.cache
def _remote(target: Any) -> Any:
    """One remote form for each function, so that a worker loads it once."""
    return remote(target)


@functools.cache
def _preload() -> tuple[str, ...]:
    # Arrow imports pandas, if it is there, the first time that it converts an array.
    pandas = ("pandas",) if importlib.util.find_spec("pandas") else ()
    return ("sunglint.data", *pandas)
