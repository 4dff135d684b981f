"""A frozen kernel that takes no more memory than its integer values. It serves an export, and is never saved."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.numerics.channels import as_columns
from qat_plugin.numerics.formats import QuantizedArray
from qat_plugin.tracing.call import view_of


class CompactLayer(KernelWrapper):
    """`layer` shares the trained model's float kernel, and never computes with it."""

    def __init__(
        self, layer: keras.Layer, kernel_name: str, channel_axes: Sequence[int], kernel: QuantizedArray
    ) -> None:
        super().__init__(layer, kernel_name, channel_axes, kernel.qtype)
        self.block_size = kernel.format.block_size
        self.channels = kernel.scales.size if kernel.format.block else None
        # Variables, since a trace would copy constants.
        self.qvalues = keras.Variable(kernel.qvalues, dtype="int8", trainable=False)
        self.stored_scales = keras.Variable(kernel.scales, dtype="float32", trainable=False)

    def _scale_of_each(self) -> Any:
        scales = self.stored_scales.value
        if not self.block_size:
            return ops.convert_to_tensor(scales)
        axis = int(np.argmax(np.not_equal(scales.shape, self.qvalues.shape)))
        return ops.repeat(scales, self.qvalues.shape[axis] // scales.shape[axis], axis)

    def scales(self, columns: Any) -> Any:
        if self.block_size:
            return as_columns(self._scale_of_each(), self.channel_axes)
        return ops.reshape(self.stored_scales, (-1,) if self.channels else ())

    def exact_kernel(self) -> Any:
        return ops.cast(self.qvalues, "float32") * self._scale_of_each()

    def quantized_kernel(self) -> QuantizedArray:
        return QuantizedArray(view_of(self.qvalues), view_of(self.stored_scales), self.format)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return self.call_with_kernel(self.exact_kernel(), *args, **kwargs)
