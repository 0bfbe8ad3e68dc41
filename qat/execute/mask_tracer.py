"""How an attention mask comes from an argument, whichever way the model spells it.

Training and `eval()` take a mask as they find it. For the file, each tensor on the way from the
argument is described: every element tests one element of the argument, and is then one of two
constants. Ops that move values move that description, and the others are run on both constants.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.core.masks import Choice, compact
from qat.errors import QatError
from qat.graph.mask_functions import CASTS, MOVES, TESTS, can_follow
from qat.intercept.pytrees import map_tensors
from qat.intercept.tags import TensorTags, values_read
from qat.tflite import graph, ops
from qat.tflite.builder import Builder


class _Symbol(NamedTuple):
    """`if_true` where `test(argument.flatten()[places], bound)` holds, and else `if_false`.

    With no test, it is the argument's elements themselves.
    """

    argument: str
    test: str
    places: Tensor
    bound: Tensor
    if_true: Tensor
    if_false: Tensor


class MaskTracer:
    def __init__(self) -> None:
        self._symbols: TensorTags[_Symbol | str] = TensorTags()  # or the op at which it was lost
        self._arguments: dict[str, Tensor] = {}

    def start(self, name: str, x: Tensor) -> None:
        """A float argument can only be a mask that blocks wherever it is not zero."""
        self._arguments[name] = x
        places, zeros = torch.arange(x.numel(), device=x.device).view(x.shape), torch.zeros_like(x)
        test, nonzero = ("ne", -torch.inf) if x.is_floating_point() else ("", 1)
        self._symbols.set(
            x, _Symbol(name, test, places, places * 0, zeros.clone().fill_(nonzero), zeros)
        )

    def run(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        found = [(x, s) for x in values_read(function, args, kwargs) if (s := self._symbols.get(x))]
        symbol = self._derive(name, function, args, kwargs, found) if found else None
        result = function(*args, **kwargs)
        if symbol and isinstance(result, Tensor):
            self._symbols.set(result, symbol)
        return result

    def _derive(
        self, name: str, function: Callable[..., Any], args: Any, kwargs: Any, found: list[Any]
    ) -> _Symbol | str:
        (x, symbol), plain = found[0], name.strip("_")
        same = all(
            isinstance(s, _Symbol)
            and s.test == symbol.test
            and s.argument == symbol.argument
            and s.places.equal(symbol.places)
            and s.bound.equal(symbol.bound)
            for _, s in found
        )
        if not (same and can_follow(name)) or (name in MOVES and x is not args[0]):
            return symbol if isinstance(symbol, str) else name

        def on(field: str) -> Tensor:
            def stand_in(_: str, tensor: Tensor) -> Tensor:
                return next((getattr(s, field) for y, s in found if y is tensor), tensor).clone()

            new_args, new_kwargs = map_tensors(stand_in, (args, kwargs))
            return function(*new_args, **new_kwargs)

        if name in MOVES:
            return symbol._replace(**{field: on(field) for field in symbol._fields[2:]})
        if_true, if_false = on("if_true"), on("if_false")
        test, bound = symbol.test, symbol.bound
        if not test and plain in TESTS:
            other = torch.as_tensor(args[x is args[0]], device=x.device)
            if other.is_floating_point() and (other != other.round()).any():
                return name
            test, bound = plain if x is args[0] else TESTS[plain], other.long()
            if_true, if_false = torch.ones_like(if_true), torch.zeros_like(if_false)
        elif plain in TESTS and plain not in ("eq", "ne") and not if_true.any():
            return name  # its integers are counts, and not the zeros and ones that were assumed
        elif not test and not (plain in CASTS and if_true.dtype in (torch.int32, torch.int64)):
            test = "ne"
        return _Symbol(
            symbol.argument, test, *torch.broadcast_tensors(symbol.places, bound, if_true, if_false)
        )

    def lower(self, builder: Builder, mask: Tensor) -> Tensor | Choice:
        """The mask as a constant, or with the ops that compute it."""
        symbol = self._symbols.get(mask)
        if symbol is None:
            return mask
        if isinstance(symbol, str):
            raise QatError(f"{builder.scope}: the mask cannot be followed through {symbol}")
        places, bound = compact(symbol.places.cpu()), compact(symbol.bound.cpu())
        source = self._input(builder, symbol.argument)
        if places.flatten().equal(torch.arange(source.size, device="cpu")):
            source = builder.reshape(source, tuple(places.shape))
        else:
            inputs = [
                builder.reshape(source, (source.size,)),
                builder.indices("places", places.tolist()),
            ]
            source = builder.emit(ops.Gather(), inputs, places.shape, None, helper=True)

        test, inputs = symbol.test or "ne", [source, builder.indices("bound", bound.tolist())]
        shape = tuple(torch.broadcast_shapes(places.shape, bound.shape))
        condition = builder.tensor(f"{builder.scope}/condition", shape, None, "bool")
        operator = ops.Equal() if test in ("eq", "ne") else ops.Less()
        builder.add(operator, inputs[:: -1 if test in ("gt", "le") else 1], [condition])
        cases = symbol.if_true, symbol.if_false
        return Choice(condition, *cases[:: -1 if test in ("ne", "ge", "le") else 1])

    def _input(self, builder: Builder, name: str) -> graph.Tensor:
        x = self._arguments[name]
        if name not in builder.graph.inputs:
            is_number = x.dtype in (torch.int32, torch.int64)
            builder.input(name, tuple(x.shape), None, "int32" if is_number else "bool")
        source = builder.graph.inputs[name]
        if source.dtype == "int32":
            return source
        numbers = builder.tensor(f"{builder.scope}/cast", source.shape, None, "int32")
        builder.add(ops.Cast(), [source], [numbers])
        return numbers
