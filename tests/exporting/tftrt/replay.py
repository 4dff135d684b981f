"""The second judge: each op of a graph as the layers that TF-TRT's converters make of it, built by TensorRT-RTX.

TF-TRT's segmenter only validates ops. What its converters then hand to TensorRT is written here from their source, with
an explicit batch and explicit precision. An op without a converter here fails the test.
"""

import collections
import string
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from qat_plugin.exporting.signature import BatchSizes
from qat_plugin.exporting.tensorrt import network, precisions
from qat_plugin.exporting.tensorrt.toolkit import toolkit
from qat_plugin.exporting.tftrt.passes import prepared

BINARY = {"AddV2": "SUM", "Sub": "SUB", "Mul": "PROD", "RealDiv": "DIV", "Maximum": "MAX", "Minimum": "MIN"}
UNARY = {"Erf": "ERF", "Exp": "EXP", "Neg": "NEG", "Sqrt": "SQRT"}
ACTIVATIONS = {"Relu": "RELU", "Sigmoid": "SIGMOID", "Tanh": "TANH"}
REDUCTIONS = {"Mean": "AVG", "Sum": "SUM", "Prod": "PROD"}
TO_FIRST, TO_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


class Refused(Exception):
    pass


@dataclass(frozen=True)
class Verdict:
    # By the name of each convolution, the type that its kernel reads.
    types: dict[str, str]
    # How many layers of each kind the engine has.
    layers: collections.Counter
    size_bytes: int


def replay(source, batch_sizes=(1, 2, 4)):
    graph = prepared(source)
    with tf.Graph().as_default() as imported:
        tf.import_graph_def(graph.graph_def, name="")
    converter = Converter()
    for op in imported.get_operations():
        if op.type != "NoOp":
            converter.convert(op)
    for name in graph.outputs:
        # TensorRT returns a tensor only once.
        converter.net.mark_output(converter.net.add_identity(converter.tensor(converter.values[name])).get_output(0))
    signature = network.signature_of(converter.net, None)
    if signature.inputs[0].shape[0] is None:
        signature = network.signature_of(converter.net, BatchSizes.parse(batch_sizes))
    built = network.build(converter.net, signature)
    types = {converter.convolutions[tag]: built.types.get(tag) for tag in converter.convolutions}
    kinds = collections.Counter(layer.kind for layer in precisions._logged_layers(toolkit().logger.messages))
    return Verdict(types, kinds, len(built.content))


