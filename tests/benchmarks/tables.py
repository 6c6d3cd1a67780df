"""The comparison's figures as Markdown."""

import math
import statistics

from leveret.broker.bench.workloads import SHAPES

LEVERET = "Leveret"
INTERPRETED = "Leveret, interpreted"
RABBITMQ = "RabbitMQ"
NO_POLLING = "Leveret, `busy_poll = 0`"
LEVERET_TLS, RABBITMQ_TLS = "Leveret, TLS", "RabbitMQ, TLS"

RATED = [*SHAPES, "backlog-fill", "backlog-drain", "connection-churn", "queue-churn"]
FOOTPRINT = {
    "start": ("From exec to the first AMQP reply", "s"),
    "idle-memory": ("Idle memory", "MiB"),
    "connection-memory": ("Memory per connection with one channel", "KiB"),
}
# A hypervisor that takes this share of the cores' time has spoilt a run.
_DISTURBED = 0.1


def summarise(samples):
    """The median of every number, for each broker and measure."""
    return {
        broker: {measure: _medians(rounds) for measure, rounds in measures.items()}
        for broker, measures in samples.items()
    }


def _medians(rounds):
    return {
        key: statistics.median(sample[key] for sample in rounds)
        for key, value in rounds[0].items()
        if isinstance(value, int | float)
    }


def pairs(report, measures):
    """Leveret's and RabbitMQ's medians, for those measures that both completed."""
    ours, theirs = (report["medians"].get(name, {}) for name in (LEVERET, RABBITMQ))
    return [(m, ours[m], theirs[m]) for m in measures if m in ours and m in theirs]


def figure(value):
    """Three significant digits."""
    if not value or not math.isfinite(value):
        return f"{value:.0f}"
    places = 2 - math.floor(math.log10(abs(value)))
    return f"{round(value, places):,.{max(places, 0)}f}"


def rate(medians):
    bound = "†" if medians.get("client_bound", 0) >= 0.5 else ""
    disturbed = "‡" if medians.get("stolen", 0) >= _DISTURBED else ""
    return figure(medians["rate"]) + bound + disturbed


def table(head, rows):
    if not rows:
        return ""
    lines = [head, ["---", *["---:"] * (len(head) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _ratio(more, less):
    return f"{figure(more / less)}×" if less > 0 else "too small to measure"


def _versus(report, first, rows):
    """Each row is a label, a function from a broker to its cell, and a ratio."""
    names = [LEVERET, RABBITMQ]
    extra = [INTERPRETED] if INTERPRETED in report["medians"] else []
    return table(
        [first, *names, "Ratio", *extra],
        [[label, *map(cell, names), ratio, *map(cell, extra)] for label, cell, ratio in rows],
    )


def _cell(report, measure, show):
    def cell(broker):
        medians = report["medians"][broker].get(measure)
        return show(medians) if medians else "failed"

    return cell


def _rates(report):
    rows = [
        (f"`{m}`", _cell(report, m, rate), _ratio(ours["rate"], theirs["rate"]))
        for m, ours, theirs in pairs(report, RATED)
    ]
    text = _versus(report, "Workload", rows)
    if "†" in text:
        text += "\n† The load generator was the limit, so the broker may be faster.\n"
    if "‡" in text:
        text += f"\n‡ The host took {_DISTURBED:.0%} or more of the cores' time. Run it again.\n"
    return text


def _costs(report):
    head = ["Workload", "Leveret, µs", "RabbitMQ, µs", "Ratio", "Leveret, MiB", "RabbitMQ, MiB"]
    rows = []
    for measure, *both in pairs(report, RATED):
        ours, theirs = (medians["broker_cpu_us_each"] for medians in both)
        memory = [figure(medians["broker_resident_mib"]) for medians in both]
        rows.append([f"`{measure}`", figure(ours), figure(theirs), _ratio(theirs, ours), *memory])
    note = (
        "\nWorkloads share one broker in this order, so memory includes what earlier ones left.\n"
    )
    return rows and table(head, rows) + note


def _variants(report):
    names = [NO_POLLING, LEVERET_TLS, RABBITMQ_TLS]
    if not report["medians"].keys() >= set(names):
        return ""

    def show(medians):
        return f"{rate(medians)} ({figure(medians['broker_cpu_us_each'])} µs)"

    measures = report["medians"][NO_POLLING]
    rows = [[f"`{each}`", *map(_cell(report, each, show), names)] for each in measures]
    return table(["Workload", *names], rows)


def _footprint(report):
    rows = []
    for measure, ours, theirs in pairs(report, FOOTPRINT):
        label, unit = FOOTPRINT[measure]
        cell = _cell(report, measure, lambda m, unit=unit: f"{figure(m['value'])} {unit}")
        rows.append((label, cell, _ratio(theirs["value"], ours["value"])))
    return _versus(report, "Measure", rows)


def _latency(report):
    for _, ours, theirs in pairs(report, ["latency"]):
        rows = [
            [
                name,
                *(f"{figure(medians[name])} ms" for medians in (ours, theirs)),
                _ratio(theirs[name], ours[name]),
            ]
            for name in ("p50", "p99", "p99.9", "max")
        ]
        return table(["Publish to delivery", LEVERET, RABBITMQ, "Ratio"], rows) + (
            f"\n`durable` traffic at {report['about']['latency_rate']:,} messages a second, half of"
            f" RabbitMQ's top rate. Leveret carried {rate(ours)} and RabbitMQ {rate(theirs)}."
            f" In a run, Leveret compacted {ours['compactions']:g} segments around"
            f" {ours['stragglers']:g} unconsumed messages and answered {ours['console_polls']:g}"
            " console refreshes.\n"
        )
    return ""


def _clients(report):
    rows = [
        [label, rate(ours), rate(theirs), f"{figure(ours['rate'] / theirs['rate'])}×"]
        for label, ours, theirs in pairs(report, report["about"].get("clients", []))
    ]
    return table(["Client", LEVERET, RABBITMQ, "Ratio"], rows)


def markdown(report):
    about = report["about"]
    opening = (
        f"RabbitMQ {about.get('rabbitmq', '(version not seen)')}, on {about['machine']}. "
        f"A small write and its sync take {figure(about['sync_us'])} µs there. "
        f"Median of {about['rounds']}, {about['seconds']:g} s a workload, "
        f"a backlog of {about['depth']:,}.\n"
    )
    if about.get("compiled") is False:
        opening += "\n**The install under test, and so the load generator, is not compiled.**\n"
    sections = {
        "Rates, per second": _rates(report),
        "Broker CPU per message, and peak resident memory": _costs(report),
        "Without polling, and with TLS: rate and broker CPU": _variants(report),
        "Start and memory": _footprint(report),
        "Latency": _latency(report),
        "Stock clients, messages per second": _clients(report),
        "Failures": "".join(f"- {' '.join(text.split())}\n" for text in report["failures"]),
    }
    return opening + "".join(f"\n## {title}\n\n{body}" for title, body in sections.items() if body)
