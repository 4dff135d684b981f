"""Emitters of a decoder's ops, in ONNX Runtime's own kernels. These write into the cache, and do not copy it.

The mask is that of all tokens so far. In a batch of prompts, the shorter ones have their padding at the end.
"""

import numpy as np
from onnx import TensorProto

from qat_plugin.exporting.onnx.builder import Builder, plain_order
from qat_plugin.ir.program import Instruction

DOMAIN = "com.microsoft"


def _inputs(builder: Builder, node: Instruction) -> list[str]:
    return [builder.read(value, plain_order(value)) for value in node.inputs]


def _count(builder: Builder, x: str) -> str:
    """Of the tokens in a tensor."""
    return builder.once("Gather", builder.once("Shape", x), builder.constant(1, np.int64))


def _range(builder: Builder, count: str) -> str:
    return builder.once("Range", builder.constant(0, np.int64), count, builder.constant(1, np.int64))


def _lengths(builder: Builder, mask: str) -> str:
    """A column with the number of tokens in each sequence."""
    return builder.once("ReduceSum", mask, builder.integers([1]))


def _less_one(builder: Builder, x: str) -> str:
    return builder.once("Sub", x, builder.constant(1, np.int64))


def _positions(builder: Builder, tokens: str, mask: str) -> str:
    count = _count(builder, tokens)
    earlier = builder.once("Sub", _lengths(builder, mask), count)
    return builder.once("Add", builder.once("Max", earlier, builder.constant(0, np.int64)), _range(builder, count))


def positions(builder: Builder, node: Instruction) -> list[str]:
    return [_positions(builder, *_inputs(builder, node))]


def last_token(builder: Builder, node: Instruction) -> list[str]:
    x, tokens, mask = _inputs(builder, node)
    last = _less_one(builder, builder.once("Min", _lengths(builder, mask), _count(builder, tokens)))
    return [builder.node("GatherND", x, builder.node("Unsqueeze", last, builder.integers([2])), batch_dims=1)]


def rotate(builder: Builder, node: Instruction) -> list[str]:
    op = node.op
    tables = builder.constant(op.cosines), builder.constant(op.sines)
    attributes = {
        "interleaved": int(op.interleaved),
        "num_heads": (node.result.shape[2] or 0) // op.head_size,
        "rotary_embedding_dim": 2 * op.cosines.shape[1],
    }
    return [builder.node("RotaryEmbedding", *_inputs(builder, node), *tables, domain=DOMAIN, **attributes)]


def attend(builder: Builder, node: Instruction) -> list[str]:
    op = node.op
    *operands, tokens, mask = _inputs(builder, node)
    ends = builder.once("Squeeze", _less_one(builder, _lengths(builder, mask)), builder.integers([1]))
    inputs = [*operands, *(builder.once("Cast", x, to=TensorProto.INT32) for x in (ends, _count(builder, mask)))]
    if op.slopes is not None:
        inputs += ["", "", "", _tilt(builder, op.slopes, tokens, mask)]
    attributes = {"num_heads": op.heads, "kv_num_heads": op.key_heads, "scale": op.scale}
    attributes |= {"softcap": op.cap, "local_window_size": op.window}
    return builder.node_with_outputs("GroupQueryAttention", inputs, len(node.outputs), domain=DOMAIN, **attributes)


def _tilt(builder: Builder, slopes: np.ndarray, tokens: str, mask: str) -> str:
    """What is added to the scores, by sequence, head, query and key."""
    queries = builder.once("Unsqueeze", _positions(builder, tokens, mask), builder.integers([1, 3]))
    distances = builder.once("Sub", _range(builder, _count(builder, mask)), queries)
    floats = builder.once("Cast", distances, to=TensorProto.FLOAT)
    return builder.once("Mul", floats, builder.constant(slopes[:, None, None]))
