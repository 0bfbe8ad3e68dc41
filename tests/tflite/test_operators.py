"""Each operator against the real interpreter, on seeded random shapes and scales.

Every other seed draws scales that are powers of two, which makes rounding ties common.
"""

import math
import random
from dataclasses import replace

import pytest
import torch

from qat.errors import QatError
from qat.numerics.scales import QuantParams
from qat.targets import TARGETS
from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.executor import execute, trace
from qat.tflite.ops.activations import INT16_UNIT, PROBABILITY
from qat.tflite.ops.common import Padding
from qat.tflite.reader import parse
from qat.tflite.runtime import open_on
from qat.tflite.writer import serialize
from tests.other_pythons import assert_same_on_arm
from tests.sweeps import in_the_sweep


class Case(Builder):
    def __init__(self, seed, target="reference", bits=8):
        super().__init__(TARGETS[target])
        self.bits = bits
        self.scope, self.ties = "op", seed % 2 == 0
        self.random = random.Random(seed)
        self.int = self.random.randint
        torch.default_generator.manual_seed(seed)  # seeding every device takes a millisecond

    def scale(self, around=0.05, octaves=3):
        exponent = math.log2(around) + self.random.uniform(-octaves, octaves)
        return 2.0 ** (round(exponent) if self.ties else exponent)

    def q(self, around=0.05, octaves=3):
        if self.bits == 16:
            return QuantParams((self.scale(around, octaves),), bits=16)
        return QuantParams((self.scale(around, octaves),), self.int(-128, 127))

    def near_ties(self, scale):
        """A multiplier that is 1.5 in float32 and a hair off in float64."""
        return replace(self.q(), scales=(scale / 1.5,))

    def shape(self, rank=None, most=7):
        return tuple(self.int(1, most) for _ in range(rank or self.int(1, 4)))

    def x(self, shape, quantization=None):
        return self.input(f"x{len(self.graph.inputs)}", shape, quantization or self.q())

    def weights(self, x, shape, axis, per_channel=True):
        """Weights, bias, and an output quantization that does not saturate throughout."""
        count, peak = shape[axis], self.random.choice([2, 127])
        scales = [self.scale(0.01, 1) for _ in range(count if per_channel else 1)]
        data = torch.randint(-peak, peak + 1, shape, dtype=torch.int8)
        bias = torch.randint(-50 * peak, 50 * peak, (count,), dtype=torch.int32)
        bias = bias.long() * 256 if self.bits == 16 else bias
        return (
            self.constant("w", data, QuantParams(tuple(scales), axis=axis)),
            self.constant("b", bias, QuantParams(tuple(s * x.q.scale for s in scales))),
            self.q(x.q.scale * 0.01 * peak * math.sqrt(math.prod(shape) / count), 1),
        )

    def window(self, extents):
        """Options, and the sizes in and out."""
        strides, same = (self.int(1, 3), self.int(1, 3)), self.int(0, 1)
        sizes = [self.int(1 if same else extent, extent + 7) for extent in extents]
        counts = [
            math.ceil((size if same else size - extent + 1) / stride)
            for size, extent, stride in zip(sizes, extents, strides, strict=True)
        ]
        options = {
            "padding": int(Padding.SAME if same else Padding.VALID),
            "stride_h": strides[0],
            "stride_w": strides[1],
            "fused_activation_function": self.int(0, 3),
        }
        return options, sizes, counts


