"""`serve.ingress`: gives a class an ASGI application, and gets that application to its replicas."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import types
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from sunglint.core import pickling
from sunglint.serve._definition import views
from sunglint.serve._replica import asgi_app

T = TypeVar("T")

_BUILDER = "__serve_build_asgi_app__"

_by_class: dict[tuple[str, str], AppSource] = {}
"""By the module and name of the class, for applications that a replica must import."""


def ingress(app: Any = None) -> Callable[..., Any]:
    """Make a class answer HTTP with `app`: an ASGI application, or a function that returns one.

    The class's methods may be routes of a FastAPI `app`. With no `app`, the class makes its own in
    a method `__serve_build_asgi_app__`, which is called after the constructor.
    """
    if inspect.isclass(app) or not (app is None or callable(app)):
        raise TypeError(
            "serve.ingress takes an ASGI application, or a function that returns one, as in "
            f"@serve.ingress(app). It was given {app!r}."
        )

    def decorate(cls: type[T] | None = None) -> type[T]:
        base: Any = _Bare if cls is None else cls
        if not inspect.isclass(base):
            raise ValueError(
                f"@serve.ingress goes on a class, below @serve.deployment, and not on {base!r}."
            )
        if any("__call__" in vars(each) for each in base.__mro__):
            raise ValueError(
                f"{base.__name__} has a __call__ method, which no request would reach, since "
                "@serve.ingress sends them all to the application. Make it a route, or rename it."
            )
        if app is None and not hasattr(base, _BUILDER):
            raise ValueError(
                f"serve.ingress() needs an application, or a method {base.__name__}.{_BUILDER}."
            )
        source = _by_class[base.__module__, base.__qualname__] = AppSource(app, base)
        names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
        # A subclass, so that one class can go with several applications.
        name = "ASGIIngressDeployment" if cls is None else base.__name__
        hooks = {"_serve_app_source": source, "_serve_lifespan": _lifespan}
        return types.new_class(name, (base,), exec_body=lambda body: body.update(names | hooks))

    return decorate


@contextlib.asynccontextmanager
async def _lifespan(instance: Any) -> AsyncIterator[None]:
    """A replica enters this after the constructor, and leaves it before `__del__`."""
    app = asgi_app.RunningApp(await instance._serve_app_source.build(instance))
    vars(instance)[asgi_app.ATTRIBUTE] = app
    async with app:
        yield


class _Bare:
    """Stands in for the class of an application that needs none."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs


class AppSource:
    """Pickled with its class: whole if it can be, and otherwise as the name of that class."""

    def __init__(self, app: Any, cls: type) -> None:
        self._app = app
        self._methods = views.claim(app, cls)
        self._home = cls.__module__, cls.__qualname__
        self._problem: str | None = None
        self._globals: dict[str, Any] = {}
        self._trying = False
        views.teach_pickle()
        views.resolve_annotations(app)  # The class's methods are pickled before this object is.

    async def build(self, instance: object) -> Any:
        if self._problem is not None:
            return await self._imported().build(instance)
        if self._app is None or _is_factory(self._app):
            getattr(self._app, "__globals__", {}).update(self._globals)
            app = (self._app or getattr(instance, _BUILDER))()
            app = await app if inspect.isawaitable(app) else app
            if not callable(app):
                raise TypeError(f"The factory of an ASGI application returned {app!r}.")
            return app
        views.bind(self._app, self._methods, instance)
        return self._app

    def __getstate__(self) -> dict[str, Any]:
        if self._trying:  # A route's method may lead back to its class, and so to here.
            return {}
        views.resolve_annotations(self._app)
        state = {**vars(self), "_globals": views.annotation_globals(self._app)}
        self._trying = True
        try:
            pickling.dumps(self._app)
        except Exception as error:
            state.update(_app=None, _methods=[], _globals={}, _problem=str(error))
            module, name = self._home
            if module in ("__main__", __name__) or "<locals>" in name:
                raise TypeError(self._advice(str(error))) from error
        finally:
            self._trying = False
        return state

    def _imported(self) -> AppSource:
        module, _ = self._home
        try:
            importlib.import_module(module)
            return _by_class[self._home]
        except (ImportError, KeyError) as error:
            raise TypeError(self._advice(str(self._problem))) from error

    def _advice(self, problem: str) -> str:
        return (
            f"The ASGI application of {self._home[1]} cannot be pickled ({problem}). Give "
            "serve.ingress a function that builds it, or define the class at the top level of a "
            "module that replicas can import."
        )


def _is_factory(app: Any) -> bool:
    """An application can be a function too, but one that takes `scope`, `receive` and `send`."""
    try:
        inspect.signature(app).bind()
    except (TypeError, ValueError):
        return False
    return inspect.isroutine(getattr(app, "func", app))
