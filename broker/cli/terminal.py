"""What the client commands share about the terminal and the pipes around them."""

import io
import os
import sys


def printable(text: str) -> str:
    """A name must not steer the terminal, nor add a column or a row to a table."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def escape_unencodable() -> None:
    """Not every locale has the letters of every name."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def amount(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def abandon_stdout() -> None:
    """Keep the interpreter from flushing into a closed pipe again as it exits."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, sys.stdout.fileno())
    os.close(nowhere)
