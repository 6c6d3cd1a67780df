"""Patterns against Erlang's `re`, called as RabbitMQ calls it."""

import random

from leveret.broker.access.patterns import search
from leveret.protocol.errors import AmqpError
from tests.reference.erlang import erlang_map
from tests.unit.test_patterns import INVALID, MEANINGS

MATCHED_NAMES = """
    fun([Pattern, Names]) ->
        case re:compile(Pattern) of
            {ok, _} -> [Name || Name <- Names, re:run(Name, Pattern, [{capture, none}]) == match];
            {error, _} -> null
        end
    end
"""
PIECES = r"""a b A 1 - . , ^ $ | ( ) (?: (?! (?<!a|bb) (?i) [ [^ ] [\w- [a-c] [:alpha:] * + ? {2}
    {,2} { } \w \d \W \. \- \\ \b \B \A \z \Z \Q \E \x41 \x{61} \y \m
    (?#[) \p{Lu}""".split()  # noqa: SIM905
NAMES = ["", "a", "A", "b", "1", "-", ".", ",", "aa", "ab", "a-b", "a.1", "a{,2}", "]", "y", "\\"]


def test_the_expected_meanings_are_rabbitmqs(tmp_path):
    cases = [[pattern, names] for pattern, *names in MEANINGS] + [[each, []] for each in INVALID]
    expected = [[name] for _, name, _ in MEANINGS] + [None] * len(INVALID)
    assert erlang_map(MATCHED_NAMES, cases, tmp_path) == expected


def test_random_patterns_that_rabbitmq_takes_match_the_same_names(tmp_path):
    chance = random.Random(1)
    patterns = ["".join(chance.choices(PIECES, k=chance.randint(1, 7))) for _ in range(30_000)]
    answers = erlang_map(MATCHED_NAMES, [[pattern, NAMES] for pattern in patterns], tmp_path)
    taken = {
        each: names for each, names in zip(patterns, answers, strict=True) if names is not None
    }
    assert len(taken) > 5000
    assert {each: names for each, names in taken.items() if matched(each) != names} == {}


def matched(pattern):
    try:
        return [name for name in NAMES if search(pattern, name)]
    except AmqpError:
        return None
