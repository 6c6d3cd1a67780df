"""What a migration will and will not carry over, and the copying of the definitions.

Only what the target lacks is copied. So running it again, or copying an account that the target
has already, undoes nothing there.
"""

import contextlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from leveret.broker.cli.ctl.api import path
from leveret.broker.cli.ctl.failure import UNAVAILABLE, USAGE, Failure
from leveret.broker.cli.migrate.brokers import Broker
from leveret.broker.cli.migrate.fitting import Fitting, fitting_for, named
from leveret.broker.cli.migrate.hashing import Hashing, Rehash
from leveret.broker.cli.migrate.queues import OWN_PREFIX, Object, Queue
from leveret.broker.cli.terminal import amount
from leveret.broker.client.streams import STREAM_OFFSET
from leveret.broker.definitions.document import SECTIONS
from leveret.broker.definitions.sections import IMPORTED_HASH
from leveret.broker.state.node import CLUSTER_ID
from leveret.broker.state.shovels import PURPOSE
from leveret.protocol.uris import parse_uri

Key = tuple[str, ...]

_NAMING = ("vhost", "component", "name", "user", "exchange", "source", "destination_type")
_COMPARED = (
    *("password_hash", "tags", "configure", "write", "read", "value", "pattern", "definition"),
    *("priority", "apply-to", "durable", "auto_delete", "internal", "arguments"),
)
_EVERY_RIGHT = dict.fromkeys(("configure", "write", "read"), ".*")
_NO_HOST = re.compile(r"\s*amqp://([^/?]*@)?([/?]|$)")


def _key(section: str, item: Object) -> Key:
    fields = [name for name in _NAMING if (section, name) != ("parameters", "user")]
    if section == "bindings":
        fields += ["destination", "routing_key", "arguments"]
    return section, *(json.dumps(item.get(name) or None, sort_keys=True) for name in fields)


def _compared(section: str, item: Object) -> Object:
    fields = {name: item.get(name) for name in _COMPARED}
    if section == "queues":
        fields["arguments"] = {"x-queue-type": "classic"} | (item.get("arguments") or {})
    return fields | {"type": item["type"] if section == "exchanges" else None}


def _is_stream(queue: Object) -> bool:
    return "stream" in (queue.get("type"), (queue.get("arguments") or {}).get("x-queue-type"))


def _uris_of(link: Object, *keys: str) -> Iterator[str]:
    value = link["value"] if isinstance(link.get("value"), dict) else {}
    for key in keys:
        given = value.get(key, [])
        yield from given if isinstance(given, list) else [given]


def _reads_elsewhere(item: Object) -> bool:
    """Whether it is a link whose twin on the target would read the same messages."""
    return any(not _NO_HOST.match(str(text)) for text in _uris_of(item, "uri", "src-uri"))


