"""Headers exchanges. Bindings are filed by header, so a message only meets likely ones."""

from typing import Final, final

from leveret.broker.core.message import Message
from leveret.broker.routing.matchers import Matcher
from leveret.broker.routing.resources import Binding
from leveret.protocol.errors import precondition_failed
from leveret.protocol.properties import get_headers
from leveret.protocol.tables import VOID, Field, as_text, canonical, to_python, type_name

_MODES: Final = ("all", "any", "all-with-x", "any-with-x")


@final
class _Rule:
    def __init__(self, binding: Binding) -> None:
        mode = as_text(binding.arguments.get("x-match")) or "all"
        self.binding = binding
        self.needs_all = mode.startswith("all")
        self.wanted = {
            name: canonical(field)
            for name, field in binding.arguments.items()
            if name != "x-match" and (mode.endswith("-with-x") or not name.startswith("x-"))
        }
        self.filed_under: list[str] = []

    def holds_for(self, headers: dict[str, Field]) -> bool:
        for name, wanted in self.wanted.items():
            # A void value asks only that the header be there.
            if name not in headers or (wanted != VOID and headers[name] != wanted):
                return False
        return True


@final
class HeadersMatcher(Matcher):
    def __init__(self) -> None:
        super().__init__(True)
        self._rules: dict[Binding, _Rule] = {}
        self._unconditional: dict[Binding, None] = {}
        self._filed: dict[str, dict[Field, dict[_Rule, None]]] = {}

    def check(self, binding: Binding) -> None:
        field = binding.arguments.get("x-match")
        if field is None:
            return
        mode = as_text(field)
        if mode is None:
            raise precondition_failed(
                f"Invalid x-match field type {type_name(field)} (value {to_python(field)}); "
                "expected longstr"
            )
        if mode not in _MODES:
            raise precondition_failed(
                f'Invalid x-match field value <<"{mode}">>; '
                "expected all, any, all-with-x, or any-with-x"
            )

    def add(self, binding: Binding) -> None:
        rule = self._rules[binding] = _Rule(binding)
        rule.filed_under = list(rule.wanted)
        if rule.needs_all and not rule.wanted:
            self._unconditional[binding] = None
        elif rule.needs_all:
            # Any one of its headers would do; the least crowded keeps look-ups short.
            crowds = [
                (len(self._filed.get(name, {}).get(wanted, {})), name)
                for name, wanted in rule.wanted.items()
            ]
            rule.filed_under = [min(crowds)[1]]
        for name in rule.filed_under:
            self._filed.setdefault(name, {}).setdefault(rule.wanted[name], {})[rule] = None

    def remove(self, binding: Binding) -> None:
        rule = self._rules.pop(binding)
        self._unconditional.pop(binding, None)
        for name in rule.filed_under:
            by_value = self._filed[name]
            del by_value[rule.wanted[name]][rule]
            if not by_value[rule.wanted[name]]:
                del by_value[rule.wanted[name]]
            if not by_value:
                del self._filed[name]

    def match(self, key: str, message: Message, found: list[Binding]) -> None:
        found.extend(self._unconditional)
        headers = {name: canonical(field) for name, field in get_headers(message.header).items()}
        for name, field in headers.items():
            by_value = self._filed.get(name)
            if by_value is not None:
                self._try(by_value.get(field), headers, found)
                self._try(by_value.get(VOID), headers, found)

    def _try(
        self, rules: dict[_Rule, None] | None, headers: dict[str, Field], found: list[Binding]
    ) -> None:
        if rules is not None:
            for rule in rules:
                if not rule.needs_all or rule.holds_for(headers):
                    found.append(rule.binding)