def convolution(case, kind):
    kernel, dilation, batch = case.shape(2, 4), case.shape(2, 2), case.int(1, 2)
    options, sizes, counts = case.window(
        [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    )
    options.update(dilation_h_factor=dilation[0], dilation_w_factor=dilation[1])
    groups, outputs = case.int(1, 3), case.int(1, 4)
    if kind is ops.DepthwiseConv2d:
        depth, shape, axis = 1, (1, *kernel, groups * outputs), 3
        options.update(depth_multiplier=outputs)
    else:
        depth = case.int(1, 5)
        shape, axis = (groups * outputs, *kernel, depth), 0
    x = case.x((batch, *sizes, groups * depth))
    *constants, output = case.weights(x, shape, axis)
    return case.emit(kind(**options), [x, *constants], (batch, *counts, groups * outputs), output)


def dense(case, kind):
    x, width = case.x((*case.shape(case.int(1, 3)), case.int(1, 70))), case.int(1, 20)
    *constants, output = case.weights(x, (width, x.shape[-1]), 0, per_channel=case.int(0, 1))
    operator = kind(keep_num_dims=len(x.shape) > 2, fused_activation_function=case.int(0, 3))
    return case.emit(operator, [x, *constants], (*x.shape[:-1], width), output)


def pool(case, kind):
    kernel = case.shape(2, 4)
    options, sizes, counts = case.window(kernel)
    x = case.x((2, *sizes, 3))
    operator = kind(filter_height=kernel[0], filter_width=kernel[1], **options)
    return case.emit(operator, [x], (2, *counts, 3), x.q)


def binary(case, kind):
    shape = case.shape(case.int(1, 5))
    shapes = [tuple(size if case.int(0, 3) else 1 for size in shape) for _ in range(2)]
    if kind in (ops.Maximum, ops.Minimum):
        operator, quantizations = kind(), [case.q()] * 3
    else:
        operator, quantizations = (
            kind(fused_activation_function=case.int(0, 3)),
            [case.q(), case.q()],
        )
        first, second = (q.scale for q in quantizations)
        quantizations.append(
            case.q(
                2 ** (case.bits - 3) * first * second if kind is ops.Mul else max(first, second), 2
            )
        )
    inputs = list(map(case.x, shapes, quantizations))
    return case.emit(operator, inputs, torch.broadcast_shapes(*shapes), quantizations[2])


def mean(case, kind):
    x, keep = case.x(case.shape(case.int(1, 5))), bool(case.int(0, 1))
    axes = case.random.sample(range(len(x.shape)), case.int(1, len(x.shape)))
    if len(x.shape) == 4 and case.int(0, 1):
        axes = [1, 2]
    shape = torch.empty(x.shape).mean(axes, keep).shape
    output = x.q if issubclass(kind, ops.ReduceMax) else case.q(x.q.scale, 2)
    return case.emit(kind(keep), [x, case.indices("axes", axes)], shape, output)


def unary(case, kind):
    x = case.x((case.int(1, 4), 256), case.q(0.05 if case.bits == 8 else 2**-12, octaves=5))
    output = (
        {ops.Dequantize: None, kind: kind.output_quantization}
        if hasattr(kind, "output_quantization")
        else {ops.Dequantize: None}
    )
    if case.bits == 16:
        output.update({ops.Logistic: INT16_UNIT, ops.Tanh: INT16_UNIT})
    options = {ops.LeakyRelu: [case.random.random()], ops.Gelu: [case.ties]}.get(kind, [])
    if kind is not ops.Dequantize and kind not in output and case.int(0, 1):
        output[kind] = case.near_ties(x.q.scale)
    return case.emit(kind(*options), [x], x.shape, output.get(kind, case.q(x.q.scale)))


def quantize(case, kind):
    if case.int(0, 1):
        x, bits = case.x((500,)), case.bits
        case.bits = case.random.choice([8, 16])
        return case.emit(kind(), [x], x.shape, case.q(x.q.scale * 2.0 ** (bits - case.bits), 2))
    return case.emit(kind(), [case.input("x", (500,), None)], (500,), case.q(0.25, 2))


def softmax(case, kind):
    x = case.x(
        (*case.shape(case.int(1, 3)), case.int(1, 300)),
        case.q(0.05 if case.bits == 8 else 2**-12, 9),
    )
    return case.emit(
        kind(case.random.choice([1.0, 0.5])),
        [x],
        x.shape,
        PROBABILITY if case.bits == 8 else INT16_UNIT,
    )


def reshape(case, _):
    x = case.x(case.shape())
    return case.copy(x, (1, *x.shape[::-1]))


def transpose(case, kind):
    x = case.x(case.shape(case.int(2, 5)))
    order = case.random.sample(range(len(x.shape)), len(x.shape))
    return case.emit(kind(), [x, case.indices("order", order)], [x.shape[a] for a in order], x.q)


def sliced(case, kind):
    x = case.x(case.shape())
    starts = [case.int(0, size - 1) for size in x.shape]
    sizes = [case.int(1, size - start) for size, start in zip(x.shape, starts, strict=True)]
    return case.emit(kind(), [x, case.indices("s", starts), case.indices("n", sizes)], sizes, x.q)


def strided(case, _):
    x = case.x((*case.shape(case.int(1, 3)), 9))
    return case.slice(x, [range(case.int(0, n - 1), n, case.int(2, 3)) for n in x.shape])


def updated(case, kind):
    x = case.x(case.shape())
    starts = [case.int(0, size - 1) for size in x.shape]
    block = case.x(tuple(case.int(1, n - s) for n, s in zip(x.shape, starts, strict=True)), x.q)
    return case.emit(kind(), [x, block, case.indices("s", starts)], x.shape, x.q)


def reverse(case, _):
    x = case.x(tuple(size + 1 for size in case.shape()))
    return case.reverse(x, case.int(0, len(x.shape) - 1))


def gather(case, kind):
    before, after = case.shape(2)[: case.int(0, 2)], case.shape(1)
    table, rows = case.x((*before, 10, *after)), case.input("rows", case.shape(2), None, "int32")
    return case.emit(kind(len(before)), [table, rows], (*before, *rows.shape, *after), table.q)


def top(case, kind):
    x = case.clamp(case.x((*case.shape(2), 50)), (-1, 1))  # with many ties
    shape = (*x.shape[:-1], case.int(1, 50))
    results = [case.tensor("values", shape, x.q), case.tensor("places", shape, None, "int32")]
    return case.random.choice(case.add(kind(), [x, case.indices("k", shape[-1])], results).outputs)


def split(case, _):
    x = case.x(tuple(3 * size for size in case.shape(most=3)))
    return case.random.choice(case.split(x, case.int(0, len(x.shape) - 1), 3))


def rsqrt(case, kind):
    x = case.x((512,))
    positive = case.clamp(x, (0, math.inf))
    return case.emit(kind(), [positive], x.shape, case.q(x.q.scale**-0.5 / 2 ** (case.bits + 1), 2))


def prelu(case, kind):
    x = case.x((2, 40, 5))
    return case.emit(
        kind(), [x, case.x((1, 1, 5), case.q(0.004))], x.shape, case.near_ties(x.q.scale)
    )


def matmul(case, kind):
    batch, (rows, depth, columns) = case.shape(case.int(1, 3), 3)[1:], case.shape(3, 20)
    a, swaps = case.x((*batch, rows, depth)), bool(case.int(0, 1))
    b = case.x((*(n if case.int(0, 2) else 1 for n in batch), *(depth, columns)[:: 1 - 2 * swaps]))
    if case.target.needs_symmetric_matmul:
        b.quantization = replace(b.q, zero_point=0)
    return case.emit(
        kind(swaps),
        [a, b],
        (*batch, rows, columns),
        case.q(2**case.bits * a.q.scale * b.q.scale, 1),
    )


def transposed_convolution(case, kind):
    kernel, x, (options, *_) = case.shape(2, 4), case.x(case.shape(4, 5)), case.window((1, 1))
    strides = options["stride_h"], options["stride_w"]
    extents = strides if options["padding"] == Padding.SAME else kernel
    sizes = [(n - 1) * s + k for n, s, k in zip(x.shape[1:3], strides, extents, strict=True)]
    weights, bias, output = case.weights(x, (3, *kernel, x.shape[3]), 0)
    shape = (x.shape[0], *sizes, 3)
    return case.emit(
        kind(**options), [case.indices("shape", shape), weights, x, bias], shape, output
    )


def resize(case, kind):
    x, size, style = case.x(case.shape(4)), case.shape(2, 20), case.int(0, 2)
    operator = kind(style == 1, *[style == 2] * (kind is ops.ResizeBilinear))
    return case.emit(
        operator, [x, case.indices("size", size)], (x.shape[0], *size, x.shape[3]), x.q
    )


def shuffle(case, kind):
    (batch, height, width, depth), block = case.shape(4, 3), case.int(2, 3)
    shapes = (batch, height, width, depth * block**2), (batch, height * block, width * block, depth)
    source, shape = shapes[:: 1 if kind is ops.DepthToSpace else -1]
    x = case.x(source)
    return case.emit(kind(block), [x], shape, x.q)


def mirror(case, kind):
    x = case.x(case.shape())
    amounts = [(case.int(0, n - 1), case.int(0, n - 1)) for n in x.shape]
    shape = [n + sum(pair) for n, pair in zip(x.shape, amounts, strict=True)]
    return case.emit(kind(), [x, case.indices("amounts", amounts)], shape, x.q)


def broadcast(case, kind):
    shape = case.shape()
    x = case.x(tuple(case.random.choice([n, 1]) for n in shape))
    return case.emit(kind(), [x, case.indices("shape", shape)], shape, x.q)


def plain(case, kind):
    shape = case.shape(case.int(2, 4))
    if kind in (ops.Less, ops.Equal):
        inputs = [
            case.input(name, each, None, "int32")
            for name, each in (("a", shape), ("b", shape[-1:]))
        ]
    else:
        inputs, axis = [case.x(shape)], case.int(0, len(shape) - 1)
    if issubclass(kind, ops.ArgMax):
        inputs, shape = [*inputs, case.indices("axis", [axis])], shape[:axis] + shape[axis + 1 :]
    result = case.tensor("y", shape, None, "bool" if kind in (ops.Less, ops.Equal) else "int32")
    return case.add(kind(), inputs, [result]).output


def quotient(case, kind):
    x = case.input("x", case.shape(), None, "int32")
    below_zero = case.emit(ops.Sub(), [x, case.indices("five", [5])], x.shape, None)
    return case.emit(kind(), [below_zero, case.indices("by", [case.int(1, 4)])], x.shape, None)


def logical(case, kind):
    first = plain(case, ops.Less)
    second = case.tensor("equal", first.shape, None, "bool")
    case.add(ops.Equal(), [case.graph.inputs["a"], case.indices("four", [4])], [second])
    inputs = [first] if kind is ops.LogicalNot else [first, second]
    return case.add(kind(), inputs, [case.tensor("z", first.shape, None, "bool")]).output


def selection(case, kind):
    condition, q = plain(case, ops.Less), case.q()
    cases = [
        case.x(tuple(case.random.choice([n, 1]) for n in condition.shape), q) for _ in range(2)
    ]
    return case.emit(kind(), [condition, *cases], condition.shape, q)


def pad(case, kind):
    x = case.x(case.shape(case.int(1, 5)))
    amounts = [(case.int(0, 2), case.int(1, 2)) for _ in x.shape]
    return case.pad(x, amounts, case.random.uniform(-3, 3) if kind is ops.PadV2 else 0)


def concatenation(case, _):
    shape, quantization = case.shape(), case.q()
    axis = case.int(0, len(shape) - 1)
    shapes = [(*shape[:axis], case.int(1, 4), *shape[axis + 1 :]) for _ in range(case.int(2, 13))]
    return case.concatenate([case.x(part, quantization) for part in shapes], axis)


TABULATED = "EXP", "LOG", "ELU", "GELU"
MAKERS = {
    **dict.fromkeys(["CONV_2D", "DEPTHWISE_CONV_2D"], convolution),
    **dict.fromkeys(["MAX_POOL_2D", "AVERAGE_POOL_2D"], pool),
    **dict.fromkeys(["ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM"], binary),
    **dict.fromkeys(["RELU", "LOGISTIC", "TANH", "DEQUANTIZE"], unary),
    **dict.fromkeys(["PAD", "PADV2"], pad),
    "FULLY_CONNECTED": dense,
    "MEAN": mean,
    "QUANTIZE": quantize,
    "SOFTMAX": softmax,
    "RESHAPE": reshape,
    "TRANSPOSE": transpose,
    "SLICE": sliced,
    "CONCATENATION": concatenation,
    "STRIDED_SLICE": strided,
    "DYNAMIC_UPDATE_SLICE": updated,
    "REVERSE_V2": reverse,
    "GATHER": gather,
    "SPLIT": split,
    **dict.fromkeys(["ABS", "LEAKY_RELU", "HARD_SWISH", "LOG_SOFTMAX", "L2_NORMALIZATION"], unary),
    **dict.fromkeys(TABULATED, unary),
    **dict.fromkeys(["SUM", "REDUCE_MAX", "REDUCE_MIN"], mean),
    **dict.fromkeys(["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"], resize),
    **dict.fromkeys(["DEPTH_TO_SPACE", "SPACE_TO_DEPTH"], shuffle),
    **dict.fromkeys(["LESS", "EQUAL", "CAST", "ARG_MAX", "ARG_MIN"], plain),
    **dict.fromkeys(["LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT"], logical),
    "FLOOR_DIV": quotient,
    "RSQRT": rsqrt,
    "PRELU": prelu,
    "BATCH_MATMUL": matmul,
    "TRANSPOSE_CONV": transposed_convolution,
    "MIRROR_PAD": mirror,
    "BROADCAST_TO": broadcast,
    "SELECT_V2": selection,
    "TOPK_V2": top,
}
INT16 = {
    *("CONV_2D", "ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "MEAN", "RSQRT", "LOGISTIC", "TANH"),
    *("QUANTIZE", "DEQUANTIZE", "RESHAPE", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "SPLIT", "PAD"),
    *("CONCATENATION", "DYNAMIC_UPDATE_SLICE", "REVERSE_V2", "BROADCAST_TO"),
    *("DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV", "BATCH_MATMUL", "SOFTMAX", "GELU"),
    *("MAX_POOL_2D", "AVERAGE_POOL_2D", "RELU", "LEAKY_RELU", "ABS", "SUM"),
    *("REDUCE_MAX", "REDUCE_MIN", "PADV2", "SELECT_V2", "TOPK_V2"),
}


def test_every_operator_has_a_maker():
    tested_with_layers = {"WHILE", "UNIDIRECTIONAL_SEQUENCE_LSTM", "SHIFTED_CAST", "BITCAST"}
    assert set(ops.OPERATORS) - set(MAKERS) == {*tested_with_layers, *ops.FLOAT_ONLY}


def random_input(tensor):
    if tensor.quantization:
        least, greatest = tensor.q.limits
        return torch.randint(least, greatest + 1, tensor.shape, dtype=tensor.q.dtype)
    if tensor.dtype == "int32":
        return torch.randint(10, tensor.shape, dtype=torch.int32)
    return torch.randint(-2000, 2000, tensor.shape) / 32


@pytest.mark.parametrize(
    ("code", "bits"), [(c, b) for c in MAKERS for b in (8, 16) if b == 8 or c in INT16]
)
@pytest.mark.parametrize("seeds", [range(20), in_the_sweep(range(20, 40))], ids=["first", "more"])
def test_operator_equals_the_runtime(code, bits, seeds, target, device):
    is_wide_extreme = code.startswith("REDUCE") and bits == 16
    if target == "micro" and (code in (*TABULATED, "FLOOR_DIV", "TOPK_V2") or is_wide_extreme):
        pytest.skip("there is no such kernel")
    if (target, code, bits) == ("xnnpack", "SOFTMAX", 8):
        pytest.skip("this target computes it in int16")
    compared = 0
    for seed in seeds:
        case = Case(seed, target, bits)
        case.graph.outputs["y"] = MAKERS[code](case, ops.OPERATORS[code])
        assert case.graph.nodes[-1].operator.code == code
        if target == "xnnpack" and is_avoided_on_xnnpack(case.graph.nodes[-1]):
            continue
        content, compared = serialize(case.graph), compared + 1
        inputs = list(map(random_input, case.graph.inputs.values()))
        (expected,) = open_on(TARGETS[target], content)(inputs)
        assert_same_on_arm(target, content, inputs, [expected])
        inputs, parsed = [x.to(device) for x in inputs], parse(content).graph(TARGETS[target])
        results = [trace(case.graph, inputs)[case.graph.outputs["y"]]]
        if device.type == "cpu" or seed < 4:  # Triton compiles a kernel for most seeds
            results += execute(parsed, inputs)
        for actual in results:
            assert actual.cpu().equal(expected), f"seed {seed}"
    assert compared >= len(seeds) // 4


def is_avoided_on_xnnpack(node):
    if node.operator.code == "QUANTIZE":
        return (node.inputs[0].dtype, node.output.dtype) == ("float32", "int16")
    try:
        node.target.checks.get(node.operator.code, lambda _: None)(node)
    except QatError as error:
        return "on this target" in str(error)
    return False


ONE, TINY = QuantParams((1.0,)), QuantParams((2.0**-27,))


@pytest.mark.parametrize(
    ("operator", "inputs", "output", "rule"),
    [
        (ops.Add(), [ONE, ONE], TINY, "output scale"),
        (ops.Softmax(), [TINY], PROBABILITY, "input scale"),
        (ops.Tanh(), [ONE], PROBABILITY, "the output"),
        (ops.MaxPool2d(), [ONE], TINY, "same scale"),
        (ops.Concatenation(), [ONE, TINY], ONE, "same scale"),
    ],
)
def test_the_writer_refuses_what_the_runtime_would_get_wrong(operator, inputs, output, rule):
    case, shape = Case(0), (1, 2, 2, 1)
    case.graph.outputs["y"] = case.emit(operator, [case.x(shape, q) for q in inputs], shape, output)
    with pytest.raises(QatError, match=rule):
        serialize(case.graph)


@pytest.mark.parametrize("operator", [ops.Logistic(), ops.Tanh()])
@pytest.mark.parametrize("octaves", [-11.0012, -11.0008, -10.9992, -12.0008, -11.9992, -11.9988])
@pytest.mark.parametrize("runtime", ["reference", "micro"])
def test_an_int16_scale_near_a_power_of_two_is_taken_for_it(operator, octaves, runtime):
    if runtime == "micro":
        pytest.importorskip("tflite_micro")
    case, x = Case(0, runtime), torch.arange(-(2**15), 2**15).short()
    source = case.x(x.shape, QuantParams((2.0**octaves,), bits=16))
    case.graph.outputs["y"] = case.emit(operator, [source], x.shape, INT16_UNIT)
    assert execute(case.graph, [x])[0].equal(
        open_on(TARGETS[runtime], serialize(case.graph))([x])[0]
    )


def count_differences(case, inputs):
    content = serialize(case.graph)
    (expected,) = open_on(case.target, content)(inputs)
    assert_same_on_arm(case.target.name, content, inputs, [expected])
    return int((execute(case.graph, inputs)[0] != expected).sum())


def every_level(tensor):
    least, greatest = tensor.q.limits
    return torch.arange(least, greatest + 1).to(tensor.q.dtype)


@pytest.mark.parametrize(
    ("code", "bits"),
    [
        *((code, 8) for code in ("LOGISTIC", "TANH", "RSQRT", *TABULATED)),
        *((code, 16) for code in ("LOGISTIC", "TANH", "RSQRT", "GELU")),
    ],
)
def test_whole_tables_equal_the_runtime_over_many_scales(code, bits, target):
    """A routine that is wrong in its last bit moves one entry, for about 1 scale in 100."""
    if target == "micro" and code in TABULATED:
        pytest.skip("there is no such kernel")
    is_delicate = (target, bits) == ("reference", 16) and code in ("RSQRT", "GELU")
    for seed in range(1, 500 if is_delicate else 60, 2):
        case, kind = Case(seed, target, bits), ops.OPERATORS[code]
        x = case.x((2**bits,), case.q(2.0 ** (4 - bits), octaves=4))
        if code == "RSQRT":
            x.quantization = replace(x.q, zero_point=0)
            output = case.q(x.q.scale**-0.5 / 2 ** (bits + 3), 1)
        elif code in TABULATED:
            output = case.q(x.q.scale, 1)
        else:
            output = INT16_UNIT if bits == 16 else kind.output_quantization
        case.graph.outputs["y"] = case.emit(kind(), [x], x.shape, output)
        if not (target == "xnnpack" and is_avoided_on_xnnpack(case.graph.nodes[-1])):
            levels = every_level(x).clamp(min=0) if code == "RSQRT" else every_level(x)
            assert count_differences(case, [levels]) == 0, f"seed {seed}"


def large_sum(seed, kind, target, bits, octaves):
    """A case whose inputs' scales are the output's times 2 to a power in each span of `octaves`."""
    case = Case(seed, target, bits)
    output = case.q()
    scales = [output.scale * 2 ** case.random.uniform(*span) for span in octaves]
    case.random.shuffle(scales)
    # Vector kernels leave a row's last elements, and some broadcasts, to scalar code.
    shapes = (256, 263), case.random.choice([(256, 263)] * 4 + [(263,), (256, 1), (1,)])
    inputs = [
        case.x(shape, replace(case.q(), scales=(scale,)))
        for shape, scale in zip(shapes, scales, strict=True)
    ]
    case.graph.outputs["y"] = case.emit(kind(), inputs, shapes[0], output)
    return case, list(map(random_input, inputs))


@pytest.mark.parametrize("kind", [ops.Add, ops.Sub])
@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize(
    "octaves",
    [[(-8, 1), (-2, 3)], [(-24, -10), (2, 7)], [(-2, 12), (7, 12)]],
    ids=["alike", "one faint", "cancelling"],
)
def test_large_sums_equal_the_runtime(kind, bits, octaves, target):
    for seed in range(40 if target == "xnnpack" else 6):  # the others have no vector kernels
        case, inputs = large_sum(seed, kind, target, bits, octaves)
        assert count_differences(case, inputs) == 0, f"seed {seed}"


@pytest.mark.parametrize("kind", [ops.Add, ops.Sub])
def test_an_int16_sum_for_the_default_interpreter_leaves_its_kernels_nothing_to_round(kind):
    """So those of other processors agree too."""
    for seed in range(20):
        case, inputs = large_sum(seed, kind, "xnnpack", 16, [(-20, 13), (-2, 13)])
        node = case.graph.nodes[-1]
        case.graph.outputs.update(first=node.inputs[0], second=node.inputs[1])
        total, *terms = execute(case.graph, inputs)
        first, second = (
            x.double() * (tensor.q.scale / node.output.q.scale)
            for x, tensor in zip(terms, node.inputs, strict=True)
        )
        assert total.double().equal((first + kind.sign * second).clamp(*node.output.q.limits))
