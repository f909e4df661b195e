"""Handles to running actors."""

from __future__ import annotations

import pickle
from typing import Any, Generic, NoReturn, TypeVar

from sunglint.core import session
from sunglint.core.actor_interface import ActorInterface
from sunglint.core.engine import ActorRef, Engine, Submit
from sunglint.core.ids import ActorID
from sunglint.core.options import Kind, Options
from sunglint.core.spelling import suggestion

T = TypeVar("T")


class ActorMethod:
    """One method of one actor. Call it with `.remote(...)`."""

    def __init__(
        self, actor: ActorRef, interface: ActorInterface, name: str, options: Options
    ) -> None:
        group = options["concurrency_group"]
        if group is not None and group not in interface.concurrency_groups:
            raise ValueError(
                f"{interface.class_name} has no concurrency group {group!r}. "
                f"Its concurrency_groups are {list(interface.concurrency_groups)}."
            )
        info = interface.methods[name]
        full_name = f"{interface.class_name}.{name}"
        self._actor = actor
        self._interface = interface
        self._name = name
        self._options = options
        self._signature = info.signature
        self._spec = options.call_spec(
            full_name,
            full_name,
            info.is_generator,
            max_retries=options["max_task_retries"],
            method=name,
            concurrency_group=group,
        )
        self._prepared: tuple[Engine, Submit] | None = None

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Queue a call on the actor, and return a ref to its result at once."""
        if kwargs or len(args) not in self._signature.counts:
            self._signature.check(args, kwargs)
        prepared = self._prepared
        if prepared is None or prepared[0] is not session.current:
            engine = session.engine()
            prepared = self._prepared = engine, engine.prepare_method(self._actor, self._spec)
        return prepared[1](args, kwargs)

    def options(self, **options: Any) -> ActorMethod:
        """The same method, with these options laid over its defaults."""
        merged = self._options.updated(Kind.METHOD, options)
        return ActorMethod(self._actor, self._interface, self._name, merged)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self._name} is an actor's method. Call {self._name}.remote().")

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorMethod, (self._actor, self._interface, self._name, self._options)


class ActorHandle(Generic[T]):
    """Calls an actor's methods. The actor ends when no handle and no unfinished call remains."""

    def __init__(self, actor: ActorRef, interface: ActorInterface | bytes) -> None:
        # These share a namespace with the user's methods, hence the prefix.
        self._sunglint_actor = actor
        self._sunglint_interface: ActorInterface = (
            pickle.loads(interface) if isinstance(interface, bytes) else interface
        )

    @property
    def _actor_id(self) -> ActorID:
        return ActorID(self._sunglint_actor.hex())

    def __getattr__(self, name: str) -> ActorMethod:
        interface = self._sunglint_interface
        info = interface.methods.get(name)
        if info is None:
            public = [each for each in interface.methods if not each.startswith("__")]
            hint = f" {suggestion(name, public)}" if public and name[0] != "_" else ""
            raise AttributeError(f"The actor {interface.class_name} has no method {name!r}.{hint}")
        options = Options(interface.defaults | info.options)
        method = self.__dict__[name] = ActorMethod(self._sunglint_actor, interface, name, options)
        return method

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._sunglint_interface.methods})

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorHandle, (self._sunglint_actor, self._sunglint_interface)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorHandle) and self._actor_id == other._actor_id

    def __hash__(self) -> int:
        return hash(self._actor_id)

    def __repr__(self) -> str:
        return f"Actor({self._sunglint_interface.class_name}, {self._sunglint_actor.hex()})"


def get_actor(name: str, namespace: str | None = None) -> ActorHandle[Any]:
    """Return the live actor of that name, or raise ValueError."""
    if not isinstance(name, str) or not name:
        raise ValueError(f"An actor's name is a string that is not empty, not {name!r}.")
    if not isinstance(namespace, str | None):
        raise TypeError(f"namespace must be a string, not {namespace!r}.")
    engine = session.engine()
    if found := engine.find_actor(name, namespace):
        return ActorHandle(*found)
    elsewhere = [space for space, other in engine.named_actors() if other == name]
    hint = (
        f"There is one in the namespace {elsewhere[0]!r}."
        if elsewhere
        else 'A named actor ends with its last handle unless it has lifetime="detached".'
    )
    where = "this namespace" if namespace is None else f"the namespace {namespace!r}"
    raise ValueError(f"No live actor in {where} is named {name!r}. {hint}")


def list_named_actors(all_namespaces: bool = False) -> list[Any]:
    """The names in this namespace, or a `{"name", "namespace"}` dict for each in any."""
    engine = session.engine()
    if all_namespaces:
        return [{"name": name, "namespace": space} for space, name in engine.named_actors()]
    own = engine.identity().namespace
    return [name for space, name in engine.named_actors() if space == own]


def kill(actor: ActorHandle[Any], *, no_restart: bool = True) -> None:
    """End an actor at once, with its process group. Its exit handlers do not run."""
    if not isinstance(actor, ActorHandle):
        raise ValueError(f"kill() takes an actor handle, not {actor!r}. For a task, use cancel().")
    session.engine().kill_actor(actor._sunglint_actor, bool(no_restart))


def exit_actor() -> NoReturn:
    """End the calling actor in good order. It is not restarted."""
    engine = session.current
    if engine is None or engine.identity().actor_id is None:
        raise TypeError("exit_actor() works only inside an actor.")
    engine.exit_actor()
