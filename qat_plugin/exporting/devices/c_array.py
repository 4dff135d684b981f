"""A file's bytes as source code, for a board without a file system."""

import re
from collections.abc import Sequence
from pathlib import Path

HEADERS = (".h", ".hpp")
SOURCES = (".c", ".cc", ".cpp")
_PER_LINE = 20


def is_source(path: Path) -> bool:
    return path.suffix.lower() in (*HEADERS, *SOURCES)


def symbol_for(path: Path) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", path.stem).strip("_")
    return name if name[:1].isalpha() else f"model_{name}".strip("_")


def source_of(content: bytes, path: Path, arena_bytes: int, notes: Sequence[str]) -> str:
    """It compiles as C11 and as C++11. A header can be included anywhere, and a source file exports its names."""
    name = symbol_for(path)
    is_header = path.suffix.lower() in HEADERS
    chunks = (content[start : start + _PER_LINE] for start in range(0, len(content), _PER_LINE))
    rows = (",".join(map(str, chunk)) for chunk in chunks)
    data = f"const unsigned char {name}_data[]"
    size = f"const unsigned int {name}_size"
    own = "static " if is_header else ""
    lines = [
        *(f"// {note}" for note in notes),
        "#pragma once" if is_header else "",
        "#ifndef __cplusplus\n#include <stdalign.h>\n#endif\n",
        f"enum {{ {name}_arena_size = {arena_bytes} }};",
        "" if is_header else f"extern {data};\nextern {size};\n",
        f"{own}{size} = {len(content)};",
        f"alignas(16) {own}{data} = {{",
        ",\n".join(rows),
        "};\n",
    ]
    return "\n".join(lines)
