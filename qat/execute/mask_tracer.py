"""Follows an attention mask from the arguments, so that the file computes it as `forward` does.

Training and `eval()` take a mask as they find it. At export, each tensor on the way is described
by a `Term`, which assumes nothing about the argument's values.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qat.core.mask_rules import Rules
from qat.core.mask_terms import (
    Operand,
    Term,
    TermBuilder,
    file_type,
    selecting,
    share_a_condition,
    term_of,
)
from qat.core.masks import compact, spread
from qat.core.op import UnsupportedOp
from qat.core.registry import torch_keywords
from qat.errors import QatError
from qat.graph.mask_functions import CASTS, ELEMENTWISE, MOVES, REVERSED, can_follow, plain_name
from qat.intercept.pytrees import tensors_in
from qat.intercept.tags import TensorTags, name_of, values_read
from qat.numerics.scales import QuantParams
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Order, Shape, Value, inverse, permuted

_READS_ONLY_FIRST = {"to", "type_as", "view_as", "reshape_as", "expand_as"}


class MaskTracer(TorchFunctionMode):
    """As a context, it follows the library's own work on a mask as well."""

    def __init__(
        self, builder: Builder, arguments: Collection[str], order: Callable[[int], Order]
    ) -> None:
        """`order` gives the order in which the file takes an input's axes, by their number."""
        super().__init__()
        self._builder, self._arguments, self._order = builder, arguments, order
        self._terms = TermBuilder(builder)
        # For a tensor that cannot be followed, the reason.
        self._known: TensorTags[Operand | str] = TensorTags()

    def start(self, name: str, x: Tensor) -> None:
        if name not in self._arguments:
            return
        builder, order = self._builder, self._order(x.dim())
        if name not in builder.graph.inputs:
            builder.input(name, permuted(tuple(x.shape), order), None, file_type(x.dtype))
        term = term_of(builder.graph.inputs[name])
        places, *cases = (each.permute(inverse(order)) for each in (term.places, *term.cases))
        self._known.set(x, Term(term.source, places, tuple(cases)))

    def start_at(self, x: Tensor, value: Value) -> None:
        """Follow indices or truth values that an op has found."""
        self._known.set(x, term_of(self._builder.arrange(value.reshaped(x.shape or (1,))), x.shape))

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return self.run(name_of(func), func, args, kwargs or {})

    def run(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        read = values_read(function, args, kwargs)
        read = read[:1] if name in _READS_ONLY_FIRST else read
        found = [known for x in read if (known := self._known.get(x)) is not None]
        if not found:
            return function(*args, **kwargs)
        given, named = self._described((args, kwargs))  # before a write in place
        result = function(*args, **kwargs)
        outputs = [args[0]] if function is Tensor.__setitem__ else tensors_in(result)
        derived: Operand | str = next((each for each in found if isinstance(each, str)), name)
        if len(outputs) == 1 and can_follow(name) and not any(isinstance(x, str) for x in found):
            try:
                derived = self._derive(name, function, given, named, file_type(outputs[0].dtype))
            except UnsupportedOp as reason:
                derived = f"{name} with {reason}"
        for output in outputs:
            self._known.set(output, derived)
        return result

    def _described(self, tree: Any) -> Any:
        """`tree` with a `Term`, or a copy on the CPU, for each tensor."""

        def describe(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return torch.device("cpu") if isinstance(x, torch.device) else x
            known = self._known.get(x)
            return x.detach().to("cpu", copy=True) if known is None else known

        return _mapped(describe, tree)

    def _derive(
        self, name: str, function: Callable[..., Any], args: Any, kwargs: Any, dtype: str
    ) -> Operand:
        plain, rules, terms = plain_name(name), Rules(self._terms, dtype), list[Term]()
        if plain in CASTS:
            return rules.cast(args[0])
        _mapped(lambda x: terms.append(x) if isinstance(x, Term) else None, (args, kwargs))

        def on(part: Callable[[Term], Tensor]) -> Tensor:
            def stand_in(x: Any) -> Any:
                x = part(x) if isinstance(x, Term) else x
                return x.contiguous().clone() if isinstance(x, Tensor) else x

            new_args, new_kwargs = _mapped(stand_in, (args, kwargs))
            result = function(*new_args, **new_kwargs)
            return new_args[0] if result is None else result

        if not terms:
            return on(lambda x: x.places)
        if plain in MOVES:
            if not isinstance(args[0], Term) or (len(terms) > 1 and name not in _READS_ONLY_FIRST):
                raise UnsupportedOp("an index that comes from an argument")
            cases = [on(_case(i)) for i in range(len(args[0].cases))]
            return Term(args[0].source, on(lambda x: x.places), tuple(cases))
        if plain in ELEMENTWISE and share_a_condition(terms):
            return selecting(terms[0], on(_case(0)), on(_case(1)))
        if plain in ("not", "and", "or", "xor") and dtype != "bool" and "logical" not in name:
            return rules.bitwise(plain, *args)
        if name.strip("_") in REVERSED:
            args = args[::-1]
        elif function is Tensor.where:
            args = (*args[1:2], args[0], *args[2:])
        try:
            return rules.rule(plain)(*args, **torch_keywords(kwargs))
        except TypeError:
            raise UnsupportedOp("these arguments") from None

    def is_constant(self, x: Tensor) -> bool:
        return not isinstance(self._known.get(x), (Term, str))

    def lower(self, x: Tensor, q: QuantParams | None) -> graph.Tensor:
        return self._terms.quantized(self._followed(x), q)

    def value(self, x: Tensor, kind: QuantParams | str) -> Value:
        least = self.least(x, kind) if isinstance(kind, str) else self.lower(x, kind)
        return spread(self._builder, least, x.shape)

    def least(self, x: Tensor, dtype: str) -> graph.Tensor:
        return self._terms.tensor(self._followed(x), dtype)

    def least_shape(self, x: Tensor) -> Shape:
        known = self._followed(x)
        parts = (known.places, *known.cases) if isinstance(known, Term) else (known,)
        return tuple(torch.broadcast_shapes(*(compact(part).shape for part in parts)))

    def needs_table(self, x: Tensor) -> bool:
        known = self._followed(x)
        is_computed = isinstance(known, Term) and not known.cases
        return (
            is_computed and self._terms.whole.of(self._terms.tensor(known, "float32")) is not None
        )

    def levels(self, x: Tensor, q: QuantParams) -> graph.Tensor:
        raw = self.least(x, "int32")
        return self._terms.emit(ops.Cast(), [raw], raw.shape, f"int{q.bits}", q)

    def _followed(self, x: Tensor) -> Operand:
        if isinstance(known := self._described(x), str):
            raise QatError(
                f"{self._builder.scope}: a mask or an index cannot be followed through {known}"
            )
        return known


def _case(index: int) -> Callable[[Term], Tensor]:
    return lambda term: term.cases[index] if term.cases else term.places


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (tuple, list):
        return type(tree)(_mapped(function, item) for item in tree)
    if type(tree) is dict:
        return {key: _mapped(function, item) for key, item in tree.items()}
    return function(tree)
