"""A simulated CUDA device, for a CUDA build of PyTorch on a machine with no GPU.

Tensors are plain `torch.Tensor`s on `cuda:0` whose memory is the host's. Every ATen op that has a
CUDA kernel gets a stand-in that runs the CPU kernel, so composites, autograd, autocast and custom
ops dispatch as on a GPU. The stand-in refuses mixed devices and integer types that CUDA lacks,
divides by a number as CUDA does, and counts kernels and waits for the device.

Triton kernels run in the interpreter, and `as_mps()` takes them and float64 away.
Importing this module changes PyTorch for the whole process.

    python -m tests.simulated_cuda [MODEL ...]   counts for the benchmark's models; see --help
    pytest -p tests.simulated_cuda -k cuda       the tests that need a GPU

A "kernel" is one ATen or Triton call; cuDNN may launch several for one.

It needs g++. It shows nothing of races, TF32, cuDNN's algorithms, Inductor, NCCL or speed.
"""

import argparse
import collections
import contextlib
import copy
import ctypes
import functools
import math
import os
import subprocess
import sys
import tempfile
import types
import warnings
from pathlib import Path
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"

import torch
from torch.utils._pytree import tree_flatten

from tests.triton_interpreter import patch_the_language_once_a_launch

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)

# Autograd asks the driver for streams and contexts, in C++.
SHIM = """
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>
struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};
extern "C" void install() {
  c10::impl::registerDeviceGuard(c10::kCUDA, new c10::impl::FakeGuardImpl<c10::kCUDA>);
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}
"""

FLOAT_ONLY = {
    *("mm", "bmm", "addmm", "addmv", "baddbmm", "dot", "convolution", "avg_pool2d"),
    *("max_pool2d_with_indices", "_adaptive_avg_pool2d", "upsample_bilinear2d", "im2col"),
}
TAKES_CPU_INDICES = {"index", "_index_put_impl_", "index_put_"}
WAITS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2"}
NO_KERNEL = {"empty", "empty_strided", "resize_", "set_", "_local_scalar_dense", "record_stream"}


class Counts:
    def __init__(self):
        self.kernels, self.waits = collections.Counter(), collections.Counter()

    def note(self, counter, name):
        frame = sys._getframe(1)
        while frame and f"{os.sep}qat{os.sep}" not in frame.f_code.co_filename:
            frame = frame.f_back
        place = frame and f"{frame.f_code.co_filename.split('/qat/')[-1]}:{frame.f_lineno}"
        counter[place, name] += 1


_counts = None


@contextlib.contextmanager
def counting():
    global _counts
    _counts = Counts()
    try:
        yield _counts
    finally:
        _counts = None


def every_launch(programs, tensors):
    return True


def no_launch(programs, tensors):
    return False


def bookkeeping(programs, tensors):
    """What `eval()` reads back, such as qparams, and not the layers' integer arithmetic."""
    return programs == 1 and not any(x.dtype in (torch.int8, torch.int16) for x in tensors)


_is_interpreted = every_launch


@contextlib.contextmanager
def interpreting(choice):
    """Other Triton launches are counted but not run. What they should fill stays zero."""
    global _is_interpreted
    before, _is_interpreted = _is_interpreted, choice
    try:
        yield
    finally:
        _is_interpreted = before


_is_mps = False


@contextlib.contextmanager
def as_mps():
    """The device as Apple's: with no float64 and no Triton. It is still called `cuda:0`."""
    with (
        mock.patch(f"{__name__}._is_mps", True),
        mock.patch("torch.Tensor.is_mps", torch.Tensor.is_cuda),
        mock.patch("qat.core.program.HAVE_FLOAT64", ("cpu",)),
        mock.patch("qat.kernels.fast_paths._triton_runs", return_value=False),
    ):
        yield


def launched(name):
    if _counts:
        _counts.note(_counts.kernels, name)


def waited(name):
    if _counts:
        _counts.note(_counts.waits, name)


def tree_map(function, x):
    """Several times as fast as PyTorch's."""
    if type(x) is dict:
        return {key: tree_map(function, value) for key, value in x.items()}
    if isinstance(x, (list, tuple)) and not isinstance(x, torch.Size):
        return getattr(x, "_make", type(x))([tree_map(function, value) for value in x])
    return function(x)


def tree_leaves(x):
    leaves = []
    tree_map(leaves.append, x)
    return leaves


