"""What `@serve.deployment` makes of a class or function, and what `.bind()` makes of that."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, overload

from sunglint.serve._definition.options import OPTIONS, updated


class Deployment:
    """A class or function with its options, each of which can be read as an attribute."""

    def __init__(
        self,
        func_or_class: Callable[..., Any],
        options: Mapping[str, Any],
        init_args: tuple[Any, ...] = (),
        init_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if not callable(func_or_class) or not hasattr(func_or_class, "__name__"):
            raise TypeError(
                f"@serve.deployment takes a class or a function, not {func_or_class!r}."
            )
        self.func_or_class = func_or_class
        self.name: str = options.get("name") or func_or_class.__name__
        self.init_args = init_args
        self.init_kwargs = dict(init_kwargs or {})
        self._options = options
        if "user_config" in options and not hasattr(func_or_class, "reconfigure"):
            raise ValueError(
                f"{self.name} has a user_config, so it must be a class with a reconfigure method."
            )

    def options(
        self, func_or_class: Callable[..., Any] | None = None, **options: Any
    ) -> Deployment:
        """The same deployment, with these options laid over its own."""
        return Deployment(
            func_or_class or self.func_or_class,
            updated(self._options, options),
            self.init_args,
            self.init_kwargs,
        )

    def bind(self, *args: Any, **kwargs: Any) -> Application:
        """Give the constructor its arguments. Applications among them arrive as handles."""
        if (args or kwargs) and not inspect.isclass(self.func_or_class):
            raise ValueError(f"{self.name} is a function, so bind() takes no arguments.")
        return Application(Deployment(self.func_or_class, self._options, args, kwargs))

    def __getattr__(self, name: str) -> Any:
        if name not in OPTIONS or "_options" not in vars(self):
            raise AttributeError(f"A Deployment has no attribute {name!r}.")
        return copy.copy(self._options.get(name, OPTIONS[name].default))

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"{self.name} is a deployment and cannot be called. Use serve.run({self.name}.bind())."
        )

    def __mro_entries__(self, bases: tuple[type, ...]) -> NoReturn:
        raise TypeError(
            f"{self.name} is a deployment and cannot be subclassed. Keep the base class plain, "
            "and apply @serve.deployment to each subclass."
        )

    def __repr__(self) -> str:
        return f"Deployment(name={self.name!r})"


class Application:
    """A deployment with its arguments. Run it, or bind it into another."""

    def __init__(self, bound_deployment: Deployment) -> None:
        self._bound_deployment = bound_deployment

    def __repr__(self) -> str:
        return f"Application({self._bound_deployment.name!r})"


@overload
def deployment(_func_or_class: Callable[..., Any], **options: Any) -> Deployment: ...
@overload
def deployment(
    _func_or_class: None = None, **options: Any
) -> Callable[[Callable[..., Any]], Deployment]: ...
def deployment(_func_or_class: Any = None, **options: Any) -> Any:
    """Make a class or function a deployment. docs/serve.md lists the options."""
    checked = updated({}, options)

    def decorate(func_or_class: Callable[..., Any]) -> Deployment:
        return Deployment(func_or_class, checked)

    return decorate if _func_or_class is None else decorate(_func_or_class)
