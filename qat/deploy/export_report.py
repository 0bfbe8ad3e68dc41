"""What `export` tells its caller."""

import warnings
from collections import Counter
from dataclasses import dataclass, field, replace

from torch import Tensor

from qat.checks.distance import describe_distance
from qat.deploy.feedback import doubtful_pairs, mismatched_states
from qat.errors import QatError, QatWarning
from qat.execute.lowered import Lowered
from qat.graph.passes.masks import mask_arguments
from qat.intercept.forward import Arguments
from qat.model.prepared import Prepared
from qat.targets import RUNTIMES, TARGETS, needs
from qat.tflite import graph
from qat.tflite.agreement.proofs import faults
from qat.tflite.agreement.report import EXACT, describe_exactness, exactness, without_embedded
from qat.tflite.arena import measure_arena
from qat.tflite.c_array import is_source, prefix
from qat.tflite.target import Target
from qat.tflite.variables import with_variables

_SOURCE_OPENER = (
    "{0}_resolver resolver;",
    "{0}_add_ops(resolver);",
    "tflite::MicroInterpreter interpreter(tflite::GetModel({0}_data), resolver, arena, size);",
)
_SOURCE_OPENER_WITH_VARIABLES = (
    *_SOURCE_OPENER[:2],
    "auto* allocator = tflite::MicroAllocator::Create(arena, size);",
    "auto* variables = tflite::MicroResourceVariables::Create(allocator, {0}_variable_count);",
    "tflite::MicroInterpreter interpreter(",
    "    tflite::GetModel({0}_data), resolver, allocator, variables);",
)


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of the file. If it has a scale, real = scale * (integer - zero_point).

    Attributes:
        name: Its name in the signature.
        shape: Its shape in the file.
        dtype: Its type, such as "int8".
        scale: The real value of one step, or None if it is not quantized.
        zero_point: The integer that stands for zero, or None.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    scale: float | None
    zero_point: int | None

    def __str__(self) -> str:
        quantization = (
            f", scale {self.scale:.9g}, zero point {self.zero_point}" if self.scale else ""
        )
        return f"{self.name}: {self.dtype}{list(self.shape)}{quantization}"


@dataclass(frozen=True)
class Signature:
    """One of a file's signatures.

    Attributes:
        inputs: A `TensorInfo` for each input, in order.
        outputs: The same for each output.
    """

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]


