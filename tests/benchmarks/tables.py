"""The comparison's targets, and its figures as Markdown."""

import math
import statistics

LEVERET = "Leveret"
INTERPRETED = "Leveret, interpreted"
RABBITMQ = "RabbitMQ"

# How many times RabbitMQ's rate Leveret should reach.
RATE_TARGETS = {
    "transient": 12,
    "acked": 8,
    "durable": 8,
    "topic": 8,
    "one-confirm": 2,
    "round-trip": 2,
    "large": 1.3,
    "many-queues": 3,
    "fanout": 3,
    "topic-bindings": 3,
    "headers": 3,
    "workers": 3,
    "priority": 3,
    "backlog-fill": 3,
    "backlog-drain": 3,
    "connection-churn": 1,
    "queue-churn": 1,
}
# Label, unit, and how many times smaller than RabbitMQ's figure Leveret's should be.
FOOTPRINT = {
    "start": ("From exec to the first AMQP reply", "s", 10),
    "idle-memory": ("Idle memory", "MiB", 2.5),
    "connection-memory": ("Memory per connection with one channel", "KiB", 5),
}
# A hypervisor that takes this share of the cores' time has spoilt a run.
_DISTURBED = 0.1
LATENCY_TARGETS = {"p50": None, "p99": 1, "p99.9": 1, "max": None}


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


def _against(more, less, target):
    if less <= 0:
        return ["too small to measure", ""]
    ratio = more / less
    verdict = f"{target:g}×, {'met' if ratio >= target else '**missed**'}" if target else ""
    return [f"{figure(ratio)}×", verdict]


def _versus(report, first, rows):
    """Each row is a label, a function from a broker to its cell, and a ratio with its verdict."""
    names = [LEVERET, RABBITMQ]
    extra = [INTERPRETED] if INTERPRETED in report["medians"] else []
    return table(
        [first, *names, "Ratio", "Target", *extra],
        [[label, *map(cell, names), *ratio, *map(cell, extra)] for label, cell, ratio in rows],
    )


def _cell(report, measure, show):
    def cell(broker):
        medians = report["medians"][broker].get(measure)
        return show(medians) if medians else "failed"

    return cell


def _rates(report):
    rows = [
        (f"`{m}`", _cell(report, m, rate), _against(ours["rate"], theirs["rate"], RATE_TARGETS[m]))
        for m, ours, theirs in pairs(report, RATE_TARGETS)
    ]
    text = _versus(report, "Workload", rows)
    if "†" in text:
        text += "\n† The load generator was the limit, so the broker may be faster.\n"
    if "‡" in text:
        text += f"\n‡ The host took {_DISTURBED:.0%} or more of the cores' time. Run it again.\n"
    return text


def _costs(report):
    head = ["Workload", "Leveret, µs", "RabbitMQ, µs", "Leveret, MiB", "RabbitMQ, MiB"]
    keys = ("broker_cpu_us_each", "broker_resident_mib")
    rows = [
        [f"`{measure}`", *(figure(medians[key]) for key in keys for medians in both)]
        for measure, *both in pairs(report, RATE_TARGETS)
    ]
    note = (
        "\nWorkloads share one broker in this order, so memory includes what earlier ones left.\n"
    )
    return rows and table(head, rows) + note


def _footprint(report):
    rows = []
    for measure, ours, theirs in pairs(report, FOOTPRINT):
        label, unit, target = FOOTPRINT[measure]
        cell = _cell(report, measure, lambda m, unit=unit: f"{figure(m['value'])} {unit}")
        rows.append((label, cell, _against(theirs["value"], ours["value"], target)))
    return _versus(report, "Measure", rows)


def _latency(report):
    for _, ours, theirs in pairs(report, ["latency"]):
        rows = [
            [
                name,
                *(f"{figure(medians[name])} ms" for medians in (ours, theirs)),
                *_against(theirs[name], ours[name], target),
            ]
            for name, target in LATENCY_TARGETS.items()
        ]
        return table(["Publish to delivery", LEVERET, RABBITMQ, "Ratio", "Target"], rows) + (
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
        "Start and memory": _footprint(report),
        "Latency": _latency(report),
        "Stock clients, messages per second": _clients(report),
        "Failures": "".join(f"- {' '.join(text.split())}\n" for text in report["failures"]),
    }
    return opening + "".join(f"\n## {title}\n\n{body}" for title, body in sections.items() if body)