def alias(x, device):
    """The same memory, said to be on another device."""
    storage = x.untyped_storage()
    twin = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), device, storage.nbytes()
    )
    twin.owner = storage
    metadata = {"dtype": x.dtype, "size": x.shape, "stride": x.stride()}
    metadata["storage_offset"] = x.storage_offset()
    if device == CPU:
        return torch.empty(0, dtype=x.dtype, device=CPU).set_(
            twin, x.storage_offset(), x.shape, x.stride()
        )
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(metadata, twin)


def to_host(x):
    if isinstance(x, torch.device) and x.type == "cuda":
        return CPU
    return alias(x, CPU) if isinstance(x, torch.Tensor) and x.is_cuda else x


def to_device(x):
    if not isinstance(x, torch.Tensor):
        return x
    if _is_mps and x.dtype in (torch.float64, torch.complex128):
        raise TypeError("the MPS framework doesn't support float64")
    return alias(x, CUDA)


def check(op, name, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if name == "copy_":
        if args[0].device != args[1].device:
            blocks = not (len(args) > 2 and args[2])
            return waited("upload" if args[0].is_cuda else "download") if blocks else launched(name)
    elif name in TAKES_CPU_INDICES:
        if args[0].is_cpu:
            raise RuntimeError("indices should be either on cpu or on the same device (cpu)")
        if any(i is not None and (i.is_cpu or i.dtype == torch.bool) for i in args[1]):
            waited("indices")
    else:
        takes_scalars = torch.Tag.pointwise in op.tags or name in ("fill_", "masked_fill_")
        if any(x.is_cpu and (x.dim() or not takes_scalars) for x in tensors):
            raise RuntimeError(f"{op}: expected all tensors on the same device, found cuda and cpu")
    if name in FLOAT_ONLY and not tensors[0].is_floating_point():
        raise RuntimeError(f"{op} is not implemented for {tensors[0].dtype} on CUDA")
    if name in WAITS:
        waited(name)
    if name not in NO_KERNEL and not (tensors and all(x.numel() == 0 for x in tensors)):
        launched(name)


def is_number(x):
    return not isinstance(x, torch.Tensor) or x.is_cpu


def _with_numbers_wrapped(op, args):
    """A number that C++ wrapped in a tensor reaches Python as a number again."""
    has_numbers = any(isinstance(x, (int, float)) for x in args)
    if not has_numbers or torch._C._should_allow_numbers_as_tensors(op._opname):
        return args
    other = next((x for x in args if isinstance(x, torch.Tensor)), None)
    return [
        torch.tensor(x, dtype=torch.result_type(other, x), device=CPU)
        if isinstance(x, (int, float)) and str(argument.type) == "Tensor"
        else x
        for x, argument in zip(args, op._schema.arguments, strict=False)
    ]


@functools.cache
def _writes(op):
    """The positions or names of the arguments that it writes, and whether its results are new."""
    written = [
        argument.name if argument.kwarg_only else position
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    return written, not any(result.alias_info for result in op._schema.returns)


def pick(args, kwargs, key):
    return args[key] if isinstance(key, int) else kwargs[key]


def stand_in(op, *args, **kwargs):
    name = op._opname
    check(op, name, args, kwargs)
    host_args, host_kwargs = tree_map(to_host, (args, kwargs))
    if (
        name in ("div", "div_")
        and not kwargs
        and is_number(args[1])
        and args[0].is_floating_point()
    ):
        # BinaryDivTrueKernel.cu multiplies by the reciprocal.
        op = torch.ops.aten.mul.Tensor if name == "div" else torch.ops.aten.mul_.Tensor
        host_args = (
            host_args[0],
            float(torch.tensor(float(args[1]), dtype=torch.float64).reciprocal()),
        )
    host_args = _with_numbers_wrapped(op, host_args)
    written, is_new = _writes(op)
    for key in written:  # an empty `out` is resized, which borrowed memory cannot be
        if isinstance(key, str) and isinstance(x := kwargs[key], torch.Tensor) and not x.numel():
            host_kwargs[key] = torch.empty(0, dtype=x.dtype, device=CPU)
    result = op(*host_args, **host_kwargs)
    if name in ("empty", "empty_strided") and _is_interpreted is not every_launch:
        result.untyped_storage().fill_(0)
    if is_new:
        return tree_map(to_device, result)
    for key in written:
        own, host = pick(args, kwargs, key), pick(host_args, host_kwargs, key)
        if (own.shape, own.stride(), own.data_ptr()) != (
            host.shape,
            host.stride(),
            host.data_ptr(),
        ):
            _set(own, to_device(host))
    own = tuple(pick(args, kwargs, key) for key in written)
    return own if len(op._schema.returns) > 1 else own[0]


def _set(x, source):
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
        torch._C.DispatchKeySet(torch._C.DispatchKey.CPU),
        *(x, source.untyped_storage(), source.storage_offset(), source.shape, source.stride()),
    )


def _resize(x, size, memory_format=None):
    if list(x.shape) != list(size):
        _set(
            x, to_device(torch.empty(size, dtype=x.dtype, device=CPU, memory_format=memory_format))
        )
    return x


def _on_the_cpu_key(op, *args, **kwargs):
    """For kernels that only touch metadata."""
    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


class _Whole(torch.autograd.Function):
    """A float LSTM, GRU or attention, counted as the one library call each way that it is."""

    @staticmethod
    def forward(ctx, function, *tensors):
        launched("library call")
        with torch.enable_grad():
            ctx.given = [to_host(x).requires_grad_(x.requires_grad) for x in tensors]
            ctx.results = function(*ctx.given)
        return tuple(to_device(x.detach()) for x in ctx.results)

    @staticmethod
    def backward(ctx, *gradients):
        launched("library call")
        wanted = [x for x in ctx.given if x.requires_grad]
        found = iter(torch.autograd.grad(ctx.results, wanted, list(map(to_host, gradients))))
        return None, *(to_device(next(found)) if x.requires_grad else None for x in ctx.given)


def _whole(op, *args, **kwargs):
    leaves, tree = tree_flatten((args, kwargs))
    places = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor) and x.is_cuda]

    def function(*tensors):
        given = dict(enumerate(leaves)) | dict(zip(places, tensors, strict=True))
        host_args, host_kwargs = tree.unflatten(given.values())
        result = op(*host_args, **host_kwargs)
        return result if isinstance(result, tuple) else (result,)

    result = _Whole.apply(function, *(leaves[i] for i in places))
    return result if len(result) > 1 else result[0]


