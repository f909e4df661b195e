"""The text of each exported file. Pure."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct

from sunglint.dashboard._grafana.alerts import rules
from sunglint.dashboard._grafana.dashboards import dashboards
from sunglint.dashboard._grafana.model import to_grafana

CONFIG = "prometheus/prometheus.yml"
PROVISIONING = "grafana/provisioning"
_RULES = "prometheus/sunglint-alerts.yml"
_DASHBOARDS = "grafana/dashboards"


class Settings(Struct, frozen=True):
    targets: Sequence[str]
    """Each is HOST:PORT."""
    scrape_interval_s: float
    prometheus_url: str
    token_file: Path | None


def files(folder: Path, settings: Settings) -> dict[str, str]:
    """Each file's text, by its path within `folder`, which is absolute."""
    interval = _duration(settings.scrape_interval_s)
    job: dict[str, Any] = {
        "job_name": "sunglint",
        "scrape_interval": interval,
        "static_configs": [{"targets": list(settings.targets)}],
    }
    if settings.token_file is not None:
        job["authorization"] = {"credentials_file": str(settings.token_file)}
    source = {
        "name": "Sunglint",
        "uid": "sunglint-prometheus",
        "type": "prometheus",
        "access": "proxy",
        "url": _literal_for_grafana(settings.prometheus_url),
        # Grafana works out the windows of rates from this.
        "jsonData": {"timeInterval": interval},
    }
    provider = {
        "name": "Sunglint",
        "folder": "Sunglint",
        "type": "file",
        "options": {"path": _literal_for_grafana(str(folder / _DASHBOARDS))},
    }
    documents = {
        CONFIG: {"rule_files": [_pattern_for(folder / _RULES)], "scrape_configs": [job]},
        _RULES: {"groups": [{"name": "sunglint", "interval": "15s", "rules": rules()}]},
        f"{PROVISIONING}/datasources/sunglint.yml": {"apiVersion": 1, "datasources": [source]},
        f"{PROVISIONING}/dashboards/sunglint.yml": {"apiVersion": 1, "providers": [provider]},
    }
    texts = {
        name: yaml.safe_dump(document, sort_keys=False, width=100)
        for name, document in documents.items()
    }
    for each in dashboards():
        texts[f"{_DASHBOARDS}/{each.uid}.json"] = json.dumps(to_grafana(each), indent=2) + "\n"
    return texts


def _duration(seconds: float) -> str:
    milliseconds = round(seconds * 1000)
    return f"{milliseconds}ms" if milliseconds % 1000 else f"{milliseconds // 1000}s"


def _literal_for_grafana(text: str) -> str:
    """Grafana would read `$NAME` as an environment variable."""
    return text.replace("$", "$$")


def _pattern_for(neighbour: Path) -> str:
    """How the config names a file beside it: by name alone, so that the folder can be moved.

    Prometheus puts the config's folder before that and reads the whole as a glob. So a folder
    that looks like one is spelled out, with `?` for `*`, which is refused even if it is escaped.
    """
    pattern = re.sub(r"[?\[\\]", r"\\\g<0>", str(neighbour)).replace("*", "?")
    return neighbour.name if pattern == str(neighbour) else pattern
