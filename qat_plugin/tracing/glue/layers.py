"""The layers that stand for what a block does between its own layers."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops as k

from qat_plugin.ir import ops
from qat_plugin.ir.ops import CHANGES_STATE
from qat_plugin.tracing.call import Call, OwnLayer
from qat_plugin.tracing.glue.fragments import Fragment
from qat_plugin.tracing.keras_private import was_made_trainable
from qat_plugin.versioning import Versioned, serializable


@serializable
class Glue(OwnLayer, Versioned, keras.Layer):
    """Runs `fragment` on `operands`, each of which is `["input", index]` or `["weight", index]`.

    The fragment's later results are new values for the weights in `updates`, as when it draws random numbers.
    """

    def __init__(
        self,
        fragment: Fragment | dict[str, Any],
        operands: Sequence[Sequence[Any]],
        held: Sequence[keras.Variable | dict[str, Any]],
        shape: Sequence[int | None],
        updates: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"name": "glue", **kwargs, "dtype": "float32"})
        self.fragment = Fragment.from_config(fragment) if isinstance(fragment, dict) else fragment
        self.operands = list(map(list, operands))
        self.shape = list(shape)
        self.updates = list(updates)
        self.held = [self.add_weight(initializer="zeros", **v) if isinstance(v, dict) else v for v in held]
        self.built = True

    def call(self, inputs: Any) -> Any:
        given = {"input": inputs, "weight": [k.convert_to_tensor(variable.value) for variable in self.held]}
        result, *values = self.fragment([_as_traced(given[kind][index]) for kind, index in self.operands])
        for index, value in zip(self.updates, values, strict=True):
            self.held[index].assign(value)
        if result.shape.is_compatible_with(self.shape):
            # The block may have told TensorFlow sizes that it cannot infer.
            result.set_shape(self.shape)
        return result

    def as_op(self, call: Call) -> ops.Op:
        state = CHANGES_STATE if self.updates else ""
        valued = (self.operands[place] for place in self.fragment.valued_sources)
        valued_inputs = {index for kind, index in valued if kind == "input"}
        sized = frozenset(range(len(call.node.inputs))) - valued_inputs
        if self.fragment.reshapes_its_first_source and valued_inputs and "float" in call.node.inputs[0].dtype:
            # To several free sizes, which no Keras call can say.
            return ops.Rearrange(
                origin="code of a block", keeps_every_value=True, is_reshape=True, read_for_sizes=sized
            )
        return ops.Opaque(origin="code of a block", state=state, read_for_sizes=sized)

    def save_own_variables(self, store: Any) -> None:
        """In a fixed order. Keras would put the trainable variables first, and freezing changes which those are."""
        for index, variable in enumerate(self.held):
            store[str(index)] = variable

    def load_own_variables(self, store: Any) -> None:
        for index, variable in enumerate(self.held):
            variable.assign(store[str(index)])

    def get_config(self) -> dict[str, Any]:
        held = [{"shape": list(v.shape), "dtype": v.dtype, "name": v.name} for v in self.held]
        own = {"operands": list(map(list, self.operands)), "shape": list(self.shape), "updates": list(self.updates)}
        return {**super().get_config(), "fragment": self.fragment.get_config(), "held": held, **own}


def _as_traced(value: Any) -> Any:
    """Blocks are traced in float32, whatever the model's policy."""
    import tensorflow as tf

    tensor = tf.convert_to_tensor(value)
    return tf.cast(tensor, "float32") if tensor.dtype in (tf.float16, tf.bfloat16) else tensor


@serializable
class PlusWeight(Glue):
    """Adds to its input what the fragment makes of the block's weights."""

    def call(self, inputs: Any) -> Any:
        return inputs + k.cast(super().call([]), inputs.dtype)

    def as_op(self, call: Call) -> ops.Op:
        offset = call.read(Glue.call(self, [])) if call.reads_weights else None
        is_buffer = not any(map(was_made_trainable, self.held))
        return ops.Affine(origin="sum with a weight", offset=offset, is_buffer=is_buffer)


@serializable
class TimesWeight(Glue):
    """Multiplies its input by what the fragment makes of the block's weights."""

    def call(self, inputs: Any) -> Any:
        return inputs * k.cast(super().call([]), inputs.dtype)

    def as_op(self, call: Call) -> ops.Op:
        factor = call.read(Glue.call(self, [])) if call.reads_weights else None
        return ops.Affine(origin="product with a weight", factor=factor)


class _OnMasks(OwnLayer, Versioned, keras.Layer):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"name": "mask", **kwargs, "autocast": False})
        self.supports_masking = True
        self.built = True


@serializable
class MaskOf(_OnMasks):
    """The mask that travels with a tensor, as a tensor of its own."""

    def call(self, inputs: Any, mask: Any = None) -> Any:
        return k.ones(k.shape(inputs)[:-1], "bool") if mask is None else k.cast(mask, "bool")

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None

    def as_op(self, call: Call) -> ops.Op:
        return ops.Mask(origin="use of a mask")


@serializable
class Remasked(_OnMasks):
    """The first input with the second as its mask, or else without one."""

    def call(self, inputs: list[Any]) -> Any:
        import tensorflow as tf

        return tf.identity(inputs[0])

    def compute_mask(self, inputs: list[Any], previous_mask: Any) -> Any:
        return inputs[1] if len(inputs) > 1 else None

    def as_op(self, call: Call) -> ops.Op:
        return ops.Reshape(kept=len(call.shape), masked=len(call.node.inputs) > 1)
