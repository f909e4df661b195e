"""Carries an exception between processes, and makes it catchable by its own type there.

Pickle rebuilds an exception by calling its class with `args`, which fails or garbles the message
for most classes that have their own constructor. So an exception travels as its class, the
arguments of its nearest built-in base, and whichever of its fields pickle.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import sys
import traceback
import weakref
from contextvars import ContextVar
from types import MemberDescriptorType, TracebackType
from typing import Any

from sunglint.core import pickling
from sunglint.exceptions import RayError, RayTaskError, UnserializableException

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_INTERNAL_FRAMES = (os.path.join(_PACKAGE, "engines"), os.path.join(_PACKAGE, "core"))
_RAY_TASK_ERROR_FIELDS = ("function_name", "traceback_str", "pid", "ip", "actor_repr")
_CONTROL_FLOW = (SystemExit, KeyboardInterrupt, GeneratorExit)

_dual_classes: weakref.WeakValueDictionary[int, type[RayTaskError]] = weakref.WeakValueDictionary()
_being_reduced: ContextVar[tuple[int, ...]] = ContextVar("being_reduced", default=())


def task_error(function_name: str, error: BaseException) -> RayTaskError:
    """Wrap what a task raised. An error passing up from a nested task keeps its first cause."""
    frames = frames_after(error, _INTERNAL_FRAMES)
    text = "".join(traceback.format_exception(type(error), error, frames))
    # Lone surrogates, as in a file name that is not UTF-8, cannot be encoded for the wire.
    text = text.encode(errors="backslashreplace").decode()
    cause = error.cause if isinstance(error, RayTaskError) else error.with_traceback(frames)
    return RayTaskError(function_name, text, cause, pid=os.getpid())


def frames_after(error: BaseException, own_code: str | tuple[str, ...]) -> TracebackType | None:
    """Its traceback, from the first frame whose file's path does not start with `own_code`."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(own_code):
        frames = frames.tb_next
    return frames


def reduce_exception(error: BaseException) -> tuple[Any, ...]:
    """A `__reduce__` value that always pickles, and always loads as some exception."""
    outer = _being_reduced.get()
    if id(error) in outer:
        # Caught by `_dumps`, so the field that closes the cycle is left behind.
        raise pickle.PicklingError("The exception holds itself.")
    token = _being_reduced.set((*outer, id(error)))
    try:
        return _reduce_task_error(error) if isinstance(error, RayTaskError) else _reduce(error)
    finally:
        _being_reduced.reset(token)


def _reduce_task_error(error: RayTaskError) -> tuple[Any, ...]:
    plain: RayTaskError = vars(error).get("_plain", error)
    fields = {name: getattr(plain, name) for name in _RAY_TASK_ERROR_FIELDS}
    frames = _dump_frames(plain.cause.__traceback__)
    return _load_task_error, (fields, reduce_exception(plain.cause), frames, plain is not error)


def _reduce(error: BaseException) -> tuple[Any, ...]:
    cls = type(error)
    own_form = _dumps(error, own_way=True) if _has_own_pickling(cls) else None
    args = [(_dumps(arg), f"<unpicklable {type(arg).__name__}>") for arg in _base_arguments(error)]
    fields = {name: _dumps(value) for name, value in _fields(error).items()}
    # A class that cannot be pickled is replaced by its nearest base that can.
    classes = [_dumps(base) for base in cls.__mro__ if issubclass(base, BaseException)]
    summary = "".join(traceback.format_exception_only(cls, error)).strip()
    return _load_exception, (own_form, next(filter(None, classes)), args, fields, summary)


def as_instance_of_cause(error: RayTaskError) -> BaseException:
    cause = error.cause
    # As a SystemExit or KeyboardInterrupt, it would end the reader without a word.
    if isinstance(error, type(cause)) or isinstance(cause, _CONTROL_FLOW):
        return error
    try:
        dual = _construct(_dual_class(type(cause)), _base_arguments(cause))
        # Where a name is taken on both sides, the user's field wins.
        for name, value in (vars(error) | _fields(cause) | {"_plain": error}).items():
            _set_field(dual, name, value)
        _set_field(dual, "cause", cause)
    except Exception:
        # The class cannot be subclassed. Its own type matters more than RayTaskError does.
        cause.__cause__ = RayError(str(error))
        return cause
    if isinstance(cause, SyntaxError):  # Python prints these from their fields, not with str().
        dual.__cause__ = RayError(str(error))
    return dual


class _Pickler(pickling.Pickler):
    """Sends the exceptions inside a value, such as a group's members, in this module's way."""

    exempt: object = None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, BaseException) and value is not self.exempt:
            return reduce_exception(value)
        return super().reducer_override(value)


