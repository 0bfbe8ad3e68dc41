"""Compiles every kernel for one GPU, which need not be present, and prints the assembly as JSON.

The launchers are called as usual, so each kernel is specialized as it would be on that GPU.
"""

import json
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from qat.kernels.expressions import Expression
from qat.kernels.gpu import integer as gpu_integer
from qat.kernels.gpu import rounding as gpu_rounding
from qat.kernels.gpu import training as gpu
from qat.kernels.recurrent import fused
from qat.kernels.recurrent.buffers import GruInputs, LstmInputs
from qat.kernels.rows import WIDEST_ROW, RowKernel
from qat.numerics.scales import QuantParams
from qat.ops.recurrent.cell_range import CONSTANTS
from qat_triton_kernels import batch_matmul, checking, probe, steps

TARGETS = {
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype)


def training():
    x, row, vector = empty(4096, 64), empty(1, 3), empty(64)
    probe.launch_probe(vector)
    for each in x, x.bfloat16():
        gpu.mask_gradient(each, gpu.fake_quantize(each, row, None, 0, 6)[1])
    gpu.fake_quantize(x.half(), empty(64, 3), 1, 0, 6)
    gpu.scale_gradient(x, x, row, None, 0, 6)
    gpu.round_rows(x, x, None, [vector] * 5, 1e-5, row, 1, 127, 4)
    gpu.round_layers(row, (empty(64, dtype=torch.int32), x.long(), x), 64, True)
    gpu.recurrent_bounds(row, row, None, (1, 1), (8, 8, 1, 10))
    gpu.observe(x, row)
    gpu.layer_norm(x, (vector, vector, row, row, x, x.bool(), vector, vector), 1e-5)
    gpu.observe_lstm(x[None], x, x[None], x[None], row, (row, row), 1.0, CONSTANTS)
    gpu.advance_ranges(row, row, row, False, (8, 128, 2.0, 0.2))
    gpu.calculate_qparams(row, "INT8")
    gpu.open_call(row, empty(4, 10), empty(4, 2, dtype=torch.int32), 8)
    terms = gpu.norm_terms(x, [vector] * 4, 1e-5, True, 0.1)
    gpu.normalize(x, terms, row, row, 0.0, 6.0)
    gpu.norm_gradients(x, x, terms, row, (0.0, 6.0), True)


def fused_rounding():
    x = empty(8, 64, 4, 32)
    for each in x, x.bfloat16():
        passes = gpu_rounding.fake_quantize_sum(each, each, empty(3), None)[1]
        gpu_rounding.mask_gradient(each.transpose(1, 2).contiguous().transpose(1, 2), passes)
    gpu_rounding.mask_gradient(x.mT.contiguous().mT, passes)


def recurrent(batch, units, has_options):
    h, active, count = empty(batch, units), empty(2, batch, dtype=torch.int8), int(has_options)
    y, extras = h[:, : units >> count], (empty(3 * count, units), empty(2 * count, 4 * units))
    weights, projection = empty(4 * units, y.shape[1]), empty(y.shape[1] * count, units)
    given = LstmInputs(empty(2, batch, 4 * units), y, h, weights, *extras, projection, active, h, h)
    tape = fused._lstm_forward(list(given))
    fused._lstm_backward(list(given), tape, tape[3], h)
    given = GruInputs(empty(2, batch, 3 * units), h, empty(3 * units, units), h, active, h, h)
    flags = not has_options, has_options
    tape = fused._gru_forward(list(given), *flags)
    fused._gru_backward(list(given), tape, tape[2], *flags)


