"""Topic exchanges: a trie of the patterns' words, walked along all live branches at once.

A node joins each step at most once, so no pattern can cost more than words times nodes.
"""

from typing import final

from leveret.broker.core.message import Message
from leveret.broker.routing.destinations import Binding
from leveret.broker.routing.matchers import Matcher


def _words(key: str) -> list[str]:
    return key.split(".") if key else []


@final
class _Node:
    def __init__(self, repeats: bool) -> None:
        self.repeats = repeats  # It stands for `#`, which takes any number of words.
        self.words: dict[str, _Node] = {}
        self.star: _Node | None = None
        self.hash: _Node | None = None
        self.bindings: dict[Binding, None] = {}
        self.step = 0

    def child(self, word: str) -> "_Node | None":
        return self.star if word == "*" else self.hash if word == "#" else self.words.get(word)

    def set_child(self, word: str, child: "_Node | None") -> None:
        if word == "*":
            self.star = child
        elif word == "#":
            self.hash = child
        elif child is None:
            del self.words[word]
        else:
            self.words[word] = child

    def is_empty(self) -> bool:
        return not self.bindings and not self.words and self.star is None and self.hash is None


@final
class TopicMatcher(Matcher):
    def __init__(self) -> None:
        super().__init__(False)
        self._root = _Node(False)
        self._step = 0

    def _path(self, words: list[str]) -> list[_Node]:
        path = [self._root]
        for word in words:
            node = path[-1].child(word)
            if node is None:
                node = _Node(word == "#")
                path[-1].set_child(word, node)
            path.append(node)
        return path

    def add(self, binding: Binding) -> None:
        self._path(_words(binding.key))[-1].bindings[binding] = None

    def remove(self, binding: Binding) -> None:
        words = _words(binding.key)
        path = self._path(words)
        del path[-1].bindings[binding]
        while words and path.pop().is_empty():
            path[-1].set_child(words.pop(), None)

    def match(self, key: str, message: Message, found: list[Binding]) -> None:
        live: list[_Node] = []
        self._step += 1
        self._enter(self._root, live)
        first = 0
        for word in _words(key):
            self._step += 1
            end = len(live)
            for which in range(first, end):
                node = live[which]
                if node.words:
                    self._enter(node.words.get(word), live)
                self._enter(node.star, live)
                if node.repeats:
                    self._enter(node, live)
            first = end
        for which in range(first, len(live)):
            if live[which].bindings:
                found.extend(live[which].bindings)

    def _enter(self, node: _Node | None, live: list[_Node]) -> None:
        while node is not None and node.step != self._step:
            node.step = self._step
            live.append(node)
            node = node.hash  # It may take no word at all.
