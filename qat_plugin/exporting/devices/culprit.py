"""Find the op on which a device's tool fails without saying where, by giving it shorter files."""

import bisect
from collections.abc import Callable
from typing import Any

import flatbuffers
from ai_edge_litert import schema_py_generated as schema

from qat_plugin.errors import QATError
from qat_plugin.exporting.litert.file import IntegerFile
from qat_plugin.exporting.litert.flatbuffer import WrittenOp, subgraph_options


def first_failing_op(file: IntegerFile, attempt: Callable[[bytes], object]) -> WrittenOp:
    """`attempt` raises on the whole file."""

    def fails(last: int) -> bool:
        try:
            attempt(_up_to(file.content, last))
        except QATError:
            return True
        return False

    builder = file.writer.builder
    return builder.ops()[bisect.bisect_left(range(len(builder.graph.operators) - 1), True, key=fails)]


def _up_to(content: bytes, last: int) -> bytes:
    """The file without the ops after that one. The results that nothing reads are its outputs."""
    model = schema.ModelT.InitFromPackedBuf(content)
    graph = model.subgraphs[0]
    graph.operators = graph.operators[: last + 1]
    read = {index for op in graph.operators for index in op.inputs}
    graph.outputs = [index for op in graph.operators for index in op.outputs if index not in read]
    model.subgraphs = _reached(model.subgraphs)
    model.signatureDefs = None
    packer = flatbuffers.Builder(len(content))
    packer.Finish(model.Pack(packer), file_identifier=b"TFL3")
    return bytes(packer.Output())


def _reached(graphs: list[Any]) -> list[Any]:
    """The first graph and those that it calls, numbered anew. Vela compiles the others too."""
    reached = graphs[:1]
    for graph in reached:
        for op in graph.operators or []:
            for key, index in subgraph_options(op).items():
                setattr(op.builtinOptions, key, len(reached))
                reached.append(graphs[index])
    return reached
