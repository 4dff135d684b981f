"""What `export` refuses.

`quantize` warns of it and `export` raises it, and both ask here about the same quantized program. An instruction is
refused for state that it keeps, or for the limit in its row. Where all is meant to be integer, one that computes in
float between two kernels is refused too, unless the user allows it. The file's ends are float anyway.
"""

from qat_plugin.errors import some
from qat_plugin.ir import ops
from qat_plugin.ir.patterns import between_kernels, has_kernel
from qat_plugin.ir.program import Instruction, Program
from qat_plugin.planning.flow import BETWEEN_FLOATS, IntegerFlow
from qat_plugin.planning.support import Target


def refusals(program: Program, target: Target, *, allow_fallback: bool = False) -> dict[str, str]:
    """The error message for each refused layer, by its name."""
    found = {node.name: cannot_be_frozen(node.name, node.op.state) for node in program.nodes if node.op.state}
    if not target.integer_only or not program.quantizer_of:
        for node in program.integer_kernels():
            if (row := target.support(node)) and (limit := row.limit(node)):
                found[node.name] = f"The target {target.name} has no integer kernel for {node.name!r}: {limit}."
        if target.integer_only and not allow_fallback:
            found |= _stored_in_float(program)
        return found
    for value in set(program.inputs).intersection(program.outputs):
        found[value.name] = f"The model returns its input {value.name!r} as it is. Take that output away."
    if allow_fallback:
        return found
    for node, reason in floats_in_the_middle(program, target).items():
        found.setdefault(
            node.name,
            f"A {target.name} file is all integer, but {node.name!r} cannot be: {reason}. Change that layer, or pass "
            "allow_fallback=True to export, which leaves it in float.",
        )
    return found


def has_weights_only_op(node: Instruction) -> bool:
    """Whether LiteRT can read its integer kernel beside float activations."""
    op = node.op
    if not (isinstance(op, ops.MatMul | ops.Einsum | ops.Lookup) and op.format and op.exact):
        return False
    if not isinstance(op, ops.Einsum):
        return True
    given, own, result = op.axes
    summed = "".join(axis for axis in own if axis in given)
    columns = "".join(axis for axis in own if axis not in given)
    return given.endswith(summed) and result == given.removesuffix(summed) + columns


def _stored_in_float(program: Program) -> dict[str, str]:
    """The errors for quantized weights that a weights-only LiteRT file would store in float.

    Under a scheme with blocks this is only a warning, because that scheme is meant for the dense layers.
    """
    kernels = [node for node in program.nodes if getattr(node.op, "format", None)]
    if any(node.op.format.block_size for node in kernels):
        return {}
    return {
        node.name: f"This model quantizes only weights, and a litert file would store those of {node.name!r} in float. "
        'Quantize strip(qmodel) with a scheme such as "w8a8", or accept that with allow_fallback=True.'
        for node in kernels
        if not has_weights_only_op(node)
    }


def floats_in_the_middle(program: Program, target: Target) -> dict[Instruction, str]:
    """The float instructions that have a kernel or lie between two, each with its reason.

    Those that are float only because their neighbours are come last.
    """
    middle = between_kernels(program, lambda node: has_kernel(node.op))
    flow = IntegerFlow(program, target)
    floats = flow.floats
    inner = [node for node in floats if node in middle and node.touches_floats and node not in flow.masked]
    return {node: floats[node] for node in sorted(inner, key=lambda node: floats[node] == BETWEEN_FLOATS)}


def message_of(refused: dict[str, str]) -> str:
    first, *others = refused
    return refused[first] + (f" Also refused: {some(list(map(repr, others)))}." if others else "")


def cannot_be_frozen(name: str, state: str) -> str:
    return (
        f"Layer {name!r} {state} at inference, which a frozen graph cannot hold. Export the model without that "
        "layer, or call freeze(qmodel).export(path) for Keras's own SavedModel."
    )
