"""Runs one call: loads its code and arguments, calls it, and reports what came of it."""

from __future__ import annotations

import inspect
import pickle
import time
from collections.abc import Callable, Iterable
from typing import Any

from sunglint.core.actor_interface import bound_method
from sunglint.core.remote_errors import task_error
from sunglint.core.specs import STREAMING, UNLIMITED
from sunglint.engines.embedded import wire
from sunglint.engines.embedded.client.refs import Ref
from sunglint.engines.embedded.worker.engine import ActorExit, Call, WorkerEngine, running

_NONE = pickle.dumps(None)
_LONGEST_ERROR_TEXT = 20_000


class Executor:
    """Thread-safe."""

    def __init__(self, engine: WorkerEngine) -> None:
        self.engine = engine
        self.instance: Any = None
        self.calls: dict[int, Call] = {}
        """Those that have arrived and have not been reported."""
        self.broken: wire.Failure | None = None
        """Why nothing can run in this process."""
        self.interruptible: Call | None = None
        """Set only while a task's own code runs on the main thread."""
        self._code: dict[bytes, tuple[int, Any]] = {}

    def forget_code(self, code_id: int) -> None:
        for key, (loaded_from, _) in list(self._code.items()):
            if loaded_from == code_id:
                self._code.pop(key, None)

    def run(self, call: Call) -> None:
        """Run a call to its end on this thread. SystemExit passes through."""
        started_at = time.time()
        keep: list[Ref] = []
        running.set(call)
        try:
            report = self.succeeded(call, self._invoke(call), started_at, keep)
        except ActorExit:
            return
        except SystemExit:
            raise
        except BaseException as error:
            report = self.failed(call, error, started_at, keep)
        finally:
            running.set(None)
        self.report(report)

    def _invoke(self, call: Call) -> Any:
        # A frame of its own, so that the arguments are released before the report is sent.
        function, args, kwargs = self.prepare(call)
        try:
            if call.run.ticket:
                self.interruptible = call
            if call.cancelled:
                raise KeyboardInterrupt
            result = function(*args, **kwargs)
            count = call.definition.spec.num_returns
            if count == STREAMING:
                self._stream(call, result)
                return None
            return list(result) if count > 1 and inspect.isgenerator(result) else result
        finally:
            self.interruptible = None

    def prepare(self, call: Call) -> tuple[Callable[..., Any], Iterable[Any], dict[str, Any]]:
        if self.broken is not None:
            raise RuntimeError(self.broken.text)
        definition, run = call.definition, call.run
        if definition.spec.method is not None:
            function = bound_method(self.instance, definition.spec.method)
        elif loaded := self._code.get(definition.code_key):
            function = loaded[1]
        else:
            function = self._load_code(definition)
        data = run.args
        if data == b"":
            return function, (), {}
        unpack = self.engine.codec.unpack
        if data is None:
            args, kwargs, slots = unpack(run.values[-1], run.dependencies[-1])
        else:
            args, kwargs, slots = pickle.loads(data) if type(data) is bytes else unpack(data)
        if slots:
            for slot, value, object_id in zip(slots, run.values, run.dependencies, strict=False):
                (args if type(slot) is int else kwargs)[slot] = unpack(value, object_id)
        return function, args, kwargs

    def _load_code(self, definition: wire.Define) -> Any:
        # Not through `get`: this wait must not give the task's CPU away.
        engine = self.engine
        ref = engine.table.borrow(definition.code_id, 0)
        engine.watch([ref])
        engine.connection.wait(ref._is_ready)
        _, target = engine.load(ref)
        self._code[definition.code_key] = definition.code_id, target
        return target

    def _stream(self, call: Call, items: Any) -> None:
        try:
            index = 0
            for item in items:
                self.emit(call, index, item)
                del item
                index += 1  # noqa: SIM113 - `enumerate` would keep the item alive.
                if not self.has_room(call, index):
                    self.engine.block_until(lambda count=index: self.has_room(call, count), None)  # type: ignore[misc]
                if call.cancelled:
                    break
        finally:
            if inspect.isgenerator(items):
                items.close()

    def emit(self, call: Call, index: int, item: Any) -> None:
        keep: list[Ref] = []
        value = self.engine.codec.pack(item, keep, call.definition.spec.spill_above)
        self.engine.send(wire.Yielded(call.run.task, index, self.engine.new_id(), value))

    @staticmethod
    def has_room(call: Call, yielded: int) -> bool:
        limit = call.definition.spec.backpressure
        return limit == UNLIMITED or yielded - call.consumed < limit or call.cancelled

    def succeeded(
        self, call: Call, result: Any, started_at: float, keep: list[Ref]
    ) -> wire.Finished:
        count, codec = call.definition.spec.num_returns, self.engine.codec
        spill_above = call.definition.spec.spill_above
        values: list[wire.Data] = []
        if call is self.engine.constructor:
            self.instance = result
        elif count == 1:
            values.append(codec.pack(result, keep, spill_above))
        elif count == STREAMING:
            values.append(_NONE)
        elif count:
            if len(result) != count:
                raise ValueError(
                    f"{call.definition.spec.name} returned {len(result)} values, "
                    f"but its num_returns is {count}."
                )
            try:
                for each in result:
                    values.append(codec.pack(each, keep, spill_above))
            except BaseException:
                for value in values:
                    codec.abandon(value)
                raise
        return wire.Finished(call.run.task, values, started_at, time.time())

    def failed(
        self, call: Call, error: BaseException, started_at: float, keep: list[Ref]
    ) -> wire.Finished:
        report = wire.Finished(call.run.task, [], started_at, time.time())
        spec = call.definition.spec
        if self.broken is not None or call.cancelled:
            report.error = self.broken or wire.Failure("TaskCancelledError", "It was cancelled.")
            return report
        wrapped = task_error(spec.name, error)
        pickler, refs = self.engine.codec.pickle(wrapped, keep)
        text = str(wrapped)
        if len(text) > _LONGEST_ERROR_TEXT:
            half = _LONGEST_ERROR_TEXT // 2
            text = f"{text[:half]}\n[...]\n{text[-half:]}"
        report.error = wire.Raised(refs, pickler.file.getvalue(), text)
        if spec.retry_exceptions is not None:
            try:
                report.retryable = isinstance(error, pickle.loads(spec.retry_exceptions))
            except ImportError:  # Then the error was not of those classes either.
                report.retryable = False
        return report

    def report(self, report: wire.Finished) -> None:
        call = self.calls.pop(report.task, None)
        if call is not None and call.run.dependencies:
            self.engine.flush(report)  # So that its arguments are free when its result is seen.
        else:
            self.engine.send(report)
