"""Put the cause of damage into words, and choose a remedy that the model's target can run."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from qat_plugin.frontend.graph import Graph, Node, Tensor
from qat_plugin.frontend.hosting import guest_of
from qat_plugin.frontend.importing import Imported, keeps_grid, op_of, role_of
from qat_plugin.frontend.rows.arithmetic import activation_name
from qat_plugin.guard.damage import Damage
from qat_plugin.guard.trials import Rounder, Suspect
from qat_plugin.ir.ops import Conv, ConvTranspose, Product, Role
from qat_plugin.ir.patterns import only_returned
from qat_plugin.layers.activation import ActivationQuantizer, Quantizer
from qat_plugin.layers.lookup import target_of_grids
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.planning.schemes import Rule, exactly
from qat_plugin.planning.support import Target

# A range does not fit the data if the values exceed it by the first factor, or fall short of it by the second.
_TOO_NARROW, _TOO_WIDE = 1.1, 4.0
_MOST_RULES_TO_QUOTE = 8
_ASK_FOR_QUANTIZERS = (Role.ADD, Role.MULTIPLY, Role.AVERAGE_POOL)
_STANDARDIZE = (
    "Standardize each input feature before it enters the model: move a Normalization layer out of it, or train the "
    "float model on standardized features. Then quantize that model."
)


def misfit_range(graph: Graph, culprits: Sequence[Suspect], symptom: str) -> Damage | None:
    for culprit in culprits:
        if isinstance(quantizer := culprit.node.op, ActivationQuantizer):
            (lowest, highest), (least, most) = quantizer.ends(), culprit.reach
            span = max(most, 0) - min(least, 0) if quantizer.grid.asymmetric else 2 * max(most, -least)
            if max(most - lowest, highest - least) > _TOO_NARROW * (highest - lowest) or (
                _TOO_WIDE * span < highest - lowest
            ):
                cause = (
                    f"The range of {culprit.node.name!r} is {lowest:.3g} to {highest:.3g}, but on this data its values "
                    f"are {least:.3g} to {most:.3g}."
                )
                narrow = any(isinstance(node.op, Quantizer) and node.op.grid.is_coarse for node in graph.nodes)
                call = "qat.calibrate(qmodel, data)" if narrow else 'qat.calibrate(qmodel, data, "max")'
                remedy = f"Call {call} on data that is preprocessed as the model will get it, with no faulty examples."
                return Damage(symptom, cause, remedy, misfit=True)
    return None


def too_few_bits(graph: Graph, narrow: Sequence[Rounder], symptom: str) -> Damage:
    first = next(node for node in graph.nodes if node.op is narrow[0])
    cause = f"{first.op.grid.bits} bits are too few for {_named(first)}{_and_others(len(narrow) - 1)}."
    scheme = "w8a8" if any(isinstance(node.op, Quantizer) for node in graph.nodes) else "w8"
    scheme = "fp8" if first.op.grid.is_float else scheme
    remedy = f'Quantize with the scheme "{scheme}" and no narrower rules, unless fine-tuning wins the accuracy back.'
    return Damage(symptom, cause, remedy)


def starved_parts(graph: Graph, culprits: Sequence[Suspect], symptom: str) -> Damage:
    remedy, rules = _remedy(graph, culprits)
    # The worst culprit leads, unless the remedy is a change to the model, which is about the first.
    if not target_of_grids(graph).integer_only:
        culprits = sorted(culprits, key=_mildness)
    cause = _cause(graph, culprits[0])
    if len(culprits) > 1:
        cause += f" The same goes for {_named(culprits[1].node)}{_and_others(len(culprits) - 2)}."
    if (starved := culprits[0].starved) and starved.view == "example":
        remedy = (
            f"If the few large examples are faulty, calibrate without them. If not, {remedy[0].lower()}{remedy[1:]}"
        )
    return Damage(symptom, cause, remedy, rules)


def _mildness(culprit: Suspect) -> tuple[bool, float]:
    """A sort key. Tensors of which half or more is starved come first, and among them those with the fewest levels."""
    return (culprit.starved.share < 0.5, culprit.starved.steps) if culprit.starved else (True, math.inf)


def _named(node: Node) -> str:
    return f"the kernel of {node.name!r}" if isinstance(node.op, KernelWrapper) else f"the tensor {node.name!r}"


def _and_others(count: int) -> str:
    return f" and {count} more" * bool(count)


def _cause(graph: Graph, culprit: Suspect) -> str:
    node, starved = culprit.node, culprit.starved
    if function := _prescribed(graph, node):
        step = f"1/{1 / node.op.step():.0f}"
        return f"The values of {_named(node)} are finer than the scale of {step} that LiteRT gives a {function}."
    if not (starved or culprit.clipped):
        return f"The output depends on finer differences than the scale of {_named(node)}."
    if isinstance(node.op, KernelWrapper) and starved:
        return f"In {_named(node)}, far larger weights leave almost no levels for those of {starved.words}."
    lowest, highest = node.op.ends()
    grid = f"One range, {lowest:.3g} to {highest:.3g}, serves all of {_named(node)}"
    if starved is None or culprit.clipped > starved.share:
        return f"{grid}, and clips values that reach from {culprit.reach[0]:.3g} to {culprit.reach[1]:.3g}."
    return f"{grid}, and leaves almost no levels for {starved.words}."


def _remedy(graph: Graph, culprits: Sequence[Suspect]) -> tuple[str, tuple[Rule, ...]]:
    target, first, starved = target_of_grids(graph), culprits[0].node, culprits[0].starved
    changes = _changes(graph, culprits, target)
    rules = tuple(Rule(exactly(name), **change) for name, change in (changes or {}).items())
    settings = f"rules=[{', '.join(f'qat.{rule!r}' for rule in rules)}] before any of your own"
    needs_floats = not changes or any("per_channel" not in change for change in changes.values())
    kernels = {node.name for node in graph.nodes if isinstance(node.op, KernelWrapper)}
    leaves_nothing = all((changes or {}).get(name, {}).get("skip") for name in kernels)
    if (target.integer_only and needs_floats) or leaves_nothing:
        uneven_inputs = starved and (isinstance(first.op, Quantizer) or starved.view == "input")
        if uneven_inputs and not _upstream_kernel(graph, first.inputs[0]):
            return _STANDARDIZE, ()
        if all(isinstance(each.node.op, Quantizer) and _is_returned(graph, each.node) for each in culprits):
            return _remedy_at_an_output(graph, first), ()
    if (changes is None or leaves_nothing) and not any(isinstance(node.op, Quantizer) for node in graph.nodes):
        return "Fine-tune the quantized model or, if that does not win it back, keep the float one.", ()
    if changes is None or leaves_nothing:
        runtime = ' and the target "onnxruntime"' * target.integer_only
        return f'Quantize the float model with the scheme "w8"{runtime}, which leaves activations in float.', ()
    if target.integer_only and needs_floats:
        moved = 'Try the scheme "w8a16", which is slower, or quantize the float model with target="onnxruntime"'
        moved += f" and {settings}." if rules else "."
        if not any(isinstance(op_of(node), Conv | ConvTranspose) for node in graph.nodes):
            moved += ' On a CPU, the scheme "w8" is the fastest: LiteRT then finds a range for each token as it runs.'
        return moved, ()
    if len(rules) > _MOST_RULES_TO_QUOTE:
        return (
            f"It takes {len(rules)} rules to mend, which report(qmodel, data).rules has. Rather fine-tune, or quantize "
            'only the weights, with the scheme "w8".'
        ), rules
    return f"Quantize the float model again, with {settings}.", rules


def _remedy_at_an_output(graph: Graph, quantizer: Node) -> str:
    source = graph.producer[quantizer.inputs[0]]
    if function := _prescribed(graph, quantizer):
        return f"Take the last {function} out of the model, and apply it to the file's output."
    if role_of(source) is Role.CONCATENATE:
        return f"Return the inputs of {source.name!r} as separate outputs, and join them outside the model."
    return "Have the float model return standardized values, and scale them back outside it. Then quantize that model."


def _prescribed(graph: Graph, node: Node) -> str:
    """The function whose result this quantizer rounds to the runtime's own grid, or nothing."""
    source = graph.producer.get(node.inputs[0])
    fixed = isinstance(node.op, Quantizer) and source and target_of_grids(graph).fixed_scale(op_of(source))
    return activation_name(source.op) if source and fixed else ""


