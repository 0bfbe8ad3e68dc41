"""Names and enumerations of the flatbuffer schema, shared by the writer and the reader."""

from ai_edge_litert import schema_py_generated as schema

FILE_IDENTIFIER = b"TFL3"
METADATA_NAME = "exact_qat"
VERSION_NAME = "min_runtime_version"
SIGNATURE = "serving_default"


def _names(enumeration: type) -> dict[int, str]:
    return {value: name for name, value in vars(enumeration).items() if name.isupper()}


OPERATOR_NAMES = _names(schema.BuiltinOperator)
TYPE_NAMES = {value: name.lower() for value, name in _names(schema.TensorType).items()}


def option_name(field: str) -> str:
    """The generated classes' name for an operator's field: stride_h is strideH."""
    first, *rest = field.split("_")
    return first + "".join(word.capitalize() for word in rest)
