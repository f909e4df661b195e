"""What `@remote` returns, as a type checker sees it. Nothing imports this at run time."""
# A class is callable too, and an iterator is a value too. The first overload that fits is meant.
# mypy: disable-error-code=overload-overlap

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeAlias, TypeVar, overload

from sunglint.core.actor_class import ActorClass
from sunglint.core.actor_handle import ActorHandle
from sunglint.core.refs import ObjectRef, ObjectRefGenerator
from sunglint.core.remote_function import RemoteFunction

P = ParamSpec("P")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

OrRef: TypeAlias = A | ObjectRef[A]


# fmt: off
class Call(Protocol[R_co]):
    """`Call[F]` is called as `F` is, but a ref may stand for a value.

    Python's types cannot say "each parameter, or a ref to it", so the first four are spelt out.
    """

    @property
    def _like(self) -> R_co: ...
    @overload
    def __call__(self: Call[Callable[P, R]], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def __call__(
        self: Call[Callable[Concatenate[A, P], R]],
        a: OrRef[A], /, *args: P.args, **kwargs: P.kwargs,
    ) -> R: ...
    @overload
    def __call__(
        self: Call[Callable[Concatenate[A, B, P], R]],
        a: OrRef[A], b: OrRef[B], /, *args: P.args, **kwargs: P.kwargs,
    ) -> R: ...
    @overload
    def __call__(
        self: Call[Callable[Concatenate[A, B, C, P], R]],
        a: OrRef[A], b: OrRef[B], c: OrRef[C], /, *args: P.args, **kwargs: P.kwargs,
    ) -> R: ...
    @overload
    def __call__(
        self: Call[Callable[Concatenate[A, B, C, D, P], R]],
        a: OrRef[A], b: OrRef[B], c: OrRef[C], d: OrRef[D], /, *args: P.args, **kwargs: P.kwargs,
    ) -> R: ...
    @overload  # What takes this many of one type takes `*args`.
    def __call__(self: Call[Callable[[A, A, A, A, A, A, A, A], R]], /, *args: OrRef[A]) -> R: ...
# fmt: on


class Function(RemoteFunction[Any], Generic[P, R]):
    """`P` is the function's parameters, and `R` what `.remote` returns."""

    remote: Call[Callable[P, R]]  # type: ignore[assignment]

    @overload
    def options(self, *, num_returns: int | str, **options: Any) -> Function[P, Any]: ...
    @overload
    def options(self, **options: Any) -> Function[P, R]: ...
    def options(self, **options: Any) -> Any: ...


class Class(ActorClass[R], Generic[P, R]):
    """`P` is the constructor's parameters, and `R` the class."""

    remote: Call[Callable[P, ActorHandle[R]]]

    def options(self, **options: Any) -> Class[P, R]:
        raise NotImplementedError


class Constructor(Protocol[P, R_co]):
    """A class. `type[R]` would lose its parameters."""

    @property
    def __mro__(self) -> tuple[type, ...]: ...
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


class Decorator(Protocol):
    @overload
    def __call__(self, target: Constructor[P, R], /) -> Class[P, R]: ...
    @overload
    def __call__(
        self, target: Callable[P, Iterator[R]], /
    ) -> Function[P, ObjectRefGenerator[R]]: ...
    @overload
    def __call__(self, target: Callable[P, R], /) -> Function[P, ObjectRef[R]]: ...


class DecoratorWithReturns(Protocol):
    """`num_returns` decides whether `.remote` gives a ref, several or none."""

    def __call__(self, target: Callable[P, Any], /) -> Function[P, Any]: ...
