"""The real LiteRT interpreter."""

from collections.abc import Sequence

import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from qat.errors import QatError


class Runtime:
    """One interpreter, called again and again with no reset.

    `reference` selects the reference kernels; otherwise it is the default interpreter.
    """

    def __init__(self, content: bytes, *, reference: bool = True, keep_all: bool = False) -> None:
        resolver = OpResolverType.BUILTIN_REF if reference else OpResolverType.AUTO
        try:
            self._interpreter = Interpreter(
                model_content=content,
                experimental_op_resolver_type=resolver,
                experimental_preserve_all_tensors=keep_all,
            )
            self._interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            raise QatError(f"LiteRT cannot load the file: {error}") from error
        self._inputs = [detail["index"] for detail in self._interpreter.get_input_details()]
        self._outputs = [detail["index"] for detail in self._interpreter.get_output_details()]

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        for index, value in zip(self._inputs, inputs, strict=True):
            self._interpreter.set_tensor(index, value.cpu().contiguous().numpy())
        self._interpreter.invoke()
        return [self._tensor(index) for index in self._outputs]

    def tensors(self) -> dict[str, torch.Tensor]:
        """Every tensor's value after the last call, by name. Needs `keep_all`."""
        details = self._interpreter.get_tensor_details()
        return {
            detail["name"]: self._tensor(detail["index"]) for detail in details if detail["name"]
        }

    def _tensor(self, index: int) -> torch.Tensor:
        return torch.as_tensor(self._interpreter.get_tensor(index))
