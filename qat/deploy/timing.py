"""A file's time on LiteRT's default interpreter, as a whole and operator by operator."""

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from qat.errors import QatError
from qat.targets import DEFAULT_INTERPRETER
from qat.tflite.graph import Tensor
from qat.tflite.isolated import RuntimeFailure, RuntimeTimeout, isolated
from qat.tflite.pieces import Cutter, with_first_subgraph
from qat.tflite.reader import StoredModel, StoredSubgraph

_LEAST_CALLS = 3
_MOST_TENSOR_SIZE = 2**30  # a damaged shape must not fill the machine's memory
_WHOLE_NUMBERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_FRACTIONS = "float16", "float32", "float64", "complex64", "complex128"


class Timing(NamedTuple):
    """The seconds that one call takes."""

    median: float
    fastest: float
    calls: int


def time_file(
    model: StoredModel,
    threads: int = 1,
    seconds: float = 1.0,
    subgraph: int = 0,
    timeout: float | None = None,
) -> Timing:
    """Call it for about `seconds` in a child process, on made-up inputs and after a first call."""
    return _time_whole(model, subgraph, _Clock(threads, timeout), seconds)[0]


def time_operators(
    model: StoredModel,
    threads: int = 1,
    seconds: float = 2.0,
    subgraph: int = 0,
    timeout: float | None = None,
) -> dict[int, float]:
    """The median seconds of each operator, by its position, as a file of its own.

    Each is run on the results of those before it, and the time of a file with no operator is taken
    off. A WHILE has the time of all its turns. One that cannot run alone is left out, as is one
    that only unpacks a constant, which goes with its readers.
    """
    clock, stored = _Clock(threads, timeout), model.subgraphs[subgraph]
    _, inputs = _time_whole(model, subgraph, clock, 0)
    values = dict(zip(stored.inputs, inputs, strict=True))
    cutter, numbers = Cutter(model, subgraph), {t: i for i, t in enumerate(stored.tensors)}
    unpacking = _unpacking(model, stored)
    last_readers = {t: i for i, op in enumerate(stored.operators) for t in op.inputs}
    share = min(0.05, seconds / max(1, len(stored.operators)))
    idle = clock.time(cutter.cut([], {}, []), [], share)[0].median
    times = {}
    for position, operator in enumerate(stored.operators):
        ends = *operator.inputs, *operator.outputs
        if any(t.dtype == "resource" for t in ends) or all(
            t in unpacking for t in operator.outputs
        ):
            continue
        before = sorted({i for t in operator.inputs for i in unpacking.get(t, ())})
        read = [t for t in dict.fromkeys(operator.inputs) if not (t in unpacking or t.is_variable)]
        try:
            given = [values[t] if t in values else _made_up(t, 0) for t in read]
            shapes = {numbers[t]: x.shape for t, x in zip(read, given, strict=True)}
            piece = cutter.cut([*before, position], shapes, [numbers[t] for t in operator.outputs])
            timing, results = clock.time(piece, given, share)
        except RuntimeTimeout:
            raise
        except QatError:
            continue
        times[position] = max(0.0, timing.median - idle)
        values.update(zip(operator.outputs, results, strict=True))
        values = {t: x for t, x in values.items() if last_readers.get(t, -1) > position}
    return times


class _Clock(NamedTuple):
    threads: int
    timeout: float | None

    def time(
        self, content: bytes, inputs: Sequence[np.ndarray], seconds: float
    ) -> tuple[Timing, list[np.ndarray]]:
        """Also gives the outputs of the first call."""
        with isolated(
            DEFAULT_INTERPRETER, content, foreign=True, timeout=self.timeout, threads=self.threads
        ) as child:
            outputs = child.ask("run", inputs)
            child.timeout = self.timeout and _LEAST_CALLS * self.timeout + seconds
            times = child.ask("time", seconds, _LEAST_CALLS)
        return Timing(statistics.median(times), min(times), len(times)), outputs


def _time_whole(
    model: StoredModel, number: int, clock: _Clock, seconds: float
) -> tuple[Timing, list[np.ndarray]]:
    """Also gives the inputs. Ones suit a length, a mask or a divisor, and zeros suit any table."""
    content, inputs = with_first_subgraph(model, number), model.subgraphs[number].inputs
    require_plausible_sizes(model)
    ones, zeros = ([_made_up(tensor, index) for tensor in inputs] for index in (1, 0))
    try:
        return clock.time(content, ones, seconds)[0], ones
    except RuntimeFailure as error:
        if isinstance(error, RuntimeTimeout) or all(map(np.array_equal, ones, zeros)):
            raise
    return clock.time(content, zeros, seconds)[0], zeros


def require_plausible_sizes(model: StoredModel) -> None:
    for tensor in (t for each in model.subgraphs for t in each.tensors if t not in model.constants):
        if min(tensor.shape, default=0) < 0 or tensor.size > _MOST_TENSOR_SIZE:
            raise QatError(
                f"the file is damaged, or too large to run here: tensor {tensor.name[:60]!r} has "
                f"the shape {list(tensor.shape)}"
            )


def _made_up(tensor: Tensor, index: int) -> np.ndarray:
    """Random levels, fractions from 0 to 1, truths, or `index` for plain whole numbers."""
    generator = np.random.default_rng(0)
    if tensor.dtype in _FRACTIONS:
        return generator.random(tensor.shape, np.float32).astype(tensor.dtype)
    if tensor.dtype in ("int8", "uint8", "int16") and tensor.quantization:
        limits = np.iinfo(tensor.dtype)
        levels = generator.integers(limits.min, limits.max, tensor.shape, np.int32, endpoint=True)
        return levels.astype(tensor.dtype)
    if tensor.dtype in (*_WHOLE_NUMBERS, "bool"):
        return np.full(tensor.shape, index or tensor.dtype == "bool", tensor.dtype)
    raise QatError(f"no value can be made up for the {tensor.dtype} input {tensor.name[:60]!r}")


def _unpacking(model: StoredModel, subgraph: StoredSubgraph) -> dict[Tensor, Iterable[int]]:
    """The constants, each with the operators that unpack it, as from float16 or sparse weights."""
    found: dict[Tensor, Iterable[int]] = {t: () for t in subgraph.tensors if t in model.constants}
    for position, operator in enumerate(subgraph.operators):
        if operator.code in ("DEQUANTIZE", "DENSIFY") and all(t in found for t in operator.inputs):
            earlier = [i for t in operator.inputs for i in found[t]]
            found.update(dict.fromkeys(operator.outputs, (*earlier, position)))
    return found
