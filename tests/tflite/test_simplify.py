"""Random graphs: no pass changes an integer, adds an op or raises the peak of memory."""

import itertools
import math
import os
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from qat.numerics.scales import QuantParams
from qat.targets import RUNTIMES, TARGETS
from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.executor import execute
from qat.tflite.graph import Graph
from qat.tflite.layout import permuted
from qat.tflite.ops.common import Padding
from qat.tflite.overwrites import avoid_overwrites
from qat.tflite.runtime import open_on
from qat.tflite.simplify import AT_ANY_BATCH, AT_ONE_BATCH, Constraints, optimize, simplify
from qat.tflite.simplify.memory import Memory
from qat.tflite.simplify.ordering import order_for_memory
from qat.tflite.validation import validate
from qat.tflite.writer import serialize

SEEDS = int(os.environ.get("QAT_RANDOM_GRAPHS", "24"))
SHAPES = (1, 4, 6, 2), (2, 3, 4, 2), (1, 6, 4, 2), (4, 12), (1, 48), (6, 1, 8), (2, 2, 3, 2, 2)
PASSES = dict.fromkeys([*AT_ANY_BATCH, *AT_ONE_BATCH])
# The kinds of nodes that give each pass its work.
OFTEN = {
    "fold_gains": ("gain", "window", "softmax"),
    "merge_scalar_ops": ("gain", "requantize"),
    "fold_padding": ("window",),
    "order_operands": ("add", "again"),
    "reduce_after_transposes": ("mean",),
    "share_subexpressions": ("again",),
    "shorten_moves": ("reshape", "transpose"),
    "sink_moves": ("there_and_back", "add"),
}


