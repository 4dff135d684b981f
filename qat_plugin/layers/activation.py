"""The quantizer on an edge of the graph."""

import dataclasses
from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.errors import QATError
from qat_plugin.ir.ops import Identity, Op, Quantize
from qat_plugin.layers.dormancy import MayBeDormant
from qat_plugin.layers.learned_scale import add_gain, learner, with_gain
from qat_plugin.layers.mends import IDLE, Change
from qat_plugin.layers.moving_range import next_range, pooled, range_for
from qat_plugin.layers.phase import Phase, either
from qat_plugin.layers.updates import catch_up, update
from qat_plugin.layers.widening import Widenable
from qat_plugin.numerics import block_ends, following, origins, tracking
from qat_plugin.numerics.compiling import computed_once, is_traced_for_xla
from qat_plugin.numerics.fake_quant import fake_quantize, snap
from qat_plugin.numerics.following import Range
from qat_plugin.numerics.qtype import INT16, QParams, QType
from qat_plugin.planning.targets import target_named
from qat_plugin.tracing.call import Call, OwnLayer
from qat_plugin.tracing.replicas import from_all_replicas
from qat_plugin.tracing.state import check, peek, read
from qat_plugin.versioning import Versioned, serializable

# The logged error comes from a sample.
_MEASURED_PER_EXAMPLE = 2048
# That of a 16-bit result which lies in ±1.
WIDE_FIXED_SCALE = 1 / -INT16.low


class Quantizer(OwnLayer, MayBeDormant, Versioned, keras.Layer):
    """Rounds a tensor to `qtype` in float32, and hands it on in the dtype it came in."""

    def __init__(self, qtype: QType | dict[str, Any], reason: str, *, target: str = "tensorrt", **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})
        self.qtype = QType(**qtype) if isinstance(qtype, dict) else qtype
        self.reason = reason
        self.target = target
        self.supports_masking = True
        self.built = True

    @property
    def qtype(self) -> QType:
        return INT16 if self.is_mended_with(Change.WIDE) else self.unmended_qtype

    @qtype.setter
    def qtype(self, qtype: QType) -> None:
        self.unmended_qtype = qtype

    def scale(self) -> Any:
        raise NotImplementedError

    def zero_point(self) -> Any:
        """The integer value that stands for zero."""
        return 0

    def has_range(self) -> bool:
        return True

    def ends(self) -> tuple[float, float]:
        """The lowest and the highest real value of its range."""
        scale, zero_point = float(self.scale()), float(self.zero_point())
        return scale * (self.qtype.low - zero_point), scale * (self.qtype.high - zero_point)

    @property
    def idle(self) -> bool:
        """Whether it keeps its range but does not round, because the ops at that end of the model stay in float."""
        return IDLE in self.record

    def set_idle(self, idle: bool) -> None:
        self.note(**{IDLE: idle or None})

    def frozen(self, name: str) -> "FrozenQuantizer":
        scale, zero_point = float(self.scale()), int(self.zero_point())
        twin = FrozenQuantizer(self.qtype, self.reason, scale, zero_point, name=name, target=self.target)
        twin.set_idle(self.idle)
        return twin

    def as_op(self, call: Call) -> Op:
        return Identity() if self.idle else Quantize(qtype=self.qtype, qparams=self._fixed_qparams())

    def _fixed_qparams(self) -> QParams | None:
        return None

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self.idle:
            store[IDLE] = 1

    def load_own_variables(self, store: Any) -> None:
        entries = {key: store[key] for key in list(store.keys())}
        self.set_idle(entries.pop(IDLE, None) is not None)
        super().load_own_variables(entries)

    def compute_output_spec(self, inputs: Any, **_: Any) -> keras.KerasTensor:
        return keras.KerasTensor(inputs.shape, dtype=inputs.dtype)

    def get_config(self) -> dict[str, Any]:
        own = {"grid": dataclasses.asdict(self.unmended_qtype), "reason": self.reason, "target": self.target}
        return {**super().get_config(), **own}


