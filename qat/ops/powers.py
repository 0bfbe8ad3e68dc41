"""The ops between a square and its root or logarithm, lowered on roots; see `core/powers.py`."""

import math

import torch
from torch import Tensor

from qat.core.constants import lower_constant, require_finite
from qat.core.op import Call, FusedOpSpec, Lowering
from qat.core.powers import ROOTS, PowerForm, PowerSettings, Role, Use, roots_of
from qat.errors import QatError
from qat.numerics.scales import INT8_MAX, INT16_MAX, WEIGHT_SCALE_FLOOR, WHOLE_INT16, QuantParams
from qat.ops.arithmetic import ADD, MAXIMUM, MINIMUM, MUL
from qat.ops.attention import MATMUL
from qat.ops.block_scaling import (
    MOST_TERMS,
    divide,
    row_norms,
    sizes,
    squares,
    times,
    up_to,
)
from qat.ops.broadcasting import broadcast_with
from qat.ops.division import DIV
from qat.ops.reductions import MEAN, SUM
from qat.ops.rows import as_rows
from qat.ops.tables import tabulate
from qat.ops.weighted import LINEAR
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Shape, Value, cheapest_order, with_last

# 15 dB apart. At the last, the square of one step is one step.
_GAINS = 1, 6, 32, 181


def _output(job: Lowering) -> QuantParams:
    assert job.output is not None
    return job.output


def _gains(builder: Builder, constant: Tensor) -> Tensor:
    require_finite(builder, constant)
    if (constant < 0).any():
        raise QatError(
            f"{builder.scope}: a constant that is applied to a power has turned negative since "
            "the model was traced. Make it a trained parameter, or prepare the model again."
        )
    return constant.detach().float()


class Square(PowerForm):
    def role(self, use: Use) -> Role | None:
        is_square = use.op is MUL and len(use.inputs) == 2 and len(set(use.inputs)) == 1
        return Role.STARTS if is_square and len(set(use.shapes)) == 1 else None

    def lower(self, builder: Builder, job: Lowering) -> Value:
        x = builder.convert(job.operands[0], job.output)
        return x.held_in(sizes(builder, x.tensor))


class Function(PowerForm):
    """Functions of one element, such as an offset, a floor and a logarithm, as one table."""

    is_function = True

    def role(self, use: Use) -> Role | None:
        if not use.is_function:
            return None
        x = torch.logspace(-12, 12, 25, dtype=torch.float64, device="cpu")
        y = use.on(torch.cat([x.new_zeros(1), x]))
        slopes = (y[1:].diff() / x.diff()).abs()
        if 0 < slopes[-1] < slopes[12] / 10:
            return Role.ENDS
        return Role.KEEPS if y[0] >= 0 and (y.diff() >= 0).all() else None

    def fuse_into(
        self, producer: FusedOpSpec, settings: PowerSettings, produced: Shape, taken: Shape
    ) -> FusedOpSpec | None:
        if producer.op is not self:
            return None
        calls = producer.settings.calls + settings.calls
        return producer._replace(settings=producer.settings._replace(calls=calls))

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (x,), output, settings = job.operands, _output(job), job.spec.settings

        def function(real: Tensor) -> Tensor:
            real = real.clamp(min=0).square() if settings.takes_roots else real
            for op, own in settings.calls:
                real = op.compute(Call(op, (real,), own))
            return real.sqrt() if job.spec.form == ROOTS else real

        if settings.takes_roots:  # a root after an offset of well under a step changes nothing
            every = torch.arange(INT16_MAX + 1, device="cpu").double() * x.tensor.q.scale
            if (function(every) - every).abs().max() < output.scale / 2:
                return builder.convert(x, output)
        return x.held_in(tabulate(builder, x.tensor, output, function))


class OfTwo(PowerForm):
    """A sum, or a gain, floor or ceiling that is a constant tensor."""

    def role(self, use: Use) -> Role | None:
        fits = use.op is ADD or (use.op in (MUL, MAXIMUM, MINIMUM) and None in use.inputs)
        return Role.KEEPS if fits and len(use.inputs) == 2 and use.has_fixed_gains else None

    def lower_constant(
        self, builder: Builder, job: Lowering, position: int, constant: Tensor
    ) -> Value:
        return lower_constant(builder, _gains(builder, constant).sqrt(), 16)

    def lower(self, builder: Builder, job: Lowering) -> Value:
        ((op, _),), output = job.spec.settings.calls, _output(job)
        if op is not ADD:
            return builder.convert(op.lower(builder, job._replace(settings=None)), output)
        first, second = (builder.convert(x, output) for x in job.operands)
        terms = (
            broadcast_with(builder, first, second.shape),
            broadcast_with(builder, second, first.shape),
        )
        order = cheapest_order(terms)
        columns = [builder.reshape(builder.arrange(x, order), (x.tensor.size, 1)) for x in terms]
        norms = row_norms(builder, builder.concatenate(columns, 1), output)
        return Value.held(norms, terms[0].shape, order)


