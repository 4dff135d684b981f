"""A recurrent layer is a dense layer and a `Recurrence` for each of its cells, and a merge if it has two directions."""

import inspect
from functools import partial
from typing import Any, NamedTuple

import keras
from keras import layers, tree

from qat_plugin.decompose.builders import PartBuilder, WholeBuilder
from qat_plugin.decompose.primitives import Step
from qat_plugin.decompose.recurrence import GATES, Recurrence, settings_of
from qat_plugin.tracing.graph import Node, Tensor, like
from qat_plugin.tracing.parts import take_weights

_STOCK = {cls.__name__: cls for cls in (layers.RNN, layers.SimpleRNN, layers.LSTM, layers.GRU)}
_STOCK_CELLS = {gates: cell for cell, gates in GATES.items()}
_MERGES = {"concat": "concatenate", "sum": "add", "mul": "multiply", "ave": "average"}
# What a loop records as the merge mode of a layer with one direction. `Bidirectional` has None for "do not merge".
_ONE_WAY = ""

# The calls of one direction's loops, from the first cell to the last.
_Stack = list[Node]


class _Place(NamedTuple):
    """Where a cell is in its layer."""

    side: int
    depth: int


def _directions(whole: Any) -> list[Any]:
    return [whole.forward_layer, whole.backward_layer] if type(whole) is layers.Bidirectional else [whole]


def _cells(rnn: Any) -> list[Any]:
    return list(rnn.cell.cells) if type(rnn.cell) is layers.StackedRNNCells else [rnn.cell]


def applies_to(node: Node) -> bool:
    """A stateful layer can be split only if it has one cell: it is reset by name, and only one part has that name."""
    directions = _directions(node.op)
    if not all(type(rnn) in _STOCK.values() for rnn in directions):
        return False
    cells = [cell for rnn in directions for cell in _cells(rnn)]
    return all(type(cell) in GATES for cell in cells) and (len(cells) == 1 or not directions[0].stateful)


def has_one_last_loop(whole: Any) -> bool:
    """Whether one loop gives all of the layer's results."""
    return type(whole) is not layers.Bidirectional and not (whole.return_state and len(_cells(whole)) > 1)


def split(parts: PartBuilder) -> list[Tensor]:
    whole = parts.whole.op
    given = inspect.signature(whole.call).bind(*parts.whole.args, **parts.whole.kwargs).arguments
    initial_states = [state for state in tree.flatten(given.get("initial_state")) if state is not None]
    results, final_states = [], []
    for side, rnn in enumerate(_directions(whole)):
        x = given["sequences"]
        for depth, cell in enumerate(_cells(rnn)):
            place = _Place(side, depth)
            prefix = _prefix_of_roles(whole, place)
            if cell.dropout:
                x = parts.layer(f"{prefix}dropout", partial(_dropout, cell))(x)
            x = parts.layer(f"{prefix}input", partial(_input_product, cell))(x)
            loop = parts.layer(f"{prefix}loop", partial(_loop, whole, place, x))
            options = {} if given.get("mask") is None else {"mask": given["mask"]}
            if initial_states:
                options["initial_state"] = [initial_states.pop(0) for _ in loop.state_size]
            x, *states = tree.flatten(loop(x, **options))
            final_states += states
        results.append(x)
    if getattr(whole, "merge_mode", None):
        merge = parts.layer("merge", partial(_merge, whole))
        results = [merge(results)]
    return [*results, *final_states]


def _prefix_of_roles(whole: Any, place: _Place) -> str:
    directions = _directions(whole)
    side = ("forward_", "backward_")[place.side] if len(directions) > 1 else ""
    is_stacked = len(_cells(directions[place.side])) > 1
    return f"{side}cell_{place.depth}_" if is_stacked else side


def _like(cell: Any) -> dict[str, Any]:
    return {"dtype": cell.dtype_policy, "trainable": cell.trainable}


def _dropout(cell: Any, name: str) -> keras.Layer:
    return layers.Dropout(cell.dropout, noise_shape=(None, 1, None), seed=cell.seed, name=name, **_like(cell))


def _input_product(cell: Any, name: str) -> keras.Layer:
    features, units = cell.kernel.shape
    dense = layers.Dense(
        units,
        use_bias=False,
        kernel_initializer="zeros",
        kernel_regularizer=cell.kernel_regularizer,
        kernel_constraint=cell.kernel_constraint,
        name=name,
        **_like(cell),
    )
    dense.build((None, None, features))
    take_weights(dense.weights, cell.weights[:1])
    return dense


def _merge(whole: Any, name: str) -> keras.Layer:
    return Step(_MERGES[whole.merge_mode], {}, ends=True, name=name, dtype=whole.dtype_policy)


def _loop(whole: Any, place: _Place, x: Tensor, name: str) -> keras.Layer:
    rnn = _directions(whole)[place.side]
    cell = _cells(rnn)[place.depth]
    feeds_a_cell = place.depth < len(_cells(rnn)) - 1
    settings = settings_of(layers.RNN, rnn)
    settings["cell"] = GATES[type(cell)](**settings_of(type(cell), cell), name=cell.name, **_like(cell))
    settings["keeps_order"] = feeds_a_cell or type(whole) is layers.Bidirectional
    if feeds_a_cell:
        settings |= {"return_sequences": True, "keeps_mask": True}
    loop = Recurrence(**settings, name=name, **_like(cell))
    if not feeds_a_cell and (rnn is not whole or has_one_last_loop(whole)):
        loop.activity_regularizer = rnn.activity_regularizer
    mode = getattr(whole, "merge_mode", _ONE_WAY)
    loop.note(place=list(place), of=[type(rnn).__name__, rnn.name], merge_mode=mode)
    loop.build(x.shape)
    take_weights(loop.weights, cell.weights[1:])
    return loop


