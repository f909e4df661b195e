"""From a checked question to SQL. Pure. A user's value is only ever a bound parameter."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, structs

from sunglint.history.events import Id
from sunglint.history.resources import DEFINITION, TASKS, Column, Resource, hex_sql
from sunglint.history.schema import OPEN

Filter = tuple[str, str, Any]
Sql = tuple[str, list[Any]]

CONTAINS = "*="
_FOR_TEXT = ("=", "!=", CONTAINS)
OPERATORS = {
    "number": ("=", "!=", "<", "<=", ">", ">="),
    "flag": ("=", "!="),
    "id": ("=", "!="),
    "text": _FOR_TEXT,
    "word": _FOR_TEXT,
    "json": _FOR_TEXT,
}
_FILTER = re.compile(r"\s*(\w+)\s*(!=|<=|>=|\*=|=|<|>|[^\w\s]+)(.*)", re.DOTALL)
_LARGEST = 2**63 - 1
_SAMPLE = 10_000
_STORED_COUNTS = f"""
    SELECT definition_id, state, total - dropped AS total FROM ended_counts
    UNION ALL SELECT definition_id, state, count(*) FROM attempts INDEXED BY unfinished
    WHERE {OPEN} GROUP BY state, definition_id
"""


class Query(Struct, frozen=True, kw_only=True):
    filters: Sequence[Filter] = ()
    since: float | None = None
    until: float | None = None
    """Unix seconds. `since` is in the range, and `until` is not."""
    order_by: str | None = None
    """A column, with "-" before it for descending order."""
    limit: int | None = None
    offset: int = 0
    backwards: bool = False
    """The whole order is reversed, and `offset` counts from its end."""
    detail: bool = False


def select(resource: Resource, query: Query, definitions: list[Id] | None = None) -> Sql:
    """The rows, with the columns of `resource.columns(query.detail)`."""
    for name, value, least in (("limit", query.limit, 1), ("offset", query.offset, 0)):
        if (value is not None or name == "offset") and (type(value) is not int or value < least):
            raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    source, parameters = _matching(resource, query)
    if definitions is not None:
        source += " AND +t.definition_id IN (SELECT value FROM json_each(?))"
        parameters.append(json.dumps(definitions))
    sort_value, direction = _order(resource, query.order_by)
    if query.backwards:
        direction = "ASC" if direction == "DESC" else "DESC"
    keys = [f"t.{key}" for key in resource.keys]
    order = ", ".join(f"{each} {direction}" for each in (["rank"] if sort_value else []) + keys)
    columns = resource.columns(query.detail)
    shown = ", ".join(hex_sql(each.sql) if each.kind == "id" else each.sql for each in columns)
    joins = " ".join(
        f"LEFT JOIN {join.table} ON {join.table}.{join.key} = t.{join.key}"
        for join in dict.fromkeys(each.join for each in columns)
        if join
    )
    # Only keys are scanned and sorted. Whole rows are built for one page alone.
    ranked = f"SELECT {', '.join(keys)}, {sort_value or 'NULL'} AS rank {source}"
    if sort_value and 0 < (query.limit or 0) <= _SAMPLE - query.offset:
        last = query.offset + (query.limit or 0) - 1
        ranked = _contenders(ranked, resource.keys, sort_value, direction, last)
        parameters *= 2
    page = f"{ranked} ORDER BY {order} LIMIT ? OFFSET ?"
    same_row = " AND ".join(f"t.{key} = page.{key}" for key in resource.keys)
    return (
        f"SELECT {shown} FROM ({page}) page CROSS JOIN {resource.table} t ON {same_row} {joins} "
        f"ORDER BY {order.replace('t.', 'page.')}",
        [*parameters, min(query.limit or -1, _LARGEST), min(query.offset, _LARGEST)],
    )


def count(resource: Resource, query: Query) -> Sql:
    """How many rows match, whatever the limit and offset."""
    if counted := _from_counts(resource, query):
        return f"SELECT ifnull(sum(total), 0) {counted[0]}", counted[1]
    source, parameters = _matching(resource, query)
    return f"SELECT count(*) {source}", parameters


def is_counted(resource: Resource, query: Query) -> bool:
    """Whether `count` can answer without reading the rows."""
    return _from_counts(resource, query) is not None


def mirrored(query: Query, total: int) -> Query:
    """The same page, backwards. It must hold some of the `total` rows that match."""
    left = total - query.offset
    limit = min(left, query.limit or left)
    return structs.replace(query, backwards=True, limit=limit, offset=left - limit)


def tallies(resource: Resource, query: Query) -> Sql | None:
    """Each definition's sort value, id and number of matches, in order, if the counts can tell."""
    counted = _from_counts(resource, query)
    if not (counted and query.order_by and query.limit):
        return None
    if _column(resource, query.order_by.removeprefix("-")).join != DEFINITION:
        return None
    sort_value, direction = _order(resource, query.order_by)
    return (
        f"SELECT {sort_value}, t.definition_id, sum(total) {counted[0]} "
        f"GROUP BY 2 ORDER BY 1 {direction}",
        counted[1],
    )