def _is_returned(graph: Graph, quantizer: Node) -> bool:
    imported = Imported(graph)
    return only_returned(imported.program, imported.instruction[quantizer].result)


def _changes(graph: Graph, culprits: Sequence[Suspect], target: Target) -> dict[str, dict[str, Any]] | None:
    """A rule's settings by layer name, or None if a quantizer has a reader that no rule can name."""
    changes: dict[str, dict[str, Any]] = {}
    skipped = []
    for culprit in culprits:
        node = culprit.node
        if isinstance(node.op, KernelWrapper):
            if not node.op.per_channel and culprit.starved and culprit.starved.view == "channel":
                changes.setdefault(node.name, {})["per_channel"] = True
            else:
                skipped.append(node)
            continue
        for reader in readers_of(graph, node.outputs[0]):
            is_kernel = isinstance(reader.op, KernelWrapper)
            if is_kernel and target.quantizes_results:
                # Beside integer weights, ONNX Runtime rounds float inputs as it runs.
                skipped.append(reader)
            elif is_kernel or (asks_for_codes(reader) and not target.quantizes_results):
                if not has_a_lasting_name(reader):
                    return None
                changes.setdefault(reader.name, {})["activation_bits"] = None
        if node.op.reason == "output":
            changes.setdefault(layer_before(graph, node).name, {})["quantize_output"] = False
        # An integer op rounds its result whoever reads it. All ops after a float kernel are float, up to the next one.
        is_result = target.quantizes_results and node.op.reason != "input of an integer op"
        if is_result and (kernel := _upstream_kernel(graph, node.inputs[0])):
            skipped.append(kernel)
    return changes | {node.name: {"skip": True} for node in skipped}


