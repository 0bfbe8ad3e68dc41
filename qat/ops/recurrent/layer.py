"""The op for one layer in one direction, and the op that picks a final state from its results."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from qat.config import Config
from qat.core.constants import require_finite
from qat.core.op import (
    Call,
    FakeQuantizer,
    FusedOpSpec,
    InnerValues,
    Lowering,
    Movement,
    Op,
    Product,
    Program,
    ScaleRule,
    UnsupportedOp,
)
from qat.core.registry import primitive
from qat.numerics.scales import FUSED_CELL_LIMIT, QScheme, QuantParams
from qat.ops.recurrent.cell import (
    Cell,
    RecurrentSettings,
    Weights,
    Widths,
    choose_form,
    form_at,
    inner_tensors,
    is_smaller_fused,
    outgrows_fused_op,
    stepwise_form,
)
from qat.ops.recurrent.lowering import lower_recurrent
from qat.ops.recurrent.program import RecurrentProgram
from qat.ops.recurrent.simulation import fake_quantize_weights, simulate, simulate_and_observe
from qat.tflite.builder import Builder
from qat.tflite.layout import Shape, Value
from qat.tflite.target import INT4_WEIGHTS, Kernel

_OTHER_FORM = {
    "loop": ". recurrent_lowering='unrolled' gives the same integers, and leaves Vela no WHILE",
    "unrolled": ". recurrent_lowering='loop' gives the same integers in a file that does not grow",
}


class Recurrent(Op):
    """Operands are a [time, batch, features] input and the initial states."""

    rule = ScaleRule.STATE
    dynamic_settings = ("active",)
    absorbs_clamp = False
    has_weights = has_weight_matrix = has_own_batch_axis = is_stateful = True

    def __init__(self, cell: Cell) -> None:
        super().__init__(cell.kind)
        self.plain_settings = RecurrentSettings(cell)

    def compute(self, call: Call[RecurrentSettings]) -> tuple[Tensor, ...]:
        return simulate(call)[0]

    def check_call(self, call: Call[RecurrentSettings], is_constant: Sequence[bool]) -> None:
        if is_constant[0]:
            raise UnsupportedOp(f"{self.name} of an input that is a constant is not covered yet")

    def label(self, settings: RecurrentSettings) -> str:
        return settings.cell.label

    def is_loop_body(self, settings: RecurrentSettings) -> bool:
        return not settings.cell.label

    def batch_axes(self, shape: Shape) -> tuple[int, Sequence[int]]:
        return shape[1], (1, 0, 0)

    def specialize(self, spec: FusedOpSpec, config: Config) -> FusedOpSpec:
        spec = spec._replace(settings=spec.settings or self.plain_settings)
        if config.recurrent_lowering == "auto" and is_smaller_fused(spec):
            spec = spec._replace(weight_bits=8)
        return spec._replace(form=choose_form(spec, config.recurrent_lowering)[0])

    def kernels(self, spec: FusedOpSpec) -> Sequence[Kernel]:
        # With int4 weights it has no fused op, and computes in int16 whatever its input is.
        return [Kernel("CONV_2D", "int16", (INT4_WEIGHTS,))] if spec.weight_bits == 4 else []

    def output_bits(self, spec: FusedOpSpec) -> int:
        return inner_tensors(spec)["hidden"].bits

    def operand_bits(self, spec: FusedOpSpec, position: int) -> int | None:
        return 8 if spec.form == "fused" and position == 0 else None

    def inner_tensors(self, spec: FusedOpSpec) -> Mapping[str, QScheme | QuantParams]:
        return inner_tensors(spec)

    def products(self, call: Call[RecurrentSettings], result: Any) -> Sequence[Product]:
        """Each step's output is the next one's state, so the outputs stand for the states."""
        weights, inputs = Weights(*call.parameters), (call.operands[0], result[0])  # type: ignore[arg-type]
        pairs = zip((weights.input, weights.recurrent), inputs, strict=True)
        return [Product(weight, [x.flatten(0, 1)[None]], None) for weight, x in pairs]

    def compute_with_inner(self, call: Call[RecurrentSettings]) -> tuple[Any, InnerValues]:
        return simulate(call)

    def fake_quantize_inputs(self, call: Call, quantizer: FakeQuantizer) -> Call:
        return call  # the weights' scales depend on those of the state, which may not be known yet

    def fake_quantize_output(self, call: Call[RecurrentSettings], quantizer: FakeQuantizer) -> Any:
        if not quantizer.spec.quantized:
            return super().fake_quantize_output(call, quantizer)
        inner = quantizer.inner_qparams(call)
        call = fake_quantize_weights(call, quantizer, inner["hidden"])
        return simulate_and_observe(call, quantizer, inner)

    def lower(self, builder: Builder, job: Lowering[RecurrentSettings]) -> list[Value]:
        return lower_recurrent(builder, job)

    def lower_constant(
        self, builder: Builder, job: Lowering, position: int, constant: Tensor
    ) -> Value:
        """An initial state, which has the state's qparams and not those of its own range."""
        require_finite(builder, constant)
        qparams = list(job.inner.values())[position - 1] if job.inner else None
        data = qparams.quantize(constant.detach()) if qparams else constant.detach().float()
        return Value.stored(builder.constant(f"{builder.scope}/initial", data, qparams))

    def program(self, job: Lowering, operands: Sequence[QuantParams | None]) -> Program:
        return RecurrentProgram(job, operands)

    def streaming_obstacle(self, settings: RecurrentSettings) -> str | None:
        if not settings.cell.reverse:
            return None
        return (
            "it is bidirectional, and so needs the frames that are still to come. Use a "
            "unidirectional layer."
        )

    def export_note(
        self,
        name: str,
        spec: FusedOpSpec,
        inner: Mapping[str, QuantParams],
        shape: Shape,
        config: Config,
    ) -> str:
        form, reason = choose_form(spec, config.recurrent_lowering)
        wants_int4 = "int4" in (config.weights, *(rule.weights for rule in config.rules))
        if wants_int4 and form == "fused" and is_smaller_fused(spec._replace(weight_bits=4)):
            reason += ". It has int8 weights, since int4 would need a form that takes more bytes"
        if outgrows_fused_op(spec, inner):
            form, reason = "stepwise", f"its cell counts past the fused op's {FUSED_CELL_LIMIT:g}"
        steps, batch, _ = shape
        if form == "stepwise":
            chosen, why = stepwise_form(spec, steps, batch)
            reason += f", and {why}{_OTHER_FORM[chosen] if steps > 1 else ''}"
        return f"{name} is lowered as {form_at(spec, inner, steps, batch)!r}: {reason}"