def dropped_attempts(query: Query) -> Sql:
    """How many attempts that might have matched have lost their rows."""
    filters = _checked(TASKS, query.filters)
    terms = [_condition(*each) for each in filters if _is_counted_by(each[0])]
    if _excludes_successes(filters):
        terms.append(("t.state != 'FINISHED'", []))
    where, parameters = _all_of(terms)
    return f"SELECT ifnull(sum(dropped), 0) FROM ended_counts t WHERE {where}", parameters


def parse_filter(text: str, resource: Resource) -> Filter:
    if not (match := _FILTER.fullmatch(text)):
        raise ValueError(
            f"A filter is a column, an operator and a value, such as state=FAILED, not {text!r}. "
            "The operators are =, !=, *= (contains), <, <=, > and >=."
        )
    column, operator, value = match.groups()
    is_text = any(each.name == column and each.kind == "text" for each in resource.columns())
    if not is_text and value.startswith(("=", "~")):
        # Only text can begin so. Elsewhere it is a mistyped operator, to be refused as one.
        operator, value = operator + value[0], value[1:]
    return column, operator, value.strip()


def id_forms(text: str) -> tuple[Id, Id]:
    """The two ways in which the id shown as `text` may be stored."""
    text = text.lower()
    is_integer = re.fullmatch("[0-9a-f]{1,16}", text) and int(text, 16) <= _LARGEST
    return text, int(text, 16) if is_integer else text


def same_json(stored: str | None, wanted: str) -> bool:
    return stored is not None and json.loads(stored) == json.loads(wanted)


def casefold(text: object) -> str | None:
    return None if text is None else str(text).casefold()


def _contenders(
    ranked: str, keys: Sequence[str], sort_value: str, direction: str, last: int
) -> str:
    """Those rows of `ranked` that may be in places up to `last`, found in one scan.

    Times rise with ids, so from the wrong end each row would displace one from the best so far.
    A sample from the right end sets a bar instead, which few of the other rows pass.
    """
    before, after = (">", "<") if direction == "DESC" else ("<", ">")
    in_order = ", ".join(f"t.{key} {direction}" for key in keys)
    own = ", ".join(f"t.{key}" for key in keys)
    edge = f"SELECT {own} FROM sample t ORDER BY {in_order} LIMIT 1 OFFSET {_SAMPLE - 1}"
    bar = f"SELECT rank FROM sample ORDER BY rank {direction} LIMIT 1 OFFSET {last}"
    others = f"({own}) {after} ({edge}) AND ({sort_value} {before} ({bar})) IS NOT FALSE"
    return f"""
        WITH sample AS ({ranked} ORDER BY {in_order} LIMIT {_SAMPLE})
        SELECT * FROM (
            SELECT * FROM sample
            UNION ALL SELECT * FROM ({ranked} AND {others} ORDER BY {in_order} LIMIT -1)
        ) t
    """


def _matching(resource: Resource, query: Query) -> Sql:
    filters = _checked(resource, query.filters)
    terms = [_condition(*each) for each in filters]
    for bound, operator in ((query.since, ">="), (query.until, "<")):
        if bound is not None:
            terms.append((f"{resource.time} {operator} ?", [bound]))
    index = ""
    by_id = any(column.name == "task_id" and operator == "=" for column, operator, _ in filters)
    if resource is TASKS and _excludes_successes(filters) and not by_id:
        index = "INDEXED BY unfinished"
        terms.append(("t.state != 'FINISHED'", []))
    where, parameters = _all_of(terms)
    return f"FROM {resource.table} t {index} WHERE {where}", parameters


def _from_counts(resource: Resource, query: Query) -> Sql | None:
    """As `_matching`, over counts of the stored attempts. None if it takes their rows."""
    filters = _checked(resource, query.filters)
    is_timed = query.since is not None or query.until is not None
    if resource is not TASKS or is_timed or not all(_is_counted_by(each[0]) for each in filters):
        return None
    where, parameters = _all_of([_condition(*each) for each in filters])
    return f"FROM ({_STORED_COUNTS}) t WHERE {where}", parameters


