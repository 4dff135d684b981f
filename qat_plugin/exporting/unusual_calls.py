"""Find the calls that a converter may not take. No table can tell which of them it does, so those need a trial."""

from dataclasses import replace
from typing import Any

import tensorflow as tf

from qat_plugin.ir import ops
from qat_plugin.layers.wrapper import unwrapped
from qat_plugin.process_settings import tracing_functions
from qat_plugin.tracing.graph import Graph, Node, results_in, substitute
from qat_plugin.tracing.importing import op_of
from qat_plugin.tracing.inference import infer

# TensorFlow's ops that both tf2onnx and the TFLite converter take.
_USUAL_TYPES = """
Placeholder Const Identity IdentityN NoOp StopGradient ReadVariableOp ResourceGather Cast
Add AddV2 AddN BiasAdd Sub Mul Div RealDiv FloorDiv FloorMod Neg Abs Sign Square SquaredDifference Maximum Minimum
Sqrt Rsqrt Reciprocal Pow Exp Expm1 Log Log1p Sin Cos Erf Erfc Floor Ceil Round
Relu Relu6 LeakyRelu Elu Selu Sigmoid Tanh Softplus Softmax LogSoftmax
Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr LogicalNot Select SelectV2
Sum Mean Max Min Prod All Any ArgMax ArgMin Cumsum
Shape Size Rank Range Fill ZerosLike OnesLike OneHot BroadcastTo Reshape Squeeze ExpandDims Transpose Tile
Pack Unpack ConcatV2 Split SplitV Slice StridedSlice GatherV2 Pad PadV2 MirrorPad ReverseV2
MatMul BatchMatMulV2 Einsum Conv2D DepthwiseConv2dNative MaxPool AvgPool ResizeBilinear ResizeNearestNeighbor
RFFT Real Imag ComplexAbs
"""


def has_unusual_calls(graph: Graph) -> bool:
    return any(map(_is_unusual, graph.nodes))


def _is_unusual(node: Node) -> bool:
    op = op_of(node)
    if isinstance(op, ops.Weighted) and op.format and not op.exact:
        # Its integer values have to be found in what the converter makes of it.
        return True
    if isinstance(op, ops.Weighted):
        op = op.activation
        node = replace(node, op=unwrapped(node.op))
    is_foreign = isinstance(op, ops.Opaque) or (type(op) is ops.Pointwise and not op.function)
    return is_foreign and _has_unusual_ops(node)


def _has_unusual_ops(node: Node) -> bool:
    def call(*tensors: Any) -> list[Any]:
        args, kwargs = substitute((node.args, node.kwargs), dict(zip(node.inputs, tensors, strict=True)))
        return results_in(infer(node, args, kwargs))

    specs = [tf.TensorSpec(x.shape, x.dtype) for x in node.inputs]
    try:
        with tracing_functions(inline=True):
            function = tf.function(call, autograph=False).get_concrete_function(*specs)
    except (TypeError, ValueError):
        # It may need fixed sizes, which are for the export's options to give.
        return False
    except Exception:  # The user's own code may raise anything in a trace.
        return True
    return not {op.type for op in function.graph.get_operations()}.issubset(_USUAL_TYPES.split())