class FinalStateSettings(NamedTuple):
    position: int  # among the layer's states
    value: Tensor


class FinalState(Movement):
    """The operand is the layer's output, which ties the state to the layer's call."""

    dynamic_settings = ("value",)
    is_listed = False

    def compute(self, call: Call[FinalStateSettings]) -> Tensor:
        return call.settings.value.view_as(call.settings.value)

    def selected_state(self, settings: FinalStateSettings) -> int:
        return settings.position

    def lower(self, builder: Builder, job: Lowering[FinalStateSettings]) -> Value:
        return builder.convert(job.operands[0], job.output)


_PLAINEST = Cell(is_lstm=True), Cell(is_lstm=False), Cell(is_lstm=False, nonlinearity="tanh")
LAYERS = {cell.kind: Recurrent(cell) for cell in _PLAINEST}
FINAL_STATE = FinalState("final_state")


@primitive
def recurrent_layer(
    x: Tensor, states: Sequence[Tensor], weights: Weights, cell: Cell, active: Tensor | None
) -> Call:
    cell = cell._replace(widths=Widths(weights.input.shape[1], *weights.recurrent.shape))
    return Call(LAYERS[cell.kind], (x, *states), RecurrentSettings(cell, active), weights)


@primitive
def final_state(y: Tensor, state: Tensor, position: int) -> Call:
    return Call(FINAL_STATE, (y,), FinalStateSettings(position, state))
