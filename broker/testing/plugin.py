"""The pytest plugin. Every pytest run loads it, so the broker is imported only when asked for.

For the same reason it uses nothing that pytest 6 lacks, such as a stash or the names of types.
"""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from leveret.broker.testing.embedded import Broker

_BROKER = "_leveret_broker"  # An attribute of the test's item.


@pytest.fixture
def amqp_broker_options() -> dict[str, Any]:
    """The arguments of `amqp_broker`'s `leveret.Broker`. Override this fixture to set them."""
    return {}


@pytest.fixture
def amqp_broker(
    request: "pytest.FixtureRequest", amqp_broker_options: dict[str, Any]
) -> Iterator["Broker"]:
    """A running `leveret.Broker` of this test's own. Clients connect to its `url`."""
    from leveret.broker.testing.embedded import Broker

    with Broker(**amqp_broker_options) as broker:
        setattr(request.node, _BROKER, broker)
        yield broker
        delattr(request.node, _BROKER)


# The older style of wrapper, which pytest 6 and 7 know too.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: "pytest.Item") -> Generator[None, Any, None]:
    report = (yield).get_result()
    broker: Broker | None = getattr(item, _BROKER, None)
    if report.failed and broker is not None:
        try:
            state = broker.report()
        except (RuntimeError, TimeoutError) as error:  # The test may have stopped it.
            state = str(error)
        report.sections.append(("amqp_broker", state))
