"""Max-min fair division, where each taker can draw on only some of the sources. Pure.

Every taker is offered the same level, times its weight. If a flow can carry that, it is the answer.
If not, the takers that came short have used up their sources, so they and the rest are two separate
problems. Fractions keep "used up" exact.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

_Supply = Mapping[Hashable, Fraction]


class Taker(NamedTuple):
    want: Fraction
    sources: frozenset[Hashable]
    weight: Fraction = Fraction(1)


def divide(takers: Sequence[Taker], supply: _Supply) -> list[Fraction]:
    """Shares of which none can grow except at the cost of one that is no larger."""
    shares = _divide(dict(enumerate(takers)), supply)
    return [shares[number] for number in range(len(takers))]


def _divide(takers: Mapping[int, Taker], supply: _Supply) -> dict[int, Fraction]:
    wants = {number: taker.want for number, taker in takers.items()}
    offers = _level(takers, _Flow(takers, supply, wants).carried)
    short = _Flow(takers, supply, offers).short
    if not short:
        return offers
    used_up = {source for number in short for source in takers[number].sources}
    left = {source: amount for source, amount in supply.items() if source not in used_up}
    rest = {number: taker for number, taker in takers.items() if number not in short}
    return _divide({number: takers[number] for number in short}, supply) | _divide(rest, left)


def _level(takers: Mapping[int, Taker], total: Fraction) -> dict[int, Fraction]:
    """`total` by weight, with what the modest leave going to the others."""
    offers, weight = {}, sum(taker.weight for taker in takers.values())
    for number, taker in sorted(takers.items(), key=lambda each: each[1].want / each[1].weight):
        offers[number] = min(taker.want, total * taker.weight / weight)
        total -= offers[number]
        weight -= taker.weight
    return offers


class _Flow:
    """A maximum flow from the sources to the takers, of at most `amounts` to each."""

    def __init__(
        self, takers: Mapping[int, Taker], supply: _Supply, amounts: Mapping[int, Fraction]
    ) -> None:
        self._takers = takers
        self._left = dict(supply)
        self._drawn: dict[Hashable, dict[int, Fraction]] = defaultdict(
            lambda: defaultdict(Fraction)
        )
        self.carried = Fraction()
        self.short: set[int] = set()
        """The takers that got less, and those that draw on the same sources."""
        for number, amount in amounts.items():
            missing = amount
            while missing and (found := self._augment(number, missing)):
                missing -= found
            self.carried += amount - missing

    def _augment(self, first: int, most: Fraction) -> Fraction:
        """Find more for one taker, by moving others to sources that have some left."""
        paths: dict[int, list[tuple[int, Hashable, int]]] = {first: []}
        queue = [first]
        for number in queue:
            for source in self._takers[number].sources & self._left.keys():
                if left := self._left[source]:
                    moves = paths[number]
                    amount = min(most, left, *(self._drawn[at][old] for _, at, old in moves))
                    self._left[source] -= amount
                    self._drawn[source][number] += amount
                    for new, at, old in moves:
                        self._drawn[at][new] += amount
                        self._drawn[at][old] -= amount
                    return amount
                for other, drawn in self._drawn[source].items():
                    if drawn and other not in paths:
                        paths[other] = [*paths[number], (number, source, other)]
                        queue.append(other)
        self.short.update(queue)
        return Fraction()