@dataclass(frozen=True)
class ExportReport:
    """What `export` wrote. It prints as a short report, with the code that opens the file.

    Attributes:
        path: Where the file is.
        bytes: The size of the TFLite file.
        target: The `Config`'s target.
        inputs: A `TensorInfo` for each input, in order.
        outputs: The same for each output.
        ops: A count of the file's operators, by name.
        notes: What else to know, such as a layer in float or an argument that was left out.
        states: For each state's input, the output that feeds it at the next call. Each state starts
            at its zero point.
        variables: A `TensorInfo` for each state inside the file.
        frames_per_call: How many frames a call of a streaming file takes.
        delays: For each output that looks ahead, how many of its frames come before the sequence's
            first one, and are to be dropped.
        arena_bytes: TensorFlow Lite Micro's tensor arena, or None unless that is a target and is
            installed. It is measured with this host's 64-bit pointers, so a 32-bit device needs
            somewhat less.
        device_arena_bytes: The same with CMSIS-NN's scratch space. A C array states this size.
        mismatches: The elements in which the file differs from `eval()`, on a few real rows. It is
            None if that was not measured, and a note then says why.
        snr_db: The worst output's signal-to-noise ratio against the float model on those rows, or
            None.
        runtimes: "exact" for each runtime that provably gives the integers of `eval()` on every
            input, and otherwise the first layer that prevents it.
        signatures: A `Signature` by name, if `export` was given some. `inputs` and `outputs` are
            then the first one's.
        oldest_releases: The oldest LiteRT that runs the file and, if TensorFlow Lite Micro has its
            kernels, the oldest of that.
        min_runtime_version: TensorFlow's number for that LiteRT.
        delegation: A line on how many ops XNNPACK runs in this machine's LiteRT, and one for each
            cause of those that it leaves to slower kernels. It is empty for a microcontroller's
            file.
    """

    path: str
    bytes: int
    target: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    ops: dict[str, int]
    notes: tuple[str, ...]
    states: dict[str, str]
    arena_bytes: int | None
    mismatches: int | None = None
    snr_db: float | None = None
    runtimes: dict[str, str] = field(default_factory=dict)
    device_arena_bytes: int | None = None
    signatures: dict[str, Signature] = field(default_factory=dict)
    min_runtime_version: str = ""
    oldest_releases: tuple[str, ...] = ()
    variables: tuple[TensorInfo, ...] = ()
    frames_per_call: int = 1
    delays: dict[str, int] = field(default_factory=dict)
    delegation: tuple[str, ...] = ()

    def __str__(self) -> str:
        example = _easiest_runtime(self.target, self.runtimes).interpreter.example
        opener = [line.format(path=self.path, arena=self.arena_bytes) for line in example]
        if is_source(self.path):
            lines = _SOURCE_OPENER_WITH_VARIABLES if self.variables else _SOURCE_OPENER
            opener = [line.format(prefix(self.path)) for line in lines]
        arena = (
            f"  arena  {self.device_arena_bytes or 0:,} bytes with CMSIS-NN, "
            f"{self.arena_bytes or 0:,} bytes without"
        )
        found = [] if self.mismatches is None else [f"{self.mismatches:,} mismatches with eval()"]
        found += [] if self.snr_db is None else [describe_distance(self.snr_db)]
        ends = []
        for key, each in (self.signatures or {"": Signature(self.inputs, self.outputs)}).items():
            ends += [f"  signature {key}"] if key else []
            ends += [f"  input  {tensor}" for tensor in each.inputs]
            ends += [f"  output {tensor}" for tensor in each.outputs]
        return "\n".join(
            [
                f"{self.path}: {self.bytes:,} bytes",
                *ends,
                *(
                    f"  state  {new} feeds {old}; start at its zero point"
                    for old, new in self.states.items()
                ),
                *(f"  delay  drop the first {n} frames of {x}" for x, n in self.delays.items()),
                *(f"  keeps  {tensor}" for tensor in self.variables),
                "  ops    " + ", ".join(f"{count} {name}" for name, count in self.ops.items()),
                *(f"  speed  {line}" for line in self.delegation[:1]),
                *(f"  leaves {line}" for line in self.delegation[1:]),
                *([arena] if self.arena_bytes else []),
                *([f"  check  {', '.join(found)}"] if found else []),
                *(f"  on     {line}" for line in describe_exactness(self.runtimes)),
                *(f"  needs  {release}" for release in self.oldest_releases),
                *(f"  note   {note}" for note in self.notes),
                f"Made for target {self.target!r}. Open it with:",
                *(f"  {line}" for line in opener),
            ]
        )


def _easiest_runtime(target: str, verdicts: dict[str, str]) -> Target:
    """The one with the shortest way to open the file, among those of the target's own package."""
    own = TARGETS[target]
    exact = [each for each in own.other_runtimes if verdicts.get(each.name) == EXACT]
    alike = [each for each in (own, *exact) if each.interpreter.package == own.interpreter.package]
    return min(alike, key=lambda each: len(each.interpreter.example[-1]))


def make_report(
    path: str, content: bytes, prepared: Prepared, lowered: Lowered, example: Arguments
) -> ExportReport:
    graphs = {key: each.graph for key, each in lowered.signatures.items()}
    first, *_ = written = list(graphs.values()) or [lowered.graph]
    file = replace(first, nodes=[node for each in written for node in each.nodes])
    verdicts, releases = exactness(file, RUNTIMES), needs(written)
    _check_promise(prepared.target, replace(lowered, graph=file), verdicts)
    verdicts = without_embedded(verdicts, RUNTIMES) if len(graphs) > 1 else verdicts
    arena, arena_notes = _arena(None if graphs else prepared.target.embedded_runtime, content)
    return ExportReport(
        path=path,
        bytes=len(content),
        target=prepared.config.target,
        inputs=_signature(first).inputs,
        outputs=_signature(first).outputs,
        ops=dict(Counter(node.operator.code for node in file.walk())),
        notes=(
            *_op_notes(prepared, lowered),
            *_notes(prepared, lowered, example),
            *arena_notes,
        ),
        states=dict(lowered.states) or {name: x for name, (x, _) in lowered.own_states.items()},
        frames_per_call=lowered.frames,
        delays={name: delay for name, delay in lowered.delays.items() if delay},
        arena_bytes=arena,
        delegation=() if is_source(path) else _delegation(content, prepared, lowered, written),
        runtimes=verdicts,
        min_runtime_version=releases[0].release.version,
        oldest_releases=tuple(map(str, releases)),
        device_arena_bytes=arena and arena + _extra_arena(prepared.target, lowered.graph),
        signatures={key: _signature(each) for key, each in graphs.items()},
    )


