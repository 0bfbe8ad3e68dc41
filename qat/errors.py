"""What the library raises. Users need only `QatError` and `QatWarning`."""

import difflib
from collections.abc import Iterable


class QatError(Exception):
    """A refusal. The message names the module, the cause and the way out."""


class ForwardError(QatError):
    """The float model itself fails on some arguments. The message is that of its error."""


class QatWarning(UserWarning):
    """Something works, but not in the way that the caller may assume."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> QatError:
    """The error for a name that is not among `known`, suggesting the nearest one."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
    return QatError(f"unknown {kind} {name!r}. {hint}")


def some_of(items: Iterable[str], noun: str, shown: int = 3) -> str:
    """The first few of like findings, and a count of the others: `a, b, c and 22 more layers`."""
    distinct = list(dict.fromkeys(items))
    text, others = ", ".join(distinct[:shown]), len(distinct[shown:])
    return f"{text} and {others} more {noun}{'s' if others > 1 else ''}" if others else text
