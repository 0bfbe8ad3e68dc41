"""One node, lowered to the runtime's operators. `eval()` runs them, and `export` writes them."""

import itertools
from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor

from qat.core.inserted import REQUANTIZE
from qat.core.masks import ConstantMasks
from qat.core.op import FusedOpSpec, Lowering, Program, ScaleRule
from qat.core.powers import ROOTS, roots_of, takes_roots
from qat.core.short_cuts import LoneLayer, Table
from qat.core.widening import gives_int16, subdivided
from qat.kernels import fast_paths
from qat.kernels.integer import integers_of, reals_of
from qat.numerics.scales import QuantParams
from qat.tflite.builder import Builder
from qat.tflite.executor import execute
from qat.tflite.layout import Value

# A `torch.library` op can be handed text, but not an object.
SPECS: dict[str, FusedOpSpec] = {}
HAVE_FLOAT64 = "cpu", "cuda"  # types of device


def spec_key(spec: FusedOpSpec) -> str:
    SPECS[key := repr(spec)] = spec
    return key


def make_job(
    spec: FusedOpSpec,
    settings: Any,
    parameters: Sequence[Tensor | None],
    qparams: Sequence[QuantParams | None],
    weight_state: Tensor | None,
) -> Lowering:
    """A job with no operands yet. `qparams` are the output's, and then the inner tensors'."""
    inner = {n: q for n, q in zip(spec.op.inner_tensors(spec), qparams[1:], strict=False) if q}
    quantizer = spec.weight_quantizer(spec.weight_bits, weight_state)
    return Lowering(spec, settings, [], parameters, qparams[0], inner, quantizer)


def lower_node(builder: Builder, job: Lowering, operands: Sequence[Value | Tensor]) -> list[Value]:
    """Append a node, and return its results. Operands that are PyTorch tensors become constants."""
    if job.output and job.spec.form == ROOTS:
        job = job._replace(output=roots_of(job.output))
    op, output = job.spec.op, job.output
    builder.pinned = output if job.spec.keeps_scale else None
    builder.allows_float = job.spec.allows_float
    job = job._replace(parameters=[None if p is None else with_float64(p) for p in job.parameters])
    if (count := op.data_operands(job.settings)) is not None:
        plain = [x for x in operands[count:] if isinstance(x, Tensor)]
        job = job._replace(plain=plain, masks=job.masks or ConstantMasks(builder))
        operands = operands[:count]
    values = [
        x if isinstance(x, Value) else op.lower_constant(builder, job, position, with_float64(x))
        for position, x in enumerate(operands)
    ]
    if not job.spec.quantized:
        job, values = job._replace(output=None), [builder.convert(x, None) for x in values]
    job = job._replace(operands=values)
    is_widened = job.spec.may_widen and _gives_int16(job, operands)
    if is_widened or any(values[i].tensor.dtype == "int16" for i in job.spec.widened_operands):
        narrow = None if is_widened else op.lower_partly_widened(builder, job)
        result = narrow or _lower_in_int16(builder, job)
        return [result if is_widened else builder.convert(result, output)]
    results = op.lower(builder, job)
    first, *others = results if isinstance(results, list) else [results]
    if order := job.spec.result_order:
        first = (first if first.order() else Value.stored(builder.arrange(first))).transposed(order)
    return [first if job.spec.quantized else builder.convert(first, output), *others]


def _gives_int16(job: Lowering, operands: Sequence[Value | Tensor]) -> bool:
    assert job.output is not None
    rows = [x.tensor.q.row if isinstance(x, Value) else None for x in operands]
    return bool(gives_int16(job.spec, job.settings, job.operands[0].shape, rows, job.output.row))


def _lower_in_int16(builder: Builder, job: Lowering) -> Value:
    spec, operands = job.spec._replace(bits=16), job.operands
    if spec.widened_operands and spec.op.rule is not ScaleRule.SAME:
        operands = [builder.convert(x, subdivided(x.tensor.q)) for x in operands]
    output = job.output and subdivided(job.output)
    result = spec.op.lower(builder, job._replace(spec=spec, operands=operands, output=output))
    assert isinstance(result, Value)
    return result


def with_float64(x: Tensor) -> Tensor:
    """`x` on a device that has float64 and int64 arithmetic."""
    return x if x.device.type in HAVE_FLOAT64 else x.cpu()


def make_program(
    job: Lowering,
    operands: Sequence[Tensor],
    qparams: Sequence[QuantParams | None],
    is_reused: bool,
) -> Program:
    """An operand with no qparams is a constant. The others hold values that are already levels."""
    return job.spec.op.program(job, qparams) or GraphProgram(job, operands, qparams, is_reused)


class GraphProgram:
    """A node as a graph of its own."""

    def __init__(
        self,
        job: Lowering,
        operands: Sequence[Tensor],
        qparams: Sequence[QuantParams | None],
        is_reused: bool,
    ) -> None:
        op, builder = job.spec.op, Builder(job.spec.target)
        self._takes_roots, self._gives_roots = takes_roots(job.spec), job.spec.form == ROOTS
        qparams = [q and roots_of(q) for q in qparams] if self._takes_roots else qparams
        builder.scope, self._takes_integers, self._qparams = op.name, op.takes_integers, qparams
        takes_short_cuts = fast_paths.ENABLED and is_reused and not op.takes_integers
        is_elementwise = takes_short_cuts and (op.is_elementwise or op is REQUANTIZE)
        entries = Table.length(operands, qparams) if is_elementwise else None
        values: list[Value | Tensor] = []
        for x, q in zip(operands, qparams, strict=True):
            if q is None and not op.takes_integers:
                values.append(with_float64(x))
            else:
                shape = (entries,) if entries else tuple(x.shape)
                values.append(Value.stored(builder.input(str(len(values)), shape, q, "int32")))
        results = lower_node(builder, job, values)
        self._graph, self._shapes = builder.graph, [value.shape for value in results]
        self._graph.outputs = {str(i): builder.arrange(value) for i, value in enumerate(results)}
        self.output = (self._gives_roots and job.output) or self._graph.outputs["0"].q
        self._short_cut: Table | LoneLayer | None = None
        device = with_float64(operands[0]).device
        if entries:
            self._short_cut = Table(cast(list[QuantParams], qparams), device, self)
        elif takes_short_cuts and len(operands) == 1 and not self._gives_roots:
            self._short_cut = LoneLayer.find(self._graph, self._shapes[0], device)

    def integers(
        self, operands: Sequence[Tensor], are_finite: Sequence[bool] = ()
    ) -> list[Tensor] | None:
        if self._takes_integers:
            return list(map(with_float64, operands))
        operands = [x.float().sqrt() for x in operands] if self._takes_roots else operands
        if self._short_cut is not None:
            found = self._short_cut.inputs(list(map(with_float64, operands)), are_finite)
        else:
            each = itertools.zip_longest(operands, self._qparams, are_finite)
            found = [integers_of(with_float64(x), q, bool(known)) for x, q, known in each if q]
        return None if any(x is None for x in found) else cast(list[Tensor], found)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if self._short_cut is not None:
            return [self._short_cut(inputs)]
        folded = [x.data for x in self._graph.outputs.values() if x.data is not None]
        results = execute(self._graph, inputs) if inputs else [x.contiguous() for x in folded]
        reals = [
            reals_of(result, tensor.q.scale, tensor.q.zero_point).reshape(shape)
            for result, tensor, shape in zip(
                results, self._graph.outputs.values(), self._shapes, strict=True
            )
        ]
        return [x.square() for x in reals] if self._gives_roots else reals
