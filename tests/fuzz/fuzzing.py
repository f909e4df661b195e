"""What the fuzz tests share: awkward values, damaged copies of valid inputs, and the verdict.

A parser gives a right result, or an error of its documented type that Sunglint itself worded.
"""

import contextlib
import copy
import dis
import math
import os
import re

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

fuzz = settings(
    max_examples=int(os.environ.get("SUNGLINT_TEST_EXAMPLES", "30")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

DEEP = 100_000
AWKWARD_TEXT = (
    *("", " ", "\0", "\n", "\ud800", "\udcff", "é", "٣", "²", "\ufeff", "self", "cls", "auto"),
    *("nan", "inf", "-1", "1e999", "9" * 5000, "a" * 300, ".", "..", "../x", "/", "~\0", "%", "{"),
)
AWKWARD_NUMBERS = (0, -1, 1, 0.5, 1e-320, 1e18, 1e308, 2**63, 10**400, math.inf, math.nan)

# The interpreter's words, in an error that was caught along with ours and passed on.
_LEAKED = re.compile(
    "unhashable type|multiple values|not supported between|keywords must|not iterable"
    "|has no attribute|embedded null|for integer string conversion; |unsupported operand"
)

texts = st.sampled_from(AWKWARD_TEXT) | st.text(max_size=8)
scalars = st.sampled_from([None, True, False, *AWKWARD_NUMBERS]) | texts
values = scalars | st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)


@st.composite
def spliced(draw, seeds, pieces):
    """One of the texts or byte strings `seeds`, with stretches cut, repeated or replaced."""
    data = draw(st.sampled_from(seeds))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        end = start + draw(st.sampled_from([0, 1, 2, 8, 40, len(data)]))
        middle = draw(pieces) if draw(st.integers(0, 3)) else data[start:end] * 2
        data = data[:start] + middle + data[end:]
    return data


@st.composite
def altered(draw, seed, replacements=values, keys=texts):
    """A copy of nested dicts and lists, with entries replaced, renamed or removed."""
    data = copy.deepcopy(seed)
    for _ in range(draw(st.integers(1, 2))):
        places = list(_places(data))
        if not places:
            break
        holder, key = places[draw(st.integers(0, len(places) - 1))]
        match draw(st.integers(0, 5)):
            case 5:
                del holder[key]
            case 4 if isinstance(holder, dict):
                holder[draw(keys)] = holder.pop(key)
            case _:
                holder[key] = draw(replacements)
    return data


def _places(data):
    if isinstance(data, dict | list):
        for key in data if isinstance(data, dict) else range(len(data)):
            yield data, key
            yield from _places(data[key])


@contextlib.contextmanager
def may_refuse(*kinds, naming=""):
    """Let pass an error of these kinds that a `raise` of ours made, and whose text has `naming`."""
    try:
        yield
    except kinds as error:
        last = error.__traceback__
        while last.tb_next:
            last = last.tb_next
        is_ours = last.tb_frame.f_globals["__name__"].startswith("sunglint.")
        is_meant = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
        message = str(error)
        if not (is_ours and is_meant and re.search(naming, message)) or _LEAKED.search(message):
            raise
