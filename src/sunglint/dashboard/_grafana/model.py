"""What a dashboard is made of, and its JSON for Grafana."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from sunglint.dashboard._grafana.promql import Query, Series
from sunglint.metrics.definition import Definition
from sunglint.metrics.definitions import core

_SCHEMA_VERSION = 41  # Grafana 11.6. Later releases migrate it as they load it.
_DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}
_COLUMNS, _WIDTH, _HEIGHT = 2, 12, 8
_UNITS = {
    "bytes": "bytes",
    "count": "short",
    "milliseconds": "ms",
    "percent": "percent",
    "ratio": "percentunit",
    "seconds": "s",
}
# Seconds in each second are a number of things at work.
_RATE_UNITS = {"bytes": "binBps", "count": "cps", "seconds": "short"}


class Variable(Struct, frozen=True):
    """A menu of the values that `source` has for `tag`."""

    name: str
    source: Definition
    tag: str


SESSION = Variable("session", core.NODES, core.SESSION)


def chosen(definition: Definition, *variables: Variable) -> Series:
    """The series that the viewer has picked, in these menus and that of the session."""
    series = Series(definition)
    for variable in (SESSION, *variables):
        series = series.where(variable.tag, "=~", f"${variable.name}")
    return series


class Panel(Struct, frozen=True):
    title: str
    description: str
    queries: Sequence[Query]
    kind: Literal["lines", "stacked", "bars", "states"] = "lines"
    states: Mapping[int, tuple[str, str]] = {}
    """The name and colour of each value, for the kind "states"."""


class Dashboard(Struct, frozen=True):
    name: str
    variables: Sequence[Variable]
    """Each menu is narrowed by those before it."""
    panels: Sequence[Panel]

    @property
    def uid(self) -> str:
        return f"sunglint-{self.name.lower()}"


def to_grafana(dashboard: Dashboard) -> dict[str, Any]:
    source = {"type": "datasource", "name": "datasource", "label": "Source", "query": "prometheus"}
    menus = [_menu(SESSION, Series(SESSION.source))]
    for index, variable in enumerate(dashboard.variables):
        menus.append(_menu(variable, chosen(variable.source, *dashboard.variables[:index])))
    return {
        "uid": dashboard.uid,
        "title": f"Sunglint {dashboard.name}",
        "tags": ["sunglint"],
        "schemaVersion": _SCHEMA_VERSION,
        "graphTooltip": 1,  # One crosshair for all panels.
        "time": {"from": "now-30m", "to": "now"},
        "refresh": "10s",
        "links": [
            {"title": "Sunglint", "type": "dashboards", "tags": ["sunglint"], "keepTime": True}
        ],
        "templating": {"list": [source, *menus]},
        "panels": [_panel(*each) for each in enumerate(dashboard.panels)],
    }


def _menu(variable: Variable, series: Series) -> dict[str, Any]:
    present = series.where(variable.tag, "=~", ".+")
    return {
        "type": "query",
        "name": variable.name,
        "label": variable.name.capitalize(),
        "datasource": _DATASOURCE,
        "query": f"label_values({present.selector()}, {variable.tag})",
        "refresh": 2,  # Whenever the time range changes.
        "sort": 1,
        "multi": True,
        "includeAll": True,
        "allValue": ".*",
        "current": {"text": "All", "value": "$__all"},
    }


def _panel(index: int, panel: Panel) -> dict[str, Any]:
    row, column = divmod(index, _COLUMNS)
    # A panel has one axis, so its queries must agree.
    (unit,) = {(_RATE_UNITS if each.is_rate else _UNITS)[each.unit] for each in panel.queries}
    plugin, options, fields = _look(panel)
    return {
        "id": index + 1,
        "type": plugin,
        "title": panel.title,
        "description": panel.description,
        "datasource": _DATASOURCE,
        "gridPos": {"x": column * _WIDTH, "y": row * _HEIGHT, "w": _WIDTH, "h": _HEIGHT},
        "options": options,
        "fieldConfig": {"defaults": {"unit": unit, "min": 0, **fields}, "overrides": []},
        "targets": [_target(*each, panel.kind == "bars") for each in enumerate(panel.queries)],
    }


def _look(panel: Panel) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Grafana's plugin for a panel, its options, and the settings of its fields."""
    legend = {"showLegend": True, "displayMode": "list", "placement": "bottom", "calcs": []}
    palette = {"color": {"mode": "palette-classic"}}
    if panel.kind == "bars":
        options = {
            "orientation": "horizontal",
            "displayMode": "basic",
            "reduceOptions": {"calcs": ["lastNotNull"]},
        }
        # Or else a lone bar would go without its name.
        name = " ".join("${__field.labels." + tag + "}" for tag in panel.queries[0].tags)
        return "bargauge", options, {**palette, "displayName": name}
    if panel.kind == "states":
        names = {
            str(code): {"text": name, "color": colour}
            for code, (name, colour) in panel.states.items()
        }
        fields = {**palette, "mappings": [{"type": "value", "options": names}]}
        return "state-timeline", {"mergeValues": True, "legend": legend}, fields
    is_stacked = panel.kind == "stacked"
    custom = {
        "fillOpacity": 40 if is_stacked else 0,
        "stacking": {"mode": "normal" if is_stacked else "none"},
    }
    options = {"legend": legend, "tooltip": {"mode": "multi", "sort": "desc"}}
    return "timeseries", options, {**palette, "custom": custom}


def _target(index: int, query: Query, is_instant: bool) -> dict[str, Any]:
    words = [*("{{" + tag + "}}" for tag in query.tags), query.name]
    return {
        "refId": chr(ord("A") + index),
        "datasource": _DATASOURCE,
        "expr": query.text,
        "legendFormat": " ".join(words).strip(),
        "editorMode": "code",
        "instant": is_instant,
        "range": not is_instant,
    }
