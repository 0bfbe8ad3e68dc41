"""Reading settings and writing results."""

import io
import math
import os
import secrets
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from qat.errors import QatError

if sys.platform != "win32":
    import fcntl

MOST_YAML_BYTES, MOST_YAML_DEPTH = 2**16, 20
_SCRATCH = ".qat-{}.tmp"


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Either `path` holds all of `content`, or it is as it was."""
    destination = Path(os.path.realpath(path))
    try:
        if destination.exists() and not destination.is_file():  # a rename would replace a device
            kind = "Is a directory" if destination.is_dir() else "Not a regular file"
            raise QatError(f"cannot write {path}: {kind}")
        destination.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(destination.parent)
        with _scratch_file(destination.parent) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # which renames no open file
                file.close()
            Path(file.name).replace(destination)
    except OSError as error:
        raise QatError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def _scratch_file(folder: Path) -> Iterator[IO[bytes]]:
    """A new file, locked for as long as this process is alive to finish it."""
    while True:
        path = folder / _SCRATCH.format(secrets.token_hex(8))
        try:
            with path.open("xb") as file:
                if sys.platform != "win32":
                    with suppress(OSError):  # some file systems have no locks
                        fcntl.flock(file, fcntl.LOCK_EX)
                if path.exists():  # or another writer removed it before it was locked
                    yield file
                    return
        finally:
            path.unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    """Remove the scratch files of writers that were killed, and none that is still in use."""
    for path in folder.glob(_SCRATCH.format("[0-9a-f]" * 16)):
        with suppress(OSError):
            if sys.platform == "win32":  # which removes no open file
                path.unlink()
            elif path.is_file():
                with path.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    path.unlink()


def parse_yaml(text: str | bytes, source: str) -> Any:
    from ruamel.yaml import YAML, YAMLError  # here, because training needs no YAML

    if len(text) > MOST_YAML_BYTES:
        raise QatError(
            f"{source} has over {MOST_YAML_BYTES:,} bytes, which is too many for settings"
        )
    try:
        _check_extent(YAML(typ="safe", pure=True).parse(text), source)
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, TypeError, ValueError) as error:  # as for a date that does not exist
        raise QatError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from error


def _check_extent(events: Iterable[Any], source: str) -> None:
    """An alias counts for all that it repeats, or a few lines could stand for gigabytes."""
    count, opened, sizes = 0.0, [], dict[str, float]()
    for event in events:
        kind = type(event).__name__
        count += sizes.get(event.anchor, 1) if kind == "AliasEvent" else 1
        if kind in ("MappingStartEvent", "SequenceStartEvent"):
            opened.append((event.anchor, count))
            sizes[event.anchor] = math.inf  # inside itself, it has no end
        elif kind in ("MappingEndEvent", "SequenceEndEvent"):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        if len(opened) > MOST_YAML_DEPTH:
            raise QatError(f"{source} is nested over {MOST_YAML_DEPTH} deep")
        if count > MOST_YAML_BYTES:
            raise QatError(f"the aliases in {source} stand for over {MOST_YAML_BYTES:,} values")


def write_yaml(path: str | os.PathLike[str], content: dict[str, Any]) -> None:
    from ruamel.yaml import YAML

    yaml, text = YAML(), io.BytesIO()
    yaml.dump(content, text)
    write_atomically(path, text.getvalue())


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with Path(path).open("rb") as file:
            content = parse_yaml(file.read(MOST_YAML_BYTES + 1), str(path))
    except OSError as error:
        raise QatError(f"cannot read {path}: {error.strerror}") from error
    if not isinstance(content, dict):
        found = "is empty" if content is None else f"holds a {type(content).__name__}"
        raise QatError(f"{path} {found}. It must hold lines of the form 'key: value'.")
    return content
