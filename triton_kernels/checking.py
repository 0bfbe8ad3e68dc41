"""Compares pieces of memory with their copies, and looks through operands for NaN and infinity."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

MOST_OPERANDS = 3  # a recurrent layer's input and states
PIECE = 2**14  # words that one program compares
BLOCK_SIZE = 2048


@triton.jit
def _not_finite(
    x: tl.tensor, count: tl.tensor, first: tl.tensor, step: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """1 if any of every `step`-th block is not, and else 0."""
    faults = tl.zeros((BLOCK,), tl.int32)
    for block in range(first, tl.cdiv(count, BLOCK), step):
        offset = (tl.full((), 0, tl.int64) + block) * BLOCK + tl.arange(0, BLOCK)
        is_finite = tl.abs(tl.load(x + offset, offset < count, other=0.0)) < float("inf")
        faults |= tl.where(is_finite, 0, 1)
    return tl.max(faults)


@triton.jit(do_not_specialize=["start", "lookers"])
def check_kernel(
    answers: tl.tensor,
    pieces: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    first_count: tl.tensor,
    second_count: tl.tensor,
    third_count: tl.tensor,
    start: tl.tensor,
    lookers: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Each program writes one answer. That of the first `lookers` has a bit for each operand."""
    program = tl.program_id(0)
    if program < lookers:
        answer = _not_finite(first, first_count, program, lookers, BLOCK)
        answer += 2 * _not_finite(second, second_count, program, lookers, BLOCK)
        answer += 4 * _not_finite(third, third_count, program, lookers, BLOCK)
    else:
        row = pieces + 3 * (program - lookers)
        now = tl.load(row).to(tl.pointer_type(tl.int32))
        before = tl.load(row + 1).to(tl.pointer_type(tl.int32))
        count, faults = tl.load(row + 2).to(tl.int32), tl.zeros((BLOCK,), tl.int32)
        for begin in range(0, count, BLOCK):
            j = begin + tl.arange(0, BLOCK)
            is_same = tl.load(now + j, j < count, other=0) == tl.load(
                before + j, j < count, other=0
            )
            faults |= tl.where(is_same, 0, 1)
        answer = tl.max(faults)
    tl.store(answers + start + program, answer.to(tl.float32))


def lookers_for(operands: Sequence[Tensor]) -> int:
    """Enough programs to fill a GPU, and few enough that their answers are soon read."""
    return min(256, 1 + max(x.numel() for x in operands) // PIECE)


def launch_check(
    answers: Tensor, start: int, lookers: int, operands: Sequence[Tensor], pieces: Tensor
) -> None:
    """It fills `answers` from `start`. `pieces` are rows of two addresses and a count of words."""
    spare = MOST_OPERANDS - len(operands)
    check_kernel[(lookers + len(pieces),)](
        *(answers, pieces, *operands, *[operands[0]] * spare),
        *(*(x.numel() for x in operands), *[0] * spare),
        *(start, lookers, BLOCK_SIZE),
    )