@serializable
class ActivationQuantizer(Widenable, Quantizer):
    """Its range follows the training batches or, if `learned`, starts from them and is then trained."""

    phase = Phase()
    # Whether training keeps `clipped_and_error` up to date. It is read when the training step is traced.
    measuring = False
    # The momentum of the optimizer's average of the weights, which `fit` ends with. It is read then too.
    ema_momentum = 0.0
    _known_to_have_range = False

    def __init__(
        self, qtype: QType | dict[str, Any], reason: str, learned: bool = False, widened_from: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(qtype, reason, **kwargs)
        self.remember_narrow_qtype(widened_from)
        self.learned = learned
        self.gain = add_gain(self, ()) if learned else None
        with keras.name_scope(self.name):
            # A TensorFlow checkpoint finds a variable by the name of its attribute.
            self.base_step = self._add_state("step", 1 / self.qtype.high)
            self.seen = self._add_state("batches_seen", 0.0)
            self.outliers = self._add_state("outliers_in_a_row", 0.0)
            self.clipped_and_error = self._add_state("clipped_and_error", 0.0, (2,))
            # Unrounded, so that it can drift by less than one per batch.
            self.offset = self._add_state("zero_point", 0.0) if self.qtype.asymmetric else None

    @property
    def base_scale(self) -> keras.Variable:
        return self.base_step

    def with_bits(self, bits: int) -> QType:
        return target_named(self.target).activation_qtype(bits, self.qtype.unsigned)

    def _add_state(self, name: str, value: float, shape: tuple[int, ...] = ()) -> keras.Variable:
        # No aggregation: each replica assigns the same value, worked out from the whole batch.
        initializer = keras.initializers.Constant(value)
        return self.add_weight(shape=shape, initializer=initializer, trainable=False, autocast=False, name=name)

    def scale(self) -> Any:
        return with_gain(self.base_scale, self.gain)

    def zero_point(self) -> Any:
        return ops.round(self.offset) if self.qtype.asymmetric else 0

    def set_scale(self, scale: float, zero_point: int = 0) -> None:
        self._known_to_have_range = True
        self.base_scale.assign(scale)
        self.seen.assign(following.MEMORY)
        self.outliers.assign(0.0)
        if self.gain is not None:
            self.gain.assign(0.0)
        if self.offset is not None:
            self.offset.assign(float(zero_point))

    def mark_range_as_a_guess(self) -> None:
        """The first training batch that is not all zeros replaces it."""
        self.seen.assign(0.5)

    def forget_range(self) -> None:
        self.set_scale(1 / self.qtype.high)
        self.seen.assign(0.0)
        self._known_to_have_range = False

    def has_range(self) -> bool:
        return self.dormant or bool(peek(self.seen) != 0)

    def require_range(self) -> None:
        def complain(seen: Any) -> None:
            if seen == 0:
                raise QATError(
                    f"The quantizer {self.name!r} has no range yet, so the model cannot predict or be exported. "
                    "Pass calibration_data to quantize(), call calibrate(qmodel, data), or train with fit() first."
                )

        check(self.seen, complain, at_run_time=not self._known_to_have_range)

    def frozen(self, name: str) -> "FrozenQuantizer":
        self.require_range()
        return super().frozen(name)

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        self._known_to_have_range = self.has_range()

    def call(self, inputs: Any, training: bool | None = None, observe: bool = True) -> Any:
        """`observe=False` is for a second tensor that shares this quantizer, and must not affect the range."""
        if self.dormant:
            return self._unrounded(inputs)
        # A range that stood still in a frozen part would clip as soon as something before that part trains.
        moves = self.phase.switch("move_ranges") if training else False
        if observe:
            catch_up(self.base_scale)
        offset = read(self.offset) if self.qtype.asymmetric else None
        if moves is False:
            self.require_range()
            stored = Range(self.scale(), offset, seen=None, outliers=None)
            if training and self.measuring and observe:
                self._log_error(inputs, stored)
            return self._rounded(inputs, stored, training, clips=True)
        self._known_to_have_range = True
        stored = Range(self.scale(), offset, read(self.seen), read(self.outliers))
        batch = pooled(tracking.measure(inputs, self.qtype, stored.seen))
        if self.measuring and observe:
            self._log_error(inputs, range_for(batch, stored, moves, self.qtype, clips=True, lag=0.0))
        clips = self.learned or self.qtype.is_coarse
        used = range_for(batch, stored, moves, self.qtype, clips, self.ema_momentum)
        # The update waits for `scale`, and with it for `used`. So XLA need not copy the old range before writing it.
        used, scale = computed_once((used, stored.scale))
        outputs = self._rounded(inputs, used, training, clips=clips or moves is not True)
        if observe:
            variables = [self.base_scale, self.seen, self.outliers, *([self.offset] if self.qtype.asymmetric else [])]
            update(variables, next_range, (scale, batch), (self.qtype, self.learned, self.ema_momentum), only_if=moves)
        return outputs

    def _log_error(self, inputs: Any, stored: Range) -> None:
        values = ops.cast(ops.stop_gradient(inputs), "float32")
        # A sample would break up the blocks.
        values = values if self.qtype.dynamic_block else tracking.sample(values, _MEASURED_PER_EXAMPLE)
        measured = tracking.clipped_and_error(values, stored.scale, self.qtype, _whole_zero_point(stored))
        self.clipped_and_error.assign(ops.mean(from_all_replicas(measured), axis=0))

    def _rounded(self, inputs: Any, used: Range, training: bool | None, clips: bool) -> Any:
        rounds = not self.idle and (self.phase.switch("quantize") if training else True)
        return either(rounds, lambda: self._snapped(inputs, used, training, clips), lambda: self._unrounded(inputs))

    def _snapped(self, inputs: Any, used: Range, training: bool | None, clips: bool) -> Any:
        log_scale = learner(self.gain)
        zero_point = _whole_zero_point(used)
        options = {"clips": clips, "log_scale": log_scale, "zero_point": zero_point, "is_exact": not training}
        snapped = fake_quantize(ops.cast(inputs, "float32"), used.scale, self.qtype, **options)
        rounded = ops.cast(snapped, inputs.dtype)
        total = origins.sum_before_relu(inputs) if training and is_traced_for_xla() else None
        if total is not None and not clips:
            return block_ends.after_covering(total, rounded)
        if total is not None and self.learned and self.qtype.is_coarse:
            return block_ends.after_clipping(total, rounded, used.scale, self.qtype.high - zero_point, log_scale)
        return rounded

    def _unrounded(self, inputs: Any) -> Any:
        """Adding `gain * 0` gives the gain a gradient, so the optimizer gets the same variables in every phase."""
        return inputs if self.gain is None else inputs + ops.cast(self.gain * 0, inputs.dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "learned": self.learned}


def _whole_zero_point(stored: Range) -> Any:
    return 0 if stored.zero_point is None else ops.round(stored.zero_point)


@serializable
class FrozenQuantizer(Quantizer):
    """Its range is a constant."""

    def __init__(
        self, qtype: QType | dict[str, Any], reason: str, scale: float, zero_point: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(qtype, reason, **kwargs)
        self._scale = np.float32(scale)
        self._zero_point = zero_point

    def scale(self) -> np.float32:
        return np.float32(WIDE_FIXED_SCALE) if self.is_mended_with(Change.WIDE) else self._scale

    def zero_point(self) -> int:
        return 0 if self.is_mended_with(Change.WIDE) else self._zero_point

    def _fixed_qparams(self) -> QParams:
        return QParams(float(self.scale()), int(self.zero_point()), self.qtype.is_wide)

    def call(self, inputs: Any) -> Any:
        if self.idle or self.dormant:
            return inputs
        scale, zero_point = np.asarray(self.scale()), np.float32(self.zero_point())
        return ops.cast(snap(ops.cast(inputs, "float32"), scale, self.qtype, zero_point), inputs.dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "step": float(self._scale), "zero_point": self._zero_point}


@serializable
class SkipQuantizer(ActivationQuantizer):
    """That of a residual skip, whose tensor a kernel reads through another quantizer with fewer bits.

    A weights file tells the two apart by this class.
    """
