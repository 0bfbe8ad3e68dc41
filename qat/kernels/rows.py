"""Evaluates an `Expression` in one pass over its inputs, or one launch.

Its numbers are arguments of the kernels, so new scales or sizes compile nothing.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qat.kernels.expressions import NUMBERS_PER_STEP, Code, Expression
from qat.kernels.fast_paths import on_gpu
from qat.kernels.memory import flat_array, laid_out_as
from qat.numerics.resident import resident

MOST_INPUTS = 3
MOST_STEPS = 160  # Triton unrolls them
WIDEST_ROW = 4096  # which a GPU holds in registers


def inputs_of(expression: Expression) -> list[Any]:
    return [step.source for step in expression.steps() if step.code is Code.INPUT]


def fits_one_kernel(expression: Expression) -> bool:
    steps = expression.steps()
    matrices = {step.matrix for step in steps if step.matrix}
    fits = len(matrices) <= 1 and all(width <= WIDEST_ROW for _, width in matrices)
    return fits and len(steps) <= MOST_STEPS and 0 < len(inputs_of(expression)) <= MOST_INPUTS


class RowKernel:
    """Called with the tensors that `inputs_of` names, in that order."""

    def __init__(self, expression: Expression, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self._steps, self._shape, self._dtype = expression.steps(), shape, dtype
        matrix = next((step.matrix for step in self._steps if step.matrix), None)
        self._is_elementwise, self._matrix = not matrix, matrix or (expression.size, 1)
        self._inputs = [step for step in self._steps if step.code is Code.INPUT]
        tables = {step.source: None for step in self._steps if step.code is Code.LOOK_UP}
        self._tables, starts = _joined(*tables)
        # A step's last number is where its vector or table starts. The vectors follow the numbers.
        numbers, vectors = list[int](), list[Tensor]()
        for step in self._steps:
            own = step.numbers
            if step.code is Code.LOOK_UP:
                own = *own, starts[step.source]
            elif step.code is Code.VECTOR:
                own = (NUMBERS_PER_STEP * len(self._steps) + len(vectors) * self._matrix[1],)
                vectors.append(step.source)
            numbers += [*own, *[0] * (NUMBERS_PER_STEP - len(own))]
        self._numbers = torch.cat(
            [torch.tensor(numbers, dtype=torch.int32, device="cpu"), *vectors]
        )

    def __call__(self, *inputs: Tensor) -> Tensor:
        if [x.numel() for x in inputs] != [step.size for step in self._inputs]:
            raise ValueError(f"inputs of shapes {[x.shape for x in inputs]} do not fit the graph")
        if any(x.device != inputs[0].device for x in inputs):
            raise ValueError(f"inputs are on several devices: {[x.device for x in inputs]}")
        if self._is_elementwise and all(x.shape == self._shape for x in inputs):
            result = torch.empty_like(inputs[0], dtype=self._dtype)
            dense = [laid_out_as(result, x) for x in inputs]
        else:
            result = inputs[0].new_empty(self._shape, dtype=self._dtype)
            dense = [x.contiguous() for x in inputs]
        dense += dense[:1] * (MOST_INPUTS - len(dense))
        (self._on_gpu if on_gpu(result) else self._on_cpu)(dense, result)
        return result

    def _on_gpu(self, inputs: Sequence[Tensor], result: Tensor) -> None:
        from qat_triton_kernels.rows import launch_rows  # here, because Triton is slow to import

        constants = resident(self._numbers, result.device), resident(self._tables, result.device)
        with torch.cuda.device_of(result):
            launch_rows(inputs, result, *constants, *self._matrix, self._gpu_steps)

    def _on_cpu(self, inputs: Sequence[Tensor], result: Tensor) -> None:
        from qat.kernels.cpu import rows as cpu_rows

        tensors, (rows, width) = (*inputs, result), self._matrix
        addresses = tuple(x.data_ptr() for x in tensors)
        sizes = tuple(x.element_size() for x in tensors)
        constants = self._cpu_steps, flat_array(self._numbers), flat_array(self._tables)
        cpu_rows.evaluate(rows * width, addresses, sizes, *constants, rows, width)

    def _operands(self, step: Expression, places: dict[Expression, int]) -> tuple[int, int]:
        if step.code is Code.INPUT:
            return self._inputs.index(step), 0
        first, second, *_ = *(places[x] for x in step.operands), 0, 0
        return first, second

    def _is_wide(self, step: Expression) -> int:
        return int(step.size > self._matrix[0])

    @functools.cached_property
    def _gpu_steps(self) -> str:
        places = {step: place for place, step in enumerate(self._steps, 1)}
        lines = ((x.code.name, self._is_wide(x), *self._operands(x, places)) for x in places)
        return "\n".join(" ".join(map(str, line)) for line in lines)

    @functools.cached_property
    def _cpu_steps(self) -> np.ndarray:
        """With a buffer for each result. Buffers are used again, so that they stay in the cache."""
        last_readers = {x: step for step in self._steps for x in step.operands}
        places: dict[Expression, int] = {}
        rows, taken = [], set[int]()
        for step in self._steps:
            places[step] = min(set(range(len(taken) + 1)) - taken)
            rows.append(
                (step.code, self._is_wide(step), *self._operands(step, places), places[step])
            )
            taken.add(places[step])
            taken -= {places[x] for x in step.operands if last_readers[x] is step}
        return np.array(rows, np.int64)


@functools.lru_cache(maxsize=64)
def _joined(*tables: Tensor) -> tuple[Tensor, dict[Tensor, int]]:
    """The tables as one, and where each starts. The steps of a recurrent layer so share theirs."""
    parts = [
        torch.zeros(1, dtype=torch.int32, device="cpu"),
        *(x.to("cpu", torch.int32) for x in tables),
    ]
    return torch.cat(parts), dict(
        zip(tables, np.cumsum(list(map(len, parts))).tolist(), strict=False)
    )
