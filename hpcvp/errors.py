"""The exception that stands for a user's mistake, and help with wording it."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Bad input. The message is one line that names the file, the cause and the remedy."""


class Skipped(InputError):
    """An input that is rightly no quasar's spectrum, such as a sky fibre. In a batch it is not a failure."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The remedy for an unknown name: the nearest known one, or else all of them."""
    names = list(known)
    folded = [name.lower() for name in names]
    near = difflib.get_close_matches(word.lower(), folded, n=1)
    alike = " or ".join(f"'{name}'" for name in names if [name.lower()] == near)
    return f"did you mean {alike}?" if near else f"use one of {', '.join(names)}"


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
