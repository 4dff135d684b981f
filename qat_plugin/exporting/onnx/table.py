"""From ops to ONNX nodes. An op without a row goes to tf2onnx, and so does one whose emitter returns None."""

from qat_plugin.exporting.onnx import arithmetic, attention, decoding, moves, quantized, self_contained
from qat_plugin.ir import decoder, ops

ROWS: dict[type, arithmetic.Emitter] = {
    ops.Quantize: quantized.quantize,
    ops.MatMul: quantized.matmul,
    ops.Conv: quantized.convolution,
    ops.ConvTranspose: quantized.transposed,
    ops.Pointwise: arithmetic.pointwise,
    ops.Clip: arithmetic.clip,
    ops.Line: arithmetic.affine,
    ops.Affine: arithmetic.affine,
    ops.LeakyRelu: arithmetic.leaky_relu,
    ops.PRelu: arithmetic.prelu,
    ops.Norm: arithmetic.norm,
    ops.Softmax: attention.softmax,
    ops.Product: attention.product,
    ops.Add: arithmetic.merge("Add"),
    ops.Subtract: arithmetic.merge("Sub"),
    ops.Multiply: arithmetic.merge("Mul"),
    ops.Mean: moves.reduction("ReduceMean", "GlobalAveragePool"),
    ops.Sum: moves.reduction("ReduceSum"),
    ops.Max: moves.reduction("ReduceMax", "GlobalMaxPool"),
    ops.AveragePool: moves.pool("AveragePool"),
    ops.MaxPool: moves.pool("MaxPool"),
    ops.ResizeBilinear: moves.resize(mode="linear", coordinate_transformation_mode="half_pixel"),
    ops.ResizeNearest: moves.resize(mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"),
    ops.Concatenate: moves.concatenate,
    ops.Identity: moves.identity,
    ops.Reshape: moves.reshape,
    ops.Transpose: moves.transpose,
    ops.Pad: moves.pad,
    ops.Slice: moves.strided_slice,
    ops.DepthToSpace: moves.depth_to_space,
}


# These may read integers, and have several results.
SELF_CONTAINED = {ops.Lookup: self_contained.embedding, ops.Recurrent: self_contained.recurrent}
DECODING = {
    decoder.Positions: decoding.positions,
    decoder.Rotate: decoding.rotate,
    decoder.Attend: decoding.attend,
    decoder.LastToken: decoding.last_token,
}
