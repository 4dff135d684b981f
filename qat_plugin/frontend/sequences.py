"""Recurrent layers and `TimeDistributed`: split so that quantizers fit inside, and joined again.

A recurrent layer becomes a dense layer and a `Recurrence` for each of its cells. `TimeDistributed` becomes its layer,
on a batch that has time folded into it. The last part keeps the name of the whole.
"""

import inspect
from collections import defaultdict
from typing import Any

import keras
from keras import layers, tree

from qat_plugin.frontend.copying import Copier
from qat_plugin.frontend.graph import Graph, Node, Tensor, like, mask_of
from qat_plugin.frontend.parts import take_weights
from qat_plugin.frontend.rebuilding import rebuild
from qat_plugin.frontend.recurrent import GATES, Recurrence, settings_of
from qat_plugin.frontend.steps import Step

# The parts of one layer, by role.
Parts = dict[str, keras.Layer]
_STOCK = {cls.__name__: cls for cls in (layers.RNN, layers.SimpleRNN, layers.LSTM, layers.GRU)}
_MERGES = {"concat": "concatenate", "sum": "add", "mul": "multiply", "ave": "average"}


def _directions(whole: Any) -> list[Any]:
    return [whole.forward_layer, whole.backward_layer] if type(whole) is layers.Bidirectional else [whole]


def _cells(rnn: Any) -> list[Any]:
    return list(rnn.cell.cells) if type(rnn.cell) is layers.StackedRNNCells else [rnn.cell]


def can_split(whole: Any) -> bool:
    """A stateful layer can be split only if it has one cell: it is reset by name, and only one part has that name."""
    directions = _directions(whole)
    if not all(type(rnn) in _STOCK.values() for rnn in directions):
        return False
    cells = [cell for rnn in directions for cell in _cells(rnn)]
    return all(type(cell) in GATES for cell in cells) and (len(cells) == 1 or not directions[0].stateful)


def _stems(whole: Any) -> list[list[str]]:
    """For each direction and each of its cells, what the roles of its parts begin with."""
    directions = _directions(whole)
    return [
        [f"{side}cell_{index}_" if len(_cells(rnn)) > 1 else side for index in range(len(_cells(rnn)))]
        for side, rnn in zip(["forward_", "backward_"] if len(directions) > 1 else [""], directions, strict=True)
    ]


def recurrent_parts(node: Node) -> Parts:
    whole, parts = node.op, {}
    is_two_way = type(whole) is layers.Bidirectional
    for side, (rnn, stems) in enumerate(zip(_directions(whole), _stems(whole), strict=True)):
        for index, (cell, stem) in enumerate(zip(_cells(rnn), stems, strict=True)):
            common: dict[str, Any] = {"dtype": cell.dtype_policy, "trainable": cell.trainable}
            is_inner = index < len(stems) - 1
            if cell.dropout:
                shape = None, 1, None
                parts[f"{stem}dropout"] = layers.Dropout(
                    cell.dropout, shape, cell.seed, name=f"{stem}dropout", **common
                )
            traits = {name: getattr(cell, name) for name in ("kernel_regularizer", "kernel_constraint")}
            dense = layers.Dense(
                cell.kernel.shape[1],
                use_bias=False,
                kernel_initializer="zeros",
                name=f"{stem}input",
                **traits,
                **common,
            )
            settings: dict[str, Any] = settings_of(layers.RNN, rnn) | {
                "name": f"{stem}loop",
                "keeps_order": is_two_way or is_inner,
            }
            settings["cell"] = GATES[type(cell)](**settings_of(type(cell), cell), name=cell.name, **common)
            settings |= {"return_sequences": True, "keeps_mask": True} if is_inner else {}
            loop = Recurrence(**settings, **common)
            loop.activity_regularizer = None if is_inner else rnn.activity_regularizer
            loop.note(
                place=[side, index], of=[type(rnn).__name__, rnn.name], merge_mode=getattr(whole, "merge_mode", "")
            )
            dense.build((None, None, cell.kernel.shape[0]))
            loop.build((*node.inputs[0].shape[:2], dense.units))
            take_weights([*dense.weights, *loop.weights], cell.weights)
            parts |= {f"{stem}input": dense, f"{stem}loop": loop}
    if is_two_way and whole.merge_mode:
        parts["merge"] = Step(_MERGES[whole.merge_mode], {}, ends=True, name="merge", dtype=whole.dtype_policy)
    return parts


