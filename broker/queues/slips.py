"""Unknown arguments that are one slip from a known one. Like any unknown one, they are ignored."""

from collections.abc import Collection

from leveret.protocol.tables import Table


def slips(arguments: Table, known: Collection[str]) -> list[str]:
    """A phrase for each, such as follows "the queue has"."""
    return [
        f"the unknown argument {name!r}, which has no effect; did you mean {meant!r}?"
        for name in arguments
        if name not in known and (meant := _meant(name, known))
    ]


def _meant(name: str, known: Collection[str]) -> str | None:
    plain = name.lower().replace("_", "-")
    if not plain.startswith("x"):
        return None
    return next((each for each in known if _is_within_a_slip(plain, each)), None)


def _is_within_a_slip(typed: str, word: str) -> bool:
    """A slip is one letter too many, too few or wrong, or two that have changed places."""
    if abs(len(typed) - len(word)) > 1:
        return False
    while typed and word and typed[0] == word[0]:
        typed, word = typed[1:], word[1:]
    return typed[1:] in (word, word[1:]) or typed in (word[1:], word[1::-1] + word[2:])
