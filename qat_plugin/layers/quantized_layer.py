"""The wrapper that trains: its scales follow the kernel, or are learned."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.errors import warn
from qat_plugin.layers import neighbours
from qat_plugin.layers.dormancy import MayBeDormant
from qat_plugin.layers.learned_scale import add_gain, learner, with_gain
from qat_plugin.layers.phase import Phase, either
from qat_plugin.layers.plans import REMEDY, OtherPlanError
from qat_plugin.layers.pruning import MayBePruned
from qat_plugin.layers.updates import catch_up, update
from qat_plugin.layers.widening import Widenable
from qat_plugin.numerics.adaptive_rounding import AdaptiveRounding, Moments
from qat_plugin.numerics.channels import as_columns, map_channels, map_columns
from qat_plugin.numerics.fake_quant import fake_quantize, snap
from qat_plugin.numerics.kernel_scales import covering_scales, least_error_scales
from qat_plugin.numerics.kernel_training import damping_of, latent_gradient, peak_and_spread, refitted
from qat_plugin.planning.schemes import NormScale
from qat_plugin.tracing.embeddings import ids_of_a_plain_lookup
from qat_plugin.tracing.graph import tensors_in
from qat_plugin.tracing.keras_private import has_history
from qat_plugin.tracing.replicas import mean_of_replicas
from qat_plugin.tracing.state import peek
from qat_plugin.versioning import serializable

_NORM_IN_KERNEL = "norm_in_kernel"
# Smaller gammas count as this one, which keeps their channels' scales finite.
_SMALLEST_GAMMA = 1e-12
_SWEEPS = 2
# In units of the scale: a weight that is no further than this from its integer value has not moved.
_STILL = 1e-4
# Adaptive rounding moves a channel's weights by fewer levels than this, on average.
_MOST_LEVELS_OFF = 2.0


@serializable
class QuantizedLayer(Widenable, MayBeDormant, MayBePruned):
    """Its scales cover each channel's largest weight or, if `learned`, are trained.

    With `offset_shape`, which is the kernel's shape, a fixed `offset` is added to the kernel before it is rounded.
    Calibration sets it to choose the integer values without changing the float weights. The scales are then stored,
    as learned ones are. Training fits a stored scale anew once its weights have outgrown it, or shrunk far below it.
    """

    phase = Phase()
    _neighbours: neighbours.Neighbours | None = None

    def __init__(
        self,
        *args: Any,
        channels: int | None,
        learned: bool = False,
        widened_from: Any = None,
        offset_shape: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.remember_narrow_qtype(widened_from)
        self.add_scales(channels, learned, offset_shape)

    def add_scales(self, channels: int | None, learned: bool, offset_shape: Sequence[int] | None) -> None:
        self.channels = channels
        self.learned = learned
        self.adaptive = offset_shape is not None
        self.gain = None
        with keras.name_scope(self.name):
            if learned:
                self.gain = add_gain(self, self._scale_shape())
            if learned or self.adaptive:
                # A TensorFlow checkpoint finds a variable by the name of its attribute.
                self.base_step = self._add_fixed("step", self._scale_shape(), "ones")
            if offset_shape is not None:
                self.offset = self._add_fixed("offset", offset_shape, "zeros", self._offset_dtype())

    @property
    def base_scale(self) -> keras.Variable:
        return self.base_step

    def _scale_shape(self) -> tuple[int, ...]:
        return () if self.channels is None else (self.channels,)

    def _offset_dtype(self) -> str:
        """The offset need only put a weight near its integer value, and float16 halves a large table's memory."""
        return "float32" if self.learned else "float16"

    def _add_fixed(self, name: str, shape: Sequence[int], initializer: str, dtype: str = "float32") -> keras.Variable:
        return self.add_weight(tuple(shape), initializer, dtype, trainable=False, autocast=False, name=name)

    def sit_between(self, quantizer: keras.Layer | None, norm: keras.Layer | None) -> None:
        self.note(sits_between=[quantizer is not None, norm is not None])
        self._neighbours = neighbours.given(quantizer, norm)

    def neighbours(self) -> tuple[Any, Any]:
        """The quantizer before it and the batch norm after it, where its arithmetic depends on them."""
        return self._neighbours() if self._neighbours else (None, None)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        result = super().compute_output_spec(*args, **kwargs)
        source = tensors_in((args, kwargs))[0]
        if self._neighbours is None and "sits_between" in self.record and has_history(source):
            self._neighbours = neighbours.around(source, result, *self.record["sits_between"])
        return result

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self.norm_scale is NormScale.IN_KERNEL:
            store[_NORM_IN_KERNEL] = 1

    def load_own_variables(self, store: Any) -> None:
        entries = {key: store[key] for key in list(store.keys())}
        if self.adaptive and self.learned and set(filter(str.isdigit, entries)) == {"0", "1"}:
            # The file is of a model that rounded to the nearest integer.
            entries["2"] = np.zeros(self.kernel.shape, np.float32)
        saved_in_kernel = entries.pop(_NORM_IN_KERNEL, None) is not None
        super().load_own_variables(entries)
        if saved_in_kernel and self.norm_scale is not NormScale.IN_KERNEL:
            raise OtherPlanError(f"The file rounds {self.name!r} with its batch norm's scale in it. {REMEDY}")
        if not saved_in_kernel and self.norm_scale is NormScale.IN_KERNEL:
            self.note(norm_scale=NormScale.IN_SCALES.value, wants_one_scale=True)
            warn(
                "The file's per_channel=False kernels were trained without their batch norms' scales, so this model "
                "now rounds them so too, and exports a scale per channel. If it has run before, compile it again."
            )

    def latent_kernel(self) -> Any:
        return self.exact_kernel() + ops.cast(self.offset, "float32") if self.adaptive else self.exact_kernel()

    def float_kernel(self) -> Any:
        """Below 8 bits: the original weights, plus the change that training made to their rounded values.

        Training pushes all weights the same way until some integer values change. Rounding hides that drift, but it
        would ruin a float model. Without adaptive rounding, the original weights are lost, and this is the rounded
        kernel.
        """
        kernel = super().float_kernel()
        if self.gain is None or not self.qtype.has_few_bits:
            return kernel
        latent = self.latent_kernel()

        def shift(columns: Any) -> Any:
            scales = self.scales(columns)
            error = snap(columns, scales, self.qtype) - columns
            # A weight that is still at its integer value stays as it is, to the last bit.
            return ops.where(ops.abs(error) > _STILL * scales, error, 0.0)

        begun = ops.logical_or(ops.any(self.gain != 0), ops.any(latent != kernel))
        return ops.where(begun, kernel + map_columns(shift, latent, self.channel_axes) + self.stale_offset(), kernel)

    def stale_offset(self) -> Any:
        """The offset of channels that have shrunk so far that it is no rounding error any more, and zero elsewhere."""
        if not self.adaptive:
            return 0.0

        def stale(offset: Any) -> Any:
            levels = ops.mean(ops.abs(offset) / self.scales(offset), axis=0)
            return ops.where(levels > _MOST_LEVELS_OFF, offset, 0.0)

        return map_columns(stale, ops.cast(self.offset, "float32"), self.channel_axes)

    def has_left_its_chosen_qvalues(self) -> bool:
        """Whether training has moved weights away from the integer values that calibration gave them."""
        if not (self.adaptive and self.learned) or self.block_size or not ops.any(self.offset != 0):
            return False
        columns = as_columns(self.latent_kernel(), self.channel_axes)
        exact = columns / self.scales(columns)
        return bool(ops.any(ops.abs(exact - ops.round(exact)) > _STILL))

    def awaits_qvalues(self) -> bool:
        """Whether its integer values are neither chosen nor trained yet."""
        if not self.adaptive:
            return False
        variables = [variable for variable in (self.offset, self.gain) if variable is not None]
        return not any(ops.convert_to_numpy(variable).any() for variable in variables)

    def choose_qvalues(self, moments: Moments) -> None:
        """Each weight starts right at its integer value, where the noise of training does not change that at once."""
        columns = ops.convert_to_numpy(as_columns(self.exact_kernel(), self.channel_axes))
        scales = ops.convert_to_numpy(self.scales(columns))
        rounding = AdaptiveRounding(columns, self.qtype, moments, self.is_pruned)
        if self.learned and self.per_channel and not self.block_size:
            qvalues, scales = rounding.qvalues_and_scales(scales, _SWEEPS)
            self.base_scale.assign(scales)
        else:
            qvalues = rounding.qvalues(scales, _SWEEPS if self.qtype.has_few_bits else 0)
        self.offset.assign(map_columns(lambda _: qvalues * scales - columns, self.kernel, self.channel_axes))

    def fit_scales(self) -> None:
        """Start learned scales at the least squared error for the present kernel, and let fixed ones cover it."""
        if self.learned or self.adaptive:
            columns = as_columns(self.exact_kernel(), self.channel_axes)
            norm_scales = self._norm_scales()
            columns = ops.convert_to_numpy(columns if norm_scales is None else columns * norm_scales)
            fit = least_error_scales if self.learned else covering_scales
            self.base_scale.assign(fit(columns, self.qtype, self.per_channel))
        if self.gain is not None:
            self.gain.assign(np.zeros(self.gain.shape))

    def scales(self, columns: Any) -> Any:
        """With a batch norm's scale in the kernel, the kernel's one scale is divided by it, giving one per channel."""
        norm_scales = self._norm_scales()
        if not (self.learned or self.adaptive):
            columns = ops.stop_gradient(columns)
            if norm_scales is not None:
                columns = columns * norm_scales
            scales = covering_scales(columns, self.qtype, self.per_channel)
        else:
            scales = with_gain(self.base_scale, self.gain)
        return scales if norm_scales is None else scales / norm_scales

    def _norm_scales(self) -> Any:
        """The batch norm's scales over their mean, so that a learned scale need not follow the norm's statistics."""
        norm = self.neighbours()[1] if self.norm_scale is NormScale.IN_KERNEL else None
        if norm is None:
            return None
        gamma = ops.maximum(ops.abs(ops.cast(norm.gamma, "float32")), _SMALLEST_GAMMA) if norm.scale else 1.0
        norm_scales = gamma * ops.rsqrt(ops.cast(norm.moving_variance, "float32") + norm.epsilon)
        return ops.stop_gradient(norm_scales / ops.mean(norm_scales))

    def follow_kernel(self, training: bool | None) -> None:
        """In a training call, fit anew the stored scales that no longer suit their weights."""
        is_changing = training and self.layer.trainable_weights and not self.dormant
        moves = self.phase.switch("move_ranges") if is_changing and (self.learned or self.adaptive) else False
        if moves is False:
            return
        self._refit(moves)

    def _refit(self, moves: Any) -> None:
        catch_up(self.base_scale)
        weights = as_columns(ops.stop_gradient(self.latent_kernel()), self.channel_axes)
        peaks, spreads = peak_and_spread(weights, 0)
        if (norm_scales := self._norm_scales()) is not None:
            peaks, spreads = peaks * norm_scales, spreads * norm_scales
        if not self.per_channel:
            peaks, spreads = ops.max(peaks), ops.sqrt(ops.mean(ops.square(spreads)))
        measured = with_gain(self.base_scale, self.gain), peaks, spreads
        update([self.base_scale], refitted, measured, (self.qtype,), only_if=moves)

    def call(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        outputs = self._call_rounded(training, *args, **kwargs)
        self.follow_kernel(training)
        return outputs

    def _call_rounded(self, training: bool | None, /, *args: Any, **kwargs: Any) -> Any:
        rounds = not self.dormant and (self.phase.switch("quantize") if training else True)
        if self.per_channel and rounds is not False:
            if (ids := ids_of_a_plain_lookup(self.layer, args, kwargs)) is not None:
                return self._looked_up(ids, rounds)
            if isinstance(self.layer, keras.layers.ReversibleEmbedding) and not self.learned:
                # Row by row, as two transposes of so large a table would cost more than the rounding.
                table = either(rounds, self._rounded_rows, self.exact_kernel)
                return self.call_with_kernel(table, *args, **kwargs)
        return self.call_with_kernel(either(rounds, self._rounded_kernel, self.unrounded_kernel), *args, **kwargs)

    def unrounded_kernel(self) -> Any:
        """Adding `gain * 0` gives the gain a gradient, so the optimizer gets the same variables in every phase."""
        return self.exact_kernel() if self.gain is None else self.exact_kernel() + ops.sum(self.gain) * 0

    def _rounded_kernel(self) -> Any:
        def quantize(weights: Any) -> Any:
            scales = self.scales(as_columns(weights, [-1]))
            log_scale, learns = self._log_scales()
            if log_scale is not None and self.norm_scale is NormScale.IN_KERNEL:
                log_scale = ops.broadcast_to(log_scale, scales.shape)
            return self._rounded(weights, scales, log_scale, learns)

        return map_channels(quantize, self.latent_kernel(), self.channel_axes)

    def _rounded(self, columns: Any, scales: Any, log_scale: Any, learns: bool, is_whole: bool = True) -> Any:
        """Unless `is_whole`, the columns are rows that were looked up, and each has the gradient of one example."""
        if not self.learned:
            return fake_quantize(columns, scales, self.qtype, clips=False)
        damping = damping_of(math.prod(self.kernel.shape), self.qtype)
        holds = self.qtype.has_few_bits and not self.adaptive

        def gradient(upstream: Any, latent: Any, rounded: Any, scales: Any) -> Any:
            pooled = mean_of_replicas(upstream) if is_whole else upstream
            return latent_gradient(upstream, pooled, latent, rounded, damping / scales, scales if holds else None)

        return fake_quantize(columns, scales, self.qtype, latent_gradient=gradient, log_scale=log_scale, learns=learns)

    def _rounded_rows(self) -> Any:
        table = self.latent_kernel()
        return fake_quantize(table, self._scales_of_rows(table)[:, None], self.qtype, clips=False)

    def _has_chosen_qvalues(self) -> Any:
        """A bool where a trace can rely on it, which spares the training step some work, and otherwise a tensor."""
        if not self.adaptive:
            return False
        return self.gain_stands_still() or ops.any(self.offset != 0)

    def gain_stands_still(self) -> bool:
        """Whether a trace can rely on it that the gain's gradient is zero."""
        offset = peek(self.offset) if self.adaptive and keras.backend.backend() == "tensorflow" else None
        return offset is not None and bool(offset.any())

    def _log_scales(self) -> tuple[Any, bool]:
        """The `log_scale` and `learns` of `fake_quantize`.

        Scales do not train once calibration chose the integer values: a few percent would change all large ones.
        """
        if self.gain is None:
            return None, False
        chosen = self._has_chosen_qvalues()
        if isinstance(chosen, bool):
            return learner(self.gain), not chosen
        return learner(self.gain) * (1 - ops.cast(chosen, "float32")), True

    def _scales_of_rows(self, rows: Any, which: Any = None) -> Any:
        """`which` holds the rows' indices in the table, or is None if `rows` is the whole table."""
        if not (self.learned or self.adaptive):
            return covering_scales(ops.stop_gradient(rows), self.qtype, per_channel=True, axis=1)
        scales = with_gain(self.base_scale, self.gain)
        return scales if which is None else ops.take(scales, which)

    def _looked_up(self, ids: Any, rounds: Any) -> Any:
        """Rounds only the rows that are read, which also keeps the table's gradient sparse."""
        which = ops.reshape(ops.cast(ids, "int32"), (-1,))
        rows = exact = ops.take(self.exact_kernel(), which, axis=0)
        if self.adaptive:
            rows = exact + ops.cast(ops.take(self.offset, which, axis=0), "float32")
        log_scale, learns = self._log_scales()
        log_scale = None if log_scale is None else ops.take(log_scale, which)
        scales = self._scales_of_rows(rows, which)
        columns = self._rounded(ops.transpose(rows), scales, log_scale, learns, is_whole=False)
        rows = either(rounds, lambda: ops.transpose(columns), lambda: exact)
        rows = ops.reshape(rows, (*ops.shape(ids), self.kernel.shape[1]))
        return ops.cast(rows, self.layer.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        shape = list(self.offset.shape) if self.adaptive else None
        return {**super().get_config(), "channels": self.channels, "learned": self.learned, "offset_shape": shape}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        layer = super().from_config({key: value for key, value in config.items() if key != "between"})
        # Keras 3.12 forgets this setting of a Dense or Embedding layer as it builds it.
        if isinstance(config["layer"], dict) and (alpha := config["layer"].get("config", {}).get("lora_alpha")):
            layer.layer.lora_alpha = alpha
        if config["format_version"] < 3:
            if "between" in config:
                layer.note(sits_between=[neighbour is not None for neighbour in config["between"]])
            if not layer.per_channel:
                layer.note(norm_scale=NormScale.IN_SCALES.value, wants_one_scale=True)
        return layer