def _is_counted_by(column: Column) -> bool:
    """All that a count knows of an attempt is its definition and its last state."""
    return column.join == DEFINITION or column.name == "state"


def _all_of(terms: list[Sql]) -> Sql:
    where = " AND ".join(f"({sql})" for sql, _ in terms) or "1"
    return where, [value for _, values in terms for value in values]


def _excludes_successes(filters: list[tuple[Column, str, Any]]) -> bool:
    for column, operator, value in filters:
        if column.name == "state" and operator != CONTAINS:
            if (operator == "=") != (str(value).upper() == "FINISHED"):
                return True
        elif column.name in ("error_type", "error_message", "pending_reason") and (
            (operator == "!=") == (value is None)
        ):
            return True
    return False


def _column(resource: Resource, name: object) -> Column:
    for column in resource.columns():
        if column.name == name:
            return column
    valid = ", ".join(sorted(column.name for column in resource.columns()))
    raise ValueError(f"There is no column {name!r} in {resource.name}. Choose from: {valid}.")


def _checked(resource: Resource, filters: Sequence[Filter]) -> list[tuple[Column, str, Any]]:
    checked = []
    for each in filters:
        if not isinstance(each, tuple | list) or len(each) != 3:
            raise ValueError(
                "filters must be a list of (column, operator, value), such as "
                f'[("state", "=", "FAILED")], but it holds {each!r}.'
            )
        column, operator, value = _column(resource, each[0]), each[1], each[2]
        if operator not in OPERATORS[column.kind]:
            raise ValueError(
                f"The operator {operator!r} does not apply to {column.name}. "
                f"Choose from: {', '.join(OPERATORS[column.kind])}."
            )
        if value is None and operator not in ("=", "!="):
            raise ValueError(f"None can be compared by = and != only, not by {operator}.")
        checked.append((column, operator, value))
    return checked


def _condition(column: Column, operator: str, value: Any) -> Sql:
    """A value that is absent equals None, differs from all else, and is in no range."""
    negate = operator == "!="
    parameters: list[Any] = []
    if value is None:
        sql, negate = f"({column.sql}) IS NOT NULL", not negate
    else:
        sql, parameters = _comparison(column, "=" if negate else operator, value)
    if join := column.join:
        sql = f"t.{join.key} IN (SELECT {join.key} FROM {join.table} WHERE {sql})"
    return f"NOT ifnull({sql}, 0)" if negate else sql, parameters


def _comparison(column: Column, operator: str, value: Any) -> Sql:
    sql = f"({column.sql})"
    if column.kind == "number":
        return f"{sql} {operator} ?", [_number(column, value)]
    if column.kind == "flag":
        if (flag := str(value).lower()) not in ("true", "false", "1", "0"):
            raise ValueError(f"{column.name} is true or false, not {value!r}.")
        return f"{sql} = ?", [flag in ("true", "1")]
    if column.kind == "json" and operator == "=":
        return f"same_json({sql}, ?)", [_json(column, value)]
    if column.kind == "id" and not isinstance(value, str | float | bytes):
        value = value.hex() if hasattr(value, "hex") else value
    text = str(value).encode(errors="backslashreplace").decode()
    if column.kind == "id":
        return f"{sql} IN (?, ?)", list(id_forms(text))
    if column.kind == "word" and operator == "=":
        return f"{sql} = ?", [text.upper()]
    # SQLite's own `lower` is far faster than a call into Python, but knows only ASCII.
    sql = f"{'lower' if text.isascii() else 'casefold'}{sql}"
    return f"{sql} = ?" if operator == "=" else f"instr({sql}, ?) > 0", [text.casefold()]


def _number(column: Column, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if math.isnan(number):
        raise ValueError(f"{column.name} is a number, not {value!r}.")
    return number


def _json(column: Column, value: Any) -> str:
    try:
        return json.dumps(json.loads(value) if isinstance(value, str) else value)
    except (TypeError, ValueError, RecursionError):
        raise ValueError(
            f"{column.name} can equal only a JSON value, not {value!r}. "
            f"The operator {CONTAINS} looks for text in it."
        ) from None


def _order(resource: Resource, order_by: str | None) -> tuple[str | None, str]:
    if order_by is None:
        return None, "ASC"
    if not isinstance(order_by, str):
        raise ValueError(f"order_by must name a column, not {order_by!r}.")
    column = _column(resource, order_by.removeprefix("-"))
    direction = "DESC" if order_by.startswith("-") else "ASC"
    if column.sql == f"t.{resource.keys[0]}":
        return None, direction
    if join := column.join:
        return f"(SELECT {column.sql} FROM {join.table} WHERE {join.key} = t.{join.key})", direction
    return column.sql, direction
