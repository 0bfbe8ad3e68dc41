"""Compiles every kernel for one GPU, which need not be present, and prints the assembly as JSON."""

import json
import subprocess
import sys
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from qat_triton_kernels.fake_quant import MAX_BLOCK, fake_quantize_kernel
from qat_triton_kernels.gru import gru_backward_kernel, gru_forward_kernel
from qat_triton_kernels.lstm import lstm_backward_kernel, lstm_forward_kernel
from qat_triton_kernels.mask_gradient import BLOCK_SIZE, mask_gradient_kernel
from qat_triton_kernels.scale_gradient import scale_gradient_kernel
from qat_triton_kernels.steps import ROWS

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def variants(backend):
    for real in "fp32", "fp16", "bf16":
        for one_run in True, False:
            types = [
                f"*{real}",
                f"*{real}",
                "*i8",
                "*fp32",
                "*fp32",
                "i32",
                "i64",
                "i64",
                "fp32",
                "fp32",
            ]
            constants = {"ONE_RUN": one_run, "BLOCK": MAX_BLOCK}
            yield f"fake_quantize {real} {one_run}", fake_quantize_kernel, types, constants
        types = [*[f"*{real}"] * 3, "*fp32", "*fp32", "i64", "i32", "i64", "fp32", "fp32"]
        constants = {"PER_TENSOR": True, "BLOCK": BLOCK_SIZE}
        yield f"scale_gradient {real}", scale_gradient_kernel, types, constants
    for bits in "i32", "i16":
        types = [f"*{bits}", "*i8", f"*{bits}", "i64"]
        yield f"mask_gradient {bits}", mask_gradient_kernel, types, {"BLOCK": BLOCK_SIZE}
    steps = {"ROWS": ROWS, "BLOCK": 128, "PRECISION": "tf32x3" if backend == "cuda" else "ieee"}
    for on in False, True:
        lstm = {"H": 128, "P": 64 if on else 128, "PEEPHOLES": on, "NORM": on, "PROJECTS": on}
        gru = {"H": 128, "RESET_AFTER": not on, "HARD": on}
        for kernel, sizes in (
            (lstm_forward_kernel, lstm),
            (lstm_backward_kernel, lstm),
            (gru_forward_kernel, gru),
            (gru_backward_kernel, gru),
        ):
            names = kernel.arg_names[: kernel.arg_names.index("steps")]
            types = ["*i8" if name == "actives" else "*fp32" for name in names] + ["i32"] * 2
            yield f"steps {kernel.__name__} {on}", kernel, types, {**sizes, **steps}


def assembly(kernel, types, constants, target):
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    # What the launcher tells the compiler for aligned tensors whose sizes divide by 16.
    aligned = {
        (i,): [["tt.divisibility", 16]] for i, t in enumerate(types) if t[0] == "*" or t == "i64"
    }
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, aligned),
        target=target,
        options={"num_warps": 8 if "ROWS" in constants else 4},
    )
    binary, text = ("cubin", "ptx") if target.backend == "cuda" else ("hsaco", "amdgcn")
    assert compiled.asm[binary]
    if target.backend != "cuda":
        return compiled.asm[text]
    with tempfile.NamedTemporaryFile() as file:  # spills show only once registers are assigned
        file.write(compiled.asm[binary])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return compiled.asm[text] + subprocess.check_output(command, text=True)


if __name__ == "__main__":
    target = TARGETS[sys.argv[1]]
    print(json.dumps({name: assembly(*rest, target) for name, *rest in variants(target.backend)}))
