"""A stateful recurrent layer's state becomes inputs and outputs of the file, which its caller feeds back."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from qat_plugin.calibration.batches import Batch
from qat_plugin.layers.wrapper import unwrapped
from qat_plugin.tracing.copying import Copier
from qat_plugin.tracing.graph import Graph, Tensor, fresh_name, like
from qat_plugin.tracing.inference import compiled, infer
from qat_plugin.tracing.recurrent import make_stateless, states_of


def with_explicit_state(graph: Graph, output_names: list[str]) -> Graph:
    """The graph with its states as further inputs and outputs. `output_names` names the existing outputs."""
    copier = Copier(share_weights=True)
    taken = graph.names()
    nodes = []
    inputs: dict[str, Tensor] = {}
    # By layer: the names of its states, and the tensors that hold them after its last call.
    carried: dict[Any, dict[str, Tensor]] = {}
    for node in graph.nodes:
        layer = unwrapped(node.op)
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            if layer not in carried:
                shapes = (graph.inputs[0].shape[:1] + tuple(state.shape[1:]) for state in states_of(layer))
                named = {fresh_name(f"{node.name}_state_{index}", taken): shape for index, shape in enumerate(shapes)}
                carried[layer] = {name: keras.Input(batch_shape=shape, name=name) for name, shape in named.items()}
                inputs |= carried[layer]
            stateless = copier(node.op)
            before = list(carried[layer].values())
            after = node.outputs[1:] or list(map(like, before))
            given = node.args[1] if len(node.args) > 1 else node.kwargs.get("initial_state")
            make_stateless(unwrapped(stateless), keeps_mask=not given)
            kwargs = {**node.kwargs, "initial_state": given or keras.tree.pack_sequence_as(layer.states, before)}
            node = replace(node, op=stateless, args=node.args[:1], kwargs=kwargs, outputs=[node.outputs[0], *after])
            carried[layer] = dict(zip(carried[layer], after, strict=True))
        nodes.append(node)
    if not carried:
        return graph
    last = {f"next_{name}": tensor for states in carried.values() for name, tensor in states.items()}
    names = [*output_names, *last]
    all_inputs = [*graph.inputs, *inputs.values()]
    all_outputs = [*graph.outputs, *last.values()]
    return Graph(graph.name, all_inputs, all_outputs, names, nodes)


def with_states(batches: Iterable[Batch], graph: Graph) -> Iterator[Batch]:
    """Each batch with the states that the model has after those before it. `graph` has them as inputs."""
    run = compiled(graph, lambda inputs: graph.run(inputs, infer))
    states: list[np.ndarray] = []
    for batch in batches:
        count = len(batch.inputs[0])
        waiting = graph.inputs[len(batch.inputs) :]
        if waiting and not (states and len(states[0]) == count):
            states = [np.zeros((count, *tensor.shape[1:]), np.float32) for tensor in waiting]
        inputs = [*batch.inputs, *states]
        yield Batch(inputs, batch.labels)
        states = run(inputs)[-len(states) :] if states else []
