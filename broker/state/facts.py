"""The headers that describe the broker's objects in events, under RabbitMQ's names."""

from leveret.broker.state.events import Arguments, Facts
from leveret.broker.state.policies import Policy
from leveret.broker.state.records import BindingRecord


def queue_facts(vhost: str, name: str, kind: str) -> Facts:
    return {"name": name, "vhost": vhost, "type": f"rabbit_{kind}_queue"}


def binding_facts(record: BindingRecord) -> Facts:
    return {
        "vhost": record.vhost,
        "source_name": record.source,
        "source_kind": "exchange",
        "destination_name": record.destination,
        "destination_kind": record.destination_type,
        "routing_key": record.routing_key,
        "arguments": Arguments(record.arguments),
    }


def parameter_facts(vhost: str, component: str, name: str) -> Facts:
    """Without the value, which may hold a password."""
    return {"vhost": vhost, "component": component, "name": name}


def policy_facts(policy: Policy) -> Facts:
    return {
        "pattern": policy.pattern,
        "apply-to": policy.apply_to,
        "priority": policy.priority,
        "definition": policy.definition,
    }
