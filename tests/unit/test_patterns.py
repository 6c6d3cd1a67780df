"""Patterns mean what they do to RabbitMQ, which tests/reference proves, and take bounded time."""

import subprocess
import sys

import pytest

from leveret.broker.access.patterns import TooManySteps, check_pattern, finds, search
from leveret.protocol.errors import AmqpError

# A pattern, a name that it matches, and one that it does not.
MEANINGS = [
    (r"^(?!amq\.).*", "orders", "amq.gen"),
    (r"^(?!.*\.(dlq|retry)$).*\..*\..*", "a.b.c", "a.b.dlq"),
    (r"^([a-z0-9-]+\.)*dlq$", "shop.eu-1.dlq", "shop..dlq"),
    (r"^(amq\.gen.*|amq\.default|.*orders.*|.*events.*)$", "my.events", "audit"),
    (r"^[a-z]{1,64}\.[a-z]{1,64}\.[0-9a-f-]{36}$", "a.b." + "0" * 36, "a.b.0"),
    (r".*\.dlq$", "x" * 251 + ".dlq", "x." * 127),
    (r"^(\w+)\.\1$", "eu.eu", "eu.us"),
    (r"^(<)?(?>eu|us)\d++(?(1)>)$", "<eu1>", "<eu1"),
    ("^(" + "|".join(f"{n}-queue" for n in range(2000)) + ")$", "1999-queue", "2000-queue"),
    ("^a|b$", "cb", "ba"),
    ("^$", "", "a"),
    # Python's `re` refuses or misreads these.
    (r".*(?<!_error|_skipped)$", "orders", "orders_skipped"),
    (r"^[[:alpha:]]+$", "abc", "a1"),
    (r"^\Qa.[\w-.]\E$", r"a.[\w-.]", "a.a"),
    (r"^(?<site>\w+)\.\k<site>\z", "eu.eu", "eu.eu\n"),
    (r"^orders(?i)\.eu$", "orders.EU", "ORDERS.eu"),
    (r"^\p{Lu}\h$", "A ", "a "),
    (r"^..$", "é", "éé"),
    # PCRE2 refuses or misreads these.
    (r"^[\w-.]+$", "a-b.c", "a,b"),
    (r"^[\d-a-c]+$", "1-b", "A"),
    (r"^[[:digit:]-z]+$", "1-z", "y"),
    (r"^[]\w-.]+$", "]-", ","),
    (r"^[\\w-z]+$", "\\x", "-"),
    (r"^\x{41}\x9[\x{42}-\x43]$", "A\tC", "x{41}x9C"),
    (r"^a{,2}$", "a{,2}", "aa"),
    (r"^a{1, 2}$", "a{1, 2}", "aa"),
    (r"^\my\-\q[\A\z]\C$", "my-qz.", "my-qy."),
    # These could tell that they were put in a group.
    (r"b\Q.", "ab.", "abc"),
    ("(?x) a b # why", "cab", "a b"),
    (r"<(?:b|(?R))>", "a<<b>>", "a<<c>>"),
    (r"tmp\.\w+(*SKIP)(*F)|eu", "tmp.eu.eu", "tmp.eu"),
    (r"(*UTF8)^.$", "é", "ab"),
    (r"\Ga", "ab", "ba"),
]
INVALID = [
    "(",
    "a)(b",
    "*",
    "[a",
    "a\\",
    "[z-a]",
    r"[.-\w]",
    "(?<=a+)b",
    "[[:colour:]]",
    r"\x{100}",
]


@pytest.mark.parametrize(("pattern", "name", "other"), MEANINGS, ids=lambda text: text[:20])
def test_what_a_pattern_means(pattern, name, other):
    assert search(pattern, name)
    assert not search(pattern, other)


@pytest.mark.parametrize("pattern", [*INVALID, "\ud800"], ids=ascii)
def test_an_invalid_pattern_is_refused_and_allows_nothing(pattern):
    with pytest.raises(AmqpError, match="invalid regular expression"):
        check_pattern(pattern)
    assert not finds(pattern, "a")


@pytest.mark.parametrize(
    "pattern",
    [
        "(a+)+$|!",
        "^(?!(a|aa)*$)",
        "(*LIMIT_MATCH=4000000000)(a+)+$|!",
        "(a+)+$(*PRUNE)|!",
        "a{1,30}a{1,30}a{1,30}[bc]|!",  # Each starting place alone is within the limit.
    ],
)
def test_a_match_that_takes_too_many_steps_denies(pattern):
    assert finds(pattern, "aa!")
    with pytest.raises(TooManySteps):
        search(pattern, "a" * 254 + "!")
    assert not finds(pattern, "a" * 254 + "!")


@pytest.mark.parametrize(
    "costly", [r"[\pN\pP\pS\pZ\pC\pM\pL]*+", r"(?:\B\B\B\B\B\B\B\B){1000}"], ids=("class", "group")
)
def test_a_pattern_whose_steps_cost_more_gets_fewer_and_a_filter_fewer_still(costly):
    def after_many_steps(part):
        return f"^(?:a|a){{14}}{part}!|a$"

    name = "a" * 255
    assert search(after_many_steps("a*+"), name, as_filter=True)
    with pytest.raises(TooManySteps):
        search(after_many_steps(costly), name, as_filter=True)
    with pytest.raises(TooManySteps):
        search(after_many_steps(costly + "[" + r"\pN" * 999 + "]?+"), name)


def test_a_long_list_of_names_is_within_the_limits():
    names = [f"orders.eu.{number}x" for number in range(500)]
    assert search("|".join(names), "service." * 8 + names[-1])
    assert search("|".join(names[:60]), "service." * 8 + names[59], as_filter=True)


def test_a_name_too_long_to_be_one_is_not_matched():
    assert finds("a", "a" * 255)
    assert not finds("a", "a" * 256)


def test_the_default_configuration_does_not_load_the_library():
    program = """if True:
        import sys
        from leveret.broker.access.patterns import finds
        from leveret.broker.config.configuration import Configuration, Flags
        patterns = Configuration(Flags(), {}).settings.default_permissions
        print(all(finds(pattern, "q") for pattern in patterns), "pcre2" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", program]) == b"True False\n"
