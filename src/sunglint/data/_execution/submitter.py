"""The one door through which a dataset starts remote work, so that its placement always holds."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import logging
import math
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

from sunglint.core import actor_handle, objects, session
from sunglint.core.actor_handle import ActorHandle
from sunglint.core.decorator import remote
from sunglint.core.engine import NodeInfo
from sunglint.core.labels import Selector
from sunglint.core.refs import ObjectRef, ObjectRefGenerator, Waitable
from sunglint.core.remote_function import RemoteFunction
from sunglint.core.shared_storage import require_shared_folder
from sunglint.core.strategies import NodeAffinitySchedulingStrategy
from sunglint.data._execution.allocation import Capacity
from sunglint.data._execution.errors import explained
from sunglint.data._execution.figures import Snapshot
from sunglint.data._execution.placement import placement_options
from sunglint.data._plan.compute import Request
from sunglint.data.context import DataContext
from sunglint.exceptions import RayError, RayTaskError

T = TypeVar("T")
W = TypeVar("W", bound=Waitable)

logger = logging.getLogger("sunglint.data")

NO_RESOURCES = Request({"num_cpus": 0})
TICK_S = 1.0
_FIRST_WARNING_S = 30.0
_MOST_RETRIES = 2**31 - 1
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
        self.paused_cpus = 0.0
        """The same for its tasks while its reader is away, where paused tasks keep their CPUs."""
        self.on_news: Callable[[], None] = lambda: None
        """Called as work finishes, and now and then during a wait."""
        self._lent_cpus = lent_cpus
        self._parent: Submitter | None = None
        self._others: list[Submitter] = []
        with _live_lock:
            _live.add(self)

    @property
    def connected(self) -> bool:
        """False once the session has ended, when any remote call would start another."""
        return session.current is self.engine

    def under(self, context: DataContext) -> Submitter:
        """For the part of this execution that comes from a dataset with other settings."""
        if (found := next((s for s in self._others if s.context == context), None)) is None:
            found = Submitter(context, self._lent_cpus, self.name)
            found._parent, found.on_news = self, self.on_news
            self._others.append(found)
        return found

    @functools.cached_property
    def _nodes(self) -> list[NodeInfo]:
        return self._matching_nodes()

    def _matching_nodes(self) -> list[NodeInfo]:
        return [n for n in self.engine.nodes() if n.alive and self.selector.matches(n.labels)]

    @functools.cached_property
    def node_ids(self) -> frozenset[str]:
        return frozenset(node.node_id for node in self._nodes)

    @functools.cached_property
    def capacity(self) -> Capacity:
        total: Counter[str] = Counter()
        for node in self._nodes:
            total.update(node.total)
        with _live_lock:
            pooled = sum(each.pool_cpus + each.paused_cpus for each in _live if each.connected)
        free = min(sum(node.available.get("CPU", 0) for node in self._nodes), total["CPU"] - pooled)
        lent = self._lent_cpus
        if not lent and free < 1:
            # The caller, or a dataset that it has paused, holds what this one would wait for.
            placement = self.engine.identity().placement
            lent = pooled + (dict(placement.resources).get("CPU", 0) if placement else 0)
            lent = min(lent, total["CPU"])
        limits = {_LIMITED[k]: v for k, v in self.context._limits.items() if k in _LIMITED}
        for key, amount in self.context._excluded.items():
            if name := _LIMITED.get(key):
                limits[name] = min(limits.get(name, math.inf), max(0, total[name] - amount))
        can = self.engine.capabilities
        return Capacity(dict(total), free, limits, lent, can.can_grow, can.paused_tasks_keep_cpus)

    @property
    def memory_budget(self) -> int:
        """How many bytes of blocks may be on their way between operators."""
        store = self.capacity.total.get("object_store_memory") or 2 * _DEFAULT_BUDGET
        left = max(0, store - self.context._excluded.get("object_store_memory", 0))
        budget = int(self.context._limits.get("object_store_memory", left / 2))
        return min(budget, self._parent.memory_budget) if self._parent else budget

    @property
    def spilling(self) -> dict[str, Any]:
        """The option by which results that pass the user's own budget go to disk."""
        if "object_store_memory" in self.context._limits:
            return {"_spill_above": self.memory_budget}
        return self._parent.spilling if self._parent else {}

    @property
    def block_bytes(self) -> int:
        """The size of a full block: small enough for each CPU to have several in the budget."""
        context = self.context
        if context.target_max_block_size is None:
            return context._block_bytes
        fits = self.memory_budget // (_BLOCKS_PER_CPU * self.capacity.parallelism)
        return min(context.target_max_block_size, max(fits, context.target_min_block_size, 1))

    def task(
        self,
        function: Callable[..., T],
        name: str,
        request: Request,
        *,
        borrows: bool = False,
        **options: Any,
    ) -> RemoteFunction[T]:
        placed = self._options(name, request.renewed(name), borrows) | self.spilling
        return _remote(function).options(name=name, **placed | options)  # type: ignore[no-any-return]

    def actor(
        self,
        cls: type[T],
        name: str,
        request: Request,
        *args: Any,
        borrows: bool = False,
        modules: Sequence[str] = (),
        **options: Any,
    ) -> ActorHandle[T]:
        """`modules` are slow to import, and the actor will need them."""
        placed = self._options(name, request.renewed(name), borrows)
        placed["_preload"] += tuple(modules)
        remote_class = _remote(cast(Hashable, cls))
        return cast(ActorHandle[T], remote_class.options(**placed | options).remote(*args))

    def put(self, value: T) -> ObjectRef[T]:
        return objects.put(value)

    def run_each(
        self, function: Callable[..., T], name: str, request: Request, calls: Iterable[Any]
    ) -> list[T]:
        """Call `function(*arguments)` remotely for each of `calls`, and return the results."""
        return objects.get(self.finish_each(function, name, request, calls))

    def finish_each(
        self,
        function: Callable[..., Any],
        name: str,
        request: Request,
        calls: Iterable[Any],
        num_returns: int = 1,
    ) -> list[Any]:
        """As `run_each`, but return the refs. A task's last result is fetched to see it fail."""
        borrows = self.capacity.lent_cpus > 0
        retries = min(request.retries, _MOST_RETRIES)
        task = self.task(
            function, name, request, borrows=borrows, num_returns=num_returns, max_retries=retries
        )
        # With a second task queued for each CPU, none waits for this process between two.
        at_once = self.capacity.parallelism * (1 if borrows or self.capacity.limits else 2)
        results: list[Any] = []
        running: list[ObjectRef[Any]] = []
        submitted: Iterator[Any] = itertools.starmap(task.remote, calls)  # Keeps no input.
        try:
            while True:
                for result in itertools.islice(submitted, at_once - len(running)):
                    results.append(result)
                    running.append(result if num_returns == 1 else result[-1])
                if not running:
                    break
                done = self.wait(running, lambda: name)[0]
                running.remove(done)
                objects.get(done)
                self.on_news()
        except RayTaskError as error:
            raise explained(error, name) from None
        finally:
            for ref in running:
                self.cancel(ref)
        return results

    def wait(
        self,
        waitables: list[W],
        describe: Callable[[], str],
        tick_s: float = TICK_S,
        gives_up: Callable[[], bool] = lambda: False,
    ) -> list[W]:
        """Wait until something is ready. A long wait is logged, and at last is an error.

        `gives_up` is asked every `tick_s`. If it does, nothing is returned.
        """
        patience = self.context._patience_s
        began, warn_at = time.monotonic(), _FIRST_WARNING_S
        while True:
            timeout = max(0.0, min(tick_s, began + patience - time.monotonic()))
            if ready := objects.wait(waitables, timeout=timeout, fetch_local=False)[0]:
                return ready
            if gives_up():
                return []
            self.on_news()
            if (waited := time.monotonic() - began) < min(warn_at, patience):
                continue
            nodes = self._matching_nodes()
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
            warn_at = 2 * warn_at + _FIRST_WARNING_S

    def cancel(self, task: ObjectRef[Any] | ObjectRefGenerator[Any]) -> None:
        if self.connected:
            objects.cancel(task)
            self.disregard(task)

    def disregard(self, task: Waitable) -> None:
        """Keep the engine from reporting the task's error as one that nobody has read."""
        if self.connected:
            (task.completed() if isinstance(task, ObjectRefGenerator) else task).future()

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
        options = placement_options(self.selector, self.context.scheduling_strategy, name, request)
        return options | {"num_cpus": 0 if borrows else request.cpus, "_preload": _preload()}


@functools.cache
def _remote(target: Any) -> Any:
    """One remote form for each function, so that a worker loads it once."""
    return remote(target)


@functools.cache
def _preload() -> tuple[str, ...]:
    # Arrow imports pandas, if it is there, the first time that it converts an array.
    pandas = ("pandas",) if importlib.util.find_spec("pandas") else ()
    return ("sunglint.data", *pandas)
