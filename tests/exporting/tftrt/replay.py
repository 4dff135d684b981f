"""The second judge: each op of a graph as the layers that TF-TRT's converters make of it, built by TensorRT-RTX.

TF-TRT's segmenter only validates ops. What its converters in TensorFlow 2.17 then hand to TensorRT is written here,
with an explicit batch and explicit precision. An op without a converter here fails the test.

TensorRT-RTX is strongly typed, so three things are missing: the builder's INT8 and FP16 flags, the float32 precision
that TF-TRT asks of each binary op, and the fully connected layer that it makes of a product with a constant.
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
REDUCTIONS = {"Mean": "AVG", "Sum": "SUM", "Prod": "PROD", "Max": "MAX"}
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
        output = converter.values[name]
        is_taken = output.is_network_input or output.is_network_output
        converter.net.mark_output(converter.shuffle(output) if is_taken else output)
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
        self.values, self.convolutions, self.arrays, self.kernels = {}, {}, [], set()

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
            layer.first_transpose, layer.reshape_dims = [int(axis) for axis in order], [0] * len(order)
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
        # Only the first range is read. Its wider side gives both scales, which may differ in the last bit.
        sides = (
            (np.float32(-127 if op.get_attr("narrow_range") else -128), low.flat[0]),
            (np.float32(127), high.flat[0]),
        )
        qvalue, end = sides[0] if sides[0][0] / sides[0][1] < sides[1][0] / sides[1][1] else sides[1]
        there, back = (self.tensor(np.asarray(factor)) for factor in (np.float32(1) / (qvalue / end), end / qvalue))
        qvalues = self.net.add_quantize(self.tensor(x), there, self.trt.int8)
        qvalues.axis = 1
        values = self.net.add_dequantize(qvalues.get_output(0), back, self.trt.float32)
        values.axis = 1
        if isinstance(x, np.ndarray):
            self.kernels.add(values.get_output(0).name)
        return values

    def Conv2D(self, op, x, kernel):
        if isinstance(kernel, np.ndarray) or kernel.name not in self.kernels:
            raise Refused(f"{op.name}: the filter must come straight from a quantizer on a constant")
        if x.shape[3 if op.get_attr("data_format") == b"NHWC" else 1] < 0:
            raise Refused(f"{op.name}: TensorRT does not know the number of channels")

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
        return self.elementwise("POW", x, np.asarray(2, np.float32))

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

    def resized(self, x, axes):
        """`axes` has, for each axis of the result, the axis of `x` that it is, or None for a new one."""
        if -1 not in x.shape:
            return self.shuffle(x, reshape=[1 if axis is None else x.shape[axis] for axis in axes])
        shape, one = self.shape(x), self.tensor(np.int32([1]))
        sizes = [one if axis is None else self.net.add_slice(shape, [axis], [1], [1]).get_output(0) for axis in axes]
        return self.Reshape(None, x, self.net.add_concatenation(sizes).get_output(0)).get_output(0)

    def Squeeze(self, op, x):
        rank = len(x.shape)
        gone = [axis % rank for axis in op.get_attr("squeeze_dims")] or np.flatnonzero(np.equal(tuple(x.shape), 1))
        return self.resized(x, [axis for axis in range(rank) if axis not in gone])

    def ExpandDims(self, op, x, axis):
        axes = list(range(len(x.shape)))
        axes.insert(np.ravel(axis)[0] % (len(axes) + 1), None)
        return self.resized(x, axes)

    def shape(self, x):
        """In TensorRT 8 a shape is int32."""
        return self.net.add_cast(self.net.add_shape(x).get_output(0), self.trt.int32).get_output(0)

    def Shape(self, op, x):
        return self.shape(x) if -1 in x.shape else self.tensor(np.int32(tuple(x.shape)))

    def DataFormatVecPermute(self, op, x):
        order = [op.get_attr("src_format").index(axis) for axis in op.get_attr("dst_format")]
        return self.net.add_gather(x, self.tensor(np.int32(order)), 0)

    def ConcatV2(self, op, *inputs):
        layer = self.net.add_concatenation([self.tensor(x) for x in inputs[:-1]])
        layer.axis = int(inputs[-1]) % len(inputs[0].shape)
        return layer

    def Pack(self, op, *parts):
        axis = op.get_attr("axis")
        return self.ConcatV2(op, *(self.ExpandDims(op, x, axis) for x in parts), axis)

    def Pad(self, op, x, widths):
        rank, padded = len(widths), np.flatnonzero(widths.any(axis=1)).tolist()
        if rank < 4 or len(padded) > 2:
            raise Refused(f"{op.name}: TensorRT pads the last two of at least four axes")
        # Each padded axis changes places with one of the last two, unless it is one.
        order, free = list(range(rank)), [axis for axis in (rank - 2, rank - 1) if axis not in padded]
        for axis, place in zip((axis for axis in padded if axis < rank - 2), free, strict=False):
            order[axis], order[place] = place, axis
        moves = order != sorted(order)
        y = self.net.add_padding_nd(self.shuffle(x, order) if moves else x, *widths[order[-2:]].T.tolist())
        return self.shuffle(y.get_output(0), order) if moves else y

    def StridedSlice(self, op, x, *bounds):
        def marked(mask, index):
            return op.get_attr(f"{mask}_mask") >> index & 1

        assert not op.get_attr("new_axis_mask")
        rank, parts, gone = len(x.shape), [], []
        for i, (start, stop, stride) in enumerate(np.transpose(bounds).tolist()):
            if marked("ellipsis", i):
                parts += [slice(None)] * (rank - len(bounds[0]) + 1)
            elif marked("shrink_axis", i):
                gone.append(len(parts))
                parts.append(slice(start, start + 1 or None))
            else:
                parts.append(slice(None if marked("begin", i) else start, None if marked("end", i) else stop, stride))
        parts += [slice(None)] * (rank - len(parts))
        assert all(size >= 0 or part.indices(99) == (0, 99, 1) for size, part in zip(x.shape, parts, strict=True))
        picked = [range(max(size, 0))[part] for size, part in zip(x.shape, parts, strict=True)]
        layer = self.net.add_slice(x, [r.start for r in picked], [len(r) for r in picked], [r.step for r in picked])
        if -1 in x.shape:
            self.bound_at_run_time(op, layer, parts, picked)
        y = layer.get_output(0)
        return self.resized(y, [axis for axis in range(rank) if axis not in gone]) if gone else y

    def bound_at_run_time(self, op, layer, parts, picked):
        """If any axis is free, the bounds of all become tensors. An open bound is then read as if it went forwards."""
        x = layer.get_input(0)
        rank, shape = len(x.shape), np.int32(tuple(x.shape))
        starts = np.int32([0 if part.start is None else r.start for part, r in zip(parts, picked, strict=True)])
        stops = np.int32([r.stop for r in picked])
        stops = np.where([part.stop is None for part in parts], np.maximum(shape, 0), stops)
        strides = np.int32([r.step for r in picked])
        if [range(*bounds) for bounds in zip(starts, stops, strides, strict=True)] != picked:
            raise Refused(f"{op.name}: TF-TRT would slice from {starts} to {stops} in strides of {strides}")
        sizes = self.net.add_concatenation([self.shape(x), self.tensor(np.int32([0]))]).get_output(0)
        free = self.net.add_gather(sizes, self.tensor(np.int32(np.where(shape < 0, range(rank), rank))), 0)
        length = self.elementwise("SUB", self.elementwise("SUM", free.get_output(0), stops), starts)
        length, stride = self.magnitude(length), self.magnitude(self.tensor(strides))
        padded = self.elementwise("SUB", self.elementwise("SUM", length, stride), np.int32([1]))
        for index, value in enumerate([starts, self.elementwise("FLOOR_DIV", padded, stride), strides], 1):
            layer.set_input(index, self.tensor(value))

    def magnitude(self, x):
        sign = self.elementwise("MAX", self.elementwise("MIN", x, np.int32([1])), np.int32([-1]))
        return self.elementwise("PROD", x, sign)

    def Einsum(self, op, a, b):
        """TensorRT's own layer, which wants small letters."""
        equation = op.get_attr("equation").decode()
        letters = dict(zip(sorted(filter(str.isalpha, set(equation))), string.ascii_lowercase, strict=False))
        return self.net.add_einsum([self.tensor(a), self.tensor(b)], equation.translate(str.maketrans(letters)))

    def MatMul(self, op, a, b):
        return self.product(a, b, op.get_attr("transpose_a"), op.get_attr("transpose_b"))

    def BatchMatMulV2(self, op, a, b):
        return self.product(a, b, op.get_attr("adj_x"), op.get_attr("adj_y"))

    def product(self, a, b, *transposed):
        rank, kinds = max(len(a.shape), len(b.shape)), self.trt.MatrixOperation
        left, right = (kinds.TRANSPOSE if each else kinds.NONE for each in transposed)
        return self.net.add_matrix_multiply(self.tensor(a, rank), left, self.tensor(b, rank), right)