def with_internal_states(report: ExportReport, lowered: Lowered) -> ExportReport:
    written = with_variables(lowered.graph, lowered.states)
    return replace(
        report,
        inputs=_signature(written).inputs,
        outputs=_signature(written).outputs,
        ops=dict(Counter(node.operator.code for node in written.walk())),
        states={},
        variables=tuple(each for each in report.inputs if each.name in lowered.states),
    )


def _check_promise(target: Target, lowered: Lowered, verdicts: dict[str, str]) -> None:
    """A layer that is kept in float ends the promise, faults aside. A mask's float ops do not."""
    doubted = [runtime for runtime in target.exact_on if verdicts.get(runtime.name) != EXACT]
    promised = exactness(lowered.graph, doubted, with_float=False)
    broken = {name: verdict for name, verdict in promised.items() if verdict != EXACT}
    if not all(node.spec.quantized for node in lowered.plan.nodes if node.spec):
        broken = {r.name: broken[r.name] for r in doubted if any(faults(lowered.graph, r))}
    if broken:
        text = (
            f"a file for target {target.name!r} should be exact on {describe_exactness(broken)[0]}"
        )
        if target.refuses_inexact:
            raise QatError(f"nothing was written: {text}")
        warnings.warn(text, QatWarning, stacklevel=5)


def _arena(target: Target | None, content: bytes) -> tuple[int | None, list[str]]:
    if target is None:
        return None, []
    if not target.is_installed:
        return None, [f"the arena is not measured: that needs {target.interpreter.how_to_install}"]
    return measure_arena(target, content), []


def _delegation(
    content: bytes, prepared: Prepared, lowered: Lowered, written: list[graph.Graph]
) -> tuple[str, ...]:
    from qat.deploy.left_ops import describe_left_ops  # here, because training needs no LiteRT
    from qat.tflite.reader import parse

    if prepared.target.is_embedded:
        return ()
    stored = parse(content)
    if stored.metadata.get("variables"):
        written = [with_variables(lowered.graph, lowered.states)]
    return describe_left_ops(stored, prepared, lowered.plan, written)


def _extra_arena(target: Target, file: graph.Graph) -> int:
    return max((each.extra_arena(file) for each in target.exact_on if each.extra_arena), default=0)


def _op_notes(prepared: Prepared, lowered: Lowered) -> list[str]:
    notes = [
        node.spec.op.export_note(
            node.name,
            node.spec,
            lowered.inner.get(node.index, {}),
            lowered.shapes.get(node.index, node.shape),
            prepared.config,
        )
        for node in lowered.plan.nodes
        if node.spec
    ]
    return list(dict.fromkeys(filter(None, notes)))


def _signature(file: graph.Graph) -> Signature:
    ends = file.inputs, file.outputs
    return Signature(*(tuple(_info(*item) for item in each.items()) for each in ends))


def _info(name: str, tensor: graph.Tensor) -> TensorInfo:
    q = tensor.quantization
    return TensorInfo(
        name, tensor.shape, tensor.dtype, q.scale if q else None, q.zero_point if q else None
    )


def _notes(prepared: Prepared, lowered: Lowered, example: Arguments) -> list[str]:
    replaced = [node.name for node in lowered.plan.nodes if node.state and lowered.states]
    notes = [
        f"the argument {name!r} reaches no exported output, and is left out"
        for name, value in prepared.root.leaves(example)
        if isinstance(value, Tensor) and name not in (*lowered.graph.inputs, *replaced)
    ]
    notes += [
        f"the result {name!r} is a loss or a constant, and is left out"
        for name in lowered.plan.left_out
    ]
    notes += [
        f"{node.name} ({node.spec.op.name}) runs in float; exactness ends there"
        for node in lowered.plan.nodes
        if node.spec and not node.spec.quantized
    ]
    notes += [
        f"the argument {name!r} makes a mask, so the file takes it as float32"
        for name, tensor in lowered.graph.inputs.items()
        if name in mask_arguments(lowered.plan) and tensor.dtype == "float32"
    ]
    notes += [
        f"the output {name!r} is int16, since 256 levels would lose a part of it"
        for name, result in lowered.results.items()
        if result in lowered.plan.outputs
        and lowered.is_widened(lowered.plan.nodes[lowered.plan.outputs[result]])
        and lowered.graph.outputs[name].dtype == "int16"
    ]
    notes += doubtful_pairs(lowered)
    for note in mismatched_states(lowered):
        notes.append(note)
        warnings.warn(note, QatWarning, stacklevel=5)
    return notes
