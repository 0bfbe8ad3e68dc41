"""Fused chains of integer operators against the same operators, run one by one."""

import functools

import pytest
import torch
from torch import nn

import qat
from qat.kernels import rows
from qat.kernels.expressions import Expression
from qat.kernels.rows import RowKernel
from qat.numerics import fixed_point, functions
from qat.ops.rows import below_row_maxima, row_means
from qat.tflite import executor, ops
from qat.tflite.executor import execute, trace
from qat.tflite.fusion import fused
from qat.tflite.graph import Node, Tensor
from qat.tflite.ops.activations import reciprocal_of_half_sum
from tests.helpers import calibrated
from tests.tflite.test_operators import Case, random_input

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter


@pytest.fixture(params=["numba", "triton"])
def backend(request, gpu, monkeypatch):
    if request.param == "triton":
        return gpu
    monkeypatch.undo()  # what sent the CPU's tensors to Triton
    return torch.device("cpu")


def codes(graph):
    return [node.operator.code for node in fused(graph).nodes]


def assert_fuses_exactly(graph, inputs, device):
    wanted = trace(graph, inputs)
    results = execute(graph, [x.to(device) for x in inputs])
    for result, tensor in zip(results, graph.outputs.values(), strict=True):
        assert result.dtype == wanted[tensor].dtype
        assert result.cpu().equal(wanted[tensor])


def lowered(layer, shape, config):
    graphs, x = [], torch.randn(shape)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    model = calibrated(nn.Sequential(layer), x, config=config)
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(executor, "fused", lambda graph: graphs.append(graph) or graph)
        model(x)
    graphs[-1].fused = None
    return graphs[-1]


