"""What a replay takes from a config: one deployment's autoscaling and its limits on requests."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from sunglint.core.resources import check_amount
from sunglint.serve._autoscaling.config import AutoscalingConfig
from sunglint.serve._definition.checks import check_mapping, refuse_others
from sunglint.serve._definition.options import OPTIONS
from sunglint.serve._files.document import parse_document, read_document
from sunglint.serve._replay.simulation import Setting

Found = TypeVar("Found")

_LIMITS = ("max_ongoing_requests", "max_queued_requests")
_MOST_REPLICAS = 10_000
_LONGEST_STARTUP_S = 86_400


def read_config(
    given: str, app: str | None, deployment: str | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The autoscaling settings and the limits in a file or in inline YAML.

    It may be a whole Serve config, one deployment's entry, or an `autoscaling_config` alone.
    """
    if given.lstrip().startswith("{"):
        document = parse_document(given.encode(errors="surrogatepass"), "--config")
    else:
        document = read_document(given)
    entry = check_mapping(document.data, "The config")
    if "applications" in entry:
        entry = the_one(_autoscaled(entry["applications"]), app, deployment, "The config has")
    limits = {name: entry[name] for name in _LIMITS if entry.get(name) is not None}
    if not _is_autoscaled(entry):
        return {name: each for name, each in entry.items() if name not in _LIMITS}, limits
    refuse_others(entry, "a deployment", OPTIONS, {})
    return check_mapping(entry.get("autoscaling_config") or {}, "autoscaling_config"), limits


def checked(
    autoscaling: Mapping[str, Any], limits: Mapping[str, Any], startup_s: float
) -> tuple[AutoscalingConfig, Setting]:
    config = AutoscalingConfig._of(
        autoscaling, max_replicas=AutoscalingConfig.default().max_replicas
    )
    if config.max_replicas > _MOST_REPLICAS:
        raise ValueError(f"A replay takes a max_replicas of at most {_MOST_REPLICAS:,}.")
    if check_amount(startup_s, "The start-up time") > _LONGEST_STARTUP_S:
        raise ValueError(f"The start-up time may be at most {_LONGEST_STARTUP_S} s.")
    values = (
        OPTIONS[name].check(limits.get(name, OPTIONS[name].default), name) for name in _LIMITS
    )
    return config, Setting(startup_s, *values)


def the_one(
    found: Mapping[tuple[str, str], Found], app: str | None, deployment: str | None, where: str
) -> Found:
    """Of things by application and deployment, the only one that fits the names given."""
    fitting = [key for key in found if app in (None, key[0]) and deployment in (None, key[1])]
    if len(fitting) == 1:
        return found[fitting[0]]
    if not found:
        raise ValueError(f"{where} no autoscaled deployment.")
    choices = "; ".join(f"--app {each} --deployment {name}" for each, name in found)
    raise ValueError(f"{where} these autoscaled deployments. Choose one: {choices}.")


def _is_autoscaled(entry: Mapping[str, Any]) -> bool:
    return entry.get("autoscaling_config") is not None or entry.get("num_replicas") == "auto"


def _autoscaled(applications: Any) -> dict[tuple[str, str], dict[str, Any]]:
    return {
        (str(app.get("name", "default")), str(entry.get("name"))): entry
        for app in _entries(applications, "applications")
        for entry in _entries(app.get("deployments") or [], "deployments")
        if _is_autoscaled(entry)
    }


def _entries(value: Any, name: str) -> list[dict[str, Any]]:
    if not isinstance(value, list):
        raise TypeError(f"{name} must be a list, not {value!r}.")
    return [check_mapping(each, f"Each of {name}") for each in value]
