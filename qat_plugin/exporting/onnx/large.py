"""A protobuf holds at most 2 GB. A larger model has its weights in a second file, which the first one names."""

import itertools
import math
from pathlib import Path

import onnx
from onnx import TensorProto, external_data_helper

from qat_plugin.exporting.staging import data_file

# A little under 2 GB, to leave room for the nodes.
MOST_BYTES = 2**31 - 2**26
# Smaller constants stay, since shapes are inferred from them.
_LEAST_BYTES = 1024
# Runtimes map a tensor into memory if it starts on a page.
_PAGE = 4096
_numbers = itertools.count()


def moved_out_if_large(constants: list[TensorProto], path: Path) -> list[TensorProto]:
    if sum(len(tensor.raw_data) for tensor in constants) <= MOST_BYTES:
        return constants
    with data_file(path).open("wb") as file:
        for tensor in constants:
            if len(data := tensor.raw_data) >= _LEAST_BYTES:
                pages = math.ceil(file.tell() / _PAGE)
                start = file.seek(pages * _PAGE)
                external_data_helper.set_external_data(tensor, data_file(path).name, start, file.write(data))
                tensor.ClearField("raw_data")
    return constants


def source_of(model: onnx.ModelProto, path: Path) -> bytes | str:
    """The model's bytes or, if its weights are external, the path of a copy beside them, where ONNX's tools look."""
    if not any(map(external_data_helper.uses_external_data, model.graph.initializer)):
        return model.SerializeToString()
    copy = path.with_name(f".copy-{next(_numbers)}.onnx")
    copy.write_bytes(model.SerializeToString())
    return str(copy)
