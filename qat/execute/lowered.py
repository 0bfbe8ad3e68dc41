"""What is asked of a lowering, and the graph that comes of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from qat.graph.plan import Plan, PlanNode
from qat.numerics.scales import QuantParams
from qat.tflite import graph as tflite
from qat.tflite.graph import Graph, Node
from qat.tflite.layout import Order, Shape, Value, channels_last_order, plain_order


class Ends(NamedTuple):
    """What the caller of `export` has asked of the file's inputs and outputs, and of its ops."""

    io: str = "int"
    channels_last: bool = False
    # The results to keep, in order, each with its new name or with "" for the usual one.
    outputs: Mapping[str, str] | None = None
    min_runtime_version: str | None = None
    # "last" makes the states that `forward` takes and returns integers that come last, as those
    # that the model keeps always are. With "internal", the writer makes variables of them.
    states: str | None = None
    # Those of `forward`, as far as `Config.recurrent_lowering` allows. Without it, the graph has
    # the same nodes at every batch size.
    rolls_loops: bool = True


@dataclass
class Lowered:
    graph: Graph
    plan: Plan
    moved_ranks: tuple[int, ...]  # inputs and outputs with this many axes have channels last
    values: dict[int, Value] = field(default_factory=dict)  # by plan node
    nodes: dict[int, list[Node]] = field(default_factory=dict)  # by plan node, before `simplify`
    inner: dict[int, Mapping[str, QuantParams]] = field(default_factory=dict)  # by plan node
    results: dict[str, str] = field(
        default_factory=dict
    )  # each output's name in `forward`'s result
    # Of a streaming file: the names of each state's input and output, which come last.
    states: dict[str, str] = field(default_factory=dict)
    shapes: dict[int, Shape] = field(default_factory=dict)  # by plan node, if not the traced ones
    # Of the states that the model carries itself: by input, the output and the result's own name.
    own_states: dict[str, tuple[str, str]] = field(default_factory=dict)
    # If each call of a stream is one of `forward`: the time axes of its arguments and results.
    stepped: tuple[dict[str, int], dict[str, int]] | None = None
    frames: int = 1  # of the inputs, in one call
    # By output: its axis in the file, and how many of its frames come before the sequence's first.
    time_axes: dict[str, int] = field(default_factory=dict)
    delays: dict[str, int] = field(default_factory=dict)
    model_inputs: list[str] = field(default_factory=list)  # those named as `forward` names them
    signatures: dict[str, "Lowered"] = field(default_factory=dict)  # what the file has instead
    fixed_inputs: set[tflite.Tensor] = field(default_factory=set)  # not to be resized

    def fitted_nodes(self) -> set[Node]:
        """Those whose lowering may have built the input's size into them."""
        specs = ((node.index, node.spec) for node in self.plan.nodes)
        layers = (i for i, spec in specs if spec and spec.op.is_fitted_to_size(spec.settings))
        return {node for index in layers for node in self.nodes.get(index, ())}

    def is_widened(self, node: PlanNode) -> bool:
        """Whether it is int16 here, though its layer is int8."""
        may_widen = node.spec is not None and node.spec.may_widen
        return may_widen and self.values[node.index].tensor.dtype == "int16"


def file_order(rank: int, moved_ranks: Sequence[int]) -> Order:
    """The order in which the file has the axes of an input or output."""
    return channels_last_order(rank) if rank in moved_ranks else plain_order(rank)
