"""Give a kernel the blocks of 32 that a weights file has for it.

Full TensorRT has no such blocks, so a kernel that larger ones do not fit is planned without any. Earlier releases gave
it these, and its trained scales mean nothing without them.
"""

import math
from typing import Any

from qat_plugin.errors import warn
from qat_plugin.layers.block_layer import BlockLayer
from qat_plugin.layers.plans import Entry
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.numerics.blocks import block_shape, summed_axes
from qat_plugin.numerics.qtype import QType
from qat_plugin.planning.targets import TENSORRT
from qat_plugin.tracing.keras_private import remake, unlocked

_SIZE = 32


def adopt_saved_blocks(layer: Any, saved: Entry) -> None:
    """Any other difference is left for the comparison of the plans to refuse."""
    if layer.__class__ is not QuantizedLayer or saved.get("block_size") != _SIZE:
        return
    shape = tuple(layer.kernel.shape)
    inputs = math.prod(shape[axis] for axis in summed_axes(len(shape), layer.channel_axes))
    if inputs % _SIZE or layer.record.get("target") != TENSORRT.name:
        return
    remake(layer, BlockLayer)
    with unlocked(layer):
        layer.block_size = _SIZE
        layer.blocked_shape = block_shape(shape, layer.channel_axes, _SIZE)
        layer.qtype = QType(saved["bits"], narrow=saved["narrow_range"])
        layer.widened_from = None
        offset_shape = shape if saved["adaptive"] else None
        layer.add_scales(math.prod(shape) // _SIZE, saved["learned"], offset_shape)
    warn(
        f"The file has kernels in blocks of {_SIZE}, so this model now has too. TensorRT-RTX builds those, and full "
        "TensorRT does not. If a model around this one has run before, compile it again."
    )
