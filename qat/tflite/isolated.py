"""A runtime in a child process, where it can neither end ours nor write to the terminal.

The child is a plain script. `multiprocessing` would either run the user's main module again, or
fork a process that CUDA and OpenMP have made unsafe to fork.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import IO, Any, cast

from qat.errors import QatError
from qat.tflite import interpreters
from qat.tflite.target import Target


class RuntimeFailure(QatError):
    """A runtime refused the file, failed a call, or took its process down."""


class RuntimeTimeout(RuntimeFailure):
    """A runtime gave no answer in the time allowed, and was stopped."""


def environment_with_our_packages() -> dict[str, str]:
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry)
    return {**os.environ, "PYTHONSAFEPATH": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": path}


def describe_exit(code: int) -> str:
    cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
    return f"it ended its process ({cause})"


def describe_timeout(seconds: float) -> str:
    return f"it was stopped after {seconds:g} s with no answer"


class Child:
    """On this Python with its packages, or on another `python` with that one's own."""

    timeout: float | None = None  # in seconds, for each answer

    def __init__(self, target: Target, python: str | None = None) -> None:
        self._title = f"{target.title} of {python}" if python else target.title
        environment = environment_with_our_packages()
        for name in ("PYTHONPATH", "PYTHONHOME") if python else ():
            environment.pop(name, None)
        try:
            self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self.process = subprocess.Popen(
                [python or sys.executable, interpreters.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=environment,
            )
        except OSError as error:
            raise RuntimeFailure(f"cannot start a process for {self._title}: {error}") from error
        self._requests = cast(IO[bytes], self.process.stdin)
        self._replies = cast(IO[bytes], self.process.stdout)
        self.stop = weakref.finalize(self, _stop, self.process, self._log)
        for line in self._replies:  # a site's start-up code may print first
            if line.endswith(interpreters.GREETING):
                return
        if python:
            last = "".join(self.printed().strip().splitlines()[-1:]) or "it printed nothing"
            self.stop()
            raise RuntimeFailure(f"{python} is not a Python with NumPy: {last}")

    def ask(self, method: str, *arguments: Any) -> Any:
        verb = "load" if method in ("load", "describe") else "run"
        is_late = threading.Event()

        def give_up() -> None:
            is_late.set()
            self.process.kill()

        watchdog = threading.Timer(self.timeout or 0, give_up)
        if self.timeout:
            watchdog.start()
        try:
            interpreters.send((method, arguments), self._requests)
            failure, result = pickle.load(self._replies)
        except (OSError, EOFError, pickle.UnpicklingError):
            code = self.process.wait()
            if is_late.is_set():
                late = describe_timeout(watchdog.interval)
                raise RuntimeTimeout(f"{self._title} cannot {verb} the file: {late}") from None
            failure = describe_exit(code)
        finally:
            watchdog.cancel()
        if failure is None:
            return result
        said = [line for line in self.printed().splitlines() if not line.startswith("INFO")]
        details = " ".join("; ".join([failure.strip(" .\n"), *filter(None, said[:3])]).split())
        raise RuntimeFailure(f"{self._title} cannot {verb} the file: {details}")

    def printed(self) -> str:
        """What the child has printed since this was last asked."""
        self._log.seek(0)
        text = self._log.read().decode(errors="replace")
        self._log.seek(0)
        self._log.truncate()
        return text


def _stop(process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    process.kill()
    with contextlib.suppress(OSError), process, log:  # leaving closes the pipes and waits
        pass


# A start takes 0.2 s, so a child that is still sound is kept for the next file.
_idle: dict[tuple[int, Target, bool, str | None], Child] = {}


def _take(
    target: Target, foreign: bool, python: str | None, timeout: float | None = None
) -> tuple[Any, Child]:
    key = os.getpid(), target, foreign, python  # a fork must not talk to its parent's children
    child = _idle.pop(key, None)
    child = child if child and child.process.poll() is None else Child(target, python)
    child.timeout = timeout
    return key, child


def release_on(python: str, target: Target) -> str | None:
    """The target's package as another Python has it, such as "ai_edge_litert 2.4.1 on aarch64"."""
    key, child = _take(target, False, python)
    release: str | None = child.ask("describe", target.interpreter.package)
    _idle[key] = child
    return release


@contextlib.contextmanager
def isolated(
    target: Target,
    content: bytes,
    *,
    foreign: bool = False,
    keep_all: bool = False,
    python: str | None = None,
    timeout: float | None = None,
    **options: Any,
) -> Iterator[Child]:
    """A child with the file loaded. `options` go to the interpreter, and each answer may take
    `timeout` seconds.

    A `foreign` file was made for another target. It may corrupt the runtime's memory without a
    crash, so it never shares a child with files that are at home.
    """
    if python is None:
        target.require_installed()
    key, child = _take(target, foreign, python, timeout)
    try:
        options = {**target.interpreter.options, "keep_all": keep_all, **options}
        child.ask("load", target.interpreter.kind, content, options)
        yield child
    except BaseException as error:
        if isinstance(error, RuntimeFailure) and foreign and child.process.poll() is None:
            _idle[key] = child
        else:
            child.stop()
        raise
    with contextlib.suppress(RuntimeFailure):
        child.ask("unload")
        child.printed()
        _idle[key] = child
