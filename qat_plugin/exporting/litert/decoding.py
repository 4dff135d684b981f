"""A decoder as the two signatures of one file, which share their weights.

Both have fixed sizes, as XNNPACK and the GPU need. They read the cache and give only the new keys and values, so that
nothing is copied back. `recipes/generate.py` has the application's side.
"""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from qat_plugin.exporting.decoding.probes import is_per_token
from qat_plugin.exporting.job import Job
from qat_plugin.exporting.litert.flatbuffer import Builder
from qat_plugin.exporting.litert.weights_only import WeightsOnlyWriter
from qat_plugin.exporting.signature import Input
from qat_plugin.ir import ops
from qat_plugin.ir.decoder import Attend, Decoder, LastToken, Rotate
from qat_plugin.ir.program import Instruction, Program, Value

# How many tokens `prefill` takes at once.
_CHUNK = 32
# It is a float16 too.
_MASKED_SCORE = -3e4


def write_signatures(job: Job, decoder: Decoder) -> tuple[WeightsOnlyWriter, bytes]:
    """The writer of `decode`, and the file."""
    builder = Builder()
    prefill = WeightsOnlyWriter(_with_cache(job, decoder, min(_CHUNK, decoder.length), gives_logits=False), builder)
    builder.set_aside("prefill", prefill.inputs, prefill.outputs)
    decode = WeightsOnlyWriter(_with_cache(job, decoder, 1, gives_logits=True), builder)
    return decode, builder.finish(decode.inputs, decode.outputs, key="decode")


def _with_cache(job: Job, decoder: Decoder, count: int, *, gives_logits: bool) -> Job:
    """For so many tokens at a time."""
    program = decoder.program
    tokens = Value((1, count), program.inputs[0].dtype, "token_ids")
    start = Value((1,), "int32", "position")
    positions = Value((1, count), "int32")
    new = dict(zip(program.inputs, (tokens, positions), strict=True))

    def sized(value: Value) -> Value:
        is_by_token = is_per_token(value) or value.shape == (None, None)
        return new.setdefault(value, Value((1, count, *value.shape[2:]), value.dtype) if is_by_token else value)

    # The padding of the last chunk may reach past the tables of positions.
    count_on = ops.Opaque(call=lambda first: [tf.minimum(first + tf.range(count)[None], decoder.length - 1)])
    nodes = [Instruction("positions", count_on, [start], [positions])]
    inputs = [tokens, start]
    outputs: dict[str, Value] = {}
    for node in program.nodes:
        op = node.op
        read, written = list(map(sized, node.inputs)), list(map(sized, node.outputs))
        if isinstance(op, Attend):
            layer = len(outputs) // 2
            for kind, source in zip(("keys", "values"), read[1:], strict=True):
                inputs.append(Value((1, op.key_heads, decoder.length, op.head_size), name=f"{kind}_{layer}"))
                by_head = outputs[f"new_{kind}_{layer}"] = Value((1, op.key_heads, count, op.head_size))
                regroup = ops.Opaque(call=functools.partial(_by_head, op))
                nodes.append(Instruction(node.name, regroup, [source], [by_head]))
            read = [read[0], *list(outputs.values())[-2:], *inputs[-2:], start]
        if call := _CALLS.get(type(op)):
            op = replace(op, call=functools.partial(call, op))
        nodes.append(Instruction(node.name, op, read, written))
    if gives_logits:
        outputs["logits"] = sized(program.outputs[0])
    return replace(
        job,
        program=Program(inputs, list(outputs.values()), nodes),
        inputs=[Input(value.name, value.shape, value.dtype) for value in inputs],
        output_names=list(outputs),
    )


def _by_head(op: Attend, x: Any) -> list[Any]:
    return [tf.transpose(tf.reshape(x, [1, x.shape[1], -1, op.head_size]), [0, 2, 1, 3])]


def _rotated(op: Rotate, x: Any, positions: Any) -> list[Any]:
    heads = tf.reshape(x, [1, x.shape[1], -1, op.head_size])
    cosines, sines = (tf.gather(table, positions[0])[None, :, None] for table in (op.cosines, op.sines))
    pairs = op.cosines.shape[1]
    if op.interleaved:
        first, second = heads[..., 0::2], heads[..., 1::2]
    else:
        first, second = heads[..., :pairs], heads[..., pairs : 2 * pairs]
    turned = [first * cosines - second * sines, second * cosines + first * sines]
    rest = [heads[..., 2 * pairs :]] if 2 * pairs < op.head_size else []
    joined = tf.stack(turned, -1) if op.interleaved else tf.concat(turned + rest, -1)
    return [tf.reshape(joined, x.shape)]


def _attended(op: Attend, queries: Any, keys: Any, values: Any, old_keys: Any, old_values: Any, start: Any) -> list:
    """The queries that share a head of keys are the rows of one matrix, so that no key is repeated."""
    count, length = keys.shape[2], old_keys.shape[2]
    (by_head,) = _by_head(op, queries * op.scale)
    rows = tf.reshape(by_head, [1, op.key_heads, -1, op.head_size])
    scores = tf.concat([tf.matmul(rows, each, transpose_b=True) for each in (old_keys, keys)], -1)
    if op.cap is not None:
        scores = tf.tanh(scores / op.cap) * op.cap
    scores = tf.reshape(scores, [1, op.heads, count, length + count]) + _bias(op, start, count, length)
    weights = tf.reshape(tf.nn.softmax(scores), [1, op.key_heads, -1, length + count])
    result = tf.matmul(weights[..., :length], old_values) + tf.matmul(weights[..., length:], values)
    return [tf.reshape(tf.transpose(tf.reshape(result, by_head.shape), [0, 2, 1, 3]), queries.shape)]


def _bias(op: Attend, start: Any, count: int, length: int) -> Any:
    """What is added to the scores of each query, for the cache's keys and then for the new ones."""
    first = tf.cast(start, tf.float32)
    own = first + np.arange(count, dtype=np.float32)
    slots = tf.range(length, dtype=tf.float32)
    # An empty slot counts as a later token.
    keys = tf.concat([slots + tf.cast(slots >= first, tf.float32) * count, own], 0)
    distances = own[:, None] - keys[None]
    is_hidden = distances < 0 if op.window is None else (distances < 0) | (distances >= op.window)
    bias = tf.cast(is_hidden, tf.float32) * _MASKED_SCORE
    return bias if op.slopes is None else bias - tf.nn.relu(distances)[None] * op.slopes[:, None, None]


_CALLS: dict[type, Any] = {Rotate: _rotated, Attend: _attended, LastToken: lambda _, x: [tf.identity(x)]}
