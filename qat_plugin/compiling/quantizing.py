"""The work of `quantize`: trace, plan, and rewrite onto copies of the layers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import keras

from qat_plugin.compiling.intake import (
    check_model,
    require_same_outputs_in_training,
    trace_for_quantizing,
    warn_of_a_lost_class,
)
from qat_plugin.compiling.keeping import with_blocks_whole
from qat_plugin.compiling.kept_class import scale_the_loss
from qat_plugin.compiling.records import outermost
from qat_plugin.compiling.retargeting import Retargeting
from qat_plugin.compiling.rewriting import quantized_model, rewrite
from qat_plugin.compiling.subclass_inputs import inputs_like
from qat_plugin.compiling.unfusing import unfuse
from qat_plugin.errors import QATError, some, warn
from qat_plugin.frontend.bodies import has_no_call, models_in
from qat_plugin.frontend.graph import Graph, Node
from qat_plugin.frontend.importing import Imported, holds_kernels
from qat_plugin.frontend.keras_private import paths_for_torch, sublayers
from qat_plugin.frontend.parts import forget_sources, unsplit
from qat_plugin.frontend.tasks import compile_like, is_task
from qat_plugin.frontend.tracing import functional_of
from qat_plugin.guard.damage import warn_of
from qat_plugin.guard.diagnosis import find_damage
from qat_plugin.layers.lookup import is_quantized, layers_of, trace_quantized
from qat_plugin.planning.floats import float_by_nature, why_float
from qat_plugin.planning.placement import plan
from qat_plugin.planning.plan import Plan
from qat_plugin.planning.refusals import message_of, refusals
from qat_plugin.planning.schemes import POLICIES, Rule, Scheme
from qat_plugin.planning.settings import Settings
from qat_plugin.planning.support import Target
from qat_plugin.planning.targets import target_named
from qat_plugin.training.calibration import set_ranges
from qat_plugin.training.data import fits


def check_policy(dtype_policy: str | None) -> None:
    if dtype_policy not in (None, *POLICIES):
        raise QATError(f"Unknown dtype_policy {dtype_policy!r}. Choose from {', '.join(POLICIES)}.")


@paths_for_torch()
def quantize_keras3(
    model: Any,
    scheme: str | Scheme = "w8a8",
    *,
    calibration_data: Any = None,
    rules: Sequence[Rule] = (),
    target: str = "tensorrt",
    dtype_policy: str | None = None,
    keep_class: bool | None = None,
    apart: bool = False,
    guarded: bool = True,
) -> keras.Model:
    """`apart` is passed to `set_ranges`. `guarded=False` skips the check for damage after calibration."""
    settings, runtime = Settings(scheme, rules), target_named(target)
    move = Retargeting(model, settings, runtime) if isinstance(model, keras.Model) and is_quantized(model) else None
    is_default = keep_class is None
    example, keep_class = None, is_task(model) if keep_class is None else keep_class
    if move:
        graph, settings, keep_class = move.graph, move.settings, move.keeps_class
    else:
        check_model(model, keep_class)
        if calibration_data is not None and functional_of(model) is None:
            example, calibration_data = inputs_like(model, calibration_data, as_given=keep_class)
        if not keep_class:
            if is_default:
                require_same_outputs_in_training(model, example)
            warn_of_a_lost_class(model)
        graph = trace_for_quantizing(model, settings, runtime, example, keep_class)
        if example is not None and not keep_class and any(map(outermost, graph.nodes)):
            # Other inputs could move quantizers inside a block that stays, whose weights files would then not load.
            as_given, calibration_data = inputs_like(model, calibration_data, as_given=True)
            if _types_and_shapes(as_given) != _types_and_shapes(example):
                graph = trace_for_quantizing(model, settings, runtime, example := as_given, keep_class)
    graph = unfuse(graph, settings, runtime)
    imported = Imported(graph)
    decisions = plan(imported.program, settings.choices(imported), runtime)
    _report_floats(graph, imported, decisions)
    if move:
        move.keep_kernel_plans(decisions)
    assemble = partial(with_blocks_whole, source=graph, imported=imported, decisions=decisions, keep_class=keep_class)
    if keep_class:
        qmodel = assemble(rewrite(graph, imported, decisions, dtype_policy)).nodes[0].op
        forget_sources(qmodel)
        if is_task(model):
            compile_like(qmodel, model)
            scale_the_loss(qmodel)
    else:
        qmodel = quantized_model(graph, imported, decisions, dtype_policy, settings, assemble)
    graph = trace_quantized(qmodel, "quantize")
    _warn_of_refusals(graph, runtime)
    if move:
        move.copy_kernel_steps(graph)
    calibrated = None
    if calibration_data is not None:
        calibrated = set_ranges(_taker_of(qmodel, example), calibration_data, apart=apart)
    if move:
        move.copy_learned_ranges(graph)
    if calibrated and guarded:
        warn_of(find_damage(*calibrated))
    return qmodel


def _types_and_shapes(inputs: Any) -> list[tuple[str, Any]]:
    return [(tensor.dtype, tensor.shape) for tensor in keras.tree.flatten(inputs)]


def _taker_of(qmodel: keras.Model, example: Any) -> keras.Model:
    """The model to calibrate: `qmodel` or, if it has no `call`, the first model inside it that takes such data.

    The other models inside it get their ranges in `fit`.
    """
    if not has_no_call(qmodel):
        return qmodel
    shapes = [tuple(x.shape[1:]) for x in keras.tree.flatten(example)]
    for model in filter(is_quantized, models_in(qmodel)):
        expected = [x.shape[1:] for x in trace_quantized(model, "quantize").inputs]
        if len(expected) == len(shapes) and all(fits((0, *a), (0, *b)) for a, b in zip(shapes, expected, strict=True)):
            return model
    raise QATError(f"No model inside {qmodel.name!r} takes calibration_data of the shapes {shapes}. Leave it out.")


def _report_floats(graph: Graph, imported: Imported, decisions: Plan) -> None:
    def stays_in_float(node: Node) -> bool:
        is_rounded = decisions.target.integer_only and imported.instruction[node].result in decisions.outputs
        return node.name not in decisions.kernels and not (is_rounded or float_by_nature(node))

    left = [f"{node.name} ({why_float(node)})" for node in graph.layers() if node.op.weights and stays_in_float(node)]
    left += [f"{name} (no output depends on it at inference)" for name in _unreached(graph)]
    listed = some(left)
    if not (decisions.kernels or decisions.inputs or decisions.outputs):
        raise QATError(
            f"Nothing in {graph.name!r} would be quantized: it needs a convolution or dense layer that no rule "
            f"skips. Layers with weights: {listed or 'none'}."
        )
    if decisions.kernels and all(kernel.widened_from for kernel in decisions.kernels.values()):
        warn(
            "Every quantized layer is a first or a last one, so none got the scheme's narrow width. To apply it to "
            "those too, pass a Scheme without first_last_bits, such as Scheme(weight_bits=4)."
        )
    if left:
        warn(f"Weights stay in float in {listed}. summary(qmodel) lists them.")


def _unreached(graph: Graph) -> list[str]:
    """The names of the layers with kernels that are inside kept blocks but not in the graph."""
    reached = {id(unsplit(variable)) for node in graph.layers() for variable in node.op.weights}
    blocks = dict.fromkeys(block.op for block in map(outermost, graph.nodes) if block)
    layers = (layer for block in blocks for layer in layers_of(block, keras.Layer) if len(sublayers(layer)) == 1)
    idle = (layer for layer in layers if reached.isdisjoint(id(unsplit(variable)) for variable in layer.weights))
    return [layer.name for layer in idle if layer.weights and holds_kernels(Node(layer.name, layer, (), {}))]


def _warn_of_refusals(graph: Graph, target: Target) -> None:
    """Warn before training of what export would refuse after it."""
    if found := refusals(Imported(graph).program, target):
        warn(f"export will refuse this model. {message_of(found)}")