def _dual_class(cause_class: type[BaseException]) -> type[RayTaskError]:
    if known := _dual_classes.get(id(cause_class)):
        return known

    def forward(self: Any, name: str) -> Any:
        if "_plain" not in vars(self):
            raise AttributeError(name)
        return getattr(self._plain.cause, name)

    name = f"RayTaskError({cause_class.__name__})"
    members = {
        "__module__": RayTaskError.__module__,
        "__getattr__": forward,
        "__str__": lambda self: str(self._plain),
        "__reduce__": reduce_exception,
        "__reduce_ex__": lambda self, protocol: reduce_exception(self),
    }
    bases = (RayTaskError, cause_class)
    dual: type[RayTaskError] = type(name, bases, members)
    _dual_classes[id(cause_class)] = dual
    return dual


def _builtin_base(cls: type[BaseException]) -> type[BaseException]:
    builtins = [base for base in cls.__mro__ if base.__module__ == "builtins"]
    # With several built-in bases, the one that adds fields decides the layout.
    return max(builtins, key=lambda base: base.__basicsize__)


def _base_arguments(error: BaseException) -> tuple[Any, ...]:
    # Unlike `args`, this includes the file names of an OSError.
    arguments: tuple[Any, ...] = _builtin_base(type(error)).__reduce__(error)[1]  # type: ignore[assignment]
    return arguments


def _construct(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    base = _builtin_base(cls)
    try:
        error = base.__new__(cls, *args)
    except TypeError:
        error = cls.__new__(cls, *args)
    try:
        base.__init__(error, *args)
    except Exception:
        error.args = args
    return error


def _has_own_pickling(cls: type[BaseException]) -> bool:
    owners = (
        next(base for base in cls.__mro__ if name in vars(base))
        for name in ("__reduce__", "__reduce_ex__")
    )
    return any(owner.__module__ != "builtins" and owner is not RayError for owner in owners)


def _fields(error: BaseException) -> dict[str, Any]:
    fields = dict(vars(error))
    for cls in type(error).__mro__:
        if cls.__module__ == "builtins" and cls not in (ImportError, NameError, AttributeError):
            continue
        for name, member in vars(cls).items():
            # AttributeError.obj is whatever object lacked the attribute, and may be huge.
            if isinstance(member, MemberDescriptorType) and (cls, name) != (AttributeError, "obj"):
                with contextlib.suppress(AttributeError):
                    fields[name] = member.__get__(error)
    return fields


def _set_field(error: BaseException, name: str, value: Any) -> None:
    # Goes around the class's own __setattr__, which a frozen dataclass uses to refuse.
    with contextlib.suppress(AttributeError, TypeError):
        BaseException.__setattr__(error, name, value)


def _dumps(value: Any, own_way: bool = False) -> bytes | None:
    pickler = _Pickler(file := io.BytesIO())
    pickler.exempt = value if own_way else None
    try:
        pickler.dump(value)
    except (Exception, SystemExit):
        return None
    return file.getvalue()


def _loads(data: bytes | None, default: Any) -> Any:
    try:
        return default if data is None else pickle.loads(data)
    except (Exception, SystemExit):
        return default


def _load_exception(
    own_form: bytes | None,
    pickled_class: bytes,
    args: list[tuple[bytes | None, str]],
    fields: dict[str, bytes | None],
    summary: str,
) -> BaseException:
    error = _loads(own_form, None)
    if isinstance(error, BaseException):
        return error
    try:
        error = _construct(pickle.loads(pickled_class), tuple(_loads(*each) for each in args))
    except Exception as reason:
        return UnserializableException(f"{summary} (its class cannot be loaded here: {reason})")
    for name, data in fields.items():
        if (value := _loads(data, _load_exception)) is not _load_exception:
            _set_field(error, name, value)
    return error


def _dump_frames(frames: TracebackType | None) -> Any:
    if frames is None:
        return None
    import tblib

    # tblib recurses once for each frame, which the traceback of a RecursionError would overflow.
    if sum(1 for _ in traceback.walk_tb(frames)) > sys.getrecursionlimit() // 10:
        return None
    return tblib.Traceback(frames).as_dict()


def _load_task_error(
    fields: dict[str, Any], reduced_cause: tuple[Any, ...], frames: Any, is_dual: bool
) -> BaseException:
    load, arguments = reduced_cause
    cause = load(*arguments)
    if frames is not None:
        import tblib

        cause = cause.with_traceback(tblib.Traceback.from_dict(frames).as_traceback())
    error = RayTaskError(cause=cause, **fields)
    return as_instance_of_cause(error) if is_dual else error
