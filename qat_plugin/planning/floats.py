"""Which weights stay in float, and why.

The reason is not stored. It follows from the layer's class and from what the model has recorded of that class, so it
is the same after saving, in any process.
"""

import keras

from qat_plugin.decompose.splitting import is_split
from qat_plugin.ir.ops import BatchNorm, Norm, Weighted
from qat_plugin.tracing.glue.layers import Glue
from qat_plugin.tracing.graph import Node
from qat_plugin.tracing.importing import holds_kernels, op_of
from qat_plugin.tracing.probes import is_a_table_of_positions
from qat_plugin.tracing.registry import is_from, reason_in


def is_users_block(node: Node) -> bool:
    """A layer of the user's own that arranges other layers."""
    own_code = not is_from("keras", type(node.op).call) or isinstance(node.op, keras.Model)
    return own_code and holds_kernels(node) and op_of(node).is_unknown


def float_by_nature(node: Node) -> bool:
    return _is_a_norm(node) or _is_a_table(node)


def _is_a_table(node: Node) -> bool:
    is_unknown = isinstance(node.op, Glue) or op_of(node).is_unknown
    return is_unknown and not holds_kernels(node) and is_a_table_of_positions(node)


def _is_a_norm(node: Node) -> bool:
    op = op_of(node)
    if isinstance(op, BatchNorm) or op.is_normalization:
        return True
    return op.may_normalize and isinstance(op_of(node, reads_weights=True), Norm)


def why_float(node: Node) -> str:
    """The reason to show for a layer that has weights but no quantizing wrapper."""
    cls = type(node.op)
    if _is_a_table(node):
        return "a table of positions, or an offset, stays in float"
    if isinstance(node.op, Glue):
        return "a weight that its block's own code reads"
    if reason := reason_in(node.declared, cls):
        return f"{cls.__name__} cannot be opened, because {reason}"
    if _is_a_norm(node):
        return "normalization runs in float"
    if isinstance(op_of(node), Weighted) or is_split(node) or is_users_block(node):
        return "skipped by a rule"
    if is_from("keras", cls):
        lack = "keeps the layers inside it out of reach" if holds_kernels(node) else "has no integer form"
        return f"{cls.__name__} {lack}"
    return f"{cls.__name__} is unknown; see register_layer"