class Total(PowerForm):
    """A sum or a mean along axes."""

    def role(self, use: Use) -> Role | None:
        if use.op not in (SUM, MEAN):
            return None
        count = math.prod(use.shapes[0][axis] for axis in use.settings.dims)
        return Role.KEEPS if count <= MOST_TERMS else None

    def is_fitted_to_size(self, settings: PowerSettings) -> bool:
        return True

    def lower(self, builder: Builder, job: Lowering) -> Value:
        ((op, settings),) = job.spec.settings.calls
        rows, result_in = as_rows(builder, job.operands[0], *settings)
        share = 1 / rows.shape[-1] if op is MEAN else 1
        return result_in(row_norms(builder, rows, _output(job), share))


class FilterBank(PowerForm):
    """A product with a fixed matrix, such as that of the mel bands."""

    def role(self, use: Use) -> Role | None:
        is_dense = use.op is LINEAR and use.parameter_count == 1
        is_product = use.op is MATMUL and None in use.inputs
        if is_product and (len(use.shapes[use.inputs.index(None)]) != 2 or len(use.shapes[1]) < 2):
            return None
        return Role.KEEPS if (is_dense or is_product) and use.has_fixed_gains else None

    def lower_constant(
        self, builder: Builder, job: Lowering, position: int, constant: Tensor
    ) -> Value:
        return Value.stored(builder.constant(f"{builder.scope}/matrix", constant.detach()))

    def lower(self, builder: Builder, job: Lowering) -> Value:
        x, matrix, back = job.operands[0], job.parameters[0] if job.parameters else None, 1
        if x.tensor.data is not None:
            x, matrix, back = job.operands[1], x.tensor.data, 2
        elif matrix is None:
            columns = job.operands[1].tensor.data
            matrix = None if columns is None else columns.T
        assert matrix is not None
        axis = len(x.shape) - back
        order = with_last(axis, len(x.shape))
        shape = 1, 1, x.tensor.size // x.shape[axis], x.shape[axis]
        rows = builder.reshape(builder.arrange(x, order), shape)
        bands = _weighted_norms(builder, rows, _gains(builder, matrix), _output(job))
        return Value.held(bands, (*x.shape[:axis], len(matrix), *x.shape[axis + 1 :]), order)


def _weighted_norms(
    builder: Builder, x: graph.Tensor, matrix: Tensor, q: QuantParams
) -> graph.Tensor:
    """`sqrt(x**2 @ matrix.T)`, for `x` of shape [1, 1, rows, columns].

    The bands of one row differ too much for one gain. So the product is taken at several. A high
    gain may saturate and a low one is rounded down, so the greatest of the results is the best.
    """

    def constant(name: str, data: Tensor, q: QuantParams | None) -> graph.Tensor:
        return builder.constant(f"{builder.scope}/{name}", data, q)

    gains, unit = torch.tensor(_GAINS, device="cpu").view(1, -1, 1, 1), up_to(1)
    powers = squares(builder, times(builder, x, constant("gains", gains.short(), WHOLE_INT16), x.q))
    matrix, step = matrix.cpu(), powers.q.scale
    scales = (matrix.amax(1) / INT8_MAX).clamp(min=WEIGHT_SCALE_FLOOR)
    levels = (matrix / scales[:, None]).round().to(torch.int8)
    weights = constant("weight", levels[:, None, None], QuantParams(tuple(scales.tolist())))
    bias = constant("bias", levels[:, 0].long() * 0, QuantParams(tuple((scales * step).tolist())))
    sums = up_to((INT16_MAX * q.scale) ** 2).widened_to(step * float(scales.max()) / 64)
    shape = (*powers.shape[:3], len(matrix))
    bands = builder.emit(ops.Conv2d(), [powers, weights, bias], shape, sums, helper=True)

    rounding = ((matrix.sum(1) * step / sums.scale + 1) / 2).ceil().clamp(max=INT16_MAX)
    margins = constant("margins", (rounding * (gains < _GAINS[-1])).short(), sums)
    bands = builder.emit(ops.Sub(), [bands, margins], shape, sums, helper=True)
    roots = tabulate(builder, bands, roots_of(sums), lambda power: power.clamp(min=0).sqrt())
    roots = times(builder, roots, constant("inverses", unit.quantize(1 / gains), unit), roots.q)
    pool = ops.MaxPool2d(filter_height=len(_GAINS))
    best = builder.emit(pool, [roots], (1, 1, *shape[2:]), roots.q, helper=True)
    return builder.requantize(best, q)


class Ratio(PowerForm):
    """Of two powers, as in a Wiener filter."""

    def role(self, use: Use) -> Role | None:
        is_ratio = use.op is DIV and len(use.inputs) == 2 and None not in use.inputs
        return Role.ENDS if is_ratio else None

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (x, divisor), output = job.operands, _output(job)
        roots = divide(builder, x, divisor, roots_of(output))
        return builder.convert(roots.held_in(squares(builder, roots.tensor)), output)


Square("square"), Function("function of a power"), OfTwo("op on two powers")
Total("sum of powers"), FilterBank("filter bank"), Ratio("ratio of powers")