class Converter:
    """A value is an array while it is constant, and else a tensor of the network."""

    def __init__(self):
        self.trt, self.net = toolkit().trt, network.new_definition()
        self.values, self.convolutions, self.arrays = {}, {}, []

    def convert(self, op):
        inputs = [self.values[tensor.name] for tensor in op.inputs]
        tables = {"binary": BINARY, "unary": UNARY, "activation": ACTIVATIONS, "reduce": REDUCTIONS}
        result = getattr(self, next((name for name in tables if op.type in tables[name]), op.type))(op, *inputs)
        result = result.get_output(0) if isinstance(result, self.trt.ILayer) else result
        try:
            shape = [None if size < 0 else size for size in result.shape]
        except RuntimeError:
            raise Refused(f"{op.name}: {toolkit().logger.errors[:1]}") from None
        assert op.outputs[0].shape.is_compatible_with(shape), f"{op.name} is {shape}, not {op.outputs[0].shape}"
        self.values[op.outputs[0].name] = result

    def tensor(self, value, rank=0):
        """With leading axes of one, up to `rank`."""
        missing = (1,) * (rank - len(value.shape))
        if not isinstance(value, np.ndarray):
            return self.shuffle(value, reshape=(*missing, *value.shape)) if missing else value
        # TensorRT reads the array only as it builds.
        self.arrays.append(np.ascontiguousarray(value))
        return self.net.add_constant((*missing, *value.shape), self.arrays[-1]).get_output(0)

    def shuffle(self, x, order=None, reshape=None):
        layer = self.net.add_shuffle(self.tensor(x))
        if order is not None:
            layer.first_transpose = [int(axis) for axis in order]
        if reshape is not None:
            layer.reshape_dims = [int(size) for size in reshape]
        return layer.get_output(0)

    def channels_first(self, op, x, add_layer):
        """`add_layer` gets the tensor, and a function that picks height and width from an attribute."""
        last = op.get_attr("data_format") == b"NHWC"
        layer = add_layer(self.shuffle(x, TO_FIRST) if last else x, lambda key: op.get_attr(key)[2 - last : 4 - last])
        layer.stride_nd = op.get_attr("strides")[2 - last : 4 - last]
        if op.get_attr("padding") == b"SAME":
            layer.padding_mode = self.trt.PaddingMode.SAME_UPPER
        return self.shuffle(layer.get_output(0), TO_LAST) if last else layer

    def Placeholder(self, op):
        dtype = {tf.float32: self.trt.float32, tf.int32: self.trt.int32}[op.outputs[0].dtype]
        return self.net.add_input(op.name, dtype, [size or -1 for size in op.outputs[0].shape])

    def Const(self, op):
        return np.asarray(tf.make_ndarray(op.get_attr("value")))

    def Identity(self, op, x):
        return x

    def QuantizeAndDequantizeV2(self, op, x, low, high):
        if len(x.shape) < 4:
            raise Refused(f"{op.name}: TF-TRT would hand on the unrounded tensor")
        # Only the first range is read.
        step = np.asarray(max(low.flat[0] / -128, high.flat[0] / 127), np.float32)
        codes = self.net.add_quantize(self.tensor(x), self.tensor(step), self.trt.int8)
        codes.axis = 1
        values = self.net.add_dequantize(codes.get_output(0), self.tensor(step), self.trt.float32)
        values.axis = 1
        return values

    def Conv2D(self, op, x, kernel):
        if isinstance(kernel, np.ndarray):
            raise Refused(f"{op.name}: the filter must be a tensor")

        def add(x, sizes):
            groups = x.shape[1] if op.type == "DepthwiseConv2dNative" else 1
            # The same order for both ops, which is right only for a plain convolution.
            arranged = self.shuffle(kernel, (3, 2, 0, 1))
            layer = self.net.add_convolution_nd(x, kernel.shape[3] * groups, kernel.shape[:2], self.trt.Weights())
            layer.num_groups, layer.dilation_nd = groups, sizes("dilations")
            layer.set_input(1, arranged)
            tag = f"qat/weighted_{len(self.convolutions)}/"
            layer.name = layer.metadata = tag + op.name
            self.convolutions[tag] = op.name
            return layer

        return self.channels_first(op, x, add)

    DepthwiseConv2dNative = Conv2D

    def MaxPool(self, op, x):
        kind = self.trt.PoolingType.MAX if op.type == "MaxPool" else self.trt.PoolingType.AVERAGE
        return self.channels_first(op, x, lambda x, sizes: self.net.add_pooling_nd(x, kind, sizes("ksize")))

    AvgPool = MaxPool

    def BiasAdd(self, op, x, bias):
        after = len(x.shape) - 2 if op.get_attr("data_format") == b"NCHW" else 0
        return self.elementwise("SUM", x, bias.reshape(-1, *[1] * after))

    def elementwise(self, kind, a, b):
        rank = max(len(a.shape), len(b.shape))
        operands = self.tensor(a, rank), self.tensor(b, rank)
        return self.net.add_elementwise(*operands, getattr(self.trt.ElementWiseOperation, kind)).get_output(0)

    def binary(self, op, a, b):
        return self.elementwise(BINARY[op.type], a, b)

    def SquaredDifference(self, op, a, b):
        difference = self.elementwise("SUB", a, b)
        return self.elementwise("PROD", difference, difference)

    def Square(self, op, x):
        return self.elementwise("PROD", x, x)

    def unary(self, op, x):
        return self.net.add_unary(x, getattr(self.trt.UnaryOperation, UNARY[op.type]))

    def Rsqrt(self, op, x):
        root = self.net.add_unary(x, self.trt.UnaryOperation.SQRT).get_output(0)
        return self.net.add_unary(root, self.trt.UnaryOperation.RECIP)

    def activation(self, op, x):
        return self.net.add_activation(x, getattr(self.trt.ActivationType, ACTIVATIONS[op.type]))

    def Relu6(self, op, x):
        layer = self.net.add_activation(x, self.trt.ActivationType.CLIP)
        layer.alpha, layer.beta = 0.0, 6.0
        return layer

    def Softmax(self, op, x):
        layer = self.net.add_softmax(x)
        layer.axes = 1 << (len(x.shape) - 1)
        return layer

    def reduce(self, op, x, axes):
        mask = sum(1 << (int(axis) % len(x.shape)) for axis in axes.ravel())
        kind = getattr(self.trt.ReduceOperation, REDUCTIONS[op.type])
        return self.net.add_reduce(x, kind, mask, op.get_attr("keep_dims"))

    def Transpose(self, op, x, order):
        return self.shuffle(x, order)

    def Reshape(self, op, x, shape):
        if isinstance(shape, np.ndarray):
            return self.shuffle(x, reshape=shape)
        layer = self.net.add_shuffle(self.tensor(x))
        layer.set_input(1, shape)
        return layer

    def Squeeze(self, op, x, axis=None):
        return self.shuffle(x, reshape=[size or -1 for size in op.outputs[0].shape])

    ExpandDims = Squeeze

    def Shape(self, op, x):
        return self.net.add_cast(self.net.add_shape(x).get_output(0), self.trt.int32)

    def DataFormatVecPermute(self, op, x):
        order = [op.get_attr("src_format").index(axis) for axis in op.get_attr("dst_format")]
        return self.net.add_gather(x, self.tensor(np.int32(order)), 0)

    def ConcatV2(self, op, *inputs):
        layer = self.net.add_concatenation([self.tensor(x) for x in inputs[:-1]])
        layer.axis = int(inputs[-1]) % len(inputs[0].shape)
        return layer

    def Pack(self, op, *parts):
        axis = op.get_attr("axis") % (len(parts[0].shape) + 1)
        shape = [1 if i == axis else size or -1 for i, size in enumerate(op.outputs[0].shape)]
        return self.ConcatV2(op, *(self.shuffle(x, reshape=shape) for x in parts), axis)

    def Pad(self, op, x, widths):
        padded = np.flatnonzero(widths.any(axis=1)).tolist()
        if len(widths) != 4 or len(padded) > 2 or 0 in padded:
            raise Refused(f"{op.name}: TensorRT pads the last two of four axes")
        padded = sorted([*padded, *(axis for axis in (3, 2) if axis not in padded)][:2])
        order = [*(axis for axis in range(4) if axis not in padded), *padded]
        y = self.net.add_padding_nd(self.shuffle(x, order) if padded != [2, 3] else x, *widths[padded].T.tolist())
        return self.shuffle(y.get_output(0), np.argsort(order)) if padded != [2, 3] else y

    def StridedSlice(self, op, x, *bounds):
        def marked(mask, index):
            return op.get_attr(f"{mask}_mask") >> index & 1

        assert not op.get_attr("new_axis_mask")
        rank, parts = len(x.shape), []
        for i, (start, stop, stride) in enumerate(np.transpose(bounds).tolist()):
            if marked("ellipsis", i):
                parts += [slice(None)] * (rank - len(bounds[0]) + 1)
            elif marked("shrink_axis", i):
                parts.append(slice(start, start + 1 or None))
            else:
                parts.append(slice(None if marked("begin", i) else start, None if marked("end", i) else stop, stride))
        parts += [slice(None)] * (rank - len(parts))
        assert all(size >= 0 or part.indices(99) == (0, 99, 1) for size, part in zip(x.shape, parts, strict=True))
        picked = [range(max(size, 0))[part] for size, part in zip(x.shape, parts, strict=True)]
        sizes = np.int32([len(span) for span in picked])
        layer = self.net.add_slice(x, [span.start for span in picked], sizes.tolist(), [span.step for span in picked])
        if -1 in x.shape:
            free = self.elementwise("PROD", self.Shape(op, x).get_output(0), np.int32(np.less(tuple(x.shape), 0)))
            layer.set_input(2, self.elementwise("SUM", free, sizes))
        return self.Squeeze(op, layer.get_output(0)) if op.get_attr("shrink_axis_mask") else layer

    def Einsum(self, op, a, b):
        """TF-TRT takes it apart into transposes and a matrix product, as TensorRT does. That wants small letters."""
        equation = op.get_attr("equation").decode()
        letters = dict(zip(sorted(filter(str.isalpha, set(equation))), string.ascii_lowercase, strict=False))
        return self.net.add_einsum([self.tensor(a), self.tensor(b)], equation.translate(str.maketrans(letters)))

    def BatchMatMulV2(self, op, a, b):
        rank, kinds = max(len(a.shape), len(b.shape)), self.trt.MatrixOperation
        left, right = (kinds.TRANSPOSE if op.get_attr(name) else kinds.NONE for name in ("adj_x", "adj_y"))
        return self.net.add_matrix_multiply(self.tensor(a, rank), left, self.tensor(b, rank), right)
