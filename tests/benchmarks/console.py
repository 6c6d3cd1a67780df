"""How long a person waits for the console's pages in Chromium, beside RabbitMQ's management UI.

    python -m tests.benchmarks.console [--alone] [--latency MILLISECONDS] [QUEUES]

The user is logged in already. The browser's own clock runs from the navigation until the page's
figures are drawn. Each time is the median of three.
"""

import argparse
import statistics
import sys
from functools import partial
from typing import NamedTuple

from playwright.sync_api import sync_playwright

from tests.benchmarks import brokers
from tests.browser.driving import launch
from tests.support.api import Api
from tests.support.waiting import wait_until

FEW, ROUNDS = 10, 3
# A frame's callbacks run just before it is drawn, and a timer that they set runs just after.
WATCH = """
window.drawn = (selector, text) => new Promise((resolve, reject) => {
  setTimeout(() => reject(new Error(`no ${selector} has shown ${text}`)), 60_000);
  const look = () => {
    const isThere = [...document.querySelectorAll(selector)].some(
      (node) => node.textContent.includes(text));
    if (isThere) setTimeout(() => resolve(performance.now()));
    else requestAnimationFrame(look);
  };
  requestAnimationFrame(look);
});
window.opened = drawn(%r, %r);
"""
GO = """async ([address, selector, text]) => {
  const began = performance.now();
  location.hash = address;
  return (await drawn(selector, text)) - began;
}"""
PAGES = {"The list of queues": "#/queues", "One queue": "#/queues/%2F/queue-0"}


class Signs(NamedTuple):
    """For each page, a selector and a text that show it to be filled."""

    overview: tuple
    queues: tuple
    queue: tuple


LEVERET = Signs((".gauges", "Memory"), (".toolbar ~ * tbody a", "queue-0"), (".tiles", "Ready"))
RABBITMQ = Signs(
    ("#global-counts", "Queues"),
    ("#queues-table-section a", "queue-0"),
    ("#details-queue-table", "durable"),
)


def add_queues(api, count):
    queue = {"vhost": "/", "durable": True, "auto_delete": False, "arguments": {}}
    api.call(
        "POST", "definitions", {"queues": [queue | {"name": f"queue-{n}"} for n in range(count)]}
    )
    # RabbitMQ has the figures of a new queue only after some seconds.
    wait_until(lambda: "messages" in api.get(f"queues/%2F/queue-{count - 1}"), 60)


def visit(context, url, signs, latency, is_first):
    """Milliseconds, by page."""
    with context.new_page() as page:
        tools = context.new_cdp_session(page)
        if is_first:
            tools.send("Network.clearBrowserCache")
        if latency:
            speeds = {"downloadThroughput": -1, "uploadThroughput": -1, "offline": False}
            tools.send("Network.enable")
            tools.send("Network.emulateNetworkConditions", {"latency": latency, **speeds})
        page.add_init_script(WATCH % signs.overview)
        page.goto(url, wait_until="commit")
        opened = page.evaluate("opened")
        if is_first:
            return {"Opening the overview, with an empty cache": opened}
        times = {"Opening it again": opened}
        for (name, address), sign in zip(PAGES.items(), signs[1:], strict=True):
            times[name] = page.evaluate(GO, [address, *sign])
        return times


def measure(browser, start, signs, options):
    """Milliseconds, by page and number of queues."""
    times = {}
    with start(console=True) as broker, browser.new_context() as context:
        brokers.await_port(broker.management_port)
        url = f"http://127.0.0.1:{broker.management_port}"
        with context.new_page() as page:
            page.goto(url)
            page.fill("[name=username]", "guest")
            page.fill("[name=password]", "guest")
            page.keyboard.press("Enter")
            page.wait_for_selector(signs.overview[0])
        for queues in (FEW, options.queues):
            add_queues(Api.at(url), queues)
            go = partial(visit, context, url, signs, options.latency)
            rounds = [go(is_first=True) | go(is_first=False) for _ in range(ROUNDS)]
            for name in rounds[0]:
                times[name, queues] = statistics.median(each[name] for each in rounds)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alone", action="store_true", help="leave RabbitMQ out")
    parser.add_argument("--latency", type=int, default=0, help="to add to each request")
    parser.add_argument("queues", nargs="?", type=int, default=5000)
    options = parser.parse_args()
    with sync_playwright() as playwright, launch(playwright) as browser:
        ours = measure(browser, partial(brokers.leveret, sys.executable), LEVERET, options)
        theirs = {} if options.alone else measure(browser, brokers.rabbitmq, RABBITMQ, options)
    print("| Page | Queues | Leveret, ms | RabbitMQ, ms | Ratio |")
    print("| --- | --- | --- | --- | --- |")
    for (name, queues), own in ours.items():
        other = theirs.get((name, queues))
        beside = f"{other:.0f} | {other / own:.1f}×" if other else "|"
        print(f"| {name} | {queues:,} | {own:.0f} | {beside} |")


if __name__ == "__main__":
    main()
