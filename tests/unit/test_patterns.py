"""Permission and policy patterns match as `re` does, in bounded time."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leveret.broker.access.patterns import check_pattern, finds
from leveret.protocol.errors import AmqpError

# It matches the empty text, and has so many ways to that `re` is never trusted with the pattern.
INTRICATE = "(?:(?:z*)*)*"

ATOMS = ["a", "B", r"\.", ".", "[^a]", r"\w", "^", "$", r"\b", "(?!(a)b*)", "(?<=a)", "(?=b|a)"]
WRAPPINGS = ["({})*", "({})+?", "({})?", "({}){{2}}", "({}){{1,3}}", "(?i:{})", "({}|)"]
patterns = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: st.one_of(
        st.builds(str.format, st.sampled_from(WRAPPINGS), inner),
        st.builds(str.format, st.sampled_from(["{}{}", "({}|{})"]), inner, inner),
    ),
    max_leaves=5,
)


@given(patterns, st.sampled_from(["{}", "^{}$"]), st.lists(st.text("abB.é", max_size=5)))
def test_the_automaton_agrees_with_re(inner, frame, names):
    pattern = frame.format(inner)
    for name in names:
        assert finds(pattern + INTRICATE, name) == bool(re.search(pattern, name, re.ASCII))


def test_an_operator_that_a_later_python_adds_is_not_trusted(monkeypatch):
    monkeypatch.setattr(re._constants.NOT_LITERAL, "name", "SOMETHING_NEW")
    with pytest.raises(AmqpError, match="could take too long"):
        check_pattern("new[^x]")


@pytest.mark.parametrize(
    "pattern",
    ["(a+)+$", "^(a|aa)*$", "(a*)*a$", "a*" * 12 + "a$", "^(a?){60}a{60}$", r"^(\w+\.?)+$"],
)
def test_a_pattern_that_would_backtrack_for_years_gives_its_answer(pattern):
    assert finds(pattern, "a" * 100)
    assert not finds(pattern, "a" * 254 + "!")


@pytest.mark.parametrize(
    ("pattern", "name", "other"),
    [
        (r"^(?!amq\.).*", "orders", "amq.gen"),
        (r"^(?!.*\.(dlq|retry)$).*\..*\..*", "a.b.c", "a.b.dlq"),
        (r"^([a-z0-9-]+\.)*dlq$", "shop.eu-1.dlq", "shop..dlq"),
        (r"^(amq\.gen.*|amq\.default|.*orders.*|.*events.*)$", "my.events", "audit"),
        (r"^[a-z]{1,64}\.[a-z]{1,64}\.[0-9a-f-]{36}$", "a.b." + "0" * 36, "a.b.0"),
        (r"^(\w+)\.\1$", "eu.eu", "eu.us"),
        (r"^(<)?(?>eu|us)\d++(?(1)>)$", "<eu1>", "<eu1"),
        ("^(" + "|".join(f"{n}-queue" for n in range(3000)) + ")$", "2999-queue", "3000-queue"),
    ],
    ids=range(8),
)
def test_everyday_patterns_are_taken(pattern, name, other):
    assert finds(pattern, name)
    assert not finds(pattern, other)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (r"(a+)+\1$", "backreference"),
        (r"(a+)+(?=\1)", "backreference"),
        ("(b)?(?(1)|)(a+)+$", "backreference"),
        ("(?>(a+)+$)", "atomic"),
        ("((a+)+$)++", "possessive"),
        ("(?=(a+)+$)", "lookahead"),
        ("((a{1,50}){1,50}){1,50}", "too many parts"),
        ("((((){200}){200}){200}){200}", "too many parts"),
        ("(){4000000000}", "too many parts"),
    ],
)
def test_what_cannot_be_bounded_is_refused_with_the_cause(pattern, cause):
    with pytest.raises(AmqpError, match=f"could take too long.*{cause}"):
        check_pattern(pattern)