class RandomGraph:
    """Each method adds some nodes after `x`, and returns their result."""

    def __init__(self, seed, target="micro"):
        self.rng, self.builder = random.Random(seed), Builder(TARGETS[target])
        torch.manual_seed(seed)
        self.builder.scope = "node"
        self.known = [self.builder.input("x", SHAPES[0], self.qparams())]

    def build(self, steps, often=()):
        kinds = self.reshape, self.transpose, self.there_and_back, self.gain, self.number
        kinds += self.channels, self.requantize, self.add, self.window, self.again, self.softmax
        kinds += (self.mean,)
        kinds += tuple(getattr(self, name) for name in often) * 4
        for _ in range(steps):
            x = self.known[-1] if self.rng.random() < 0.75 else self.rng.choice(self.known)
            self.known.append(self.rng.choice(kinds)(x))
        graph, readers = self.builder.graph, self.builder.graph.readers()
        ends = [t for t in self.known[1:] if not readers[t] or self.rng.random() < 0.05]
        graph.outputs = {f"y{i}": tensor for i, tensor in enumerate(dict.fromkeys(ends))}
        return graph

    def qparams(self):
        return QuantParams((self.rng.uniform(0.02, 0.06),), self.rng.choice([-128, -5, 0]))

    def node(self, operator, inputs, shape, q):
        result = self.builder.tensor("node", tuple(shape), q)
        return self.builder.add(operator, inputs, [result]).output

    def constant(self, shape, q, dtype=torch.int8):
        return self.builder.constant("constant", torch.randint(-99, 99, shape, dtype=dtype), q)

    def reshape(self, x, shape=None):
        fitting = [each for each in SHAPES if math.prod(each) == x.size]
        return self.builder.copy(x, shape or self.rng.choice([*fitting, (x.size,), x.shape]))

    def transpose(self, x, order=None):
        order = order or self.rng.sample(range(len(x.shape)), len(x.shape))
        inputs = [x, self.builder.indices("order", order)]
        return self.node(ops.Transpose(), inputs, permuted(x.shape, order), x.q)

    def there_and_back(self, x):
        order = self.rng.sample(range(len(x.shape)), len(x.shape))
        between = self.rng.choice([self.channels, self.number, self.requantize, lambda y: y])
        back = [order.index(axis) for axis in range(len(order))]
        return self.transpose(between(self.transpose(x, order)), back)

    def gain(self, x):
        factor = self.rng.choice([0.5, 2, 0.25, 0.7])
        number = self.builder.scalar("gain", factor, QuantParams((factor / 127,)))
        return self.node(
            ops.Mul(), [x, number], x.shape, replace(x.q, scales=(x.q.scale * factor,))
        )

    def number(self, x):
        operator = self.rng.choice([ops.Mul(), ops.Add(), ops.Sub()])
        inputs = self.rng.sample([x, self.constant((1,), QuantParams((0.01,)))], 2)
        return self.node(operator, inputs, x.shape, self.qparams())

    def channels(self, x):
        inputs = [x, self.constant(x.shape[-1:], self.qparams())]
        return self.node(ops.Add(fused_activation_function=3), inputs, x.shape, self.qparams())

    def requantize(self, x):
        wide = self.node(ops.Quantize(), [x], x.shape, QuantParams((x.q.scale / 128,), bits=16))
        return self.node(ops.Quantize(), [wide], x.shape, self.rng.choice([x.q, self.qparams()]))

    def add(self, x):
        terms = [x, self.rng.choice([t for t in self.known if t.shape == x.shape])]
        if self.rng.random() < 0.6:
            terms = [self.reshape(term, (x.size,)) for term in terms]
        return self.node(ops.Add(), terms, terms[0].shape, self.qparams())

    def again(self, x):
        if not (writers := [n for n in self.builder.graph.nodes if n.output is x]):
            return self.number(x)
        twin = self.node(writers[0].operator, writers[0].inputs, x.shape, x.q)
        return self.node(ops.Sub(), [self.number(x), twin], x.shape, self.qparams())

    def mean(self, x):
        axis, y = self.rng.randrange(len(x.shape)), self.transpose(x)
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        order = self.builder.graph.nodes[-1].inputs[1].data.tolist()
        means = self.node(ops.Mean(True), [x, self.builder.indices("axes", [axis])], shape, x.q)
        inputs = [y, self.reshape(means, permuted(shape, order))]
        return self.node(ops.Sub(), inputs, y.shape, self.qparams())

    def softmax(self, x):
        return self.node(ops.Softmax(), [x], x.shape, ops.Softmax.output_quantization)

    def window(self, x):
        x, rng = self.reshape(x, (1, 2, 1, x.size // 2)) if x.size % 2 == 0 else x, self.rng
        x = self.reshape(x, (1, 4, x.size // 8, 2) if x.size % 8 == 0 else (1, 1, x.size, 1))
        amounts = [(0, 0), *rng.choices([(1, 1), (1, 1), (0, 2), (1, 2)], k=2), (0, 0)]
        x, stride = self.builder.pad(x, amounts, rng.choice([0, 0, -math.inf])), rng.choice([1, 2])
        shape = (1, *((size - 3) // stride + 1 for size in x.shape[1:3]), x.shape[3])
        options = {"padding": int(Padding.VALID), "stride_h": stride, "stride_w": stride}
        if rng.random() < 0.3:
            pool = ops.MaxPool2d(filter_height=3, filter_width=3, **options)
            return self.node(pool, [x], shape, x.q)
        weights = self.constant((x.shape[3], 3, 3, x.shape[3]), QuantParams((0.003,)))
        bias = self.constant(x.shape[3:], QuantParams((x.q.scale * 0.003,)), torch.int32)
        operator = ops.Conv2d(fused_activation_function=rng.choice([0, 1, 3]), **options)
        return self.node(operator, [x, weights, bias], shape, self.qparams())


def levels(graph):
    return [torch.randint(-128, 128, t.shape, dtype=torch.int8) for t in graph.inputs.values()]


def costs(graph):
    return len(graph.nodes), Memory(graph).peak


def wiring(graph):
    return [(node.operator, [t for t in node.inputs if t.data is None]) for node in graph.nodes]


def forms(graph):
    return [(t.shape, t.quantization) for t in (*graph.inputs.values(), *graph.outputs.values())]


@pytest.mark.parametrize("run_pass", PASSES, ids=lambda each: each.__name__)
def test_a_pass_changes_no_integer_and_costs_nothing(run_pass):
    changed = 0
    for seed in range(SEEDS):
        graph = RandomGraph(seed).build(10, OFTEN[run_pass.__name__])
        simplify(graph)
        inputs, before, ends = levels(graph), costs(graph), forms(graph)
        wanted, nodes = execute(replace(graph), inputs), wiring(graph)
        run_pass(graph, Constraints())
        validate(graph)
        assert all(map(torch.equal, execute(graph, inputs), wanted)), seed
        assert all(new <= old for new, old in zip(costs(graph), before, strict=True)), seed
        assert forms(graph) == ends, seed
        changed += nodes != wiring(graph)
    assert changed >= 5


@pytest.mark.parametrize("target", ["reference", "micro"])
def test_the_runtime_gives_the_same_integers_after_all_passes(target):
    if not TARGETS[target].is_installed:
        pytest.skip("needs tflite-micro")
    saved = Counter()
    for seed in range(SEEDS, SEEDS + SEEDS // 3):
        graph = RandomGraph(seed, target).build(20)
        simplify(graph)
        inputs, (count, peak) = levels(graph), costs(graph)
        wanted = execute(replace(graph), inputs)
        optimize(graph, Constraints(RUNTIMES))
        assert costs(graph)[0] <= count, seed
        assert costs(graph)[1] <= peak, seed
        saved.update(ops=count - costs(graph)[0], bytes=peak - costs(graph)[1])
        avoid_overwrites(graph)
        found = open_on(TARGETS[target], serialize(graph))(inputs)
        assert all(map(torch.equal, found, wanted)), seed
    assert saved["ops"] > 15
    assert saved["bytes"] > 0


def branches(seed):
    """A tree of tensors of unlike sizes, and a join of one element of each leaf."""
    rng, maker = random.Random(seed), RandomGraph(seed)
    builder, graph = maker.builder, maker.builder.graph
    known = [builder.copy(maker.known[0], (48,))]
    for _ in range(3):
        x, size = rng.choice(known), rng.choice([2, 5, 300, 400])
        is_longer = size >= x.size
        y = builder.pad(x, [(1, size - x.size)]) if is_longer else builder.slice(x, [range(size)])
        known.append(y)
    readers = graph.readers()
    ends = [builder.slice(t, [range(1)]) for t in known if not readers[t]]
    graph.outputs["y"] = builder.concatenate(ends, 0)
    return graph


def is_in_order(nodes):
    places = {node.output: place for place, node in enumerate(nodes)}
    return all(places.get(t, -1) < places[node.output] for node in nodes for t in node.inputs)


@pytest.mark.parametrize("keeps_input", [True, False])
def test_the_order_is_the_best_of_all(keeps_input):
    improved = 0
    for seed in range(25):
        graph = branches(seed)
        variables = () if keeps_input else [*graph.inputs.values(), *graph.outputs.values()]
        first, *middle, last = graph.nodes
        orders = ([first, *each, last] for each in itertools.permutations(middle))
        peaks = [
            Memory(Graph(nodes, graph.inputs, graph.outputs), variables).peak
            for nodes in filter(is_in_order, orders)
        ]
        order_for_memory(graph, variables)
        assert is_in_order(graph.nodes)
        assert Memory(graph, variables).peak == min(peaks), seed
        improved += min(peaks) < peaks[0]
    assert improved >= 5
