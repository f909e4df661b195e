"""A function that runs as a task."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

from sunglint.core import session
from sunglint.core.confinement import thread_bounds, with_bounds
from sunglint.core.engine import Engine, Submit
from sunglint.core.options import Kind, Options
from sunglint.core.refs import ObjectRef
from sunglint.core.signature import Signature
from sunglint.core.specs import Code

R = TypeVar("R")


class RemoteFunction(Generic[R]):
    """What `@remote` makes of a function. Call it with `.remote(...)`."""

    def __init__(self, function: Callable[..., R], options: Options) -> None:
        named: Any = function.func if isinstance(function, functools.partial) else function
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise ValueError(
                f"{named.__name__} is async, and a task cannot be. Call asyncio.run() inside a "
                "plain function, or make it a method of an actor."
            )
        self.__name__: str = getattr(named, "__name__", type(named).__name__)
        self.__qualname__: str = getattr(named, "__qualname__", self.__name__)
        self.__module__ = getattr(named, "__module__", None) or "__main__"
        self.__doc__ = named.__doc__
        self._function = function
        self._code = Code(function)
        self._signature = Signature(self.__name__, function)
        if options["num_gpus"] and "max_calls" not in options:
            # Frameworks keep their GPU memory until the process ends.
            options = options.updated(Kind.TASK, {"max_calls": 1})
        self._configure(options)

    def _configure(self, options: Options) -> None:
        self._options = options
        self._spec = options.call_spec(
            f"{self.__module__}.{self.__name__}",
            self.__name__,
            inspect.isgeneratorfunction(self._function),
            max_retries=options["max_retries"],
            max_calls=options.get("max_calls", 0),
            **options.placed(default_cpus=1),
        )
        self._prepared: tuple[Engine, Submit] | None = None

    def remote(self, /, *args: Any, **kwargs: Any) -> ObjectRef[R]:
        """Start a task, and return a ref to its result at once."""
        if kwargs or len(args) not in self._signature.counts:
            self._signature.check(args, kwargs)
        if bounds := thread_bounds.get():
            submit = session.engine().prepare_task(self._code, with_bounds(self._spec, bounds))
            return submit(args, kwargs)  # type: ignore[no-any-return]
        prepared = self._prepared
        if prepared is None or prepared[0] is not session.current:
            engine = session.engine()
            prepared = self._prepared = engine, engine.prepare_task(self._code, self._spec)
        return prepared[1](args, kwargs)  # type: ignore[no-any-return]

    def options(self, **options: Any) -> RemoteFunction[R]:
        """The same function, with these options laid over the decorator's."""
        variant: RemoteFunction[R] = object.__new__(RemoteFunction)
        variant.__dict__.update(self.__dict__)
        variant._configure(self._options.updated(Kind.TASK, options))
        return variant

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self.__name__} is a remote function. Call {self.__name__}.remote().")

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_prepared": None}

    def __repr__(self) -> str:
        return f"RemoteFunction({self._spec.function_name})"
