"""The JUnit example in docs/testing.md: parallel tests on one broker, each in a fresh vhost."""

from xml.etree import ElementTree

import pytest

from tests.clients.programs import BUILD_SECONDS, HERE, QUICK_JVM, maven
from tests.support.api import Api
from tests.support.daemon import Daemon

pytestmark = pytest.mark.timeout(BUILD_SECONDS)


def test_the_example_passes_and_gives_its_vhosts_back(tmp_path):
    definitions = ["--definitions", str(HERE / "junit/definitions.json")]
    with Daemon(tmp_path / "broker", "--in-memory", "--testing", *definitions) as broker:
        flags = f"-Dleveret.http={broker.http_url}", f"-DargLine={' '.join(QUICK_JVM)}"
        maven("junit", tmp_path / "project", *flags, "test")
        assert [each["name"] for each in Api(broker).call("GET", "vhosts")] == ["/"]
    [report] = (tmp_path / "project/target/surefire-reports").glob("TEST-*.xml")
    assert len(ElementTree.parse(report).findall("testcase")) == 4
