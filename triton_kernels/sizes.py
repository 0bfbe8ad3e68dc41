"""Triton's own helpers of these names take microseconds, which a launcher cannot spare."""


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()
