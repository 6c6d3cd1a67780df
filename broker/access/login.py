"""The principal of a login that is more than a built-in user."""

import hashlib
from collections.abc import Callable, Hashable, Mapping

from leveret.broker.access.backend import Question, Verdict
from leveret.broker.access.chain import Admission, Chain, Source
from leveret.broker.access.principal import Permission, Principal, Right, Unanswered, Undecided
from leveret.broker.core.clock import SECOND
from leveret.protocol.errors import AmqpError, Code
from leveret.protocol.strings import to_bytes
from leveret.storage.records import NEVER

# A request that has waited for an answer is made again, and must find that answer and its earlier
# ones. So for a moment after each answer, the others outlast their time, and are asked again.
_MOMENT = SECOND
_LONGEST_GRACE = 45 * SECOND
_MOST_ANSWERS = 256
_MOST_FOR_A_REQUEST = 100_000
_MOST_QUESTIONS = 64  # Under way at once.
_ALLOWED = Verdict(True)
_NOTHING_KNOWN: dict[Question, tuple[Verdict, int]] = {}


class Login(Principal):
    """A login remembers what its back ends answer: for the cache's time or, if it `is_brief` as
    one HTTP request is, to its end.
    """

    _known: dict[Question, tuple[Verdict, int]]  # With the time until it holds.
    _waiting: dict[Question, list[Callable[[], None]]]
    _answered_at: int

    def __init__(
        self,
        chain: Chain,
        admission: Admission,
        variables: tuple[tuple[str, str], ...],
        host: str,
        is_brief: bool = False,
    ) -> None:
        self.name = admission.name
        self.backend = admission.backend
        self._chain = chain
        self._pairs = variables
        self._host = host
        self._is_brief = is_brief
        self.replace(admission)

    def replace(self, admission: Admission) -> None:
        """What was allowed so far counts no longer, and neither do answers that are under way."""
        self.admission = admission
        self.expires_at = admission.expires_at
        self.may_wait = bool(admission.sources)
        if self.may_wait or self._is_brief:
            self._known, self._waiting, self._answered_at = {}, {}, -_MOMENT
        else:
            self._known = _NOTHING_KNOWN  # Only a back end's answers are remembered.

    @property
    def _variables(self) -> Mapping[str, str]:
        """Made when needed, since a broker may have very many idle clients."""
        return dict(self._pairs)

    def afresh(self, is_brief: bool) -> Principal:
        return Login(self._chain, self.admission, self._pairs, self._host, is_brief)

    @property
    def tags(self) -> list[str]:  # type: ignore[override]
        user, tags = self.admission.user, self.admission.tags
        return list(dict.fromkeys((*tags, *(user.tags if user else ()))))

    def account(self) -> Hashable:
        return self.admission.user or (self.backend, self.name, self.admission.subject)

    def owner_key(self) -> str:
        if self.admission.user:
            return self.name
        return f"{self.backend}:{hashlib.sha256(ascii(self.account()).encode()).hexdigest()[:32]}"

    def limited_as(self, users: Mapping[str, Principal]) -> str:
        backend = self._chain.backend(self.backend)
        return self.name if self.name in users or not backend else backend.usual_spelling(self.name)

    def has_expired(self) -> bool:
        return self.expires_at <= self._chain.clock.real

    def is_current(self, users: Mapping[str, Principal]) -> bool:
        user = self.admission.user
        return not self.has_expired() and (user is None or user.is_current(users))

    def follows_catalog(self) -> bool:
        return self.admission.has_permissions

    def listed_permissions(self) -> Mapping[str, Permission]:
        user = self.admission.user
        return user.permissions if user and self.follows_catalog() else {}

    def rights_in(self, vhost: str) -> object:
        user = self.admission.user
        return user and user.rights_in(vhost)

    def credential(self) -> str:
        return self.admission.user.credential() if self.admission.user else ""

    # Checks

    def may_enter(self, vhost: str) -> bool:
        return self._entry(vhost).allowed

    def may_stay(self, vhost: str) -> bool:
        verdict = self._entry(vhost)
        return verdict.allowed or verdict.is_outage

    def _entry(self, vhost: str) -> Verdict:
        user = self.admission.user
        if user and self.follows_catalog() and not user.may_enter(vhost):
            return Verdict(False)
        if not self._may_refuse():
            return _ALLOWED
        return self.verdict(Question(vhost, "vhost", key=self._host))

    def check(self, right: Right, vhost: str, kind: str, name: str) -> None:
        if (user := self.admission.user) and self.follows_catalog():
            user.check(right, vhost, kind, name)
        if self._may_refuse():
            name = name or ("amq.default" if kind == "exchange" else "")
            self._check(Question(vhost, kind, name, right))

    def has_topic_rules(self, vhost: str, exchange: str | None = None) -> bool:
        user = self.admission.user
        if user and self.follows_catalog() and user.has_topic_rules(vhost, exchange):
            return True
        return any(each.rights.has_topic_rules(vhost, exchange) for each in self.admission.sources)

    def check_topic(self, right: Right, vhost: str, exchange: str, key: str) -> None:
        user = self.admission.user if self.follows_catalog() else None
        if not (self._may_refuse() or (user and user.has_topic_rules(vhost, exchange))):
            return
        inner_dots: tuple[int, ...] = ()
        if "/" in key and "client_id" in self._variables:
            # Rules are written for RabbitMQ's keys, in which the dots of an MQTT topic stay dots.
            inner_dots = tuple([at for at, byte in enumerate(to_bytes(key)) if byte == ord("/")])
            key = key.replace("/", ".")
        if user:
            user.check_topic(right, vhost, exchange, key, self._pairs, inner_dots)
        self._check(Question(vhost, "topic", exchange, right, key))

    def _may_refuse(self) -> bool:
        """Whether `verdict` could refuse anything. Most of MQTT's logins have no one to ask."""
        return self.may_wait or self.expires_at != NEVER

    def _check(self, question: Question) -> None:
        verdict = self.verdict(question)
        if not verdict.allowed:
            told = f": {verdict.told}" if verdict.told else ""
            kind = Unanswered if verdict.is_outage else AmqpError
            raise kind(Code.ACCESS_REFUSED, f"{question} refused for user '{self.name}'{told}")

    def verdict(self, question: Question) -> Verdict:
        """Of the back ends other than the built-in users. Raises Undecided."""
        if self.has_expired():
            return Verdict(False, "its login has expired", "its login has expired")
        if known := self._known.get(question):
            now = self._chain.clock.steady
            if now < known[1]:
                return known[0]
            if now < min(self._answered_at + _MOMENT, known[1] + _LONGEST_GRACE):
                self._begin_asking(question, list(self.admission.sources))
                return known[0]
        unknown = []
        for source in self.admission.sources:
            verdict = self._at_once(source, question)
            if verdict is None:
                unknown.append(source)
            elif not verdict.allowed:
                return self._kept(question, verdict)
        if unknown:
            raise self._undecided(question, unknown)
        return self._kept(question, _ALLOWED)

    def _kept(self, question: Question, verdict: Verdict) -> Verdict:
        """The cache may forget an answer while a request that rests on it is half done."""
        if self._is_brief and len(self._known) < _MOST_FOR_A_REQUEST:
            self._known[question] = verdict, NEVER
        return verdict

    def _at_once(self, source: Source, question: Question) -> Verdict | None:
        if (allowed := source.rights.decide(question, self._variables)) is not None:
            return _ALLOWED if allowed else Verdict(False, f"{source.backend} does not allow it")
        known = self._chain.known(source, question, self._variables)
        return known[0] if known else None

    def _begin_asking(self, question: Question, sources: list[Source]) -> None:
        waiting = self._waiting
        if question not in waiting and len(waiting) < _MOST_QUESTIONS:
            waiting[question] = []
            self._chain.tasks.spawn(self._ask(question, sources, waiting, self._known))

    def _undecided(self, question: Question, sources: list[Source]) -> Undecided:
        self._begin_asking(question, sources)
        waiting = self._waiting
        callbacks = waiting[question if question in waiting else next(iter(waiting))]
        return Undecided(f"{question} is not decided yet for user '{self.name}'", callbacks.append)

    async def _ask(
        self,
        question: Question,
        sources: list[Source],
        waiting: dict[Question, list[Callable[[], None]]],
        known: dict[Question, tuple[Verdict, int]],
    ) -> None:
        chain, verdict = self._chain, _ALLOWED
        for source in sources:
            if verdict.allowed:
                verdict = await chain.ask(source, question, self._variables)
        with chain.turns:
            self._answered_at = now = chain.clock.steady
            until = now + max(chain.lifetime if verdict.allowed else 0, _MOMENT)
            known.pop(question, None)
            if len(known) >= (_MOST_FOR_A_REQUEST if self._is_brief else _MOST_ANSWERS):
                # A request goes on resting on its first answers.
                del known[next(reversed(known) if self._is_brief else iter(known))]
            known[question] = verdict, NEVER if self._is_brief else until
            if not self._is_brief:
                chain.make_channels_check(until + _LONGEST_GRACE)
            for callback in waiting.pop(question):
                chain.turns.soon(callback)
