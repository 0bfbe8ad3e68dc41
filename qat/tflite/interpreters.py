"""The real interpreters on NumPy arrays. Each is called again and again with no reset.

As a script, this serves one of them to `isolated.py`. It imports neither `qat` nor PyTorch, which
would take seconds to start, and it may run on another Python, with older packages.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import pickle
import platform
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from typing import IO, Any

import numpy as np

GREETING = b"ready to interpret\n"
_RESOURCE = 13  # the schema's number for the type of a variable's handle
_FORMER_NAMES = {"ai_edge_litert": "tflite_runtime"}


def installed_as(package: str) -> str | None:
    """The name under which this Python has the package."""
    names = package, _FORMER_NAMES.get(package, package)
    return next((name for name in names if importlib.util.find_spec(name)), None)


def describe(package: str) -> str | None:
    """Its name, its release and the processor, if it is installed."""
    if (name := installed_as(package)) is None:
        return None
    release = getattr(importlib.import_module(name), "__version__", "of an unknown release")
    return f"{name} {release} on {platform.machine()}"


class LiteRt:
    """`resolver` names an `OpResolverType`."""

    def __init__(
        self, content: bytes, keep_all: bool, resolver: str, threads: int | None = None
    ) -> None:
        package = installed_as("ai_edge_litert") or "ai_edge_litert"
        module = importlib.import_module(f"{package}.interpreter")
        self._open = functools.partial(
            module.Interpreter,
            model_content=content,
            experimental_op_resolver_type=module.OpResolverType[resolver],
            experimental_preserve_all_tensors=keep_all,
            num_threads=threads,
        )
        self.reset()
        self._inputs = [detail["index"] for detail in self._interpreter.get_input_details()]
        self._outputs = [detail["index"] for detail in self._interpreter.get_output_details()]
        self._selected: tuple[str, Sequence[str], Sequence[str]] | None = None

    def reset(self) -> None:
        """Only a new interpreter runs a CALL_ONCE again."""
        self._interpreter = self._open()
        self._interpreter.allocate_tensors()

    def select(self, signature: str, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """Have `run` call a signature, with its tensors in the order of these names."""
        self._selected = signature, inputs, outputs

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self._selected:
            signature, taken, returned = self._selected
            runner = self._interpreter.get_signature_runner(signature)
            results = runner(**dict(zip(taken, inputs, strict=True)))
            return [results[name] for name in returned]
        for index, value in zip(self._inputs, inputs, strict=True):
            self._interpreter.set_tensor(index, value)
        self._interpreter.invoke()
        return [self._interpreter.get_tensor(index) for index in self._outputs]

    def tensors(self) -> dict[str, np.ndarray]:
        values = {}
        for detail in self._interpreter.get_tensor_details():
            if detail["dtype"] is np.object_:  # a variable's handle, which is fatal to read
                continue
            with contextlib.suppress(ValueError):  # scratch space, or a loop's unread result
                values[detail["name"]] = self._interpreter.get_tensor(detail["index"])
        return values

    def nodes(self, count: int) -> list[tuple[list[int], list[int]]]:
        """The tensors that each node of the first subgraph reads and writes.

        The file's own `count` come first, and then one for each part that a delegate has taken.
        """
        inner = self._interpreter._interpreter  # `_get_ops_details` also describes every tensor
        return [
            (list(map(int, inner.NodeInputs(node))), list(map(int, inner.NodeOutputs(node))))
            for node in range(inner.NumNodes())
            if node < count or inner.NodeName(node) == "DELEGATE"
        ]

    def time(self, seconds: float, least_calls: int) -> list[float]:
        """The seconds that each further call takes, on the inputs of the last `run`."""
        invoke, clock, times = self._interpreter.invoke, time.perf_counter, list[float]()
        end = clock() + seconds
        while len(times) < least_calls or clock() < end:
            start = clock()
            invoke()
            times.append(clock() - start)
        return times


class Micro:
    """TensorFlow Lite Micro's portable kernels. With an `arena` size, it only loads the file."""

    def __init__(self, content: bytes, keep_all: bool, arena: int | None = None) -> None:
        from tflite_micro import runtime

        if arena is None:  # room for every tensor at once, and for each kernel's own data
            reader = getattr(runtime, "flatbuffer_utils", runtime)  # as older releases have it
            parts = reader.convert_bytearray_to_object(content).subgraphs
            self._main = parts[0]
            arena = 2**16 + sum(8 * _size(t) + 1024 for part in parts for t in part.tensors)
        kinds = runtime.InterpreterConfig
        config = kinds.kPreserveAllTensors if keep_all else kinds.kAllocationRecording
        self._open = functools.partial(runtime.Interpreter, content, [], arena, config)
        self.reset()

    def reset(self) -> None:
        self._interpreter = self._open()

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for index, value in enumerate(inputs):
            self._interpreter.set_input(value, index)
        self._interpreter.invoke()
        return [self._interpreter.get_output(index) for index in range(len(self._main.outputs))]

    def tensors(self) -> dict[str, np.ndarray]:
        return {
            tensor.name.decode(): self._interpreter.GetTensor(index, 0)["tensor_data"]
            for index, tensor in enumerate(self._main.tensors)
            if tensor.name and _size(tensor) and tensor.type != _RESOURCE
        }

    def select(self, *_: Any) -> None:
        raise ValueError("it has no signatures")

    def print_allocations(self) -> None:
        self._interpreter.print_allocations()


def _size(tensor: Any) -> int:
    return 1 if tensor.shape is None else int(np.prod(tensor.shape))


def load(kind: str, content: bytes, options: Mapping[str, Any]) -> LiteRt | Micro:
    return {"LiteRt": LiteRt, "Micro": Micro}[kind](content, **options)


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """NumPy's own pickles name private modules, which its releases do not share."""
        if isinstance(obj, np.ndarray):
            return np.ndarray, (obj.shape, obj.dtype.str, bytearray(obj.tobytes()))
        return NotImplemented


def send(message: Any, stream: IO[bytes]) -> None:
    _Pickler(stream, protocol=5).dump(message)
    stream.flush()


def _serve() -> None:
    """Answer each request, a method and its arguments, with an error's text and the result."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an abort here is an answer
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    replies.write(GREETING)
    replies.flush()
    interpreter = None
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        method, arguments = pickle.load(requests)
        failure, result = None, None
        try:
            if method == "load":
                interpreter = load(*arguments)
            elif method == "unload":
                interpreter = None
            elif method == "describe":
                result = describe(*arguments)
            else:
                result = getattr(interpreter, method)(*arguments)
        except Exception as error:
            failure = str(error) or type(error).__name__
        del arguments
        send((failure, result), replies)


if __name__ == "__main__":
    _serve()
