"""Node labels, and the selectors that match them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

NODE_ID = "ray.io/node-id"
ACCELERATOR_TYPE = "ray.io/accelerator-type"

# Compiled on first use, through the `re` cache: most programs have no labels.
_NAME = r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"
_DNS_PART = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_PREFIX = rf"{_DNS_PART}(\.{_DNS_PART})*"
_MAX_PREFIX = 253
_MOST_VALUES_NAMED = 10
_NAME_RULE = "up to 63 letters, digits, '-', '_' or '.', with a letter or digit at each end"


class Requirement(Struct, frozen=True, array_like=True):
    """The label `key` is one of `values`; or, if `negated`, is absent or none of them."""

    key: str
    values: tuple[str, ...]
    negated: bool = False

    def matches(self, labels: Mapping[str, str]) -> bool:
        return (labels.get(self.key) in self.values) != self.negated

    def expression(self) -> str:
        body = self.values[0] if len(self.values) == 1 else f"in({','.join(self.values)})"
        return f"!{body}" if self.negated else body

    def __str__(self) -> str:
        return f"{self.key}={self.expression()!r}"


class Selector(Struct, frozen=True, array_like=True):
    """Requirements that must all hold. Spellings that mean the same parse to equal values."""

    requirements: tuple[Requirement, ...] = ()

    @classmethod
    def parse(cls, selector: object, option: str = "label_selector") -> Selector:
        if selector is None:
            return ANY_NODE
        pairs = sorted(_string_pairs(selector, option))
        return cls(tuple(_parse_requirement(key, text, option) for key, text in pairs))

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(requirement.matches(labels) for requirement in self.requirements)

    def narrowed(self, other: Selector, asker: str, holder: str) -> Selector:
        """What matches both. If nothing can, the error names who asks and who is bound to this."""
        merged = {requirement.key: requirement for requirement in self.requirements}
        for own in other.requirements:
            given = merged.get(own.key, own)
            negated = given.negated and own.negated
            if negated:
                values = {*given.values, *own.values}
            else:
                allowed, test = (own, given) if given.negated else (given, own)
                values = {value for value in allowed.values if test.matches({own.key: value})}
            if not values:
                raise ValueError(
                    f"{asker} asks for {own}, but {holder} is bound to {given}. "
                    "It may narrow that selector, and cannot leave it."
                )
            merged[own.key] = Requirement(own.key, tuple(sorted(values)), negated)
        return Selector(tuple(merged[key] for key in sorted(merged)))

    def to_dict(self) -> dict[str, str]:
        """The normal spelling, with no spaces."""
        return {requirement.key: requirement.expression() for requirement in self.requirements}

    def __bool__(self) -> bool:
        return bool(self.requirements)


ANY_NODE = Selector()


def describe_labels(nodes: Sequence[Mapping[str, str]], unmet: Sequence[Selector]) -> str:
    """A sentence on what these nodes' labels are, for an error about the `unmet` selectors."""
    keys = {key for labels in nodes for key in labels}
    if not any(NODE_ID in selector.to_dict() for selector in unmet):
        keys.discard(NODE_ID)
    existing = []
    for key in sorted(keys):
        values = [repr(value) for value in sorted({each[key] for each in nodes if key in each})]
        more = ["..."] * (len(values) > _MOST_VALUES_NAMED)
        existing.append(f"{key}={', '.join(values[:_MOST_VALUES_NAMED] + more)}")
    return f"The nodes' labels are: {'; '.join(existing)}." if existing else "No node has labels."


def check_labels(labels: object) -> dict[str, str]:
    """Return a node's labels, or raise an error that names the bad one."""
    pairs = _string_pairs({} if labels is None else labels, "labels")
    for key, value in pairs:
        if not _is_value(value):
            raise ValueError(f"labels: {value!r} is not a valid value for {key!r}: {_NAME_RULE}.")
    return dict(pairs)


def _string_pairs(mapping: object, option: str) -> list[tuple[str, str]]:
    if not isinstance(mapping, Mapping):
        raise TypeError(f"{option} must be a dict of strings, not {type(mapping).__name__}.")
    for key, value in mapping.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"{option} must be a dict of strings, but has {key!r}: {value!r}.")
        prefix, slash, name = key.rpartition("/")
        prefix_ok = not slash or (len(prefix) <= _MAX_PREFIX and re.fullmatch(_PREFIX, prefix))
        if not prefix_ok or not re.fullmatch(_NAME, name):
            raise ValueError(
                f"{option}: {key!r} is not a valid label key. A key is {_NAME_RULE}, "
                "after an optional prefix such as 'example.com/'."
            )
    return list(mapping.items())


def _is_value(text: str) -> bool:
    return text == "" or re.fullmatch(_NAME, text) is not None


def _parse_requirement(key: str, text: str, option: str) -> Requirement:
    body = text.removeprefix("!")
    if body.startswith("in(") and body.endswith(")"):
        values = [value.strip() for value in body[3:-1].split(",")]
        valid = all(value and _is_value(value) for value in values)
    else:
        values, valid = [body], _is_value(body)
    if not valid:
        raise ValueError(
            f"{option}: {text!r} is not a valid selector for {key!r}. Write 'v', '!v', "
            f"'in(a,b)' or '!in(a,b)', where each value is {_NAME_RULE}."
        )
    return Requirement(key, tuple(sorted(set(values))), negated=body != text)