def recur(whole: Any, parts: Parts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    given = inspect.signature(whole.call).bind(*args, **kwargs).arguments
    waiting = [state for state in tree.flatten(given.get("initial_state")) if state is not None]
    results, states = [], []
    for stems in _stems(whole):
        x = given["sequences"]
        for stem in stems:
            loop, options = parts[f"{stem}loop"], {"mask": given["mask"]} if given.get("mask") is not None else {}
            if waiting:
                options["initial_state"] = [waiting.pop(0) for _ in loop.state_size]
            x = parts[f"{stem}dropout"](x) if f"{stem}dropout" in parts else x
            x, *own = tree.flatten(loop(parts[f"{stem}input"](x), **options))
            states += own
        results.append(x)
    return [*([parts["merge"](results)] if "merge" in parts else results), *states]


def distributed_parts(node: Node) -> Parts:
    return {"fold": Step("fold_time", {}, name="fold"), "layer": Copier(share_weights=True)(node.op.layer)}


def distribute(parts: Parts, x: Tensor) -> tuple[Tensor, Step]:
    """The result, and the step that makes it."""
    unfold = Step("unfold_time", {"length": x.shape[1]}, name="unfold")
    needs_source = x.shape[1] is None or (mask_of(x) is not None and unfold.supports_masking)
    return unfold([parts["layer"](parts["fold"]([x])), *([x] if needs_source else [])]), unfold


def join_sequences(graph: Graph) -> Graph:
    """Put back the layers that were split here, the innermost first."""
    graph = _join_recurrent(graph)
    joined: dict[int, keras.Layer] = {}
    while unfold := next((node for node in graph.nodes if getattr(node.op, "kind", "") == "unfold_time"), None):
        graph = _join_distributed(graph, unfold, joined)
    return graph


def _join_distributed(graph: Graph, unfold: Node, joined: dict[int, keras.Layer]) -> Graph:
    above = Graph("", [], [unfold.inputs[0]], None, graph.nodes).nodes
    fold = next(node for node in reversed(above) if getattr(node.op, "kind", "") == "fold_time")
    if id(fold.op) not in joined:
        frame = keras.Input(batch_shape=fold.outputs[0].shape, dtype=fold.outputs[0].dtype, name=f"{fold.name}.frame")
        inner = [node.reading({fold.outputs[0]: frame}) for node in above[above.index(fold) + 1 :]]
        is_one_layer = len(inner) == 1 and isinstance(inner[0].op, keras.Layer)
        body = Graph(f"{unfold.name}.model", frame, unfold.inputs[0], None, inner)
        layer = inner[0].op if is_one_layer else rebuild(body, stock_only=True)
        joined[id(fold.op)] = layers.TimeDistributed(layer, name=unfold.name, dtype=layer.dtype_policy)
    whole = Node(unfold.name, joined[id(fold.op)], (fold.inputs[0],), {}, unfold.outputs)
    return graph.with_nodes([whole if node is unfold else node for node in graph.nodes])


def _join_recurrent(graph: Graph) -> Graph:
    def source_of(loop: Node) -> Tensor:
        x = graph.producer[loop.inputs[0]].inputs[0]
        x = graph.producer[x].inputs[0] if loop.op.cell.dropout else x
        return source_of(graph.producer[x]) if loop.op.record["place"][1] else x

    calls = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, Recurrence):
            calls[node.part.whole, source_of(node)].append(node)  # type: ignore[union-attr]
    joined: dict[int, keras.Layer] = {}
    wholes: dict[Node, Node] = {}
    for (name, x), loops in calls.items():
        sides = [[loop for loop in loops if loop.op.record["place"][0] == side] for side in (0, 1)]
        mode = loops[0].op.record.get("merge_mode")
        # A direction whose results nothing reads is gone, and the other stands in for it.
        sides = sides[:1] if mode == "" else [sides[0] or sides[1], sides[1] or sides[0]]
        if id(loops[0].op) not in joined:
            joined[id(loops[0].op)] = _whole(graph, name, sides, mode)
        first = loops[0]
        results = [side[-1].outputs[0] for side in sides]
        merge = next((node for node in graph.consumers[results[0]] if node.whole_if("merge") == name), None)
        results = (merge.outputs if merge else [like(results[0])]) if mode else results
        states = [state for side in sides for loop in side for state in loop.outputs[1:]]
        options = {key: value for key, value in first.kwargs.items() if key == "mask"}
        if "initial_state" in first.kwargs:
            options["initial_state"] = [loop.kwargs["initial_state"] for side in sides for loop in side]
            if len(sides[0]) == 1:
                options["initial_state"] = tree.flatten(options["initial_state"])
        whole = Node(name, joined[id(first.op)], (x,), options, [*results, *states], first.training)
        wholes |= dict.fromkeys([*loops, *([merge] if merge else [])], whole)
    return graph.with_nodes(list(dict.fromkeys(wholes.get(node, node) for node in graph.nodes)))


def _whole(graph: Graph, name: str, sides: list[list[Node]], mode: str | None) -> keras.Layer:
    weights = [[*graph.producer[loop.inputs[0]].op.weights, *loop.op.weights] for side in sides for loop in side]
    directions = [
        _stock_rnn([loop.op for loop in side], name if mode == "" else "", index) for index, side in enumerate(sides)
    ]
    whole = directions[0]
    if mode != "":
        whole = layers.Bidirectional(whole, mode, backward_layer=directions[1], name=name, dtype=whole.dtype_policy)
    whole.build((*sides[0][0].inputs[0].shape[:2], weights[0][0].shape[0]))
    whole.trainable = sides[0][0].op.trainable
    take_weights(whole.weights, tree.flatten(weights))
    return whole


def _stock_rnn(loops: list[Any], name: str, side: int) -> keras.Layer:
    last, (class_name, own_name) = loops[-1], loops[-1].record["of"]
    common = {"name": name or own_name, "dtype": last.dtype_policy, "activity_regularizer": last.activity_regularizer}
    common["go_backwards"] = last.go_backwards == (last.record["place"][0] == side)
    if (cls := _STOCK[class_name]) is not layers.RNN:
        return cls(**settings_of(cls, last.cell, last) | {"zero_output_for_mask": last.zero_output_for_mask} | common)
    stock = {gates: cell for cell, gates in GATES.items()}
    cells = [stock[type(x.cell)](**settings_of(stock[type(x.cell)], x.cell), dtype=x.dtype_policy) for x in loops]
    return cls(**settings_of(cls, last) | {"cell": cells if len(cells) > 1 else cells[0]} | common)
