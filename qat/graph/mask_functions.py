"""The names of the PyTorch functions through which export can follow an attention mask."""

MOVES = {
    *("__getitem__", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "select"),
    *("narrow", "expand", "expand_as", "broadcast_to", "repeat", "repeat_interleave", "permute"),
    *("transpose", "t", "T", "mT", "flip", "contiguous", "clone", "detach"),
}
CASTS = {"to", "type", "type_as", "bool", "int", "long", "float", "half", "cpu", "cuda"}
TESTS = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}  # and reversed
_ELEMENTWISE = {
    *("invert", "and", "or", "rand", "ror", "logical_not", "logical_and", "logical_or", "neg"),
    *("bitwise_not", "bitwise_and", "bitwise_or", "add", "radd", "sub", "rsub", "mul", "rmul"),
    *("where", "masked_fill", "tril", "triu"),
}


def can_follow(name: str) -> bool:
    return name in MOVES or name.strip("_") in {*CASTS, *TESTS, *_ELEMENTWISE}
