"""Builds the messages that start tasks and actor calls."""

from __future__ import annotations

import inspect
import pickle
import sys
from typing import TYPE_CHECKING, Any

from sunglint.core import ray_alias
from sunglint.core.engine import Args, Kwargs, Submit
from sunglint.core.refs import ObjectRef
from sunglint.core.specs import STREAMING, UNLIMITED, Code, TaskSpec
from sunglint.engines.embedded import wire
from sunglint.engines.embedded.client.codec import ATOMS
from sunglint.engines.embedded.client.pickling import INLINE_LIMIT
from sunglint.engines.embedded.client.refs import ActorHold, Ref, Stream, stale_ref
from sunglint.exceptions import PendingCallsLimitExceeded, RayError

if TYPE_CHECKING:
    from sunglint.engines.embedded.client.engine import EmbeddedEngine

_NOTHING: tuple[wire.Data | None, tuple[int, ...]] = b"", ()
_DEFINITIONS_CACHED = 16


class _Imports:
    """Unpickled just before shipped code, it lets the worker import what the sender could."""

    def __reduce__(self) -> tuple[Any, ...]:
        paths = [entry for entry in sys.path if isinstance(entry, str)]
        return _adopt_imports, (paths, ray_alias.is_installed())


def _adopt_imports(paths: list[str], alias_ray: bool) -> None:
    sys.path += [entry for entry in paths if entry and entry not in sys.path]
    if alias_ray:
        ray_alias.activate()


def define(engine: EmbeddedEngine, code: Code, spec: TaskSpec) -> Ref:
    """Ship the code if this session lacks it, and return a hold on its definition with `spec`."""
    # The cache may be from an earlier session, even one on another engine.
    if code.engine_cache is None or getattr(code.engine_cache[0], "_engine", None) is not engine:
        try:
            code.engine_cache = engine.put((_Imports(), code.target)), {}
        except (TypeError, AttributeError, pickle.PickleError) as error:
            hint = _culprit(engine, code.target)
            raise TypeError(f"{spec.name} cannot be sent to a worker: {error}.{hint}") from error
    shipped, definitions = code.engine_cache
    if (definition := definitions.get(spec)) is None:
        if len(definitions) >= _DEFINITIONS_CACHED:
            definitions.clear()
        definition = definitions[spec] = engine.define(spec, shipped._cell.id, code.key)
    return definition  # type: ignore[no-any-return]


def submitter(
    engine: EmbeddedEngine, definition: Ref, spec: TaskSpec, actor: ActorHold | None = None
) -> Submit:
    count, adopt, new_id = spec.num_returns, engine.table.adopt, engine.new_id
    actor_id = 0 if actor is None else actor.id
    limited = actor if actor is not None and actor.max_pending != UNLIMITED else None

    def submit(args: Args, kwargs: Kwargs) -> Any:
        if engine.connection.ended:
            engine.raise_ended()
        if limited is not None:
            _check_pending(limited, spec)
        keep: list[Ref] = []
        data, dependencies = (
            pack_arguments(engine, spec, args, kwargs, keep) if args or kwargs else _NOTHING
        )
        if count == 1:
            task_id = new_id()
            first = results = adopt(task_id, task_id)
        else:
            task_id = engine.new_ids(2 if count == STREAMING else max(count, 1))
            first, results = _expect(engine, task_id, spec)
        parent = engine.current_task_id()
        engine.send(wire.Submit(task_id, definition._cell.id, data, dependencies, parent, actor_id))
        if limited is not None and first is not None:
            limited.unfinished.append(first)
        return results

    return submit


def _expect(engine: EmbeddedEngine, task_id: int, spec: TaskSpec) -> tuple[Any, Any]:
    if spec.num_returns == STREAMING:
        completion, reader = (engine.table.adopt(task_id + i, task_id) for i in range(2))
        return completion, Stream(completion, reader, spec.backpressure != UNLIMITED)
    refs = [engine.table.adopt(task_id + i, task_id) for i in range(spec.num_returns)]
    return (refs[0], refs) if refs else (None, None)


def _check_pending(actor: ActorHold, spec: TaskSpec) -> None:
    actor.unfinished = [ref for ref in actor.unfinished if not ref._is_ready()]
    if len(actor.unfinished) >= actor.max_pending:
        raise PendingCallsLimitExceeded(
            f"{spec.function_name} was refused: the actor has {len(actor.unfinished)} unfinished "
            f"calls from this handle, and its max_pending_calls is {actor.max_pending}."
        )


def pack_arguments(
    engine: EmbeddedEngine, spec: TaskSpec, args: Args, kwargs: Kwargs, keep: list[Ref]
) -> tuple[wire.Data | None, tuple[int, ...]]:
    """Return `(args, kwargs, slots)` in wire form, and the ids of the refs that fill the slots."""
    if not kwargs:
        if not args:
            return _NOTHING
        if ATOMS.issuperset(map(type, args)):
            data = pickle.dumps((args, kwargs, ()), 5)
            if len(data) <= INLINE_LIMIT:
                return data, ()

    positional, named = list(args), dict(kwargs)
    given: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
    slots = [slot for slot, value in given.items() if isinstance(value, ObjectRef)]
    dependencies = []
    for slot in slots:
        ref = given.pop(slot)
        if not isinstance(ref, Ref) or ref._engine is not engine:
            raise stale_ref()
        dependencies.append(ref._cell.id)
        (positional if isinstance(slot, int) else named)[slot] = None
    try:
        packed = engine.codec.pack((positional, named, slots), keep)
    except (RayError, MemoryError, OSError):
        raise
    except Exception as error:
        bad = (_name_argument(slot) for slot in given if not _pickles(engine, given[slot]))
        name = next(bad, "an argument")
        raise TypeError(f"{spec.name}.remote(): {name} cannot be pickled: {error}") from error
    if isinstance(packed, wire.Packed) and packed.segment:
        keep.append(engine.put_packed(packed))
        return None, (*dependencies, keep[-1]._cell.id)
    return packed, tuple(dependencies)


def _name_argument(slot: int | str) -> str:
    return f"argument {slot + 1}" if isinstance(slot, int) else f"the argument {slot!r}"


def _pickles(engine: EmbeddedEngine, value: Any) -> bool:
    try:
        engine.codec.pickle(value, [])
    except Exception:
        return False
    return True


def _culprit(engine: EmbeddedEngine, target: Any) -> str:
    """Name the variable that stops a function, or a class's method, from pickling."""
    members = list(vars(target).items()) if isinstance(target, type) else [("", target)]
    for name, member in members:
        captured = {name: member} if name else {}
        if inspect.isfunction(member):
            variables = inspect.getclosurevars(member)
            captured = {**variables.nonlocals, **variables.globals}
        for variable, value in captured.items():
            if (
                not variable.startswith("__")
                and value is not target
                and not _pickles(engine, value)
            ):
                return f" It uses {variable!r}, which cannot be pickled. Create that inside it."
    return ""
