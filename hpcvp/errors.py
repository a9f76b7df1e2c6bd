"""The one exception that stands for a user's mistake, and help with wording it."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Bad input. The message is one line that names the file, the cause and the remedy."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The remedy for an unknown name: the nearest known one, or else all of them."""
    names = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), names, n=1)
    return f"did you mean '{names[near[0]]}'?" if near else f"use one of {', '.join(names.values())}"


def explain(error: Exception, where: object) -> str:
    """One line on why an item of a batch failed, whatever was raised."""
    if isinstance(error, InputError):
        return one_line(error)
    if isinstance(error, OSError | MemoryError):
        return f"{where}: cannot be read ({getattr(error, 'strerror', None) or one_line(error)}); check the file"
    return f"{where}: internal error ({type(error).__name__}: {one_line(error)}); please report it with this file"


def one_line(error: BaseException) -> str:
    """A library's complaint, fit to quote inside our own one-line message."""
    return " ".join(str(error).split()) or type(error).__name__
