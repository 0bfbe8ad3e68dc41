"""Reads back what `log` wrote."""

import os
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from qat.diagnosis.logging import PREFIX
from qat.errors import QatError

Series = list[tuple[int, float]]  # steps and values


def read_history(folder: str | os.PathLike[str]) -> dict[str, dict[str, Series]]:
    """By layer and quantity. A run that starts again replaces what was logged from that step on."""
    try:
        files = sorted(p for p in Path(folder).iterdir() if "tfevents" in p.name and p.is_file())
        scalars = [scalar for path in files for scalar in _scalars(path)]
    except OSError as error:
        raise QatError(f"cannot read the logs in {folder}: {error.strerror}") from error
    history: dict[str, dict[str, Series]] = defaultdict(dict)
    for _, tag, step, value in sorted(scalars, key=lambda scalar: scalar[0]):
        quantity, _, layer = tag.removeprefix(PREFIX).partition("/")
        series = history[layer].setdefault(quantity, [])
        while series and series[-1][0] >= step:
            series.pop()
        series.append((step, value))
    return dict(history)


def _scalars(path: Path) -> Iterator[tuple[float, str, int, float]]:
    """TensorBoard's own reader sums every byte in Python, which takes minutes on a long run."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    # A record is its length, a checksum, an event and a checksum. A kill may cut the last short.
    with path.open("rb") as file:
        end = path.stat().st_size
        while len(header := file.read(12)) == 12:
            (length,) = struct.unpack_from("<Q", header)
            if file.tell() + length + 4 > end:
                return
            try:
                event = Event.FromString(file.read(length + 4)[:-4])
            except DecodeError:
                return
            for value in event.summary.value:
                if value.tag.startswith(PREFIX) and value.HasField("simple_value"):
                    yield event.wall_time, value.tag, event.step, value.simple_value
