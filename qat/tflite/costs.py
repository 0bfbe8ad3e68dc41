"""What a form costs on a microcontroller, for choices between forms with the same integers."""

from qat.tflite.target import Target

# Of an operator with its output, on TensorFlow Lite Micro. Arena is what it keeps and plans with.
OP_FILE_BYTES, OP_ARENA_BYTES = 170, 300
OP_BYTES = OP_FILE_BYTES + OP_ARENA_BYTES
LOOP_COPIES = 3  # of what a WHILE carries: its input, its output and the body's


def weighs_bytes(target: Target) -> bool:
    """Where a file never runs on a microcontroller, time matters more."""
    return any(each.is_embedded for each in (target, *target.other_runtimes))