def asks_for_codes(node: Node) -> bool:
    """Whether this call, which has no kernel, makes the planner quantize its inputs."""
    return role_of(node) in _ASK_FOR_QUANTIZERS or isinstance(op_of(node), Product)


def has_a_lasting_name(node: Node) -> bool:
    """Whether a rule can name it. A `keras.ops` call gets a new name on each trace, except in a block kept whole."""
    return isinstance(node.op, keras.Layer) or any(guest_of(parent.op) for parent in node.parents[-1:])


def layer_before(graph: Graph, quantizer: Node) -> Node:
    """The kernel ahead of any batch norm and activation, or else the layer right before."""
    nearest = node = graph.producer[quantizer.inputs[0]]
    while role_of(node) in (Role.ACTIVATION, Role.BATCH_NORM) and node.inputs[0] in graph.producer:
        node = graph.producer[node.inputs[0]]
    return node if isinstance(node.op, KernelWrapper) else nearest


def readers_of(graph: Graph, tensor: Tensor) -> Iterator[Node]:
    """The calls that read `tensor`, looking through those that pass its integers on unchanged, such as a reshape."""
    for reader in graph.consumers[tensor]:
        yield from readers_of(graph, reader.outputs[0]) if keeps_grid(reader) else [reader]


def _upstream_kernel(graph: Graph, tensor: Tensor) -> Node | None:
    """The last kernel that `tensor` depends on."""
    needed = {tensor}
    for node in reversed(graph.nodes):
        if needed.intersection(node.outputs):
            if isinstance(node.op, KernelWrapper):
                return node
            needed.update(node.inputs)
    return None
