"""Reading settings and writing results."""

import io
import os
import secrets
from pathlib import Path
from typing import Any

from qat.errors import QatError


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Either `path` holds all of `content`, or it is as it was."""
    destination = Path(os.path.realpath(path))
    scratch = destination.parent / f".qat-{secrets.token_hex(8)}.tmp"
    try:
        if destination.exists() and not destination.is_file():  # a rename would replace a device
            kind = "Is a directory" if destination.is_dir() else "Not a regular file"
            raise QatError(f"cannot write {path}: {kind}")
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            with scratch.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(destination)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise QatError(f"cannot write {path}: {error.strerror}") from error


def parse_yaml(text: str | bytes, source: str) -> Any:
    from ruamel.yaml import YAML, YAMLError  # here, because training needs no YAML

    try:
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError) as error:  # ValueError: a date that does not exist
        raise QatError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from error


def write_yaml(path: str | os.PathLike[str], content: dict[str, Any]) -> None:
    from ruamel.yaml import YAML

    yaml, text = YAML(), io.BytesIO()
    yaml.dump(content, text)
    write_atomically(path, text.getvalue())


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        content = parse_yaml(Path(path).read_bytes(), str(path))
    except OSError as error:
        raise QatError(f"cannot read {path}: {error.strerror}") from error
    if not isinstance(content, dict):
        found = "is empty" if content is None else f"holds a {type(content).__name__}"
        raise QatError(f"{path} {found}. It must hold lines of the form 'key: value'.")
    return content
