"""From a graph back to a plain Functional model."""

from typing import Any

import keras
from keras import tree

from qat_plugin.process_settings import deep_recursion
from qat_plugin.tracing.call import OwnLayer
from qat_plugin.tracing.graph import Graph, Node, Part, Tensor, fresh_name
from qat_plugin.tracing.handlers import handler_of
from qat_plugin.tracing.history import calls_between, forget_default_mode
from qat_plugin.tracing.keras_private import maker, sublayers
from qat_plugin.tracing.modes import FixedMode, heeds_mode
from qat_plugin.tracing.parts import OUTPUT_NAME, write_part
from qat_plugin.tracing.registry import DECLARED, record_of
from qat_plugin.versioning import Versioned


def rebuild(graph: Graph, *, stock_only: bool = False, cls: type = keras.Model) -> keras.Model:
    """A model of the graph's layers, which must belong to no other model.

    Inputs and outputs keep their structure and names. `stock_only` adds none of our own layers.
    """
    fixed: dict[tuple[int, bool | None, int | None], FixedMode] = {}
    # The layers whose name stands for one of their calls already.
    named = {id(node.op) for node in graph.nodes if node.training is None and _call_number(node) is None}
    taken = graph.names()
    declared: dict[str, Any] = {}
    for node in graph.layers():
        declared.update(record_of(sublayers(node.op), node.declared))

    def visit(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op = node.op
        write_part(op, None if stock_only else node.part)
        if isinstance(op, OwnLayer) and isinstance(op, Versioned):
            op.note(**{DECLARED: declared or None})
        mode, number = node.training if heeds_mode(op) else None, _call_number(node)
        if mode is None and number is None:
            outputs = op(*args, **kwargs)
            forget_default_mode(op)
            return outputs
        if stock_only:
            return op(*args, training=node.training, **kwargs)
        key = id(op), mode, number
        if key not in fixed:
            suffix = f"training_{mode}" if number is None else f"call_{number}"
            name = fresh_name(f"{op.name}.{suffix}", taken) if id(op) in named else op.name
            fixed[key] = FixedMode(op, mode, number, name=name)
            named.add(id(op))
        return fixed[key](*args, **kwargs)

    inputs = [keras.layers.InputLayer.from_config(maker(t).get_config()).output for t in graph.inputs]
    outputs = _name_outputs(graph, inputs, graph.run(inputs, visit), taken, stock_only)
    with deep_recursion():
        model = cls(
            tree.pack_sequence_as(graph.input_structure, inputs),
            tree.pack_sequence_as(graph.output_structure, outputs),
            name=graph.name,
        )
    # `compile` adds loss scaling by the model's own policy, which would otherwise be the global one.
    model.dtype_policy = "mixed_float16" if computes_in_float16(model) else "float32"
    return model


def _call_number(node: Node) -> int | None:
    return node.call_number if handler_of(node.op) is not None else None


def computes_in_float16(op: Any) -> bool:
    parts = sublayers(op) if isinstance(op, keras.Layer) else []
    return any(part.compute_dtype == "float16" and not isinstance(part, keras.Model) for part in parts)


def _name_outputs(
    graph: Graph, inputs: list[Tensor], outputs: list[Tensor], taken: set[str], stock_only: bool
) -> list[Tensor]:
    """Keras names an output after its last layer, and users key their losses by that name."""
    if graph.output_names is None:
        return outputs
    pairs = list(zip(outputs, graph.output_names, strict=True))
    lost = {name for tensor, name in pairs if maker(tensor).name != name}
    if not lost:
        return outputs
    displaced = {name: fresh_name(f"{name}.inner", taken) for name in sorted(lost)}
    for call in calls_between(inputs, outputs):
        call.op.name = displaced.get(call.op.name, call.op.name)
    carriers = {name: keras.layers.Identity(name=name, autocast=False) for name in lost}
    for name, carrier in carriers.items():
        write_part(carrier, None if stock_only else Part(displaced[name], OUTPUT_NAME))
    return [carriers[name](tensor) if name in lost else tensor for tensor, name in pairs]