def integers(has_int8):
    bytes_, terms = empty(4, 8, 8, 64, dtype=torch.int8), empty(3, 64, dtype=torch.int64)
    shorts, sums, reals, q = bytes_.short(), bytes_.int(), bytes_.float(), QuantParams((0.1,), -3)
    gpu_integer.dequantize(gpu_integer.quantize(reals, q), 0.1, -3)
    gpu_integer.look_up(empty(2**16), [reals, reals], [q, q])
    gpu_integer.look_up(empty(2**16), [shorts[:, 0, 0]], [QuantParams((0.1,), bits=16)])
    checking.launch_check(reals, 0, 1, [reals], terms)
    for rounding in range(4):
        gpu_integer.rescale(sums, bytes_, terms.double(), terms, rounding, -3, (-128, 127))
    for x, bits, groups, rounding, dtype in (
        (bytes_, 8, 1, None, torch.int32),
        (reals, 8, 1, 0, torch.float32),
        (reals, 16, 1, 1, torch.int16),
        (reals, 8, 1, 2, torch.float32),
        (reals, 8, 64, 3, torch.float32),
    ):
        weights = empty(64, 64 // groups, 3, 3, dtype=torch.int8)
        rescaling = None if rounding is None else (terms.double(), terms, rounding)
        layer = gpu_integer.Convolution(weights, ((1, 1),) * 2, (1, 1), (1, 1), groups, rescaling)
        layer.has_int8 = has_int8
        layer(x, bits, gpu_integer.Ends(0.1, -3), dtype)
    ys, sums = empty(3, 2, 256, dtype=torch.int16), empty(2, 2, 1024, dtype=torch.int16)
    numbers = 0.1, 2.0**-11, -3, 2**15, 2**15, 11, 1
    states = ys.char(), ys, *[reals] * 5
    gpu_integer.integer_lstm(sums, states, (bytes_, terms, terms, shorts), numbers)
    gpu_integer.integer_gru(sums[..., :768], (ys, *[reals] * 3), (bytes_, terms, shorts), 0.1)


def matrix_products(has_int8):
    terms = empty(3, 1, dtype=torch.int64)
    for dtype, rounding in (torch.int8, 0), (torch.int16, 1):
        x, rescaling = empty(2, 4, 64, 64, dtype=dtype), (terms.double(), terms, rounding)
        batch_matmul.launch_batch_matmul(x, x.mT, x, (3, 4, 5), (-128, 127), rescaling, has_int8)


def rows():
    """Every kind of step, on rows of a usual width and of the greatest."""
    for width in 128, WIDEST_ROW:
        size = 64 * width
        x, y = Expression.input("x", size), Expression.input("y", 64)
        x = (x - x.row_maxima(width).spread(width)).look_up(empty(256), -255).rescale(0.3)
        y = (x.row_sums(width) // y).bit_length().maximum(3).spread(width)
        x = (x * Expression.vector(empty(width), size) >> y).high_multiply(x + y)
        kernel = RowKernel(x.to_levels(3, (-128, 127)), (size,), torch.int8)
        integers = [empty(count, dtype=torch.int8) for count in (size, 64, size, size)]
        kernel._on_gpu(integers[:3], integers[3])


def compiled_for(target, *jobs):
    """The kernels that the jobs would launch."""
    kernels, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = run(self, *args, warmup=True, **options)
        kernels[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    steps.multiprocessors = lambda _: 108
    fused._backend = lambda *_, backend=fused._backend: backend("", True)
    for job in jobs:
        job()
    return list(kernels.values())


def assembly(kernel):
    if "amdgcn" in kernel.asm:
        assert kernel.asm["hsaco"]
        return kernel.asm["amdgcn"]
    with tempfile.NamedTemporaryFile() as file:  # spills show only once registers are assigned
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return kernel.asm["ptx"] + subprocess.check_output(command, text=True)


if __name__ == "__main__":
    kernels = compiled_for(
        TARGETS[sys.argv[1]],
        training,
        fused_rounding,
        rows,
        lambda: matrix_products(sys.argv[1] != "sm_75"),
        lambda: recurrent(64, 1024, True),
        lambda: recurrent(64, 256, False),
        lambda: integers(sys.argv[1] != "sm_75"),
    )
    print(
        json.dumps([(kernel.name, kernel.metadata.shared, assembly(kernel)) for kernel in kernels])
    )
