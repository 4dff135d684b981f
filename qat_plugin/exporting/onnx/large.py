"""A protobuf holds at most 2 GB. A larger model has its weights in a second file, which the first one names."""

import itertools
import math
from collections.abc import Collection
from pathlib import Path

import onnx
from onnx import TensorProto, external_data_helper

from qat_plugin.exporting.memory import release_freed_memory
from qat_plugin.exporting.staging import data_file

# A little under 2 GB, to leave room for the nodes.
MOST_BYTES = 2**31 - 2**26
# Smaller constants stay, since shapes are inferred from them.
_LEAST_BYTES = 1024
# Runtimes map a tensor into memory if it starts on a page.
_PAGE = 4096
# Sending a model to a worker makes several copies of it in memory.
_MOST_SENT_BYTES = 2**24
_numbers = itertools.count()


def move_out_if_large(constants: Collection[TensorProto], path: Path) -> None:
    if sum(len(tensor.raw_data) for tensor in constants) <= MOST_BYTES:
        return
    with data_file(path).open("wb") as file:
        for tensor in constants:
            if len(data := tensor.raw_data) >= _LEAST_BYTES:
                pages = math.ceil(file.tell() / _PAGE)
                start = file.seek(pages * _PAGE)
                external_data_helper.set_external_data(tensor, data_file(path).name, start, file.write(data))
                tensor.ClearField("raw_data")


def source_of(model: onnx.ModelProto, path: Path) -> bytes | str:
    """A small model's bytes, or else the path of a copy beside its external weights, where ONNX's tools look."""
    content = model.SerializeToString()
    has_external_data = any(map(external_data_helper.uses_external_data, model.graph.initializer))
    if len(content) <= _MOST_SENT_BYTES and not has_external_data:
        return content
    release_freed_memory()
    copy = path.with_name(f".copy-{next(_numbers)}.onnx")
    copy.write_bytes(content)
    return str(copy)
