"""The selector language."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sunglint.core.labels import ANY_NODE, Selector, check_labels

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
keys = st.sampled_from(["zone", "a.b_c-d", "example.com/pool"])
values = st.sampled_from(["a", "b", "in", "A", "a.b", "0"])
spaces = st.sampled_from(["", " ", "  "])
meanings = st.dictionaries(keys, st.tuples(st.booleans(), st.sets(values, min_size=1)))


def spell(data, meaning):
    """One of the many ways to write a meaning."""
    selector = {}
    for key in data.draw(st.permutations(sorted(meaning))):
        negated, members = meaning[key]
        listed = data.draw(st.permutations(sorted(members)))
        if len(listed) == 1 and data.draw(st.booleans()):
            body = listed[0]
        else:
            body = f"in({','.join(data.draw(spaces) + each for each in listed)})"
        selector[key] = "!" * negated + body
    return selector


@seeded
@given(st.data(), meanings, st.dictionaries(keys, values))
def test_a_selector_matches_exactly_the_labels_that_it_describes(data, meaning, labels):
    def holds(key, negated, members):
        present = key in labels and labels[key] in members
        return not present if negated else present

    expected = all(holds(key, *rule) for key, rule in meaning.items())
    assert Selector.parse(spell(data, meaning)).matches(labels) == expected


@seeded
@given(st.data(), meanings)
def test_every_spelling_parses_to_one_value_whose_normal_form_has_no_space(data, meaning):
    first, second = (Selector.parse(spell(data, meaning)) for _ in range(2))
    assert (first, hash(first)) == (second, hash(second))
    assert Selector.parse(first.to_dict()) == first
    assert " " not in "".join(first.to_dict().values())


@seeded
@given(st.text("ain!(), -_.\né", max_size=8))
def test_any_text_is_refused_by_name_or_survives_a_round_trip(text):
    try:
        outcome = Selector.parse({"k": text})
    except ValueError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert repr(text) in outcome
    else:
        assert Selector.parse(outcome.to_dict()) == outcome


def test_the_empty_value_is_not_the_same_as_an_absent_label():
    empty, not_empty = Selector.parse({"k": ""}), Selector.parse({"k": "!"})
    assert [empty.matches(labels) for labels in ({"k": ""}, {})] == [True, False]
    assert [not_empty.matches(labels) for labels in ({"k": ""}, {})] == [False, True]


def test_no_selector_matches_any_node():
    assert Selector.parse(None) == Selector.parse({}) == ANY_NODE
    assert ANY_NODE.matches({})


@pytest.mark.parametrize(
    "text", ["in()", "!!x", "-x", "x_", "in(a", "(a,b)", "a,b", "in(a,)", "a\n", "é", "x" * 64]
)
def test_a_malformed_selector_is_refused(text):
    with pytest.raises(ValueError, match="not a valid selector for 'zone'"):
        Selector.parse({"zone": text})


@pytest.mark.parametrize(
    "key", ["", "/a", "a/", "a/b/c", "-a", "a b", "x" * 64, "a." * 127 + "a/b"]
)
def test_a_malformed_key_is_refused(key):
    for check in (Selector.parse, check_labels):
        with pytest.raises(ValueError, match="not a valid label key"):
            check({key: "v"})


@pytest.mark.parametrize("selector", ["zone=a", ["zone"], {"zone": 1}, {1: "a"}, {"zone": ["a"]}])
def test_a_selector_must_be_a_dict_of_strings(selector):
    with pytest.raises(TypeError, match="dict of strings"):
        Selector.parse(selector)


def test_a_nodes_labels_are_plain_values():
    labels = {"x" * 63: "y" * 63, "ray.io/market-type": ""}
    assert check_labels(labels) == labels
    with pytest.raises(ValueError, match="'!a'"):
        check_labels({"zone": "!a"})
