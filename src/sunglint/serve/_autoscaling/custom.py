"""Keeps asking one user's policy, in a process that is replaced if the policy hangs or exits.

Unlike the built-in rules it is asked on a timer, as in Ray: it may go by the time of day, or by
something outside that sends no report.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from sunglint.core.actor_handle import ActorHandle, kill
from sunglint.core.refs import ObjectRef
from sunglint.serve._autoscaling.config import AutoscalingPolicy
from sunglint.serve._autoscaling.policy_host import PolicyHost, Verdict
from sunglint.serve._autoscaling.scaler import Scaler
from sunglint.serve._control.wards import actor_class
from sunglint.serve._ids import DeploymentID
from sunglint.serve._routing.loop_thread import spawn

ASK_EVERY_S = 0.1
SLOW_AFTER_S = 2.0
HUNG_AFTER_S = 10.0
_SLOW_LOAD_S = 10.0
_HUNG_LOAD_S = 600.0
"""Loading may have to build a `runtime_env` first."""
_FIRST_RETRY_S = 0.25
_LAST_RETRY_S = 30.0
_SHARE_OF_CONTROLLER = 0.1


class _HungError(Exception):
    pass


class CustomPolicy:
    def __init__(self, policy: AutoscalingPolicy, scalers: Sequence[Scaler], for_app: bool) -> None:
        self._policy = policy
        self._scalers = {scaler.id: scaler for scaler in scalers}
        self._for_app = for_app
        self._states: dict[DeploymentID, bytes] = {}
        self._retry_s = _FIRST_RETRY_S
        self._task = spawn(self._keep_running())

    def stop(self) -> None:
        self._task.cancel()

    async def _keep_running(self) -> None:
        view = list(self._scalers.values())[-1].view
        options = {k: v for k, v in view.spec.actor_options.items() if k == "runtime_env"}
        while True:
            host = None
            try:
                host = actor_class(PolicyHost).options(**options).remote()
                await self._run(host, view.app.import_paths, view.app.alias_ray)
            except _HungError as error:
                self._fail(Verdict(problem=str(error)))
            except Exception as error:
                self._fail(Verdict(problem=f"lost its process. {error}"))
            finally:
                if host is not None:
                    kill(host)
            await asyncio.sleep(self._retry_s)
            self._retry_s = min(2 * self._retry_s, _LAST_RETRY_S)

    async def _run(self, host: ActorHandle[Any], paths: tuple[str, ...], alias_ray: bool) -> None:
        await self._answer(host.prepare.remote(paths, alias_ray), _SLOW_LOAD_S, _HUNG_LOAD_S)
        configs = {key: scaler.config for key, scaler in self._scalers.items()}
        loading = host.load.remote(self._policy, self._for_app, configs, self._states)
        if failure := await self._answer(loading, _SLOW_LOAD_S, _HUNG_LOAD_S):
            self._fail(failure)
            return
        while True:
            began = time.monotonic()
            facts = {key: scaler.facts() for key, scaler in self._scalers.items()}
            known = {key: each for key, each in facts.items() if each is not None}
            # As in Ray, a deployment's own policy is not asked how to wake it.
            waking = any(scaler.is_waking() for scaler in self._scalers.values())
            pause_s = ASK_EVERY_S
            if len(known) == len(facts) and (self._for_app or not waking):
                asking = host.ask.remote(known)
                pause_s = max(pause_s, (time.monotonic() - began) / _SHARE_OF_CONTROLLER)
                verdicts = await self._answer(asking, SLOW_AFTER_S, HUNG_AFTER_S)
                self._retry_s = _FIRST_RETRY_S
                for key, verdict in verdicts.items():
                    if verdict.state is not None:
                        self._states[key] = verdict.state
                    self._scalers[key].hear(verdict, known[key])
            await asyncio.sleep(pause_s)

    async def _answer(self, call: ObjectRef[Any], slow_s: float, hung_s: float) -> Any:
        answer = call.as_future()
        try:
            if not (await asyncio.wait([answer], timeout=slow_s))[0]:
                self._fail(Verdict(problem=f"has not answered for {slow_s:g} s."))
                if not (await asyncio.wait([answer], timeout=hung_s - slow_s))[0]:
                    raise _HungError(f"did not answer within {hung_s:g} s, and is being restarted.")
            return answer.result()
        finally:
            answer.cancel()

    def _fail(self, verdict: Verdict) -> None:
        for scaler in self._scalers.values():
            scaler.hear(verdict, None)
