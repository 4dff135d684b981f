"""Metadata as constants of a C file. They lie outside the model, so the linker drops those that nothing uses."""

import re
from pathlib import Path

from qat_plugin.exporting.devices.c_array import HEADERS, symbol_for
from qat_plugin.exporting.metadata.content import Metadata

# A question mark could begin a trigraph.
_NEEDS_ESCAPE = re.compile(rb'[^ -~]|["\\?]')


def constants(metadata: Metadata, path: Path) -> str:
    """It compiles as C11 and as C++11."""
    name = symbol_for(path)
    numbers = {}
    arrays = {}
    if metadata.class_names:
        numbers[f"{name}_class_count"] = len(metadata.class_names)
        arrays[f"const char *const {name}_class_names[]"] = list(map(_literal, metadata.class_names))
    if scaling := metadata.scaling:
        numbers[f"{name}_to_bgr"] = int(scaling.to_bgr)
        for key, values in zip(("mean", "std"), scaling.of_one_length(), strict=True):
            arrays[f"const float {name}_{key}[]"] = [f"{value!r}f" for value in values]
    lines = [f"enum {{ {key} = {value} }};" for key, value in numbers.items()]
    for declaration, items in arrays.items():
        linkage = "static " if path.suffix.lower() in HEADERS else f"extern {declaration};\n"
        lines.append(f"{linkage}{declaration} = {{{', '.join(items)}}};")
    return "".join(f"{line}\n" for line in lines)


def _literal(text: str) -> str:
    escaped = _NEEDS_ESCAPE.sub(lambda match: b"\\%03o" % match[0][0], text.encode())
    return f'"{escaped.decode()}"'
