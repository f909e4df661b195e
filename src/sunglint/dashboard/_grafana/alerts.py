"""The alert rules."""

from __future__ import annotations

from typing import Any

from sunglint.dashboard._grafana.promql import Series
from sunglint.metrics.definitions import core, serve, train

_CRASHES = 3
_MINUTES = 10
_WINDOW = f"{_MINUTES}m"
_DEPLOYMENT = (core.SESSION, *serve.DEPLOYMENT)


def rules() -> list[dict[str, Any]]:
    faults = Series(train.RESTARTS).where(train.CAUSE, "!~", f"{train.PREEMPTION}|{train.RESIZE}")
    restarts = faults.growth(_WINDOW, core.SESSION, train.RUN_NAME, train.RUN_ID).text
    lost = Series(serve.HEALTH_CHECK_FAILURES).growth(_WINDOW, *_DEPLOYMENT).text
    dropped = Series(core.EVENTS_DROPPED).growth(_WINDOW, core.SESSION).text
    status, wanted, target, most = (
        Series(gauge).level(*_DEPLOYMENT).text
        for gauge in (
            serve.DEPLOYMENT_STATUS,
            serve.AUTOSCALING_DESIRED_REPLICAS,
            serve.AUTOSCALING_TARGET_REPLICAS,
            serve.AUTOSCALING_MAX_REPLICAS,
        )
    )
    deployment = " of ".join(map(_label, serve.DEPLOYMENT))
    return [
        _alert(
            "SunglintTrainCrashLoop",
            f"{restarts} >= {_CRASHES}",
            "critical",
            f"The run {_label(train.RUN_NAME)} keeps failing. `sunglint train show` says why.",
        ),
        _alert(
            "SunglintServeCrashLoop",
            f"{lost} >= {_CRASHES} or {status} == {serve.DEPLOYMENT_STATUS_CODES['DEPLOY_FAILED']}",
            "critical",
            f"The replicas of {deployment} keep dying, or cannot start. "
            "`sunglint serve status` says why.",
        ),
        _alert(
            "SunglintDeploymentAtMaximum",
            f"{wanted} > {most} and {target} >= {most}",
            "warning",
            f"The deployment {deployment} needs more replicas than allowed. Raise max_replicas.",
        )
        | {"for": _WINDOW},
        _alert(
            "SunglintEventsDropped",
            f"{dropped} > 0",
            "warning",
            f"The history of {_label(core.SESSION)} is losing events. Check its disk.",
        ),
    ]


def _alert(name: str, condition: str, severity: str, summary: str) -> dict[str, Any]:
    return {
        "alert": name,
        "expr": condition,
        "labels": {"severity": severity},
        "annotations": {"summary": summary},
    }


def _label(tag: str) -> str:
    return "{{ $labels." + tag + " }}"