def _install_shim():
    root, library = (
        Path(torch.__file__).parent,
        Path(tempfile.gettempdir(), f"sim-{torch.__version__}.so"),
    )
    if not library.exists():
        flags = f"-std=c++20 -shared -fPIC -I{root}/include -L{root}/lib -lc10 -ltorch_cpu".split()
        own = library.with_suffix(f".{os.getpid()}")  # another process may be building it too
        subprocess.run(["g++", "-xc++", "-", *flags, "-o", own], input=SHIM, text=True, check=True)
        own.replace(library)
    ctypes.CDLL(str(library)).install()


def _install_kernels():
    global _library
    _library, aten = torch.library.Library("aten", "IMPL"), torch.ops.aten
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    # These are composites that choose a CUDA library in C++.
    more = ["aten::copy_", "aten::convolution", "aten::convolution_backward"]
    for full in torch._C._dispatch_get_all_op_names():
        if full.startswith("aten::") and (has(full, "CUDA") or full in more):
            name, _, overload = full[6:].partition(".")
            op = getattr(getattr(aten, name), overload or "default")
            kernel = functools.partial(stand_in, op)
            if op.is_view or name in ("set_", "is_set_to"):
                kernel = functools.partial(_on_the_cpu_key, op)
            _library.impl(op, _resize if name == "resize_" else kernel, "CUDA", allow_override=True)
    for op in (
        *(aten.lstm.input, aten.lstm.data, aten.gru.input, aten.gru.data),
        *(aten.lstm_cell.default, aten.gru_cell.default, aten.scaled_dot_product_attention.default),
    ):
        for key in "AutogradCUDA", "CUDA":
            _library.impl(op, functools.partial(_whole, op), key)


def _install_runtime():
    cuda = torch.cuda
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
    }
    answers |= {"device_count": 1, "current_device": 0, "mem_get_info": (0, 0)}
    answers |= {"_exchange_device": 0, "_maybe_exchange_device": 0, "get_device_capability": (8, 0)}
    answers |= dict.fromkeys(["_lazy_init", "synchronize", "manual_seed_all", "set_device"])
    # One multiprocessor leaves the interpreter few programs. Inductor has no use for this card.
    answers["get_device_properties"] = types.SimpleNamespace(multi_processor_count=1, major=0)
    for name, answer in answers.items():
        setattr(cuda, name, lambda *_, answer=answer, **__: answer)
    cuda.get_rng_state = lambda *_: torch.get_rng_state()
    cuda.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    torch.accelerator.is_available = lambda: False
    torch.backends.cudnn.enabled = False
    torch.autograd.set_multithreading_enabled(False)
    # Storages allocate without the dispatcher, in `deepcopy` and `torch.load`.
    torch.UntypedStorage.clone = lambda own: _bytes_of(own).clone().untyped_storage()
    torch.UntypedStorage.to = lambda own, device, **_: _bytes_of(own).to(device).untyped_storage()


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _install_launcher():
    from triton.runtime.interpreter import GridExecutor

    patch_the_language_once_a_launch()
    interpret = GridExecutor.__call__

    def launch(self, *args, **kwargs):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if any(x.is_cpu and x.numel() for x in tensors):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        launched(f"triton {self.fn.__name__}")
        if _is_interpreted(1 if callable(self.grid) else math.prod(self.grid), tensors):
            interpret(self, *tree_map(to_host, args), **tree_map(to_host, kwargs))

    GridExecutor.__call__ = launch


