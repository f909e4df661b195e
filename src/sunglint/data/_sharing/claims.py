"""What a running dataset tells the coordinator, and what it is told."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from sunglint.core.labels import Selector

Amounts: TypeAlias = Mapping[str, float]

ANYWHERE = ""
"""In place of a node's id, for lent CPUs whose node is not known."""


class Loan(NamedTuple):
    """CPUs that a dataset's consumers hold while they wait for it."""

    name: str
    """Datasets that name the same loan divide it."""
    cpus: Mapping[str, float]
    """By node id."""


Lent: TypeAlias = float | Loan


class Claim(NamedTuple):
    """What the operators that have one placement could use now."""

    selectors: tuple[Selector, ...]
    """They may run on a node that matches any of these."""
    wants: Amounts
    loan: Loan | None = None
    only_borrows: bool = False
    """They take no CPU beyond the loan."""
    bundles: tuple[tuple[Amounts, int], ...] = ()
    """The tasks and actors, by shape and number, for which nodes are worth adding."""
    paused_cpus: float = 0
    """The most that they have kept while their reader was away, on an engine that lets them."""

    def matches(self, labels: Mapping[str, str]) -> bool:
        return any(selector.matches(labels) for selector in self.selectors)


class Grant(NamedTuple):
    ceilings: Mapping[tuple[Selector, ...], Amounts]
    """The most to use, by a claim's selectors. What nobody else wants has no ceiling."""
    node_ids: frozenset[str]
    """The cluster's live nodes."""
    paused_cpus: float = 0
    """The `paused_cpus` of the other datasets on its nodes."""
