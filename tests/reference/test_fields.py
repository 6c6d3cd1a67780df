"""The fields that Leveret is compared with are still those of RabbitMQ 4."""

import pytest

from tests.management.fields import gather, recorded


@pytest.mark.timeout(180)
def test_no_field_is_missing_from_the_record(blank_rabbitmq):
    """The listings span all vhosts, so a stream that another test left would add its fields."""
    if blank_rabbitmq.major != 4:
        pytest.skip("the record is of RabbitMQ 4")

    def names(by_endpoint):
        return {
            (label, f.partition(":")[0]) for label, fields in by_endpoint.items() for f in fields
        }

    assert names(gather(blank_rabbitmq)) - names(recorded()) == set()
