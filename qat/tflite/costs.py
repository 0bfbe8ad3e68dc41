"""What a form costs on a microcontroller, for choices between forms with the same result."""

from qat.tflite.target import Target

# Of an operator with its output, on TensorFlow Lite Micro. Arena is what it keeps and plans with.
OP_FILE_BYTES, OP_ARENA_BYTES = 100, 300
OP_BYTES = OP_FILE_BYTES + OP_ARENA_BYTES
_OP_WITH_CONSTANTS = 350  # of file, at most, if they are a few numbers and its code is new too
LOOP_COPIES = 3  # of what a WHILE carries: its input, its output and the body's


def weighs_bytes(target: Target) -> bool:
    """Where a file never runs on a microcontroller, time matters more."""
    return any(each.is_embedded for each in (target, *target.other_runtimes))


def packing_pays(weights: int, more_ops: int, more_bytes: int = 0) -> bool:
    """Whether int4 saves more than it needs beyond int8: ops with their constants, and bytes."""
    return weights // 2 > more_ops * _OP_WITH_CONSTANTS + more_bytes


def ops_on_a_microcontroller(weights: int, bits: int, groups: int) -> int:
    """Those that CMSIS-NN needs for int4 weights: to unpack them, or to part their groups."""
    if bits == 16:
        return 4 if weights % 2 else 2
    return 2 * groups if groups > 1 else 0
