"""The wrappers whose kernel has a scale for each block of weights."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.layers.learned_scale import learner, with_gain
from qat_plugin.layers.phase import either
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.numerics.adaptive_rounding import Moments
from qat_plugin.numerics.blocks import fake_quantize_blocks, least_error_scales, storable, summed_axes
from qat_plugin.numerics.channels import as_columns
from qat_plugin.numerics.elementwise import nearest
from qat_plugin.numerics.formats import QuantizedArray
from qat_plugin.numerics.kernel_training import peak_and_spread, refitted
from qat_plugin.tracing.state import read
from qat_plugin.versioning import serializable


class _InBlocks(KernelWrapper):
    """In `blocked_shape`, the kernel has each block along the third axis."""

    blocked_shape: tuple[int, ...]

    def __init__(self, *args: Any, blocked_shape: Sequence[int], **kwargs: Any) -> None:
        # The base class's `__init__` needs these for its variables, and Keras allows no `setattr` before it.
        self.__dict__.update(block_size=blocked_shape[2], blocked_shape=tuple(blocked_shape))
        super().__init__(*args, **kwargs)

    def _scale_shape(self) -> tuple[int, ...]:
        return *self.blocked_shape[:2], 1, self.blocked_shape[3]

    def block_scales(self) -> Any:
        raise NotImplementedError

    def _in_blocks(self, kernel: Any) -> Any:
        return ops.reshape(kernel, self.blocked_shape)

    def _for_each_weight(self, scales: Any) -> Any:
        return ops.reshape(ops.broadcast_to(scales, self.blocked_shape), self.kernel.shape)

    def scales(self, columns: Any) -> Any:
        return as_columns(self._for_each_weight(self.block_scales()), self.channel_axes)

    def _qvalues(self) -> Any:
        return nearest(self._in_blocks(self.exact_kernel()) / self.block_scales(), self.qtype)

    def qvalues_and_scales(self) -> tuple[np.ndarray, np.ndarray]:
        qvalues = self.as_stored(self._qvalues()).reshape(self.kernel.shape)
        return qvalues, ops.convert_to_numpy(self._for_each_weight(self.block_scales()))

    def quantized_kernel(self) -> QuantizedArray:
        qvalues, scales = self.qvalues_and_scales()
        axis = summed_axes(qvalues.ndim, self.channel_axes)[-1]
        # A block may span several axes.
        run = math.gcd(qvalues.shape[axis], self.blocked_shape[2])
        return QuantizedArray(qvalues, scales.take(range(0, qvalues.shape[axis], run), axis), self.format)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "blocked_shape": self.blocked_shape}


@serializable
class BlockLayer(_InBlocks, QuantizedLayer):
    """Weights are rounded with the calibrated scales. A trained gain rescales each block and keeps its integers."""

    gain: keras.Variable

    def _offset_dtype(self) -> str:
        return "float16"

    def block_scales(self) -> Any:
        return storable(with_gain(self.base_scale, self.gain), self.qtype)

    def _on_base_scales(self) -> Any:
        return self._in_blocks(super().latent_kernel())

    def _qvalues(self) -> Any:
        return nearest(self._on_base_scales() / self.base_scale, self.qtype)

    def latent_kernel(self) -> Any:
        return ops.reshape(self._on_base_scales() * (self.block_scales() / self.base_scale), self.kernel.shape)

    def float_kernel(self) -> Any:
        """The original weights, plus the change that training made to their rounded values."""
        begun = ops.any(self.gain != 0)
        moved = ops.reshape(self._qvalues() * self.block_scales() - self._on_base_scales(), self.kernel.shape)
        return self.exact_kernel() + ops.where(begun, moved + self.stale_offset(), 0.0)

    def fit_scales(self, importance: Any = None) -> None:
        self.base_scale.assign(least_error_scales(self._in_blocks(self.exact_kernel()), self.qtype, importance))
        self.gain.assign(np.zeros(self.gain.shape))

    def choose_qvalues(self, moments: Moments) -> None:
        input_power = np.diagonal(moments.squares[0]).astype(np.float32)
        self.fit_scales(input_power.reshape(*self.blocked_shape[1:3], 1))
        super().choose_qvalues(moments)

    def gain_stands_still(self) -> bool:
        return False

    def _refit(self, moves: Any) -> None:
        """For this layer alone, as what a runtime can store depends on its largest scale."""
        old = read(self.base_scale)
        blocks = ops.stop_gradient(self._on_base_scales())
        scales, *sizes = (ops.reshape(each, (-1,)) for each in (old, *peak_and_spread(blocks, 2)))
        (new,) = refitted((scales,), (scales, *sizes), self.qtype)
        self.base_scale.assign(either(moves, lambda: storable(ops.reshape(new, old.shape), self.qtype), lambda: old))

    def _call_rounded(self, training: bool | None, /, *args: Any, **kwargs: Any) -> Any:
        def rounded() -> Any:
            scales = read(self.base_scale), self.block_scales()
            return fake_quantize_blocks(self._on_base_scales(), *scales, self.qtype, learner(self.gain))

        rounds = self.phase.switch("quantize") if training else True
        blocks = either(rounds, rounded, lambda: self._in_blocks(self.unrounded_kernel()))
        return self.call_with_kernel(ops.reshape(blocks, self.kernel.shape), *args, **kwargs)

    def frozen(self, layer: keras.Layer) -> "FrozenBlockLayer":
        """`layer` has the rounded kernel."""
        twin = FrozenBlockLayer(
            layer, self.kernel_name, self.channel_axes, self.qtype, blocked_shape=self.blocked_shape
        )
        twin.stored_steps.assign(self.block_scales())
        return twin


@serializable
class FrozenBlockLayer(_InBlocks):
    """Its kernel is already rounded. Its scales are too many for a config, so they are a variable."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.channels = math.prod(self._scale_shape())
        with keras.name_scope(self.name):
            # A TensorFlow checkpoint finds a variable by the name of its attribute.
            self.stored_steps = self.add_weight(self._scale_shape(), "ones", trainable=False, name="step")

    def block_scales(self) -> Any:
        return ops.convert_to_tensor(self.stored_steps)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer(*args, **kwargs)