def join(wholes: WholeBuilder, first: Node) -> Node | None:
    if not isinstance(first.op, Recurrence) or _place(first).depth:
        return None
    name, mode = _whole_name(first), first.op.record.get("merge_mode")
    own = _stack_from(wholes, first)
    merge = wholes.reader(own[-1].outputs[0], "merge", name)
    other = None if mode == _ONE_WAY else _other_direction(wholes, own, merge)
    if other and _place(first).side:
        return None
    stacks = [own] if mode == _ONE_WAY else [own, other or own]

    def outputs_of(side: int, tensors: list[Tensor]) -> list[Tensor]:
        """A direction whose results nothing reads is gone. The other stands in for it, and gives unread tensors."""
        return tensors if _place(stacks[side][0]).side == side else [like(tensor) for tensor in tensors]

    results, states = [], []
    for side, stack in enumerate(stacks):
        results += outputs_of(side, stack[-1].outputs[:1])
        states += outputs_of(side, [state for loop in stack for state in loop.outputs[1:]])
    if mode:
        results = merge.outputs if merge else [like(results[0])]
    options = {key: value for key, value in first.kwargs.items() if key == "mask"}
    if "initial_state" in first.kwargs:
        by_cell = [loop.kwargs["initial_state"] for stack in stacks for loop in stack]
        options["initial_state"] = by_cell if len(own) > 1 else tree.flatten(by_cell)
    layer = wholes.layer(first, lambda: _whole(wholes, name, stacks, mode))
    return Node(layer.name, layer, (_input_of(wholes, first),), options, [*results, *states], first.training)


def _place(loop: Node) -> _Place:
    return _Place(*loop.op.record["place"])


def _whole_name(loop: Node) -> str:
    assert loop.part
    return loop.part.whole


def _input_of(wholes: WholeBuilder, loop: Node) -> Tensor:
    """What the cell reads, ahead of its dropout and its dense layer."""
    x = wholes.source(loop.inputs[0])
    return wholes.source(x) if loop.op.cell.dropout else x


def _loops_reading(wholes: WholeBuilder, x: Tensor, name: str, place: _Place) -> list[Node]:
    loops = (node for node in wholes.graph.nodes if isinstance(node.op, Recurrence))
    in_place = (loop for loop in loops if _whole_name(loop) == name and _place(loop) == place)
    return [loop for loop in in_place if _input_of(wholes, loop) is x]


def _stack_from(wholes: WholeBuilder, first: Node) -> _Stack:
    stack, name, side = [first], _whole_name(first), _place(first).side
    while following := _loops_reading(wholes, stack[-1].outputs[0], name, _Place(side, len(stack))):
        stack.append(following[0])
    return stack


def _other_direction(wholes: WholeBuilder, own: _Stack, merge: Node | None) -> _Stack | None:
    """The layer may be called more than once on one input, with other states or masks."""
    first = own[0]
    name, x, side = _whole_name(first), _input_of(wholes, first), _place(first).side

    def stacks_on(side: int) -> list[_Stack]:
        stacks = (_stack_from(wholes, loop) for loop in _loops_reading(wholes, x, name, _Place(side, 0)))
        alike = (stack for stack in stacks if stack[0].kwargs.get("mask") is first.kwargs.get("mask"))
        return [stack for stack in alike if wholes.reader(stack[-1].outputs[0], "merge", name) is merge]

    # Directions that are not merged do not depend on each other, so any pairing computes the same.
    pairs = zip(stacks_on(side), stacks_on(1 - side), strict=False)
    return next((other for stack, other in pairs if stack == own), None)


def _whole(wholes: WholeBuilder, name: str, stacks: list[_Stack], mode: str | None) -> keras.Layer:
    if mode == _ONE_WAY:
        whole = _stock_rnn(stacks[0], 0, name)
    else:
        forward, backward = (_stock_rnn(stack, side) for side, stack in enumerate(stacks))
        whole = layers.Bidirectional(forward, mode, backward_layer=backward, name=name, dtype=forward.dtype_policy)
    first = stacks[0][0]
    whole.build(_input_of(wholes, first).shape)
    whole.trainable = first.op.trainable
    weights = []
    for loop in (loop for stack in stacks for loop in stack):
        dense = wholes.graph.producer[loop.inputs[0]]
        weights += [*dense.op.weights, *loop.op.weights]
    take_weights(whole.weights, weights)
    return whole


def _stock_rnn(stack: _Stack, side: int, name: str = "") -> keras.Layer:
    last = stack[-1].op
    class_name, own_name = last.record["of"]
    stands_in = _place(stack[-1]).side != side
    common = {
        "name": name or own_name,
        "dtype": last.dtype_policy,
        "activity_regularizer": last.activity_regularizer,
        "go_backwards": last.go_backwards != stands_in,
    }
    cls = _STOCK[class_name]
    if cls is not layers.RNN:
        settings = settings_of(cls, last.cell, last) | {"zero_output_for_mask": last.zero_output_for_mask}
    else:
        cells = [_stock_cell(loop.op) for loop in stack]
        settings = settings_of(cls, last) | {"cell": cells if len(cells) > 1 else cells[0]}
    return cls(**settings | common)


def _stock_cell(loop: Recurrence) -> keras.Layer:
    cls = _STOCK_CELLS[type(loop.cell)]
    return cls(**settings_of(cls, loop.cell), dtype=loop.dtype_policy)
