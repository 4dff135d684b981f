"""The LiteRT ops that give values another shape, in which several sizes may be free."""

from qat_plugin.errors import QATError
from qat_plugin.exporting.litert.emitting import Request
from qat_plugin.exporting.litert.flatbuffer import Tensor
from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Shape


def needs_converter(node: Instruction) -> bool:
    """Whether it is a move that we can write only with more of its sizes fixed."""
    op, shape = node.op, node.result.shape
    if isinstance(op, ops.Reshape):
        return op.call is not None and shape[op.kept :].count(None) > 1
    return isinstance(op, ops.ResizeNearest) and len(shape) > 4 and None in shape[1:] and op.call is not None


def reshape(request: Request) -> Tensor:
    node, like = request.node, request.inputs[-1]
    kept = max(node.op.kept, 1)
    rest = request.shape[kept:]
    if rest.count(None) > 1 and _between_free_sizes(rest) != _between_free_sizes(like.shape[kept:]):
        raise QATError(f"{node.name!r} merges several free axes, which a litert file cannot. Pass input_shape.")
    return request.builder.reshape(request.x, request.shape, like)


def _between_free_sizes(shape: Shape) -> list[int]:
    """The product of each run of fixed sizes."""
    products = [1]
    for size in shape:
        if size is None:
            products.append(1)
        else:
            products[-1] *= size
    return products


def depth_to_space(request: Request) -> Tensor:
    """The builtin op takes square blocks. In a sequence, the values are in order already."""
    builder, x, factors = request.builder, request.x, request.node.op.factors
    if len(factors) == 1:
        return builder.reshape(x, request.shape)
    down, across = factors
    if down == across and not x.qparams.is_wide:
        return builder.op("DEPTH_TO_SPACE", [x], request.shape, x.qparams, blockSize=down)
    batch, _, width, _ = x.shape
    _, new_height, _, channels = request.shape
    columns = _swapped(request, x)
    columns = builder.reshape(columns, (batch, width, new_height, across * (channels or 0)))
    return builder.reshape(_swapped(request, columns), request.shape)


def _swapped(request: Request, x: Tensor) -> Tensor:
    """With height and width exchanged."""
    batch, height, width, channels = x.shape
    order = request.builder.integers([0, 2, 1, 3])
    return request.builder.op("TRANSPOSE", [x, order], (batch, width, height, channels), x.qparams)
