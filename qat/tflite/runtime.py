"""The real interpreters. Each is called again and again with no reset."""

import contextlib
from collections.abc import Sequence

import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from qat.errors import QatError
from qat.tflite.reader import parse


class Runtime:
    """LiteRT, on its reference kernels or as the default interpreter."""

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
        values = {}
        for detail in self._interpreter.get_tensor_details():
            with contextlib.suppress(ValueError):  # scratch space, or a loop's unread result
                values[detail["name"]] = self._tensor(detail["index"])
        return values

    def _tensor(self, index: int) -> torch.Tensor:
        return torch.as_tensor(self._interpreter.get_tensor(index))


class MicroRuntime:
    """TensorFlow Lite Micro's portable kernels."""

    def __init__(self, content: bytes, *, keep_all: bool = False) -> None:
        try:
            from tflite_micro import runtime
        except ImportError as error:
            raise QatError(
                "running target 'micro' needs the tflite-micro package, which exists for Linux "
                f"x86-64 ({error}). Install it with: pip install tflite-micro"
            ) from error
        subgraphs = parse(content).subgraphs
        self._main = subgraphs[0]
        # Room for every tensor at once, and for each kernel's own data.
        arena = 2**16 + sum(8 * t.size + 1024 for part in subgraphs for t in part.tensors)
        kinds = runtime.InterpreterConfig
        config = kinds.kPreserveAllTensors if keep_all else kinds.kAllocationRecording
        try:
            self._interpreter = runtime.Interpreter(content, [], arena, config)
        except RuntimeError as error:
            raise QatError(f"TensorFlow Lite Micro cannot load the file: {error}") from error

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        for index, value in enumerate(inputs):
            self._interpreter.set_input(value.cpu().contiguous().numpy(), index)
        self._interpreter.invoke()
        count = len(self._main.outputs)
        return [torch.tensor(self._interpreter.get_output(index)) for index in range(count)]

    def tensors(self) -> dict[str, torch.Tensor]:
        """Every tensor's value after the last call, by name. Needs `keep_all`."""
        return {
            tensor.name: torch.tensor(self._interpreter.GetTensor(index, 0)["tensor_data"])
            for index, tensor in enumerate(self._main.tensors)
            if tensor.name and tensor.size
        }


def open_on(target: str, content: bytes, keep_all: bool = False) -> Runtime | MicroRuntime:
    if target == "micro":
        return MicroRuntime(content, keep_all=keep_all)
    return Runtime(content, reference=target == "reference", keep_all=keep_all)
