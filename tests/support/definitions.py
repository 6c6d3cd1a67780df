"""A definitions document with every kind of object, and a way to compare two exports."""

import base64
import hashlib
import json

PASSWORDS = {"till": "pässwörd-合言葉", "auditor": "long-hash", "fax": "short-hash"}


def user(name, algorithm="sha256", tags=(), limits=None, password=None):
    salt = b"\x00\xffab"
    digest = hashlib.new(algorithm, salt + (password or PASSWORDS[name]).encode()).digest()
    return {
        "name": name,
        "password_hash": base64.b64encode(salt + digest).decode(),
        "hashing_algorithm": f"rabbit_password_hashing_{algorithm}",
        "tags": list(tags),
        "limits": limits or {},
    }


def queue(name, vhost="/", **arguments):
    arguments = {f"x-{key.replace('_', '-')}": value for key, value in arguments.items()}
    return {
        "name": name,
        "vhost": vhost,
        "durable": True,
        "auto_delete": False,
        "arguments": arguments,
    }


def exchange(name, kind, vhost="/", internal=False, arguments=None):
    return queue(name, vhost) | {"type": kind, "internal": internal, "arguments": arguments or {}}


def binding(source, destination, key="", vhost="/", kind="queue", arguments=None):
    return {
        "vhost": vhost,
        "source": source,
        "destination": destination,
        "destination_type": kind,
        "routing_key": key,
        "arguments": arguments or {},
    }


def policy(name, pattern, definition, vhost="/", priority=0):
    rule = {"pattern": pattern, "definition": definition, "priority": priority}
    return {"vhost": vhost, "name": name, "apply-to": "queues", **rule}


def bakery(vhost="bakery/north"):
    ceiling = {"pattern": ".*", "apply-to": "queues", "priority": 1}
    ceiling["definition"] = {"max-length": 9000}
    parameters = (
        ("operator_policy", "top", ceiling),
        ("vhost-limits", "limits", {"max-queues": 9}),
    )
    return {
        "users": [
            user("till", limits={"max-channels": 20}),
            user("auditor", "sha512", ["monitoring"]),
            user("fax", "md5"),
        ],
        "vhosts": [{"name": vhost}],
        "permissions": [
            {"user": name, "vhost": vhost, "configure": "^$", "write": "^sales$", "read": ".*"}
            for name in PASSWORDS
        ],
        "topic_permissions": [
            {"user": "till", "vhost": vhost, "exchange": "sales", "write": r"^loaf\.", "read": ".*"}
        ],
        "parameters": [
            {"vhost": vhost, "component": component, "name": name, "value": value}
            for component, name, value in parameters
        ],
        "global_parameters": [{"name": "oven", "value": {"degrees": [220, 180]}}],
        "policies": [policy("stale", "^loaves$", {"message-ttl": 600_000}, vhost, 3)],
        "queues": [
            queue("loaves", vhost, dead_letter_exchange="", dead_letter_routing_key="crumbs"),
            queue("crumbs", vhost, max_length_bytes=6_000_000_000, max_priority=4),
            queue("gâteaux", vhost, queue_type="quorum", delivery_limit=3),
        ],
        "exchanges": [
            exchange("sales", "topic", vhost, arguments={"alternate-exchange": "amq.fanout"}),
            exchange("by-flour", "headers", vhost, internal=True),
            exchange("ovens", "x-consistent-hash", vhost),
        ],
        "bindings": [
            binding("sales", "loaves", "loaf.#", vhost),
            binding("sales", "by-flour", "#", vhost, "exchange"),
            binding("by-flour", "gâteaux", "", vhost, arguments={"x-match": "any", "grade": 45}),
            binding("ovens", "crumbs", "2", vhost),
            binding("amq.fanout", "crumbs", "", vhost),
        ],
    }


def contained(wanted, export):
    """The part of `export` about `wanted`'s vhost and users, in a form to compare with ==."""
    vhost = wanted["vhosts"][0]["name"]
    names = {item["name"] for key in ("users", "global_parameters") for item in wanted[key]}
    part = {}
    for section, examples in wanted.items():
        items = [
            {field: item[field] for field in examples[0]}
            for item in export[section]
            if item.get("vhost", item.get("name")) in (vhost, *names)
            and item.get("user") != "guest"
        ]
        for item in items:
            # RabbitMQ 4 spells the default out.
            if item.get("arguments", {}).get("x-queue-type") == "classic":
                item["arguments"] = dict(item["arguments"])
                del item["arguments"]["x-queue-type"]
        part[section] = sorted(json.dumps(item, sort_keys=True) for item in items)
    return part
