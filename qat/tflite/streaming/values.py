"""What a tensor of the whole sequence becomes in a streaming graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum

from qat.tflite.builder import Builder
from qat.tflite.graph import Operator, Tensor


class Obstacle(Exception):
    """Why a node cannot stream, as a sentence about "it"."""


class NeedsMoreFrames(Exception):
    """A stride does not divide the frames of a call."""

    def __init__(self, factor: int) -> None:
        self.factor = factor


@dataclass(frozen=True)
class Frames:
    """A tensor that grows with time. At call `c`, it starts at frame `c * count - delay`.

    Frames with a negative number hold anything. Left padding puts frames before the first call's.
    Those are the `head`, which holds all frames before call `start`, and is right only in that
    call. So what the earlier calls hold does not matter.
    """

    tensor: Tensor
    axis: int
    length: int  # of the whole sequence that was lowered
    delay: int = 0
    repeats: int = 1  # of the sequence along the axis, as in [batch * time, features]
    head: Tensor | None = None
    start: int = 0

    @property
    def count(self) -> int:
        return self.count_in(self.tensor)

    def count_in(self, piece: Tensor) -> int:
        return piece.shape[self.axis] // self.repeats

    @property
    def first_whole_call(self) -> int:
        """The first call all of whose frames are right."""
        return max(self.start, -(-self.delay // self.count))


class Moment(Enum):
    ALWAYS = "it does not depend on the frames"
    LATEST = "it is that of the sequence so far"


@dataclass(frozen=True)
class Fixed:
    """A tensor of one size. One that is made from the first frames is right in one call alone."""

    tensor: Tensor
    moment: Moment | int = Moment.ALWAYS


@dataclass(frozen=True)
class Scan(Operator):
    """Stands for a recurrent layer until the length of a call is known.

    Inputs are a [time, batch, features] tensor and the initial states. Outputs are the layer's,
    and the final states.
    """

    code = "SCAN"

    lower: Callable[[Builder, Sequence[Tensor]], list[Tensor]] = field(compare=False)
    state_names: tuple[str, ...]
    given: tuple[bool, ...]  # which states `forward` takes, so that the file's own replace them
    obstacle: str | None
