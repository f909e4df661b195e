"""The actor that runs one user's policy, so that nothing it does can harm the controller."""

from __future__ import annotations

import inspect
import pickle
import reprlib
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sunglint.core import pickling, ray_alias
from sunglint.serve import _hosting
from sunglint.serve._autoscaling.config import AutoscalingConfig, AutoscalingPolicy
from sunglint.serve._autoscaling.context import AutoscalingContext
from sunglint.serve._autoscaling.series import StepSeries
from sunglint.serve._autoscaling.stats import describe_error, is_number
from sunglint.serve._autoscaling.windows import TimeStampedValue
from sunglint.serve._ids import DeploymentID, ReplicaID


class Facts(NamedTuple):
    """What a context is made from. Times are on the controller's clock, `epoch` behind Unix's."""

    target: int
    ready: tuple[str, ...]
    ongoing: float
    queued: float
    stats: dict[str, dict[str, StepSeries]]
    grew_at: float | None
    shrank_at: float | None
    now: float
    epoch: float

    def aggregate(self, series: StepSeries, config: AutoscalingConfig) -> float | None:
        """What one replica's custom metric comes to in `aggregated_metrics`."""
        return series.aggregate(config.aggregation_function.value, series.times[0], self.now)


class Verdict(NamedTuple):
    wanted: float | None = None
    """None leaves the deployment as it is."""
    problem: str | None = None
    details: str = ""
    state: bytes | None = None
    """A copy for the controller to keep, in case this process has to be replaced."""
    took_s: float = 0.0


class _NonsenseError(Exception):
    pass


class PolicyHost:
    """Its methods are async because policies, which in Ray run on a loop, start tasks of theirs."""

    async def prepare(self, import_paths: tuple[str, ...], alias_ray: bool) -> None:
        sys.path += [path for path in import_paths if path not in sys.path]
        _hosting.begin()
        if alias_ray:
            ray_alias.activate()

    async def load(
        self,
        policy: AutoscalingPolicy,
        for_app: bool,
        configs: dict[DeploymentID, AutoscalingConfig],
        states: dict[DeploymentID, bytes],
    ) -> Verdict | None:
        """Return what went wrong."""
        self._for_app, self._configs = for_app, configs
        try:
            function = policy.get_policy()
            self._policy: Any = (
                function(**policy.policy_kwargs)
                if inspect.isclass(function)
                else lambda context: function(context, **policy.policy_kwargs)
            )
            self._states = {key: pickle.loads(state) for key, state in states.items()}
        except BaseException as error:
            return _failure("could not be loaded:", error)
        return None

    async def ask(self, facts: dict[DeploymentID, Facts]) -> dict[DeploymentID, Verdict]:
        contexts = {key: self._context(key, each) for key, each in facts.items()}
        began = time.perf_counter()
        try:
            answer = self._policy(contexts if self._for_app else next(iter(contexts.values())))
            if inspect.isawaitable(answer):
                answer = await answer
            took_s = time.perf_counter() - began
            sizes, states = self._by_deployment(answer, list(facts))
        except _NonsenseError as error:
            return dict.fromkeys(facts, Verdict(problem=str(error)))
        except BaseException as error:
            return dict.fromkeys(facts, _failure("raised", error))
        return {key: self._verdict(key, sizes, states.get(key), took_s) for key in facts}

    def _by_deployment(
        self, answer: Any, keys: list[DeploymentID]
    ) -> tuple[Mapping[Any, Any], Mapping[Any, Any]]:
        is_pair = isinstance(answer, tuple | list) and len(answer) == 2
        if not self._for_app:
            if not is_pair:
                raise _NonsenseError(_must_return("(replicas, state)", answer))
            return {keys[0]: answer[0]}, {keys[0]: answer[1]}
        if not (
            is_pair and isinstance(answer[0], Mapping) and isinstance(answer[1], Mapping | None)
        ):
            shape = "({DeploymentID: replicas}, {DeploymentID: state})"
            raise _NonsenseError(_must_return(shape, answer))
        sizes, states = answer[0], answer[1] or {}
        for key in (*sizes, *states):
            if key not in keys:
                raise _NonsenseError(f"named {reprlib.repr(key)}, which is not among {keys}.")
        return sizes, states

    def _verdict(
        self, key: DeploymentID, sizes: Mapping[Any, Any], state: Any, took_s: float
    ) -> Verdict:
        wanted = sizes.get(key)
        # A size below zero is what "one fewer" comes to at zero, and the bounds put it right.
        if key in sizes and (isinstance(wanted, bool) or not is_number(wanted)):
            return Verdict(problem=_must_return("a finite number of replicas", wanted))
        if not isinstance(state, Mapping | None):
            return Verdict(problem=_must_return("a dict as its state", state))
        self._states[key] = dict(state or {})
        try:
            copy = pickling.dumps(self._states[key])
        except Exception:
            copy = None  # A state may hold a lock or a client. It then lasts as long as we do.
        return Verdict(None if wanted is None else float(wanted), state=copy, took_s=took_s)

    def _context(self, key: DeploymentID, facts: Facts) -> AutoscalingContext:
        config, epoch = self._configs[key], facts.epoch

        def each_series(reduce: Callable[[StepSeries], Any]) -> dict[str, dict[Any, Any]]:
            return {
                name: {ReplicaID(replica, key): reduce(each) for replica, each in series.items()}
                for name, series in facts.stats.items()
            }

        def raw(series: StepSeries) -> list[TimeStampedValue]:
            return [TimeStampedValue(at + epoch, value) for at, value in series.points()]

        return AutoscalingContext(
            deployment_id=key,
            deployment_name=key.name,
            app_name=key.app_name,
            current_num_replicas=len(facts.ready),
            target_num_replicas=facts.target,
            running_replicas=[ReplicaID(replica, key) for replica in facts.ready],
            total_num_requests=facts.ongoing,
            total_queued_requests=facts.queued,
            aggregated_metrics=lambda: each_series(lambda each: facts.aggregate(each, config)),
            raw_metrics=lambda: each_series(raw),
            capacity_adjusted_min_replicas=config.min_replicas,
            capacity_adjusted_max_replicas=config.max_replicas,
            policy_state=dict(self._states.get(key, {})),
            last_scale_up_time=facts.grew_at,
            last_scale_down_time=facts.shrank_at,
            current_time=facts.now + epoch,
            config=config,
        )


def _must_return(shape: str, answer: Any) -> str:
    return f"must return {shape}, not {reprlib.repr(answer)}."


def _failure(what: str, error: BaseException) -> Verdict:
    details = "".join(traceback.format_exception(error))
    return Verdict(problem=f"{what} {describe_error(error)}", details=details)
