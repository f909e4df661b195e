"""A replica's part in autoscaling: its meter, and the values of `record_autoscaling_stats()`."""

from __future__ import annotations

import asyncio
import logging
import numbers
import reprlib
import traceback
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sunglint.serve._autoscaling.config import AutoscalingConfig
from sunglint.serve._autoscaling.meters import RunningMeter
from sunglint.serve._routing.loop_thread import spawn

if TYPE_CHECKING:
    from sunglint.serve._definition.specs import DeploymentSpec
    from sunglint.serve._replica.server import ReplicaServer
    from sunglint.serve._replica.user_code import UserCode

logger = logging.getLogger("sunglint.serve")

MOST_METRICS = 100
_LARGEST_VALUE: Any = 1e100
_LONGEST_ERROR = 1000
_HOOK = "record_autoscaling_stats"
_DEFAULT_PERIOD_S = 1.0
_SHORTEST_PERIOD_S = 0.05
_SLOW_AFTER_S = 2.0
_TIMEOUT_S = 10.0


class ReplicaSignals:
    """Lives on the replica's event loop."""

    def __init__(self, app: str, replica_id: str, server: ReplicaServer, code: UserCode) -> None:
        self._app, self._replica_id = app, replica_id
        self._server, self._code = server, code
        self._period_s = _DEFAULT_PERIOD_S
        self._sampling: asyncio.Task[None] | None = None
        self._names: set[str] = set()

    def apply(self, spec: DeploymentSpec) -> None:
        if spec.autoscaling_config is None:
            self.stop_sampling()
            if self._server.meter is not None:
                self._server.meter.close()
                self._server.meter = None
            return
        self._period_s = sampling_period_s(spec.autoscaling_config)
        if self._server.meter is None:
            meter = self._server.meter = RunningMeter(self._app, spec.name, self._replica_id)
            meter.set(self._server.running)
            if self._code.has(_HOOK):
                self._sampling = spawn(self._keep_sampling(meter))

    def stop_sampling(self) -> None:
        if self._sampling is not None:
            self._sampling.cancel()
            self._sampling = None

    async def _keep_sampling(self, meter: RunningMeter) -> None:
        logged = False
        while True:
            call = spawn(self._sample())
            # No second call starts while one hangs, or they would use up the replica's threads.
            if not (await asyncio.wait([call], timeout=_SLOW_AFTER_S))[0]:
                meter.note_stats({}, f"{_HOOK}() has not returned after {_SLOW_AFTER_S:g} s.")
                if not (await asyncio.wait([call], timeout=_TIMEOUT_S - _SLOW_AFTER_S))[0]:
                    call.cancel()
                    await asyncio.wait([call])
            values, problem = call.result()
            meter.note_stats(values, problem)
            if problem is not None and not logged:
                logger.warning("%s", problem)
            logged = problem is not None
            await asyncio.sleep(self._period_s)

    async def _sample(self) -> tuple[dict[str, float], str | None]:
        try:
            return usable_stats(await self._code.record_autoscaling_stats(), self._names)
        except asyncio.CancelledError:
            return {}, f"{_HOOK}() did not return within {_TIMEOUT_S:g} s."
        except BaseException as error:
            return {}, f"{_HOOK}() raised {describe_error(error)}"


def sampling_period_s(config: AutoscalingConfig) -> float:
    given = "metrics_interval_s" in config.model_fields_set
    period_s = config.metrics_interval_s if given else _DEFAULT_PERIOD_S
    return max(_SHORTEST_PERIOD_S, min(period_s, config.look_back_period_s / 5))


def usable_stats(result: Any, names: set[str]) -> tuple[dict[str, float], str | None]:
    """The good values, and what is wrong with the first bad one. `names` are those seen so far."""
    if not isinstance(result, Mapping):
        return {}, f"{_HOOK}() must return a dict of names and numbers, not {reprlib.repr(result)}."
    values, problem = {}, None
    for name, value in result.items():
        if not isinstance(name, str) or not is_number(value):
            given = f"{reprlib.repr(name)}: {reprlib.repr(value)}"
            problem = problem or f"{_HOOK}() gave {given}, which is not a str and a finite number."
        elif name not in names and len(names) >= MOST_METRICS:
            problem = problem or f"{_HOOK}() has given more than {MOST_METRICS} different names."
        else:
            names.add(name)
            values[str(name)] = float(value)
    return values, problem


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and bool(abs(value) < _LARGEST_VALUE)


def describe_error(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()[:_LONGEST_ERROR]
