"""A user's program. `mypy --strict` must pass it, and so must find each fault that it ignores."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from typing_extensions import assert_type

import sunglint as ray
from sunglint import ObjectRef
from sunglint.actor import ActorClass, ActorHandle, ActorProxy


@ray.remote
def length(text: str) -> int:
    return len(text)


@ray.remote(num_cpus=0.5)
def repeat(text: str, times: int = 1, *, gap: str = "") -> str:
    return gap.join([text] * times)


@ray.remote
def total(*numbers: int) -> int:
    return sum(numbers)


@ray.remote
def count(stop: int) -> Iterator[int]:
    yield from range(stop)


@ray.remote(num_returns=2)
def divide(a: int, b: int) -> tuple[int, int]:
    return divmod(a, b)


class Counter:
    def __init__(self, start: int) -> None:
        self.value = start

    @ray.method
    def add(self, amount: int) -> int:
        self.value += amount
        return self.value


RemoteCounter = ray.remote(Counter)


def add_two(counter: ActorProxy[Counter]) -> ObjectRef[int]:
    ref: ObjectRef[int] = counter.add.remote(2)
    return ref


async def awaited() -> int:
    return await length.remote("a")


def main() -> None:
    three = assert_type(length.remote("abc"), ObjectRef[int])
    assert assert_type(ray.get(three), int) == 3
    assert assert_type(ray.get(length.options(name="n").remote(text="a")), int) == 1

    refs = [length.remote(text) for text in ("a", "ab")]
    assert assert_type(ray.get(refs), list[int]) == [1, 2]
    ready, _ = ray.wait(refs)
    assert_type(ready, list[ObjectRef[int]])

    assert assert_type(ray.get(repeat.remote(ray.put("a"), three, gap="-")), str) == "a-a-a"
    assert ray.get(repeat.remote("a", three)) == "aaa"
    assert assert_type(ray.get(total.remote(1, *refs)), int) == 4
    assert assert_type([ray.get(ref) for ref in count.remote(three)], list[int]) == [0, 1, 2]
    quotient, remainder = divide.remote(7, three)
    assert ray.get([quotient, remainder]) == [2, 1]
    assert_type(divide.options(num_returns=1).remote(7, 2), Any)

    counter = assert_type(RemoteCounter.options(num_cpus=0).remote(three), ActorHandle[Counter])
    assert ray.get(add_two(counter)) == 5
    ray.kill(counter)

    if TYPE_CHECKING:
        _class: ActorClass[Counter] = ray.remote(num_cpus=1)(Counter)
        _value: int = three  # type: ignore[assignment]
        length.remote(1)  # type: ignore[call-overload]
        length.remote(three)  # type: ignore[arg-type]
        length.remote()  # type: ignore[call-overload]
        length.options(name="n").remote("a", "b")  # type: ignore[call-overload]
        repeat.remote("a", gaps="-")  # type: ignore[call-overload]
        total.remote(1, "2")  # type: ignore[call-overload]
        divide.remote("7", 2)  # type: ignore[call-overload]
        RemoteCounter.remote("0")  # type: ignore[call-overload]
        ray.get(3)  # type: ignore[call-overload]
        ray.kill(three)  # type: ignore[arg-type]
