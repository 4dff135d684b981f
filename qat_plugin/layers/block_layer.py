"""The wrappers whose kernel has a step for each block of weights."""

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
from qat_plugin.numerics.blocks import fake_quantize_blocks, least_error_steps, storable
from qat_plugin.numerics.channels import as_columns
from qat_plugin.numerics.elementwise import nearest
from qat_plugin.versioning import serializable


class _InBlocks(KernelWrapper):
    """In `blocked_shape`, the kernel has each block along the third axis."""

    blocked_shape: tuple[int, ...]

    def __init__(self, *args: Any, blocked_shape: Sequence[int], **kwargs: Any) -> None:
        # The base class's `__init__` needs these for its variables, and Keras allows no `setattr` before it.
        self.__dict__.update(block_size=blocked_shape[2], blocked_shape=tuple(blocked_shape))
        super().__init__(*args, **kwargs)

    def _step_shape(self) -> tuple[int, ...]:
        return *self.blocked_shape[:2], 1, self.blocked_shape[3]

    def block_steps(self) -> Any:
        raise NotImplementedError

    def _in_blocks(self, kernel: Any) -> Any:
        return ops.reshape(kernel, self.blocked_shape)

    def _for_each_weight(self, steps: Any) -> Any:
        return ops.reshape(ops.broadcast_to(steps, self.blocked_shape), self.kernel.shape)

    def steps(self, columns: Any) -> Any:
        return as_columns(self._for_each_weight(self.block_steps()), self.channel_axes)

    def _codes(self) -> Any:
        return nearest(self._in_blocks(self.exact_kernel()) / self.block_steps(), self.grid)

    def codes_and_steps(self) -> tuple[np.ndarray, np.ndarray]:
        codes = self.as_stored(self._codes()).reshape(self.kernel.shape)
        return codes, ops.convert_to_numpy(self._for_each_weight(self.block_steps()))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "blocked_shape": self.blocked_shape}


@serializable
class BlockLayer(_InBlocks, QuantizedLayer):
    """Weights are rounded on the calibrated steps. A trained gain then rescales each block, and changes no code."""

    gain: keras.Variable

    def _offset_dtype(self) -> str:
        return "float16"

    def block_steps(self) -> Any:
        return storable(with_gain(self.base_step, self.gain), self.grid)

    def _on_base_steps(self) -> Any:
        return self._in_blocks(super().latent_kernel())

    def _codes(self) -> Any:
        return nearest(self._on_base_steps() / self.base_step, self.grid)

    def latent_kernel(self) -> Any:
        return ops.reshape(self._on_base_steps() * (self.block_steps() / self.base_step), self.kernel.shape)

    def float_kernel(self) -> Any:
        """The original weights, plus the change that training made to their rounded values."""
        begun = ops.any(self.gain != 0)
        moved = ops.reshape(self._codes() * self.block_steps() - self._on_base_steps(), self.kernel.shape)
        return self.exact_kernel() + ops.where(begun, moved, 0.0)

    def fit_steps(self, importance: Any = None) -> None:
        self.base_step.assign(least_error_steps(self._in_blocks(self.exact_kernel()), self.grid, importance))
        self.gain.assign(np.zeros(self.gain.shape))

    def choose_codes(self, moments: Moments) -> None:
        self.fit_steps(np.diagonal(moments.squares[0]).reshape(*self.blocked_shape[1:3], 1).astype(np.float32))
        super().choose_codes(moments)

    def call(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        def rounded() -> Any:
            steps = self.base_step, self.block_steps()
            return fake_quantize_blocks(self._on_base_steps(), *steps, self.grid, learner(self.gain))

        rounds = self.phase.switch("quantize") if training else True
        blocks = either(rounds, rounded, lambda: self._in_blocks(self.unrounded_kernel()))
        return self.call_with_kernel(ops.reshape(blocks, self.kernel.shape), *args, **kwargs)

    def frozen(self, layer: keras.Layer) -> "FrozenBlockLayer":
        """`layer` has the rounded kernel."""
        twin = FrozenBlockLayer(layer, self.kernel_name, self.channel_axes, self.grid, blocked_shape=self.blocked_shape)
        twin.stored_steps.assign(self.block_steps())
        return twin


@serializable
class FrozenBlockLayer(_InBlocks):
    """Its kernel is already rounded. Its steps are too many for a config, so they are a variable."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.channels = math.prod(self._step_shape())
        with keras.name_scope(self.name):
            self.stored_steps = self.add_weight(self._step_shape(), "ones", trainable=False, name="step")

    def block_steps(self) -> Any:
        return ops.convert_to_tensor(self.stored_steps)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer(*args, **kwargs)
