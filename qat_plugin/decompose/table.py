"""The layers that are split, each with the way there and the way back."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from qat_plugin.decompose import attention, elementwise, expansion, head, rnn, separable, time_distributed
from qat_plugin.decompose.builders import PartBuilder, WholeBuilder
from qat_plugin.tracing.graph import Node


class Stage(enum.Enum):
    """In the order in which they are applied. A part from one stage may be split again in the next."""

    # Stock layers with several kernels, for every target. They are split while the model is traced, so that a rule
    # can name a part. A row calls the parts as one calls any Keras layer, and returns their results.
    KERNELS = enum.auto()
    # For targets that quantize results. From here on, a row records its calls with `PartBuilder.add`.
    ELEMENTWISE = enum.auto()
    # Calls that an all-integer runtime has no op for.
    PRIMITIVES = enum.auto()


class Decomposition(NamedTuple):
    stage: Stage
    applies_to: Callable[[Node], bool]
    # Returns the whole's results, or None to leave this call as it is.
    split: Callable[[PartBuilder], Any]
    # Is tried on every node. For one part of each call it returns the whole's call, and for all other nodes None.
    join: Callable[[WholeBuilder, Node], Node | None] | None
    # For `Stage.KERNELS`: whether the part that gives the first result takes the whole's name.
    keeps_name: bool = False
    # For `Stage.KERNELS`: whether a part gets this layer's activity regularizer. If not, a layer after the parts does.
    hands_on_penalty: Callable[[Any], bool] = lambda layer: False


# Outer layers come first, so joining goes from the last row to the first.
DECOMPOSITIONS = (
    Decomposition(
        Stage.KERNELS, time_distributed.applies_to, time_distributed.split, time_distributed.join, keeps_name=True
    ),
    Decomposition(
        Stage.KERNELS, rnn.applies_to, rnn.split, rnn.join, keeps_name=True, hands_on_penalty=rnn.has_one_last_loop
    ),
    Decomposition(Stage.KERNELS, attention.applies_to, attention.split, attention.join),
    Decomposition(
        Stage.KERNELS, separable.applies_to, separable.split, separable.join, hands_on_penalty=lambda layer: True
    ),
    Decomposition(Stage.KERNELS, head.applies_to, head.split, join=None),
    Decomposition(
        Stage.ELEMENTWISE, elementwise.has_activation, elementwise.split_activation, elementwise.join_activation
    ),
    Decomposition(Stage.ELEMENTWISE, elementwise.is_gated, elementwise.split_gate, elementwise.join_gate),
    Decomposition(Stage.ELEMENTWISE, elementwise.merges_many, elementwise.split_merge, elementwise.join_merge),
    Decomposition(Stage.PRIMITIVES, expansion.applies_to, expansion.split, expansion.join),
)


def decomposition_of(node: Node, stage: Stage) -> Decomposition | None:
    return next((row for row in DECOMPOSITIONS if row.stage is stage and row.applies_to(node)), None)