LAYERS = {
    "layer norm": (lambda: nn.LayerNorm(21), {}, 1),
    "layer norm by a pool": (lambda: nn.LayerNorm(21), {"target": "micro"}, 1),
    "layer norm in int32": (lambda: nn.LayerNorm(21), {"target": "xnnpack"}, 5),
    "softmax": (lambda: nn.Softmax(-1), {}, 1),
    "softmax in int32": (lambda: nn.Softmax(-1), {"target": "xnnpack"}, 1),
    "softmax by tables": (lambda: nn.Softmax(-1), {"target": "portable"}, 1),
    "int16 softmax": (lambda: nn.Softmax(-1), {"activations": "int16"}, 1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_few_kernels_that_equal_its_operators(name, backend):
    make, options, count = LAYERS[name]
    graph = lowered(make(), (3, 11, 21), qat.Config(**options))
    (x,) = map(random_input, graph.inputs.values())
    least, greatest = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
    x[0, :4] = torch.tensor([least, greatest, least, 3])[:, None]
    x[0, 2:4, 5] = torch.tensor([greatest, 4])
    x[1] //= 2 ** torch.arange(11, dtype=x.dtype).clamp(max=6)[:, None]
    assert codes(graph) == ["FUSED"] * count
    assert_fuses_exactly(graph, [x], backend)


def random_chain(seed):
    """Operands of every shape, so that chains are cut and some nodes stay plain."""
    case = Case(seed, ["reference", "xnnpack", "micro"][seed % 3], bits=[8, 8, 16, 16][seed % 4])
    shape, q = case.shape(3, 9), case.q()
    shapes = shape, shape, (*shape[:2], 1), shape[2:], (1,), (shape[0], 1, shape[2])
    tensors = [case.x(shape, q)]

    def operand():
        if case.int(0, 1):
            return case.random.choice(tensors)
        x = case.x(case.random.choice(shapes), case.q())
        if case.int(0, 1):
            return x
        case.graph.inputs.popitem()
        return case.constant("c", random_input(x), x.q)

    for _ in range(6):
        x, kind = tensors[-1], case.random.choice(["binary"] * 3 + ["reduce", "unary"])
        if kind == "binary":
            make, other = case.random.choice([ops.Add, ops.Sub, ops.Mul]), operand()
            operator, inputs = make(fused_activation_function=case.int(0, 3)), [x, other]
            case.random.shuffle(inputs)
            size = torch.broadcast_shapes(x.shape, other.shape)
        elif kind == "reduce":
            make = case.random.choice([ops.Mean, ops.Sum, ops.ReduceMax, ops.ReduceMin])
            axis = case.random.choice([1, 2, 2])
            operator, inputs = make(True), [x, case.indices("axes", [axis])]
            size = [1 if i == axis else n for i, n in enumerate(x.shape)]
        else:
            operator = case.random.choice([ops.Abs, ops.Quantize, ops.Relu])()
            inputs, size = [x], x.shape
        q = x.q if isinstance(operator, ops.ReduceMax) else case.q()
        tensors.append(Tensor("y", tuple(size), x.dtype, q))
        case.graph.nodes.append(Node(operator, inputs, tensors[-1:], case.target))
    case.graph.outputs = {"last": tensors[-1], "inner": case.random.choice(tensors[1:])}
    return case.graph


def test_random_chains_equal_their_operators(backend, request):
    found = []
    for seed in range(5 if request.node.callspec.params["backend"] == "triton" else 80):
        graph = random_chain(seed)
        inputs = [random_input(tensor) for tensor in graph.inputs.values()]
        inputs[0] = inputs[0].mT.contiguous().mT if seed % 2 else inputs[0]
        assert_fuses_exactly(graph, inputs, backend)
        found += codes(graph)
    assert len(found) > found.count("FUSED") > len(found) / 2


def evaluated(function, device, *inputs):
    operands = (Expression.input(i, x.numel()) for i, x in enumerate(inputs))
    kernel = RowKernel(function(*operands), inputs[0].shape, torch.int32)
    return kernel(*(x.to(device, torch.int32) for x in inputs)).cpu().long()


def test_steps_hold_over_all_of_int32(backend):
    ends = torch.tensor([-(2**31), 1 - 2**31, -1, 1, 2**30, 2**31 - 1])
    a, b = torch.randint(-(2**31), 2**31, (2, 1000)) >> torch.randint(31, (2, 1000))
    a, b = torch.cat([ends, a]), torch.cat([ends.roll(2), b | 1])
    assert evaluated(Expression.__floordiv__, backend, a, b).equal(a // b)
    assert evaluated(Expression.minimum, backend, a, b).equal(a.minimum(b))
    assert evaluated(lambda x: x.wrapped_to(8), backend, a).equal(a.char().long())
    for multiplier in 2.0**-32, 2.0**-31.3, 0.25, 0.999, 1, 77.7, 2.0**30, 2.0**40:
        wanted = (fixed_point.rescale(a, multiplier) - 5).clamp(-(2**30), 2**30)
        rescale = functools.partial(
            Expression.rescale, multiplier=multiplier, zero_point=-5, limits=(-(2**30), 2**30)
        )
        assert evaluated(rescale, backend, a).equal(wanted), multiplier
    positive = a.abs().clamp(1, 2**31 - 1)
    assert evaluated(Expression.bit_length, backend, positive).equal(
        fixed_point.bit_length(positive)
    )
    halves = torch.cat([positive | 2**30, torch.arange(2**30, 2**30 + 16)])
    wanted = functions.reciprocal_of_one_plus(2 * halves - 2**31)
    assert evaluated(reciprocal_of_half_sum, backend, halves).equal(wanted)


@pytest.mark.parametrize("width", [1, 300, 3000, rows.WIDEST_ROW + 1])
def test_rows_of_any_width_on_two_threads(width):
    case, threads = Case(1), torch.get_num_threads()
    x = case.x((150_000 // width, width))
    below = below_row_maxima(case, x)
    case.graph.outputs["y"] = row_means(case, below, below.q)
    assert (codes(case.graph) == ["FUSED"]) == (width <= rows.WIDEST_ROW)
    torch.set_num_threads(2)
    try:
        assert_fuses_exactly(case.graph, [random_input(x)], "cpu")
    finally:
        torch.set_num_threads(threads)


def test_a_number_beyond_a_table_is_still_refused():
    case = Case(1)
    x = case.x((4,))
    case.graph.outputs["y"] = case.entries(torch.arange(256).char(), x.q, case.raw(x))
    with pytest.raises(IndexError, match="out of range"):
        execute(case.graph, [torch.tensor([0, 1, -1, 2], dtype=torch.int8)])


def test_an_input_of_another_size_is_refused():
    kernel = RowKernel(Expression.input("x", 6) + 1, (6,), torch.int8)
    with pytest.raises(ValueError, match="do not fit the graph"):
        kernel(torch.zeros(5, dtype=torch.int8))
