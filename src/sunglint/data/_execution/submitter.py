"""The one door through which a dataset starts remote work, so that its placement always holds."""

from __future__ import annotations

import functools
import itertools
import logging
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

from sunglint.core import actor_handle, confinement, objects, session
from sunglint.core.actor_handle import ActorHandle
from sunglint.core.decorator import remote
from sunglint.core.refs import ObjectRef, ObjectRefGenerator, Waitable
from sunglint.core.remote_function import RemoteFunction
from sunglint.core.shared_storage import require_shared_folder
from sunglint.core.strategies import NodeAffinitySchedulingStrategy
from sunglint.data._execution.allocation import Capacity
from sunglint.data._execution.errors import explained
from sunglint.data._execution.figures import Snapshot
from sunglint.data._execution.placement import bounds_of, placement_options, why_no_node
from sunglint.data._execution.preloading import DATA_MODULES
from sunglint.data._execution.subcluster import STORE, Grain, Subcluster, selectors_of
from sunglint.data._plan.compute import Request
from sunglint.data._sharing.claims import Claim, Grant, Lent
from sunglint.data._sharing.membership import Membership
from sunglint.data.context import DataContext
from sunglint.exceptions import RayError, RayTaskError

T = TypeVar("T")
W = TypeVar("W", bound=Waitable)

logger = logging.getLogger("sunglint.data")

NO_RESOURCES = Request({"num_cpus": 0})
TICK_S = 1.0
_FIRST_WARNING_S = 30.0
_MOST_RETRIES = 2**31 - 1
_BLOCKS_PER_CPU = 8


class ExecutionTimeoutError(RayError, TimeoutError):
    """A dataset made no progress for `DataContext.execution_no_progress_timeout_s`."""


class Submitter:
    """Serves one execution of one dataset."""

    def __init__(
        self,
        context: DataContext,
        lent_cpus: Lent = 0,
        name: str | None = None,
        last_run: list[Snapshot] | None = None,
    ) -> None:
        self.name = name
        self.last_run = [] if last_run is None else last_run
        """Where the execution leaves its figures, in place of any earlier ones."""
        self.context = context._checked()
        self.selector = bounds_of(self.context)
        self.engine = session.engine()
        self.on_news: Callable[[], None] = lambda: None
        """Called as work finishes, and now and then during a wait."""
        self._lent_cpus = lent_cpus
        self._parent: Submitter | None = None
        self._others: list[Submitter] = []
        self.subcluster = Subcluster(self.engine, self.context, (self.selector,), lent_cpus)
        self._subclusters = {self.subcluster.selectors: self.subcluster}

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

    def subcluster_of(self, name: str, request: Request) -> Subcluster:
        """Where one operator runs, which may be narrower than where its dataset does."""
        selectors = selectors_of(self.selector, name, request)
        if selectors not in self._subclusters:
            own = Subcluster(self.engine, self.context, selectors, self._lent_cpus)
            self._subclusters[selectors] = own
        return self._subclusters[selectors]

    @property
    def capacity(self) -> Capacity:
        return self.subcluster.capacity

    @property
    def memory_budget(self) -> int:
        """How many bytes of blocks may be on their way between operators."""
        budget = self.subcluster.memory_budget
        return min(budget, self._parent.memory_budget) if self._parent else budget

    @functools.cached_property
    def grain(self) -> Grain:
        """An execution that resumes another sets this to the other's."""
        if self._parent is None:
            return self.subcluster.grain
        parallelism, budget = self._parent.grain
        return Grain(parallelism, int(min(budget, self.context._limits.get(STORE, budget))))

    @property
    def spilling(self) -> dict[str, Any]:
        """The option by which results that pass the user's own budget go to disk."""
        if STORE in self.context._limits:
            return {"_spill_above": self.memory_budget}
        return self._parent.spilling if self._parent else {}

    @property
    def block_bytes(self) -> int:
        """The size of a full block: small enough for each CPU to have several in the budget."""
        context = self.context
        if context.target_max_block_size is None:
            return context._block_bytes
        fits = self.grain.memory_budget // (_BLOCKS_PER_CPU * self.grain.parallelism)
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
        placed = self._options(name, self._renewed(name, request), borrows) | self.spilling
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
        placed = self._options(name, self._renewed(name, request), borrows)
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
        place = self.subcluster_of(name, request)
        borrows = place.capacity.lent_cpus > 0
        retries = min(request.retries, _MOST_RETRIES)
        task = self.task(
            function, name, request, borrows=borrows, num_returns=num_returns, max_retries=retries
        )
        results: list[Any] = []
        running: list[ObjectRef[Any]] = []
        submitted: Iterator[Any] = itertools.starmap(task.remote, calls)  # Keeps no input.

        def claims() -> list[Claim]:
            return [place.claim([(request.amounts, place.capacity.parallelism)], borrows)]

        try:
            with Membership(self.engine, claims) as membership:
                while True:
                    room = max(0, _at_once(place, request, membership.grant) - len(running))
                    for result in itertools.islice(submitted, room):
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
            message = f"A dataset has waited {waited:.0f} s for {describe()}. {self._prospects()}"
            if waited >= patience:
                raise ExecutionTimeoutError(
                    f"{message} If it is only slow, raise "
                    "DataContext.execution_no_progress_timeout_s."
                )
            logger.warning(message)
            warn_at = 2 * warn_at + _FIRST_WARNING_S

    def _prospects(self) -> str:
        everywhere = self.engine.nodes()
        for selectors in (each for own in (self, *self._others) for each in own._subclusters):
            if problem := why_no_node("It", selectors, everywhere):
                return problem
        nodes = self.subcluster.survey()
        return (
            f"{sum(node.available.get('CPU', 0) for node in nodes):g} of "
            f"{sum(node.total.get('CPU', 0) for node in nodes):g} CPUs are free."
        )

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

    def _renewed(self, name: str, request: Request) -> Request:
        # The user's function may make a placement group.
        with confinement.within(self.selector):
            return request.renewed(name)

    def _options(self, name: str, request: Request, borrows: bool) -> dict[str, Any]:
        options = placement_options(self.selector, self.context.scheduling_strategy, name, request)
        return options | {"num_cpus": 0 if borrows else request.cpus, "_preload": DATA_MODULES}


@functools.cache
def _remote(target: Any) -> Any:
    """One remote form for each function, so that a worker loads it once."""
    return remote(target)


def _at_once(place: Subcluster, request: Request, grant: Grant | None) -> int:
    ceilings = grant.ceilings.get(place.selectors, {}) if grant else {}
    capacity = place.capacity.under(ceilings)
    if ceilings:
        fits = min(ceilings[name] / request.amounts[name] for name in ceilings)
        return max(1, min(int(fits), capacity.parallelism))
    # With a second task queued for each CPU, none waits for this process between two.
    return capacity.parallelism * (1 if capacity.lent_cpus or capacity.limits else 2)
