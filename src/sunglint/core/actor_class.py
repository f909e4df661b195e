"""A class whose instances run as actors."""

from __future__ import annotations

import functools
import inspect
import pickle
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar, overload

from sunglint.core import session
from sunglint.core.actor_handle import ActorHandle
from sunglint.core.actor_interface import METHOD_OPTIONS, ActorInterface, inspect_class
from sunglint.core.confinement import thread_bounds, with_bounds
from sunglint.core.options import Kind, Options
from sunglint.core.signature import Signature
from sunglint.core.specs import ActorSpec, Code, TaskSpec

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_ASYNC_CONCURRENCY = 1000
_INHERITED_BY_METHODS = ("max_task_retries", "enable_task_events")


@overload
def method(function: F, /) -> F: ...
@overload
def method(**options: Any) -> Callable[[F], F]: ...
def method(function: Any = None, /, **options: Any) -> Any:
    """Set the default options of an actor's method, such as `num_returns`."""
    checked = Options().updated(Kind.METHOD, options)

    def annotate(function: F) -> F:
        setattr(function, METHOD_OPTIONS, checked)
        return function

    if function is None:
        return annotate
    if not callable(function):
        raise TypeError(f"@method takes options by name, as in num_returns=2, not {function!r}.")
    return annotate(function)


class ActorClass(Generic[T]):
    """What `@remote` makes of a class. Start an actor with `.remote(...)`."""

    def __init__(self, cls: type[T], options: Options) -> None:
        self.__name__ = cls.__name__
        self.__qualname__ = cls.__qualname__
        self.__module__ = cls.__module__
        self.__doc__ = cls.__doc__
        self.__ray_actor_class__ = cls
        self._code = Code(cls)
        constructor = (lambda self: None) if cls.__init__ is object.__init__ else cls.__init__
        self._signature = Signature(cls.__name__, constructor, has_self=True)
        self._methods, self._is_async = inspect_class(cls)
        self._configure(options)

    def _configure(self, options: Options) -> None:
        name = self.__name__
        concurrency = options.get("max_concurrency", _ASYNC_CONCURRENCY if self._is_async else 1)
        concurrent = self._is_async or concurrency > 1
        if concurrent and options["allow_out_of_order_execution"] is False:
            raise ValueError(
                f"{name} is async or has max_concurrency above 1, so its calls cannot be ordered. "
                "Leave allow_out_of_order_execution unset."
            )
        self._options = options
        self._interface = ActorInterface(
            name,
            self._methods,
            tuple(group for group, _ in options["concurrency_groups"]),
            Options({key: options[key] for key in _INHERITED_BY_METHODS}),
        )
        self._constructor = TaskSpec(
            name=f"{name}.__init__",
            function_name=f"{name}.__init__",
            record=options["enable_task_events"],
            **options.placed(default_cpus=1 if options.names_resources() else 0),
        )
        self._spec = ActorSpec(
            class_name=name,
            interface=pickle.dumps(self._interface),
            name=options["name"],
            namespace=options["namespace"],
            get_if_exists=options["get_if_exists"],
            detached=options["lifetime"] == "detached",
            max_restarts=options["max_restarts"],
            is_async=self._is_async,
            max_concurrency=concurrency,
            concurrency_groups=options["concurrency_groups"],
            max_pending_calls=options["max_pending_calls"],
            ordered=not (concurrent or options["allow_out_of_order_execution"]),
        )

    def remote(self, /, *args: Any, **kwargs: Any) -> ActorHandle[T]:
        """Start an actor, and return its handle at once."""
        self._signature.check(args, kwargs)
        if self._spec.get_if_exists and self._spec.name is None:
            raise ValueError("get_if_exists=True needs a name.")
        bounds = thread_bounds.get()
        constructor = with_bounds(self._constructor, bounds) if bounds else self._constructor
        actor = session.engine().create_actor(self._code, constructor, self._spec, args, kwargs)
        return ActorHandle(actor, self._interface)

    def options(self, **options: Any) -> ActorClass[T]:
        """The same class, with these options laid over the decorator's."""
        variant: ActorClass[T] = object.__new__(ActorClass)
        variant.__dict__.update(self.__dict__)
        variant._configure(self._options.updated(Kind.ACTOR, options))
        return variant

    def __getattr__(self, name: str) -> Any:
        # The decorator took over the class's name, so `Class.CONSTANT` arrives here.
        if name.startswith("__") or "__ray_actor_class__" not in self.__dict__:
            raise AttributeError(name)
        member = getattr(self.__ray_actor_class__, name)
        # Not the function itself: pickle would find it here, and send it by name, not by value.
        if inspect.isfunction(member):
            return functools.wraps(member)(functools.partial(member))
        return member

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self.__name__} is an actor class. Call {self.__name__}.remote().")

    def __mro_entries__(self, bases: tuple[type, ...]) -> NoReturn:
        raise TypeError(
            f"{self.__name__} is an actor class and cannot be subclassed. Keep the base class "
            "plain, and apply @remote to each subclass."
        )

    def __repr__(self) -> str:
        return f"ActorClass({self.__name__})"
