"""Write a TensorFlow graph's Fourier transforms in real numbers. ONNX has no complex ones, and TensorRT no DFT."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

# They do to each part what they do to the whole.
_LINEAR = {
    *("Identity", "Reshape", "Transpose", "Squeeze", "ExpandDims", "Pad", "Roll", "ReverseV2", "Tile"),
    *("StridedSlice", "Slice", "ConcatV2", "Pack", "Neg", "AddV2", "Sub", "Sum", "Mean"),
}


class _Parts(NamedTuple):
    real: Any
    imaginary: Any

    def each(self, function: Callable[[Any], Any]) -> "_Parts":
        return _Parts(function(self.real), function(self.imaginary))

    def conjugate(self) -> "_Parts":
        return _Parts(self.real, -self.imaginary)


def without_complex_numbers(graph_def: Any) -> Any:
    """Each op that makes real numbers of complex ones gets them another way. What has no rule here stays as it is."""
    if not any(value.type == tf.complex64 for node in graph_def.node for value in node.attr.values()):
        return graph_def
    parts: dict[str, _Parts] = {}
    replacements = {}
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
        for op in graph.get_operations():
            inputs = [parts.get(x.name) if x.dtype.is_complex else x for x in op.inputs]
            is_complex = any(x.dtype == tf.complex64 for x in (*op.inputs, *op.outputs))
            if not is_complex or any(x is None for x in inputs):
                continue
            result = _in_parts(op, inputs)
            if isinstance(result, _Parts):
                parts[op.outputs[0].name] = result
            elif result is not None:
                replacements[op.name] = result
    rewritten = graph.as_graph_def(add_shapes=True)
    for node in (node for node in rewritten.node if node.name in replacements):
        node.op = "Identity"
        node.input[:] = [replacements[node.name].name]
        node.ClearField("attr")
        node.attr["T"].type = replacements[node.name].dtype.as_datatype_enum
    return rewritten


def _in_parts(op: Any, inputs: list[Any]) -> Any:
    if op.type == "Const":
        return _constant(tf.get_static_value(op.outputs[0]))
    if op.type in _LINEAR:
        pairs = [x if isinstance(x, _Parts) else (x, x) for x in inputs]
        return _Parts(*(_on_one_part(op, list(part)) for part in zip(*pairs, strict=True)))
    if op.type == "Shape":
        return _on_one_part(op, [inputs[0].real])
    if op.type == "Cast" and op.inputs[0].dtype == tf.float32:
        return _of_real(inputs[0])
    if op.type == "Cast" and op.inputs[0].dtype == tf.complex64 and op.outputs[0].dtype == tf.float32:
        return inputs[0].real
    if op.type in _TRANSFORMS:
        length = tf.get_static_value(inputs[1]) if inputs[1:] else op.outputs[0].shape[-1]
        return None if length is None else _TRANSFORMS[op.type](inputs[0], int(np.ravel(length)[0]))
    return _RULES[op.type](*inputs) if op.type in _RULES else None


def _on_one_part(op: Any, inputs: list[Any]) -> Any:
    attributes = dict(op.node_def.attr)
    attributes["T"].type = tf.float32.as_datatype_enum
    return op.graph.create_op(op.type, inputs, attrs=attributes).outputs[0]


def _constant(values: Any) -> _Parts:
    return _Parts(np.real(values), np.imag(values)).each(lambda part: tf.constant(part, tf.float32))


def _of_real(x: Any) -> _Parts:
    return _Parts(x, tf.zeros_like(x))


def _product(a: _Parts, b: _Parts, multiply: Callable[[Any, Any], Any] = tf.multiply) -> _Parts:
    real = multiply(a.real, b.real) - multiply(a.imaginary, b.imaginary)
    return _Parts(real, multiply(a.real, b.imaginary) + multiply(a.imaginary, b.real))


def _reciprocal(x: _Parts) -> _Parts:
    power = x.real * x.real + x.imaginary * x.imaginary
    return x.conjugate().each(lambda part: part / power)


def _roots(rows: int, columns: int, length: int) -> _Parts:
    return _constant(np.exp(-2j * np.pi / length * np.outer(np.arange(rows), np.arange(columns))))


def _transform(x: _Parts, length: int) -> _Parts:
    """One step of Cooley and Tukey's method. A single matrix would take 33 MB for a length of 2,048."""
    first = next(size for size in range(math.isqrt(length), 0, -1) if length % size == 0)
    second = length // first
    shape = tf.shape(x.real)
    swapped = functools.partial(tf.transpose, perm=(0, 2, 1))

    def along_the_middle_axis(x: _Parts, size: int) -> _Parts:
        rows = x.each(lambda part: tf.reshape(swapped(part), (-1, size)))
        result = _product(rows, _roots(size, size, size), tf.matmul)
        return result.each(lambda part: tf.reshape(part, (-1, length // size, size)))

    y = along_the_middle_axis(x.each(lambda part: tf.reshape(part, (-1, first, second))), first)
    y = along_the_middle_axis(_product(y, _roots(second, first, length)), second)
    return y.each(lambda part: tf.reshape(swapped(part), shape))


def _inverse(x: _Parts, length: int) -> _Parts:
    return _transform(x.conjugate(), length).conjugate().each(lambda part: part / length)


def _transform_of_real(x: Any, length: int) -> _Parts:
    return _transform(_of_real(x[..., :length]), length).each(lambda part: part[..., : length // 2 + 1])


def _inverse_to_real(x: _Parts, length: int) -> Any:
    """The upper frequencies mirror the lower ones."""
    bins = np.arange(length, dtype=np.int32)
    whole = x.each(lambda part: tf.gather(part, np.minimum(bins, length - bins), axis=-1))
    signs = np.sign(length - 2 * bins).astype(np.float32)
    return _inverse(_Parts(whole.real, whole.imaginary * signs), length).real


_TRANSFORMS = {"FFT": _transform, "IFFT": _inverse, "RFFT": _transform_of_real, "IRFFT": _inverse_to_real}
_RULES: dict[str, Callable[..., Any]] = {
    "Complex": lambda real, imaginary: _Parts(real + tf.zeros_like(imaginary), imaginary + tf.zeros_like(real)),
    "Real": lambda x: x.real,
    "Imag": lambda x: x.imaginary,
    "ComplexAbs": lambda x: tf.sqrt(x.real * x.real + x.imaginary * x.imaginary),
    "Angle": lambda x: tf.atan2(x.imaginary, x.real),
    "Conj": _Parts.conjugate,
    "Mul": _product,
    "Square": lambda x: _product(x, x),
    "RealDiv": lambda a, b: _product(a, _reciprocal(b)),
    "Exp": lambda x: _Parts(tf.cos(x.imaginary), tf.sin(x.imaginary)).each(lambda part: tf.exp(x.real) * part),
}
