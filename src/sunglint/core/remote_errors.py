"""Carries an exception between processes, and makes it catchable by its own type there.

Pickle rebuilds an exception by calling its class with `args`, which fails or garbles the message
for most classes that have their own constructor. So an exception travels as its class, the
arguments of its nearest built-in base, and whichever of its fields pickle.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import traceback
import weakref
from types import MemberDescriptorType, TracebackType
from typing import Any

import cloudpickle

from sunglint.exceptions import RayError, RayTaskError, UnserializableException

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_INTERNAL_FRAMES = (os.path.join(_PACKAGE, "engines"), os.path.join(_PACKAGE, "core"))
_RAY_TASK_ERROR_FIELDS = ("function_name", "traceback_str", "cause", "pid", "ip", "actor_repr")

_dual_classes: weakref.WeakValueDictionary[int, type[RayTaskError]] = weakref.WeakValueDictionary()


def task_error(function_name: str, error: BaseException) -> RayTaskError:
    """Wrap what a task raised. An error passing up from a nested task keeps its first cause."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(_INTERNAL_FRAMES):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    # Lone surrogates, as in a file name that is not UTF-8, cannot be encoded for the wire.
    text = text.encode(errors="backslashreplace").decode()
    cause = error.cause if isinstance(error, RayTaskError) else error.with_traceback(frames)
    return RayTaskError(function_name, text, cause, pid=os.getpid())


def reduce_exception(error: BaseException) -> tuple[Any, ...]:
    """A `__reduce__` value that always pickles, and always loads as some exception."""
    if isinstance(error, RayTaskError):
        if is_dual := getattr(type(error), "_is_dual", False):
            error = error._plain  # type: ignore[attr-defined]
        fields = {name: getattr(error, name) for name in _RAY_TASK_ERROR_FIELDS if name != "cause"}
        frames = _dump_frames(error.cause.__traceback__)  # type: ignore[attr-defined]
        return _load_task_error, (fields, _Portable(error.cause), frames, is_dual)  # type: ignore[attr-defined]

    cls = type(error)
    own_form = _dumps(error) if _has_own_pickling(cls) else None
    args = [_dump_or_repr(argument) for argument in _base_arguments(error)]
    fields = {name: _dumps(value) for name, value in _fields(error).items()}
    # A class that cannot be pickled is replaced by its nearest base that can.
    classes = [_dumps(base) for base in cls.__mro__ if issubclass(base, BaseException)]
    summary = traceback.format_exception_only(cls, error)[-1].strip()
    return _load_exception, (own_form, next(filter(None, classes)), args, fields, summary)


def as_instance_of_cause(error: RayTaskError) -> BaseException:
    cause = error.cause
    if isinstance(error, type(cause)):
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
    return dual


class _Portable:
    """Pickles as the exception that it holds."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_exception(self.error)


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
        "_is_dual": True,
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


def _dumps(value: Any) -> bytes | None:
    try:
        return cloudpickle.dumps(value)  # type: ignore[no-any-return]
    except Exception:
        return None


def _dump_or_repr(value: Any) -> tuple[bytes | None, str]:
    if isinstance(value, BaseException):
        portable: Any = _Portable(value)
    elif type(value) in (list, tuple):  # The members of an ExceptionGroup.
        portable = type(value)(_Portable(x) if isinstance(x, BaseException) else x for x in value)
    else:
        portable = value
    return _dumps(portable), f"<unpicklable {type(value).__name__}>"


def _loads(data: bytes | None, default: Any) -> Any:
    try:
        return default if data is None else pickle.loads(data)
    except Exception:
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
    fields: dict[str, Any], cause: BaseException, frames: Any, is_dual: bool
) -> BaseException:
    if frames is not None:
        import tblib

        cause = cause.with_traceback(tblib.Traceback.from_dict(frames).as_traceback())
    error = RayTaskError(cause=cause, **fields)
    return as_instance_of_cause(error) if is_dual else error
