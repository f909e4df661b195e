"""From the nodes and every dataset's claims, to each one's ceilings and the nodes to ask for. Pure.

A ceiling is the max-min share that a claim would get if it wanted all there is. So what a dataset
leaves goes to the others, and yet it can take its share back without asking first.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from fractions import Fraction

from sunglint.core.engine import NodeInfo, NodeRequest
from sunglint.core.labels import Selector
from sunglint.data._sharing.claims import ANYWHERE, Claim, Grant
from sunglint.data._sharing.max_min import Taker, divide

Claims = Mapping[str, Sequence[Claim]]
"""By the execution that makes them."""

_Owned = Sequence[tuple[str, Claim]]
_Supply = dict[Hashable, Fraction]


def grants(nodes: Sequence[NodeInfo], claims: Claims) -> dict[str, Grant]:
    nodes = [node for node in nodes if node.alive]
    owned = [(member, claim) for member, own in claims.items() for claim in own]
    ceilings: dict[str, dict[tuple[Selector, ...], dict[str, float]]] = {m: {} for m in claims}
    for resource in {name for _, claim in owned for name in claim.wants}:
        users = [(member, claim) for member, claim in owned if resource in claim.wants]
        for number, ceiling in _ceilings(resource, nodes, users):
            member, claim = users[number]
            ceilings[member].setdefault(claim.selectors, {})[resource] = ceiling
    node_ids = frozenset(node.node_id for node in nodes)
    paused = _paused_beside(nodes, owned)
    return {member: Grant(own, node_ids, paused[member]) for member, own in ceilings.items()}


def node_requests(claims: Claims) -> list[NodeRequest]:
    return [
        NodeRequest(dict(shape), claim.selectors[0], count)
        for own in claims.values()
        for claim in own
        for shape, count in claim.bundles
    ]


def _paused_beside(nodes: Sequence[NodeInfo], owned: _Owned) -> dict[str, float]:
    """For each execution, the CPUs that others' paused tasks may keep from it."""
    paused: dict[str, float] = defaultdict(float)
    for keeper, kept in owned:
        if kept.paused_cpus:
            places = [node.labels for node in nodes if kept.matches(node.labels)]
            beside = {m for m, c in owned if "CPU" in c.wants and any(map(c.matches, places))}
            for member in beside - {keeper}:
                paused[member] += kept.paused_cpus
    return paused


def _sources(
    resource: str, nodes: Sequence[NodeInfo], claims: Sequence[Claim]
) -> tuple[_Supply, list[frozenset[Hashable]]]:
    """What there is, in lots that the same claims can use, and each claim's lots."""
    supply: _Supply = defaultdict(Fraction)
    loans = {c.loan.name: c.loan for c in claims if c.loan and resource == "CPU"}
    borrowers = {
        name: frozenset(i for i, c in enumerate(claims) if c.loan and c.loan.name == name)
        for name in loans
    }
    only_borrow = {i for i, claim in enumerate(claims) if claim.only_borrows and loans}
    for name, loan in loans.items():
        supply[borrowers[name]] += Fraction(loan.cpus.get(ANYWHERE, 0))
    alike: dict[tuple[Selector, ...], list[int]] = defaultdict(list)
    for i, claim in enumerate(claims):
        alike[claim.selectors].append(i)
    for node in nodes:
        matching = frozenset().union(
            *(own for own in alike.values() if claims[own[0]].matches(node.labels))
        )
        left = Fraction(node.total.get(resource, 0))
        for name, loan in loans.items():
            lent = min(left, Fraction(loan.cpus.get(node.node_id, 0)))
            supply[matching & borrowers[name]] += lent
            left -= lent
        supply[matching - only_borrow] += left
    lots = [lot for lot, amount in supply.items() if amount and isinstance(lot, frozenset)]
    return supply, [frozenset(lot for lot in lots if i in lot) for i in range(len(claims))]


def _ceilings(
    resource: str, nodes: Sequence[NodeInfo], users: _Owned
) -> Iterator[tuple[int, float]]:
    """For each claim that another dataset competes with, its place in `users` and its ceiling."""
    supply, sources = _sources(resource, nodes, [claim for _, claim in users])
    whole = [sum((supply[lot] for lot in own), Fraction()) for own in sources]
    stated = [min(Fraction(c.wants[resource]), whole[i]) for i, (_, c) in enumerate(users)]
    overlapping = [[j for j, other in enumerate(sources) if own & other] for own in sources]
    siblings = [[j for j in own if users[j][0] == users[i][0]] for i, own in enumerate(overlapping)]

    def taker(i: int, wants: Sequence[Fraction]) -> Taker:
        """A dataset counts once, however many of its claims are on the same nodes."""
        if len(siblings[i]) == 1:
            return Taker(wants[i], sources[i])
        return Taker(wants[i], sources[i], wants[i] / sum(wants[j] for j in siblings[i]))

    @functools.cache
    def shares(greedy: int | None) -> dict[int, Fraction]:
        wants = [whole[i] if i == greedy else want for i, want in enumerate(stated)]
        active = [i for i, want in enumerate(wants) if want]
        return dict(zip(active, divide([taker(i, wants) for i in active], supply), strict=True))

    for i, own in enumerate(overlapping):
        if any(stated[j] and users[j][0] != users[i][0] for j in own):
            # Wanting more changes nothing for a claim that gets less than it wants, unless that
            # shifts weight from its siblings. So one division serves most claims.
            is_short = len(siblings[i]) == 1 and shares(None).get(i, 0) < stated[i]
            yield i, float(shares(None if is_short else i)[i])