class Plan:
    """`make` may be called again, and then finds what the source has gained since."""

    def __init__(
        self, source: Broker, target: Broker, only_vhosts: tuple[str, ...], takes_links: bool
    ) -> None:
        self.source = source
        self.target = target
        self.vhosts: set[str] = set()
        self.to_copy: dict[str, list[Object]] = {}
        self.there_already: Counter[str] = Counter()
        self.left_out: list[str] = []
        self.notes: list[str] = []
        self.may_impersonate = False
        # Those that read another broker, and that the target lacks.
        self.links_left: list[str] = []
        # Queues and exchanges, by vhost, kind and name.
        self.absent: set[tuple[str, str, str]] = set()
        self._only_vhosts = only_vhosts
        self.takes_links = takes_links
        self._hashings: dict[str, Hashing] = {}  # By vhost.
        self._seen: set[Key] = set()
        self._uncopied: set[Key] = set()  # Seen, by a look whose copying has not succeeded.
        self._versions: Object = {}
        self._leftovers: list[Object] = []
        self._streams: set[str] = set()

    async def make(self) -> None:
        ours = await self.source.ask("GET", "definitions")
        theirs = await self.target.ask("GET", "definitions")
        self.vhosts = {each["name"] for each in ours["vhosts"]}
        if unknown := set(self._only_vhosts) - self.vhosts:
            raise Failure(USAGE, f"the source has no vhost '{min(unknown)}'")
        self.vhosts = set(self._only_vhosts) or self.vhosts
        self._versions = {key: value for key, value in ours.items() if key.endswith("_version")}
        self._streams = {each["name"] for each in ours["queues"] if _is_stream(each)}
        # Only the first look takes these for a killed run's. Later ones find this run's own.
        helpers = [each for each in theirs["exchanges"] if each["name"].startswith(OWN_PREFIX)]
        self._leftovers = [x for x in helpers if x["vhost"] in self.vhosts and not self._seen]
        self._seen -= self._uncopied
        self.to_copy, self.left_out, self.notes = {}, [], []
        if not self._seen:
            self.left_out += await self._outside_queues()
        existing = {_key(s, item): item for s in SECTIONS for item in theirs.get(s) or []}
        chosen = list(self._chosen(ours))
        chosen = self._without_links_left(chosen, existing)
        if any(_key(section, item) not in self._seen for section, item in chosen):
            with contextlib.closing(await fitting_for(self.target)) as fitting:
                for section, item in chosen:
                    self._consider(section, item, existing, fitting)
            self._find_hashing(ours)
        self._admit_login(theirs, existing)

    async def _outside_queues(self) -> list[str]:
        """The messages that the source keeps and that will not reach a queue by themselves."""
        found = [
            f"{amount(each['messages'], 'dropped message')} ({each['reason']}) of {each['kind']} "
            f"'{each['name']}' in vhost '{each['vhost']}', unless put back first"
            for each in await self.source.set_aside()
            if self.covers(each["vhost"])
        ]
        listeners = self.source.overview.get("listeners", [])
        if any("mqtt" in each["protocol"] for each in listeners):
            found.append("any retained messages of MQTT")
        return found

    def covers(self, vhost: str) -> bool:
        """Even if the vhost is newer than the last `make`."""
        return not self._only_vhosts or vhost in self._only_vhosts

    def rehash(self, queue: Queue) -> Rehash | None:
        hashing = self._hashings.get(queue.vhost)
        return None if hashing is None else hashing.rehash(queue.name)

    def _find_hashing(self, document: Object) -> None:
        by_vhost: dict[tuple[str, str], list[Object]] = defaultdict(list)
        for section in ("exchanges", "queues", "bindings"):
            for item in document[section]:
                if (item["vhost"], section[:-1], item.get("name")) not in self.absent:
                    by_vhost[item["vhost"], section].append(item)
        for vhost in self.vhosts:
            queues = {each["name"] for each in by_vhost[vhost, "queues"] if not _is_stream(each)}
            hashing = Hashing(by_vhost[vhost, "exchanges"], queues, by_vhost[vhost, "bindings"])
            self._hashings[vhost] = hashing
            self.notes += [f"in vhost '{vhost}', {note}" for note in hashing.notes]

    def _without_links_left(
        self, chosen: list[tuple[str, Object]], existing: dict[Key, Object]
    ) -> list[tuple[str, Object]]:
        """On both brokers at once, such a link would double its messages, or split them."""
        self.links_left, rest = [], []
        for section, item in chosen:
            is_link = section == "parameters" and not self._obstacle(section, item)
            if is_link and _reads_elsewhere(item):
                if _key(section, item) not in existing:
                    self.links_left.append(named(section, item))
                    if not self.takes_links:
                        continue
                self.notes.append(
                    f"{named(section, item)} reads another broker. While both brokers have it, "
                    "its messages come twice or are split between them"
                )
            rest.append((section, item))
        return rest

    def has_queue(self, vhost: str, name: str) -> bool:
        is_known = _key("queues", {"vhost": vhost, "name": name}) in self._seen
        return is_known and (vhost, "queue", name) not in self.absent

    def _chosen(self, document: Object) -> Iterator[tuple[str, Object]]:
        vhosts = self.vhosts
        users = {each["user"] for each in document["permissions"] if each["vhost"] in vhosts}
        for section in SECTIONS:
            for item in document.get(section) or []:
                name = item.get("name", item.get("source", ""))
                if section == "users":
                    wanted = not self._only_vhosts or name in users
                elif section == "global_parameters":
                    wanted = not self._only_vhosts and name not in (CLUSTER_ID, IMPORTED_HASH)
                else:
                    wanted = item.get("vhost", name) in vhosts
                if wanted and not name.startswith(OWN_PREFIX):
                    yield section, item

    def _consider(
        self, section: str, item: Object, existing: dict[Key, Object], fitting: Fitting
    ) -> None:
        key, name = _key(section, item), named(section, item)
        if obstacle := self._obstacle(section, item):
            taken, remarks = False, [f"{name}: {obstacle}"]
        else:
            taken, remarks = fitting.try_out(section, item)
        if key in self._seen:
            return
        self._seen.add(key)
        self._uncopied.add(key)
        if not taken and (obstacle or key not in existing):
            self.left_out += remarks
            if section in ("queues", "exchanges"):
                self.absent.add((item["vhost"], section[:-1], item["name"]))
        elif key in existing and not (section == "vhosts" and _fills_in(item, existing[key])):
            self.there_already[section] += 1
            if section != "vhosts" and _compared(section, item) != _compared(
                section, existing[key]
            ):
                self.notes.append(f"{name} differs on the target, and stays as it is there")
        else:
            self.to_copy.setdefault(section, []).append(item)
            self.notes += remarks
            is_link = item.get("component") in ("shovel", "federation-upstream")
            if is_link and not _reads_elsewhere(item):
                self.notes.append(f"{name} will run on both brokers, each for its own messages")

    def _obstacle(self, section: str, item: Object) -> str:
        if section == "bindings":
            ends = ("exchange", item["source"]), (item["destination_type"], item["destination"])
            lacks_one = any((item["vhost"], *end) in self.absent for end in ends)
            return "one of its ends is left out" if lacks_one else ""
        if section == "queues" and item["name"].startswith("amq."):
            return "the broker has chosen its name, so no other can declare it"
        if PURPOSE in (item.get("arguments") or {}):
            return "a link has made it, and makes another once it is pointed at the target"
        if item.get("component") == "shovel" and isinstance(value := item.get("value"), dict):
            has_offset = STREAM_OFFSET in (value.get("src-consumer-args") or {})
            if has_offset or value.get("src-queue") in self._streams:
                return (
                    "it reads a stream, and would carry again what it has carried: put it on the "
                    f"target afterwards, with the {STREAM_OFFSET} to go on from"
                )
        for text in _uris_of(item, "uri", "src-uri", "dest-uri") if "component" in item else ():
            with contextlib.suppress(ValueError):
                uri = parse_uri(text)
                if (uri.host, uri.port) == (self.target.uri.host, self.target.uri.port):
                    return "it leads to the target, where it would go round in a circle"
        return ""

    def _admit_login(self, theirs: Object, existing: dict[Key, Object]) -> None:
        login = self.target.uri.login
        users = {each["name"]: each for each in (*self.to_copy.get("users", []), *theirs["users"])}
        self.may_impersonate = "impersonator" in users.get(login, {}).get("tags", "")
        coming = {_key("permissions", each) for each in self.to_copy.get("permissions", [])}
        for vhost in sorted(self.vhosts) if login in users else ():
            permission = {"user": login, "vhost": vhost, **_EVERY_RIGHT}
            key = _key("permissions", permission)
            if key not in existing and key not in coming and key not in self._seen:
                self._seen.add(key)
                self.to_copy.setdefault("permissions", []).append(permission)
                self.notes.append(
                    f"user '{login}' gets every right in the target's vhost '{vhost}'"
                )

    async def copy(self) -> list[str]:
        """Returns what the target has refused after all."""
        refused = await self._copy()
        self._uncopied = set()
        return refused

    async def _copy(self) -> list[str]:
        for exchange in self._leftovers:  # Of a run that was killed.
            await self.target.ask("DELETE", path("exchanges", exchange["vhost"], exchange["name"]))
        if not self.to_copy:
            return []
        try:
            answer = await self.target.ask("POST", "definitions", self._versions | self.to_copy)
        except Failure as failure:
            if failure.status != UNAVAILABLE:
                raise
            await self.target.identify()  # Raises if the target is away, and no object is at fault.
            return await self._copy_singly()
        notes = answer.get("notes", []) if isinstance(answer, dict) else []
        return [note for note in notes if note not in self.notes]

    async def _copy_singly(self) -> list[str]:
        refused = []
        for section in SECTIONS:
            for item in self.to_copy.get(section, []):
                try:
                    await self.target.ask("POST", "definitions", self._versions | {section: [item]})
                except Failure as failure:
                    # RabbitMQ quotes a parameter that it refuses, with the passwords in it.
                    why = "it is refused" if section == "parameters" else failure.lines[0]
                    refused.append(f"{named(section, item)}: {why}")
        return refused


def _fills_in(ours: Object, theirs: Object) -> bool:
    """A blank vhost, such as every broker starts with, takes the source's settings."""
    return _has_settings(ours) and not _has_settings(theirs)


def _has_settings(vhost: Object) -> bool:
    given = vhost | (vhost.get("metadata") or {})
    queue_type = given.get("default_queue_type") not in (None, "undefined", "classic")
    described = given.get("description") not in (None, "", "Default virtual host")
    return queue_type or described or bool(given.get("tags"))
