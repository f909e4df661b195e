"""The seeds in a plan, and the plan as it runs with one epoch's draws from them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sunglint.data._plan.nodes import Exchange, Map, Node, Read, inputs_of, walk, with_inputs
from sunglint.data._seeds import Seed
from sunglint.data._sources.file_source import FileSource


class _Use(NamedTuple):
    name: str
    is_seeded: bool
    counter: Any
    """What counts the seed's `executions`, or None if the order does not follow them."""


class Chance:
    def __init__(self, plan: Node) -> None:
        self._plan = plan
        uses = [use for node in walk(plan) for use in _uses(node)]
        self.unseeded = [use.name for use in uses if not use.is_seeded]
        self._counters = [use.counter for use in uses if use.counter is not None]

    def draws(self) -> tuple[int, ...]:
        """Those of the dataset's next execution. A seed that is used twice is drawn from twice."""
        earlier: Counter[int] = Counter()
        draws = []
        for counter in self._counters:
            draws.append(counter.executions + earlier[id(counter)])
            earlier[id(counter)] += 1
        return tuple(draws)

    def following(self, draws: Sequence[int]) -> tuple[int, ...]:
        uses = Counter(map(id, self._counters))
        return tuple(n + uses[id(each)] for n, each in zip(draws, self._counters, strict=True))

    def count_execution(self) -> None:
        for counter in self._counters:
            counter.executions += 1

    def drawn(self, draws: Sequence[int]) -> Node:
        """The plan with seeds of its own, so that running it leaves the dataset's as they are."""
        if not draws:
            return self._plan
        remaining = iter(draws)
        built: list[Node] = []
        for node in walk(self._plan):
            first = len(built) - len(inputs_of(node))
            built[first:] = [with_inputs(_drawn(node, remaining), built[first:])]
        return built[0]


def _uses(node: Node) -> Iterator[_Use]:
    if isinstance(node, Read) and isinstance(source := node.source, FileSource):
        if (shuffle := source.shuffle) is not None:
            changes = shuffle.seed is not None and shuffle.reseed_after_execution
            name = f"the file shuffle of {source.name}"
            yield _Use(name, shuffle.seed is not None, source._shared if changes else None)
        return
    work = [node.work] if isinstance(node, Exchange) else []
    for holder in node.steps if isinstance(node, Map) else work:
        if isinstance(seed := getattr(holder, "seed", None), Seed):
            yield _Use(holder.name, seed.value is not None, seed if _changes(seed) else None)


def _changes(seed: object) -> bool:
    return isinstance(seed, Seed) and seed.value is not None and seed.changes


def _drawn(node: Node, draws: Iterator[int]) -> Node:
    def fixed(holder: Any) -> Any:
        if not _changes(getattr(holder, "seed", None)):
            return holder
        return replace(holder, seed=replace(holder.seed, executions=next(draws)))

    if isinstance(node, Map):
        return replace(node, steps=tuple(map(fixed, node.steps)))
    if isinstance(node, Exchange):
        return replace(node, work=fixed(node.work))
    if isinstance(node, Read) and any(use.counter for use in _uses(node)):
        source = node.source
        assert isinstance(source, FileSource)
        shared = replace(source._shared, executions=next(draws))
        return replace(node, source=replace(source, _shared=shared))
    return node
