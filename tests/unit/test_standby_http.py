"""The requests that a standby answers itself. They take no database."""

import asyncio
from unittest import mock

import pytest

from leveret.broker.runtime.standby_http import carry_out


def set_level(body):
    process = mock.Mock()
    request = b"PUT /api/settings/log.default.level HTTP/1.1\r\n\r\n" + body
    return asyncio.run(carry_out(request, process, process.stop)), process.mock_calls


def test_it_sets_its_own_log_level():
    answer, calls = set_level(b'{"value": "DEBUG"}')
    assert answer.startswith(b"HTTP/1.1 200") and calls == [mock.call.set_log_level("debug")]


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (b'{"value": null}', b"lacks 'value'"),
        (b"[]", b"lacks 'value'"),
        (b'{"value": "loud"}', b"log.default.level must be one of"),
    ],
)
def test_a_bad_level_changes_nothing(body, complaint):
    answer, calls = set_level(body)
    assert answer.startswith(b"HTTP/1.1 400") and complaint in answer and not calls
