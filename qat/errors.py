"""What the library raises. Users need only `QatError` and `QatWarning`."""

import difflib
import functools
from collections.abc import Iterable

from qat.troubleshooting import entry_for, see


class _Explained(Exception):
    """Leads to its entry in the manual. `str()` is the message alone, for code that matches it."""

    def _pointer(self) -> str:
        return see(entry_for(str(self)))

    @functools.cached_property
    def __notes__(self) -> list[str]:  # type: ignore[override]
        """A traceback prints these. Many errors are caught inside the library, and need none."""
        return [self._pointer()]


class QatError(_Explained):
    """A refusal. The message names the module, the cause and the way out.

    Its `__notes__`, which a traceback prints, name its entry in docs/troubleshooting.md.

    Example:
        >>> try:
        ...     qat.Config(weights="int2")
        ... except qat.QatError as error:
        ...     print(error)
        weights='int2' is not supported. Use 'int8' or 'int4'.
    """


class ForwardError(QatError):
    """The float model itself fails on some arguments. The message is that of its error."""

    def _pointer(self) -> str:
        return see("the-forward-pass-fails")


class QatWarning(_Explained, UserWarning):
    """A `UserWarning` that something works, but not in the way that the caller may assume.

    It is shown with its entry in docs/troubleshooting.md. Filters and `str()` see the message
    alone.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=qat.QatWarning):
        ...     y = qat.prepare(nn.Linear(8, 2)).eval()(torch.randn(1, 8))  # in float, as yet
    """

    def __format__(self, spec: str) -> str:
        """`warnings` shows a warning in this form, and without its notes."""
        return format(with_pointer(self), spec)


def with_pointer(problem: QatError | QatWarning) -> str:
    """The message and then its entry, for where no traceback is printed."""
    return f"{str(problem).removesuffix('.')}. {problem._pointer()}"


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
