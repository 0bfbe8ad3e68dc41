"""The PyTorch functions through which export can follow an attention mask, by their names."""

MOVES = {
    *("getitem", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "select"),
    *("narrow", "expand", "expand_as", "broadcast_to", "repeat", "repeat_interleave", "permute"),
    *("transpose", "t", "T", "mT", "flip", "contiguous", "clone", "detach", "view_as", "tile"),
    *("reshape_as", "swapaxes", "movedim", "roll", "index_select", "gather", "ravel", "data"),
    *("dropout", "split", "chunk", "unbind", "requires_grad"),
}
JOINS = {"cat", "stack", "pad", "setitem"}
CASTS = {
    *("to", "type", "type_as", "bool", "byte", "int", "long", "float", "double", "half"),
    *("bfloat16", "cpu", "cuda"),
}
REDUCTIONS = {"sum", "any", "all", "amax", "amin", "max", "min", "cumsum", "argmax", "argmin"}
COMPARISONS = {"eq", "ne", "lt", "gt", "le", "ge"}
ELEMENTWISE = {
    *COMPARISONS,
    *("not", "and", "or", "xor", "isinf", "isneginf"),
    *("isfinite", "add", "sub", "mul", "div", "floordiv", "mod", "neg", "abs", "log"),
    *("floor", "ceil", "round", "maximum", "minimum", "clamp", "clamp_min", "clamp_max"),
    *("where", "masked_fill", "tril", "triu", "relu"),
}

_OTHER_NAMES = {
    **{f"{kind}_{name}": name for kind in ("logical", "bitwise") for name in ELEMENTWISE},
    **{f"i{name}": name for name in ("add", "sub", "mul", "and", "or", "xor", "floordiv", "mod")},
    **dict.fromkeys(("truediv", "itruediv", "idiv", "divide", "true_divide"), "div"),
    **{"invert": "not", "subtract": "sub", "multiply": "mul", "negative": "neg", "clip": "clamp"},
    **{"floor_divide": "floordiv", "remainder": "mod", "concat": "cat", "concatenate": "cat"},
    **{"not_equal": "ne", "less": "lt", "greater": "gt", "less_equal": "le", "greater_equal": "ge"},
}
# These take their operands in the other order.
REVERSED = {
    **{f"r{name}": name for name in ("add", "sub", "mul", "div", "floordiv", "mod", "or", "xor")},
    "rtruediv": "div",
}


def plain_name(name: str) -> str:
    """One name for a function, its operator, its synonyms and their in-place forms."""
    if name == "__rand__":  # which is not `rand`
        return "and"
    name = name.strip("_")
    return _OTHER_NAMES.get(name) or REVERSED.get(name) or name


def can_follow(name: str) -> bool:
    return any(plain_name(name) in kind for kind in (MOVES, JOINS, CASTS, REDUCTIONS, ELEMENTWISE))
