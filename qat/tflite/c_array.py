"""A file as C++ source for TensorFlow Lite Micro, and back."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from qat.errors import QatError

_HEADERS, _UNITS = (".h", ".hh", ".hpp"), (".cc", ".cpp", ".cxx")
_ROW = 16
# The resolver's methods that are not the operator's name in title case.
_METHODS = {
    "BATCH_MATMUL": "AddBatchMatMul",
    "CUMSUM": "AddCumSum",
    "PADV2": "AddPadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "AddUnidirectionalSequenceLSTM",
}


def is_source(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in (*_HEADERS, *_UNITS)


def prefix(path: str | os.PathLike[str]) -> str:
    """The file's name as the start of an identifier. Other alphabets are spelled by number."""
    letters = (c if c.isascii() else f"_u{ord(c):x}_" for c in Path(path).stem)
    name = "_".join(re.findall("[A-Za-z0-9]+", "".join(letters)))
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def method(code: str) -> str:
    return _METHODS.get(code, "Add" + code.title().replace("_", ""))


def to_source(
    path: str | os.PathLike[str],
    content: bytes,
    codes: Iterable[str],
    arena: int | None,
    comments: Iterable[str],
    variables: int = 0,
) -> bytes:
    """A header defines everything inline. Any other file starts with the lines that declare it."""
    name, methods = prefix(path), sorted(map(method, codes))
    is_header = Path(path).suffix.lower() in _HEADERS
    sizes = {"size": len(content), **({"arena_size": arena} if arena else {})}
    sizes |= {"variable_count": variables} if variables else {}
    constant = "inline constexpr" if is_header else "const"
    function = f"TfLiteStatus {name}_add_ops({name}_resolver& resolver)"
    declarations = [
        f"extern const unsigned char {name}_data[];",
        *(f"extern const unsigned int {name}_{key};" for key in sizes),
        f"{function};",
    ]
    lines = [
        "// Written by exact-qat.",
        # Quoted, so that no name can end the comment or continue it on the next line.
        *(f"// {json.dumps(comment)}" for comment in comments),
        "#pragma once\n" if is_header else "",
        '#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"\n',
        f"using {name}_resolver = tflite::MicroMutableOpResolver<{len(methods)}>;",
        *([] if is_header else declarations),
        f"\n{'inline ' * is_header}{function} {{",
        *(f"  TF_LITE_ENSURE_STATUS(resolver.{each}());" for each in methods),
        "  return kTfLiteOk;\n}\n",
        *(f"{constant} unsigned int {name}_{key} = {size};" for key, size in sizes.items()),
        f"alignas(16) {constant} unsigned char {name}_data[] = {{",
        *(
            f"  0x{content[start : start + _ROW].hex(' ').replace(' ', ', 0x')},"
            for start in range(0, len(content), _ROW)
        ),
        "};\n",
    ]
    return "\n".join(lines).encode()


def from_source(source: bytes, name: str) -> bytes:
    try:
        body = source.rsplit(b"_data[] = {", 1)[1].split(b"}")[0]
        return bytes.fromhex(body.replace(b"0x", b"").replace(b",", b" ").decode())
    except (IndexError, ValueError):
        raise QatError(f"{name} holds no array as qat.export writes it. Export it again.") from None
