"""The tensors between a mask argument and the scores, and the operators that compute them.

Moves and broadcasts cost the file nothing until an operator reads their result. Nor do functions of
a truth value and constants, which PyTorch itself runs on both outcomes. So a usual mask becomes one
comparison and one selection, with nothing in float.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.core.masks import compact
from qat.core.op import UnsupportedOp
from qat.core.whole_numbers import WholeNumbers
from qat.numerics.scales import QuantParams
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Shape

_MOST_AXES = 4  # that comparisons broadcast over


class Term(NamedTuple):
    """`source.flatten()[places]`. If `source` is bool, that selects between the two `cases`."""

    source: graph.Tensor
    places: Tensor
    cases: tuple[Tensor, ...] = ()  # if true and if false, shaped as `places`

    @property
    def shape(self) -> Shape:
        return tuple(self.places.shape)


Operand = Term | Tensor


def file_type(dtype: torch.dtype) -> str:
    return "bool" if dtype == torch.bool else "float32" if dtype.is_floating_point else "int32"


def type_of(x: Operand) -> str:
    if isinstance(x, Tensor):
        return file_type(x.dtype)
    return file_type(x.cases[0].dtype) if x.cases else x.source.dtype


def term_of(source: graph.Tensor, shape: Sequence[int] | None = None) -> Term:
    places = torch.arange(source.size, device="cpu").view(source.shape)
    if shape is not None:  # the file holds a scalar as one element
        places = places.expand(shape) if shape else places.view(())
    truths = [torch.tensor(case, device="cpu").expand(places.shape) for case in (True, False)]
    return Term(source, places, tuple(truths) if source.dtype == "bool" else ())


def selecting(condition: Term, if_true: Tensor, if_false: Tensor) -> Operand:
    """Other cases for the same condition, which are a constant if they are alike."""
    places, if_true, if_false = torch.broadcast_tensors(condition.places, if_true, if_false)
    if if_true.equal(if_false):
        return if_true
    return Term(condition.source, places, (if_true, if_false))


def share_a_condition(terms: Sequence[Term]) -> bool:
    first = terms[0]
    return all(
        term.cases and term.source is first.source and (term.places == first.places).all()
        for term in terms
    )


def negated(x: Operand) -> Operand:
    return ~x if isinstance(x, Tensor) else selecting(x, ~x.cases[0], ~x.cases[1])


class TermBuilder:
    """Each operator is added once, however many layers ask for it."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._made: dict[tuple[Any, ...], graph.Tensor] = {}
        self.whole = WholeNumbers(builder, self.emit)

    def apply(
        self, operator: graph.Operator, operands: Sequence[Operand], dtype: str, result: str = ""
    ) -> Term:
        """An elementwise operator on operands as `dtype`."""
        shape = torch.broadcast_shapes(*(x.shape for x in operands))
        inputs = [self.tensor(x, dtype, len(shape)) for x in operands]
        if (dtype, result) == ("float32", "bool") and all(
            whole := list(map(self.whole.of, inputs))
        ):
            inputs = list(filter(None, whole))
        return term_of(self._broadcast(operator, inputs, result or dtype), shape)

    def select(self, condition: Operand, if_true: Operand, if_false: Operand, dtype: str) -> Term:
        if dtype == "bool":
            pairs = (condition, if_true), (negated(condition), if_false)
            either = [self.apply(ops.LogicalAnd(), pair, dtype) for pair in pairs]
            return self.apply(ops.LogicalOr(), either, dtype)
        shape = torch.broadcast_shapes(condition.shape, if_true.shape, if_false.shape)
        cases = [self.tensor(x, "float32", len(shape)) for x in (if_true, if_false)]
        inputs = [self.tensor(condition, "bool", len(shape)), *cases]
        return term_of(self.cast(self._broadcast(ops.Select(), inputs, "float32"), dtype), shape)

    def along(self, operator: graph.Operator, x: Operand, axis: int, reduces: bool) -> Term:
        """A reduction that keeps the axis, or a running sum. Both are in float."""
        source = self.tensor(x, "float32", kept=(axis,))
        sizes = source.shape
        rows = torch.Size(sizes[:axis]).numel(), sizes[axis], torch.Size(sizes[axis + 1 :]).numel()
        position = torch.tensor([1] if reduces else 1, dtype=torch.int32, device="cpu")
        inputs = [self.builder.reshape(source, rows), self.constant(position)]
        length = 1 if reduces else sizes[axis]
        if isinstance(operator, ops.ArgMax) and (whole := self.whole.of(inputs[0])):
            result = self.whole.position(operator, whole, inputs[1])
        elif isinstance(operator, ops.ArgMax):
            result = self.emit(operator, inputs, (rows[0], rows[2]), "int32")
        else:
            result = self.emit(operator, inputs, (rows[0], length, rows[2]), "float32")
        result = self.builder.reshape(result, (*sizes[:axis], length, *sizes[axis + 1 :]))
        return term_of(result, (*x.shape[:axis], length, *x.shape[axis + 1 :]))

    def joined(self, parts: Sequence[Operand], dtype: str, join: Callable[..., Tensor]) -> Term:
        """What `join` makes of the parts, by running it on the places of their elements."""
        stored = "int32" if dtype == "bool" else dtype
        rows, places = list[graph.Tensor](), []
        for part in parts:
            tensor, start = self.tensor(part, stored), sum(row.size for row in rows)
            places.append(term_of(tensor, part.shape).places + start)
            rows.append(self.builder.reshape(tensor, (tensor.size,)))
        whole = Term(self.builder.concatenate(rows, 0), join(*places))
        return self.as_truth(whole) if dtype == "bool" else whole

    def as_truth(self, x: Term) -> Term:
        zero = torch.zeros((), device="cpu")
        result = negated(self.apply(ops.Equal(), [x, zero], type_of(x), "bool"))
        assert isinstance(result, Term)
        return result

    def quantized(self, x: Operand, q: QuantParams | None) -> graph.Tensor:
        if q is None:
            return self.tensor(x, "float32")
        if isinstance(x, Tensor):
            return self.constant(q.quantize(compact(x)), q)
        if not x.cases:
            return self.builder.requantize(self.tensor(x, "float32"), q)
        cases = [self.constant(q.quantize(compact(case)), q) for case in x.cases]
        return self._broadcast(ops.Select(), [self._placed(x), *cases], f"int{q.bits}", q)

    def tensor(
        self, x: Operand, dtype: str, rank: int = 0, kept: tuple[int, ...] = ()
    ) -> graph.Tensor:
        """The least tensor that broadcasts to `x`, with at least `rank` axes."""
        shape = (1,) * (max(rank, 1) - len(x.shape)) + tuple(x.shape)
        if isinstance(x, Tensor):
            if dtype == "int32" and x.numel() and x.cpu().double().abs().max() >= 2**31:
                raise UnsupportedOp("an integer beyond 32 bits")
            return self.constant(compact(x.reshape(shape), kept).to(getattr(torch, dtype)))
        x = Term(x.source, x.places.reshape(shape), tuple(c.reshape(shape) for c in x.cases))
        if not x.cases:
            if dtype == "bool":
                return self.tensor(self.as_truth(x), dtype, rank, kept)
            return self.cast(self._placed(x, kept), dtype)
        condition = self._placed(x, kept)
        if_true, if_false = (case.to(getattr(torch, dtype)) for case in x.cases)
        if (if_true == 1).all() and not if_false.any():
            return self.cast(condition, dtype)
        if (if_false == 1).all() and not if_true.any():
            return self.cast(self._broadcast(ops.LogicalNot(), [condition], "bool"), dtype)
        return self.select(term_of(condition), if_true, if_false, dtype).source

    def cast(self, x: graph.Tensor, dtype: str) -> graph.Tensor:
        if (x.dtype, dtype) == ("float32", "int32") and (whole := self.whole.of(x)):
            return whole
        return x if x.dtype == dtype else self.emit(ops.Cast(), [x], x.shape, dtype)

    def constant(self, data: Tensor, q: QuantParams | None = None) -> graph.Tensor:
        key = data.shape, data.dtype, q, data.numpy().tobytes()
        if key not in self._made:
            self._made[key] = self.builder.constant("mask/constant", data.contiguous(), q)
        return self._made[key]

    def emit(
        self,
        operator: graph.Operator,
        inputs: Sequence[graph.Tensor],
        shape: Sequence[int],
        dtype: str,
        q: QuantParams | None = None,
    ) -> graph.Tensor:
        key = operator, dtype, *inputs
        if key not in self._made:
            name = f"mask/{operator.code.lower()}"
            self._made[key] = self.builder.tensor(name, tuple(shape), q, dtype)
            self.builder.add(operator, inputs, [self._made[key]])
        return self._made[key]

    def _broadcast(
        self,
        operator: graph.Operator,
        inputs: Sequence[graph.Tensor],
        dtype: str,
        q: QuantParams | None = None,
    ) -> graph.Tensor:
        shape = tuple(torch.broadcast_shapes(*(x.shape for x in inputs)))
        if len(shape) <= _MOST_AXES:
            return self.emit(operator, inputs, shape, dtype, q)
        axes = [axis for axis, size in enumerate(shape) if size > 1] or [0]
        groups = [[axis] for axis in axes]
        if len(axes) > _MOST_AXES:  # neighbours that broadcast alike become one
            runs = itertools.groupby(axes, lambda axis: [x.shape[axis] > 1 for x in inputs])
            groups = [list(run) for _, run in runs]
        if len(groups) > _MOST_AXES:
            raise UnsupportedOp(f"broadcasting over more than {_MOST_AXES} axes")
        inputs = [
            self.builder.reshape(x, tuple(math.prod(x.shape[a] for a in each) for each in groups))
            for x in inputs
        ]
        return self.builder.reshape(self._broadcast(operator, inputs, dtype, q), shape)

    def _placed(self, x: Term, kept: tuple[int, ...] = ()) -> graph.Tensor:
        """The source's elements in their places."""
        places, source, builder = compact(x.places, kept), x.source, self.builder
        if places.flatten().equal(torch.arange(source.size, device="cpu")):
            return builder.reshape(source, tuple(places.shape))
        # Only int8 and floats can be gathered on every runtime.
        dtype, q = ("int8", QuantParams((1.0,))) if source.dtype == "bool" else ("float32", None)
        if source.dtype != dtype:
            source = self.emit(ops.Cast(), [source], source.shape, dtype, q)
        inputs = [builder.reshape(source, (source.size,)), self.constant(places.int())]
        moved = self.emit(ops.Gather(), inputs, places.shape, dtype, q)
        if x.source.dtype != "bool":
            return self.cast(moved, x.source.dtype)
        zero = self.constant(torch.zeros((1,) * places.dim(), dtype=torch.int32, device="cpu"))
        return self._broadcast(ops.Less(), [zero, self.cast(moved, "int32")], "bool")
