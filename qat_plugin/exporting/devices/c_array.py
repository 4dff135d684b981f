"""A file's bytes as source code, for a board without a file system."""

import re
from collections.abc import Sequence
from pathlib import Path

HEADERS = (".h", ".hpp")
SOURCES = (".c", ".cc", ".cpp")
_PER_LINE = 20
_ALIGNAS = "#ifndef __cplusplus\n#include <stdalign.h>\n#endif\n"


def is_source(path: Path) -> bool:
    return path.suffix.lower() in (*HEADERS, *SOURCES)


def symbol_for(path: Path) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", path.stem).strip("_")
    return name if name[:1].isalpha() else f"model_{name}".strip("_")


def source_of(content: bytes, path: Path, arena_bytes: int, notes: Sequence[str], more: str = "") -> str:
    """It compiles as C11 and as C++11. `more` holds other definitions.

    A header can be included anywhere, and its arena's size can be that of an array. A source file exports its names
    to C and C++ files alike.
    """
    name = symbol_for(path)
    chunks = (content[start : start + _PER_LINE] for start in range(0, len(content), _PER_LINE))
    rows = ",\n".join(",".join(map(str, chunk)) for chunk in chunks)
    data = f"const unsigned char {name}_data[]"
    size = f"const unsigned int {name}_size"
    arena = f"const unsigned int {name}_arena_size"
    if path.suffix.lower() in HEADERS:
        definitions = [
            "#pragma once",
            _ALIGNAS,
            f"enum {{ {name}_arena_size = {arena_bytes} }};",
            f"static {size} = {len(content)};",
            f"alignas(16) static {data} = {{\n{rows}\n}};",
            more,
        ]
    else:
        definitions = [
            _ALIGNAS,
            _in_cpp('extern "C" {'),
            *(f"extern {declaration};" for declaration in (arena, size, data)),
            f"{arena} = {arena_bytes};",
            f"{size} = {len(content)};",
            f"alignas(16) {data} = {{\n{rows}\n}};",
            more + _in_cpp("}"),
        ]
    return "\n".join([*(f"// {note}" for note in notes), *definitions])


def _in_cpp(line: str) -> str:
    return f"#ifdef __cplusplus\n{line}\n#endif\n"
