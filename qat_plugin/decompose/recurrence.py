"""The loop of a recurrent layer, without the product of its input.

That product is the same at each point in time, so a dense layer in front does it for the whole sequence, and is
quantized like any other. What is left has one kernel, as every wrapped layer has.
"""

import dataclasses
import inspect
from typing import Any

import keras
from keras import layers, ops, tree

from qat_plugin.ir import cells
from qat_plugin.ir.ops import CHANGES_STATE, Cell, KernelLayout, Op, Recurrent
from qat_plugin.tracing.call import Call, OwnLayer
from qat_plugin.tracing.rows.arithmetic import function_name
from qat_plugin.versioning import Versioned, serializable


class _Arithmetic:
    add, subtract, multiply = map(staticmethod, (ops.add, ops.subtract, ops.multiply))

    def __init__(self, cell: Any, dropout_mask: Any) -> None:
        self._cell, self._dropout_mask = cell, dropout_mask
        self.activation, self.gate = cell.activation, getattr(cell, "recurrent_activation", None)

    def split(self, x: Any, count: int) -> list[Any]:
        return ops.split(x, count, axis=-1)

    def with_bias(self, x: Any, row: int) -> Any:
        bias = self._cell.bias
        return x if bias is None else x + (bias[row] if bias.ndim == 2 else bias)

    def product(self, state: Any, columns: slice) -> Any:
        kernel = self._cell.recurrent_kernel
        state = state if self._dropout_mask is None else state * self._dropout_mask
        return ops.matmul(state, kernel if columns == slice(None) else kernel[:, columns])


class _Gates(keras.Layer):
    """A mixin for a stock cell class. It keeps the cell's settings, so that `strip` can make that cell again."""

    # Keras draws the masks of dropout at inference too, which would change a seed.
    is_training = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.dropout_mask_count = None

    @property
    def kind(self) -> Cell:
        if isinstance(self, layers.GRUCell):
            return Cell.GRU if self.reset_after else Cell.GRU_RESET_BEFORE
        return Cell.LSTM if isinstance(self, layers.LSTMCell) else Cell.SIMPLE

    def build(self, input_shape: Any) -> None:
        def weight(name: str, stem: str, *rows: int) -> keras.Variable:
            traits = {trait: getattr(self, f"{stem}_{trait}") for trait in ("regularizer", "constraint")}
            return self.add_weight(shape=(*rows, input_shape[-1]), initializer="zeros", name=name, **traits)

        self.recurrent_kernel = weight("recurrent_kernel", "recurrent", self.units)
        # This kind has one bias for the input and one for the state.
        bias_rows = (2,) if self.kind is Cell.GRU else ()
        self.bias = weight("bias", "bias", *bias_rows) if self.use_bias else None

    def get_dropout_mask(self, step_input: Any) -> None:
        """The input's dropout is a layer in front of the dense one."""

    def get_recurrent_dropout_mask(self, step_input: Any) -> Any:
        return super().get_recurrent_dropout_mask(step_input) if self.is_training else None

    def call(self, inputs: Any, states: Any) -> tuple[Any, list[Any]]:
        states = tree.flatten(states)
        math: Any = _Arithmetic(self, self.get_recurrent_dropout_mask(states[0]))
        states = cells.next_states(self.kind, math, inputs, states, self.units)
        return states[0], states


@serializable
class SimpleGates(_Gates, layers.SimpleRNNCell):
    pass


@serializable
class LSTMGates(_Gates, layers.LSTMCell):
    pass


@serializable
class GRUGates(_Gates, layers.GRUCell):
    pass


GATES = {layers.SimpleRNNCell: SimpleGates, layers.LSTMCell: LSTMGates, layers.GRUCell: GRUGates}


def settings_of(cls: type, *sources: Any) -> dict[str, Any]:
    """The arguments of `cls` that the sources have as attributes. Unlike a config, they hold the user's own objects."""
    names = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
    return {name: getattr(source, name) for source in sources for name in names if hasattr(source, name)}


@serializable
class Recurrence(OwnLayer, Versioned, layers.RNN):
    """With `keeps_order`, a backward loop gives its sequence in the input's order. With `keeps_mask`, it hands the mask
    on, which Keras's recurrent layers do in some versions only.
    """

    def __init__(self, cell: Any, keeps_order: bool = False, keeps_mask: bool = False, **kwargs: Any) -> None:
        super().__init__(keras.saving.deserialize_keras_object(cell) if isinstance(cell, dict) else cell, **kwargs)
        self.keeps_order, self.keeps_mask = keeps_order, keeps_mask
        self.supports_masking |= keeps_mask

    @property
    def recurrent_kernel(self) -> keras.Variable:
        return self.cell.recurrent_kernel

    def call(self, sequences: Any, initial_state: Any = None, mask: Any = None, training: bool = False) -> Any:
        self.cell.is_training = bool(training)
        results = tree.flatten(super().call(sequences, initial_state=initial_state, mask=mask, training=training))
        if self.keeps_order and self.go_backwards and self.return_sequences:
            results[0] = ops.flip(results[0], 1)
        return tuple(results) if self.return_state else results[0]

    def as_op(self, call: Call) -> Op:
        cell, node = self.cell, call.node
        functions = function_name(cell.activation), function_name(getattr(cell, "recurrent_activation", ops.sigmoid))
        op = Recurrent(
            layout=KernelLayout("recurrent_kernel", tuple(cell.recurrent_kernel.shape), (-1,)),
            kernel=call.read(cell.recurrent_kernel),
            bias=call.read(cell.bias),
            cell=cell.kind,
            functions=functions,
            backwards=self.go_backwards,
            keeps_order=self.keeps_order,
            zeros_where_masked=self.zero_output_for_mask,
            masked=call.has_given_mask,
            exact=cells.FUNCTIONS.issuperset(functions),
            origin=type(cell).__bases__[-1].__name__,
        )
        draws = node.training and cell.recurrent_dropout
        return dataclasses.replace(op, state=CHANGES_STATE) if draws else op

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "keeps_order": self.keeps_order, "keeps_mask": self.keeps_mask}