def install():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _install_shim()
        _install_kernels()
    _install_runtime()
    _install_launcher()


def _models():
    """With inputs that are small where that changes no count."""
    from qat_recipes.models import RecurrentSpotter, ds_cnn

    def mobilenet_v2():
        from torchvision.models import mobilenet_v2

        return mobilenet_v2(num_classes=10)

    def transformer():
        from benchmarks.models import Block

        blocks = (Block(8) for _ in range(4))
        return torch.nn.Sequential(*blocks, torch.nn.Flatten(), torch.nn.Linear(4 * 8, 10))

    return {
        "DS-CNN": (ds_cnn, (2, 1, 49, 10)),
        "MobileNetV2": (mobilenet_v2, (2, 3, 32, 32)),
        "Transformer": (transformer, (2, 4, 8)),
        "LSTM": (lambda: RecurrentSpotter("LSTM"), (2, 1, 4, 10)),
        "GRU": (lambda: RecurrentSpotter("GRU"), (2, 1, 4, 10)),
    }


def _made_by(rival, model, x):
    """On the CPU, with its ranges known."""
    if rival == "ours":
        import qat

        qat.calibrate(qat.prepare(model), [x], check=False)
    elif rival == "torch.ao":
        from benchmarks.peers import with_torch_ao

        (model := with_torch_ao(model, x))(x)
    return model


def _counts_of_a_later_call(work, warm_up):
    """The first ones trace and lower."""
    for _ in range(warm_up):
        work()
    with counting() as counts:
        work()
    return counts


def count_model(name, rival="ours", interprets_all=False):
    """The `Counts` of a training step and of `eval()`.

    A step that waits for nothing cannot depend on what its kernels compute, so none is run.
    """
    make, shape = _models()[name]
    torch.manual_seed(0)
    x = torch.randn(shape)
    model, x = _made_by(rival, make(), x).cuda(), x.cuda()
    labels = torch.zeros(len(x), dtype=torch.long, device=CUDA)

    def step():
        model.zero_grad()
        torch.nn.functional.cross_entropy(model.train()(x), labels).backward()

    with interpreting(every_launch if interprets_all else bookkeeping), torch.no_grad():
        evaluation = _counts_of_a_later_call(functools.partial(copy.deepcopy(model).eval(), x), 1)
    with interpreting(every_launch if interprets_all else no_launch):
        return _counts_of_a_later_call(step, 2), evaluation


def main():
    parser = argparse.ArgumentParser(description="Count kernels, and waits for the device.")
    parser.add_argument("models", nargs="*", help=f"of {', '.join(_models())}; by default, all")
    parser.add_argument("--peers", action="store_true", help="count torch.ao's too")
    parser.add_argument("--detail", action="store_true", help="say where our counts come from")
    parser.add_argument("--interpret", action="store_true", help="run every kernel, slowly")
    options = parser.parse_args()
    if unknown := set(options.models) - set(_models()):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    for name in options.models or _models():
        print(name)
        has_peer = options.peers and name not in ("LSTM", "GRU")  # which it leaves in float
        for rival in "float", "ours", *["torch.ao"] * has_peer:
            both = count_model(name, rival, options.interpret)
            for kind, counts in zip(("step", "eval"), both, strict=True):
                kernels, waits = counts.kernels.total(), counts.waits.total()
                print(f"  {f'{rival} {kind}':<16}{kernels:>7} kernels{waits:>7} waits", flush=True)
                if options.detail and rival == "ours":
                    for label, counter in ("kernel", counts.kernels), ("wait", counts.waits):
                        for (place, op), count in counter.most_common():
                            print(f"{count:>10} {label:<7}{op:<36}{place or ''}")


install()
if __name__ == "__main__":
    main()
