"""The steps that make a broker match a document. `apply` carries out those very steps."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from leveret.broker.access.principal import OPERATOR, Principal
from leveret.broker.core.pacing import Pace
from leveret.broker.definitions import holdings
from leveret.broker.definitions.committing import Commit
from leveret.broker.definitions.differences import (
    Fields,
    changes_between,
    identity_of,
    shown,
    subject_of,
)
from leveret.broker.definitions.document import OUTSIDE_VHOSTS, items_of
from leveret.broker.definitions.rehearsal import Rehearsal
from leveret.broker.operations.administration import Administration
from leveret.broker.operations.queues import CHANGEABLE_ARGUMENTS
from leveret.broker.state.changes import Action, Change, messages_in
from leveret.broker.state.node import Node
from leveret.broker.state.records import (
    BindingRecord,
    Definition,
    ExchangeRecord,
    Key,
    ParameterRecord,
    PermissionRecord,
    PolicyRecord,
    QueueRecord,
    TopicPermissionRecord,
    UserRecord,
    VhostRecord,
    key_of,
)
from leveret.protocol.errors import AmqpError

_IN_PLACE = {
    QueueRecord: {f"arguments.{name}" for name in CHANGEABLE_ARGUMENTS},
    ExchangeRecord: {"arguments.alternate-exchange"},
}


class Step(NamedTuple):
    record: Definition  # As it will be, or as it was if it is removed.
    verb: str  # add, change or remove
    changes: Fields


def _phase(step: Step) -> int:
    """New routes come before old ones go, and both before a limit sends dead letters along them.

    Links end first and begin last, or they would declare queues that the plan has a say in.
    """
    record, verb, _ = step
    if isinstance(record, ParameterRecord):
        return 0 if verb == "remove" else 7
    if isinstance(record, PolicyRecord):
        return 2
    if verb == "remove":
        return 4 if isinstance(record, BindingRecord) else 5
    if isinstance(record, QueueRecord):
        return 3 if verb == "add" else 6
    return 3 if isinstance(record, ExchangeRecord | BindingRecord) else 1


def _ends(binding: BindingRecord) -> tuple[Key, Key]:
    source = "exchange", binding.vhost, binding.source
    return source, (binding.destination_type, binding.vhost, binding.destination)


class Plan:
    """Call `make`, and perhaps `apply`, in a `with` block, which notices what others change.

    With `vhost`, all goes into that one. An invalid document raises AmqpError.
    """

    def __init__(
        self,
        node: Node,
        document: object,
        vhost: str | None = None,
        user: Principal = OPERATOR,
        prune: bool = False,
    ) -> None:
        self.steps: list[Step] = []
        self.problems: list[str] = []  # Why it cannot be applied.
        self.notes: list[str] = []
        self._node = node
        self._admin = Administration(node)
        self._user = user
        self._prune = prune
        self._rehearsal = Rehearsal(node, document, vhost, user, afresh=True)
        self._wanted: dict[Key, Definition] = {}
        self._held: dict[Key, Definition] = {}
        self._vhosts: set[str] = set() if vhost is None else {vhost}  # Those that it names.
        self._phases: dict[int, list[Step]] = defaultdict(list)
        self._meanwhile: dict[Key, Definition | None] = {}
        # With the broker's id in it, a fingerprint in a CI log is no help in guessing a password.
        self._digest = hashlib.sha256(node.cluster_id.encode())

    def __enter__(self) -> "Plan":
        self._node.registry.observers.append(self._observe)
        return self

    def __exit__(self, *_: object) -> None:
        self._node.registry.observers.remove(self._observe)

    def _observe(self, key: Key, record: Definition | None) -> None:
        self._meanwhile[key] = record

    @property
    def fingerprint(self) -> str:
        """Of the steps and of the definitions that the document is about, not of messages."""
        return self._digest.hexdigest()[:16]

    async def make(self) -> None:
        await self._rehearsal.run()
        for note, is_omission in self._rehearsal.notes.items():
            (self.problems if is_omission else self.notes).append(note)
        pruning = self._pruning() if self._prune else ()
        work = chain(
            self._checking(), self._gathering(), self._comparing(), pruning, self._concluding()
        )
        async for _ in Pace(self._node.turns).over(work):
            pass

    def _checking(self) -> Iterator[None]:
        """What an import lets pass, but a broker cannot be said to match."""
        document = self._rehearsal.document
        self.problems += [
            f"the file's objects name vhost '{source}', and it is applied to '{document.vhost}'"
            for source in document.sources - {document.vhost}
        ]
        listed: Counter[str] = Counter()
        for item in items_of(document.content, "users") if document.vhost is None else ():
            listed[name := item.text("name")] += 1
            if listed[name] == 2:
                self.problems.append(f"user '{name}' is listed more than once")
            yield None

    def _gathering(self) -> Iterator[None]:
        rehearsal, wanted = self._rehearsal, self._wanted
        for record in chain(rehearsal.records, *rehearsal.policies.values(), rehearsal.links):
            key = identity_of(record)
            if isinstance(record, VhostRecord):
                self._vhosts.add(record.name)
                if record.tracing is None and isinstance(first := wanted.get(key), VhostRecord):
                    record = record._replace(tracing=first.tracing)
            elif f"{key[0]}s" not in OUTSIDE_VHOSTS:
                self._vhosts.add(key[1])
            wanted[key] = record
            wanted |= {key_of(grant): grant for grant in rehearsal.grants_with(record)}
            yield None
        named = [
            self._node.vhosts[name] for name in sorted(self._vhosts & self._node.vhosts.keys())
        ]
        self._meanwhile.clear()
        for record in chain(holdings.outside_vhosts(self._node), *map(holdings.inside, named)):
            key = identity_of(record)
            is_inside = key[0] not in ("user", "global_parameter") and key[1] in self._vhosts
            if is_inside or key in wanted:
                self._held[key] = record
            yield None

    def _add(self, step: Step) -> None:
        self._phases[_phase(step)].append(step)

    def _comparing(self) -> Iterator[None]:
        for key, new in self._wanted.items():
            if (old := self._held.get(key)) is not None:
                self._compare(old, new)
            else:
                new = self._rehearsal.with_maker(new) if isinstance(new, ParameterRecord) else new
                self._add(Step(new, "add", changes_between(None, new)))
            yield None

    def _compare(self, old: Definition, new: Definition) -> None:
        if isinstance(old, QueueRecord | ExchangeRecord):
            assert isinstance(new, QueueRecord | ExchangeRecord)
            self._compare_resources(old, new)
            return
        if isinstance(old, VhostRecord) and isinstance(new, VhostRecord):
            old = old._replace(tracing=None) if new.tracing is None else old
            is_default = new.limits == self._admin.blank_vhost(new.name).limits
            if self._prune and not is_default and new.name not in self._rehearsal.limited:
                new = new._replace(limits={})
        elif isinstance(old, ParameterRecord | PolicyRecord):
            assert isinstance(new, ParameterRecord | PolicyRecord)
            # A file that names no maker must not widen the rights of what it leaves as it is.
            if new.user is None and not changes_between(old._replace(user=None), new):
                return
            new = self._rehearsal.with_maker(new) if isinstance(new, ParameterRecord) else new
        if changes := changes_between(old, new):
            self._add(Step(new, "change", changes))
            if isinstance(new, UserRecord) and new.name == self._user.name:
                if "administrator" not in new.tags:
                    self.notes.append(f"you, user '{new.name}', will not be an administrator")
                if "password" in changes and not new.password_hash:
                    self.notes.append(f"you, user '{new.name}', will have no password")

    def _compare_resources(
        self, old: QueueRecord | ExchangeRecord, new: QueueRecord | ExchangeRecord
    ) -> None:
        if old[3:] == new[3:]:
            return
        changes = changes_between(old, new)
        if isinstance(old, QueueRecord) and "x-queue-type" not in old.arguments | new.arguments:
            changes.pop("type", None)  # Only the vhost's default has changed.
        if fixed := sorted(changes.keys() - _IN_PLACE[type(old)]):
            self.problems += [
                f"{subject_of(old)} cannot change in place: {name} is "
                f"{shown(changes[name][0])}, and the file has {shown(changes[name][1])}"
                for name in fixed
            ]
        elif changes:
            names = {name.removeprefix("arguments.") for name in changes}
            arguments = {name: field for name, field in old.arguments.items() if name not in names}
            arguments |= {name: field for name, field in new.arguments.items() if name in names}
            self._add(Step(old._replace(arguments=arguments), "change", changes))

    def _is_left_alone(self, record: Definition) -> bool:
        if isinstance(record, BindingRecord):
            end = self._held.get(_ends(record)[1])
            return end is not None and holdings.comes_and_goes(end)
        return holdings.comes_and_goes(record)

    def _is_pruned(self, key: Key) -> bool:
        record = self._held.get(key)
        if record is None or key in self._wanted or self._admin.is_default(key):
            return False
        if isinstance(record, PermissionRecord | TopicPermissionRecord):
            # A file of topology alone must not lock every application out.
            document = self._rehearsal.document
            is_listed = document.vhost is None and document.content.get(f"{key[0]}s") is not None
            return is_listed and record.user != self._user.name
        if isinstance(record, ParameterRecord):
            # One that the file has, but that is invalid there, is a problem and no removal.
            named = record.vhost, f"{record.component} parameter", record.name
            return named not in self._rehearsal.left_out
        if isinstance(record, BindingRecord) and self._is_pruned(_ends(record)[0]):
            return True
        return not self._is_left_alone(record)

    def _pruning(self) -> Iterator[None]:
        bound: set[Key] = set()
        unbound: set[Key] = set()
        for key, record in self._held.items():
            if isinstance(record, VhostRecord):
                if key not in self._wanted:
                    self._compare(record, record._replace(tracing=None))
            elif is_pruned := self._is_pruned(key):
                self._add(Step(record, "remove", changes_between(record, None)))
            if isinstance(record, BindingRecord):
                (unbound if is_pruned else bound).add(_ends(record)[0])
            yield None
        for record in self._wanted.values():
            if isinstance(record, BindingRecord):
                bound.add(_ends(record)[0])
                self.problems += [
                    f"the {subject_of(record)} needs {end[0]} '{end[2]}', which the file lacks"
                    for end in _ends(record)
                    if self._is_pruned(end)
                ]
            yield None
        for key in sorted((unbound - bound) & self._wanted.keys()):
            if isinstance(source := self._wanted[key], ExchangeRecord) and source.auto_delete:
                self.problems.append(f"{subject_of(source)} would end with its last binding")

    def _concluding(self) -> Iterator[None]:
        self.steps = [step for phase in sorted(self._phases) for step in self._phases[phase]]
        growth: Counter[str] = Counter()
        # A sum, since a restart or a takeover may list the same definitions in another order.
        total = _number(self._rehearsal.document.content.get("users"))
        for record, verb, _ in self.steps:
            if isinstance(record, QueueRecord):
                growth[record.vhost] += (verb == "add") - (verb == "remove")
            # A password's salt is drawn anew for each plan, so the document's users stand for it.
            total += _number((verb, record.name if type(record) is UserRecord else _gist(record)))
            yield None
        for key, record in self._held.items():
            if key in self._wanted or not self._is_left_alone(record):
                total += _number(_gist(record))
            yield None
        self._digest.update(str(total).encode())
        for name, added in (+growth).items():
            try:
                self._rehearsal.check_queue_limit(name, added, self._prune)
            except AmqpError as error:
                self.problems.append(error.reason)

    async def apply(self, destroy_messages: bool) -> Commit:
        """For a plan with no problems. The commit's `refusal` says if nothing was done."""
        commit = Commit(
            self._node,
            self._groups(destroy_messages),
            self._user.name,
            lambda: self._objection(destroy_messages),
        )
        await commit.run()
        return commit

    def _groups(self, destroy_messages: bool) -> Iterator[list[Change]]:
        policies: dict[str, list[Change]] = defaultdict(list)
        for record, verb, _ in self.steps:
            is_resource = isinstance(record, QueueRecord | ExchangeRecord)
            if verb == "remove":
                is_guarded = is_resource and not destroy_messages
                action = Action.REMOVE_IF_EMPTY if is_guarded else Action.REMOVE
            else:
                action = Action.SET_ARGUMENTS if is_resource and verb == "change" else Action.MERGE
            if isinstance(record, PolicyRecord):
                # A vhost's policies change in one batch, as a start applies those that it finds.
                policies[record.vhost].append(Change(action, record))
                continue
            yield from policies.values()
            policies.clear()
            yield [Change(action, record)]
        yield from policies.values()

    def _objection(self, destroy_messages: bool) -> str:
        registry = self._node.registry
        if self._observe not in registry.observers:
            return "its caller has left"
        if registry.commits_under_way:
            return "other definitions are being applied"
        for key, now in self._meanwhile.items():
            key = key if now is None else identity_of(now)
            before = self._held.get(key)
            # A shovel writes its record again as it goes.
            is_same = (now and _gist(now)) == (before and _gist(before))
            concerns = key in self._wanted or (before and not self._is_left_alone(before))
            if concerns and not is_same:
                return f"{subject_of(before or self._wanted[key])} has changed meanwhile"
        for record, verb, _ in () if destroy_messages or not self._prune else self.steps:
            if verb == "remove" and messages_in(registry, record):
                return f"{subject_of(record)} has got messages meanwhile"
        return ""


def _gist(record: Definition) -> tuple[object, ...]:
    """A record without what the broker keeps in it for itself."""
    if isinstance(record, QueueRecord | ExchangeRecord):
        return *record[:2], *record[3:]
    return record[:5] if isinstance(record, ParameterRecord) else (type(record).__name__, *record)


def _number(value: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(value).encode()).digest(), "big")
