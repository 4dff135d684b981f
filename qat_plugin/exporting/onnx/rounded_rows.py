"""For ONNX Runtime, an integer product with an input that the model leaves in float.

Each row gets a scale of its own as the file runs, so that a large token does no harm to the others. The runtime's own
ops for this have one scale for the whole tensor, or are no faster than float.
"""

from qat_plugin.exporting.onnx.builder import Builder
from qat_plugin.exporting.onnx.weights import rounds_its_input
from qat_plugin.ir import ops
from qat_plugin.ir.patterns import has_kernel, kernel_depths
from qat_plugin.ir.program import Instruction, Program
from qat_plugin.lowering.halving import has_large_qvalues
from qat_plugin.numerics.qtype import INT8, QParams, QType

# Two products of these with 8-bit weights fit in 16 bits, so that no CPU saturates.
_SAFE_INPUTS = QType(7)
_TINY = 1e-20


def terms_by_product(program: Program) -> dict[Instruction, int]:
    """The products to write here, each with the number of integers that stand for a value of its input.

    The first and the last ones get two. Raw features differ widely in size, and so do the inputs of a language model's
    head. Beside kernels in blocks, the runtime's own op runs them all.
    """
    products = [node for node in program.nodes if rounds_its_input(program, node)]
    if any(node.op.format.block_size for node in products):
        return {}
    depths = kernel_depths(program, lambda node: has_kernel(node.op) or isinstance(node.op, ops.Norm))
    kernels = kernel_depths(program, lambda node: has_kernel(node.op))
    return {node: 1 if kernels.before[node.inputs[0]] and depths.after[node.result] else 2 for node in products}


def product(builder: Builder, node: Instruction, x: str, kernel: str) -> str:
    """`kernel` comes from a DQ. Products that read one tensor share its rounding."""
    is_at_risk = builder.avoids_overflow and has_large_qvalues(node.op.kernel)
    high = (_SAFE_INPUTS if is_at_risk else INT8).high
    width = len(node.op.kernel.qvalues)
    # This changes no value, but keeps the optimizer from moving a Transpose past a Q that has blocks.
    x = builder.once("Reshape", x, builder.integers([0] * (node.inputs[0].rank - 1) + [width]))
    peaks = builder.once("ReduceMax", builder.once("Abs", x), builder.integers([-1]))
    peaks = builder.once("Max", peaks, builder.constant(_TINY))

    def shares_of_the_peaks(values: str, step: float) -> str:
        scale, zero_point = builder.parameters(QParams(step, high + 1))
        scales = builder.once("Mul", peaks, scale)
        zero_points = builder.once("Expand", zero_point, builder.once("Shape", peaks))
        qvalues = builder.once("QuantizeLinear", values, scales, zero_points, axis=-1, block_size=width)
        return builder.node("DequantizeLinear", qvalues, scale, zero_point)

    def multiplied(shares: str) -> str:
        return builder.node("MatMul", shares, kernel, name=builder.product_name(node.name))

    coarse = shares_of_the_peaks(x, 1 / high)
    total = multiplied(coarse)
    if builder.terms[node] == 2:
        rest = builder.node("Sub", x, builder.node("Mul", coarse, peaks))
        # With an Add, the runtime would make a float Gemm of a product of two matrices.
        total = builder.node("Sum", total, multiplied(shares_of_the_peaks(rest, 0.5 / high**2)))
    return builder.node("Mul", total, peaks)
