"""The expected values are those of `erlang:phash2`."""

import pytest

from leveret.broker.routing.erlang_hash import hash_of_keys


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ([b""], 38220213),
        ([b"a"], 53691870),
        ([b"elevenbytes"], 90318421),
        ([b"twelve bytes"], 820021),
        ([b"orders.eu.created.2026.priority"], 90842790),
        ([b"a", b"", b"\xff\xfe"], 53879216),
    ],
)
def test_the_hash_is_erlangs(keys, expected):
    assert hash_of_keys(keys) == expected
