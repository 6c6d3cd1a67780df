"""The tutorial patterns through the Java, Node and Go clients.

Each program takes a URL, a pattern and a unique name, and prints what it received.
All of them must print the same.
"""

import pytest

from tests.clients.programs import BUILD_SECONDS, build, build_java, run

pytestmark = pytest.mark.timeout(BUILD_SECONDS)

EXPECTED = {
    "hello-world": ["Hello World!"],
    # One worker holds the first task until it disconnects; with a prefetch of 1 it gets no other.
    "work-queue": [
        "stuck: task-1 redelivered=false",
        "steady: task-2 redelivered=false",
        "steady: task-3 redelivered=false",
        "steady: task-4 redelivered=false",
        "steady: task-1 redelivered=true",
        "left: 0",
    ],
    "publish-subscribe": ["screen: first second", "disk: first second"],
    "routing": ["error: error", "info warning error: info error warning"],
    "topics": [
        "*.orange.*: quick.orange.rabbit lazy.orange.elephant",
        "*.*.rabbit lazy.#: quick.orange.rabbit lazy.orange.elephant lazy.pink.rabbit lazy",
    ],
    "confirms": [
        "one by one: 10",
        "batched: 110",
        "asynchronous: 1110",
        "returned: 312 NO_ROUTE lost",
        "full queue: acked=false",
    ],
    "dead-letters": [
        "rejected: key=dead reason=rejected count=1 routing-keys=work",
        "expired: key=dead reason=expired count=1 routing-keys=work",
        "maxlen: key=dead reason=maxlen count=1 routing-keys=work",
    ],
    "rpc": ["call-10: 100", "call-20: 400", "call-30: 900"],
    "large-message": ["body intact: true", "headers intact: true"],
    "deleted-queue": ["cancelled: watcher", "passive declare: 404"],
}


@pytest.fixture(scope="module", params=["java-5.8.0", "java-5.38.0", "node", "go"])
def program(request, tmp_path_factory):
    language, _, version = request.param.partition("-")
    folder = tmp_path_factory.mktemp(request.param)
    if language == "java":
        return build_java("java", folder, "Tutorials", f"-Damqp-client.version={version}")
    if language == "node":
        build("node", folder, "npm", "install", "--prefer-offline", "--no-audit", "--no-fund")
        return ["node", folder / "tutorials.mjs"]
    build("go", folder, "go", "build", "-buildvcs=false", "-o", "tutorials")
    return [folder / "tutorials"]


@pytest.mark.parametrize("pattern", EXPECTED)
def test_tutorial(program, pattern, broker_url, unique):
    assert run(*program, broker_url, pattern, unique(pattern)).splitlines() == EXPECTED[pattern]
