"""A remote call is refused exactly when the local one would be."""

import functools
import itertools
import pickle
import threading

import pytest

import sunglint as ray
from sunglint.core.actor_interface import inspect_class
from sunglint.core.signature import Signature


def succeeds(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except TypeError:
        return False
    return True


@pytest.mark.parametrize(
    "function",
    [
        lambda: None,
        lambda a, b=1: None,
        lambda a, /, b: None,
        lambda a, /, **others: None,
        lambda a, *, b: None,
        lambda *args, b=1: None,
        lambda a=1, *args, c, **others: None,
        functools.partial(lambda a, b, c=1: None, 1),
        functools.partial(lambda a, b, c=1: None, b=1),
    ],
)
def test_the_check_agrees_with_python(function):
    signature = pickle.loads(pickle.dumps(Signature("f", function)))
    names = [each for size in range(3) for each in itertools.combinations("abc", size)]
    # Twice, because shapes that passed are remembered.
    for count, keywords in 2 * list(itertools.product(range(4), names)):
        args, kwargs = (0,) * count, dict.fromkeys(keywords)
        expected = succeeds(function, *args, **kwargs)
        assert succeeds(signature.check, args, kwargs) == expected, (count, keywords)
        if not keywords:
            assert (count in signature.counts) == expected


def test_a_bad_call_names_the_function_and_the_argument_before_any_session_starts():
    @ray.remote
    def train(epochs):
        pass

    @ray.remote
    class Model:
        pass

    with pytest.raises(TypeError, match=r"train\.remote\(\).*'epochs'"):
        train.remote()
    with pytest.raises(TypeError, match=r"Model\.remote\(\).*'size'"):
        Model.remote(size=1)
    assert not ray.is_initialized()


def test_a_default_that_cannot_be_pickled_stays_behind():
    lock = threading.Lock()
    signature = pickle.loads(pickle.dumps(Signature("f", lambda guard=lock: None)))
    assert signature.counts == range(2)


def test_a_decorator_may_supply_an_argument():
    def needs_connection(connection, query):
        pass

    wrapper = functools.wraps(needs_connection)(lambda query: None)
    assert Signature("f", wrapper).counts == range(1, 2)


def test_a_class_offers_its_methods_of_every_kind_and_nothing_else():
    class Base:
        def inherited(self, a):
            pass

    class Service(Base):
        constant = 1
        nested = Base

        @property
        def computed(self):
            raise AssertionError("properties are not evaluated")

        @staticmethod
        def static(a):
            pass

        @classmethod
        def of_class(cls, a):
            pass

        @functools.cache  # noqa: B019
        def cached(self, a):
            pass

        def stream(self, a):
            yield

    methods, is_async = inspect_class(Service)
    public = {name: info for name, info in methods.items() if not name.startswith("__")}
    assert sorted(public) == ["cached", "inherited", "of_class", "static", "stream"]
    assert all(1 in info.signature.counts for info in public.values())
    assert [name for name, info in public.items() if info.is_generator] == ["stream"]
    assert not is_async


def test_one_async_generator_makes_a_class_async():
    class Service:
        async def stream(self):
            yield

    assert inspect_class(Service)[1]
