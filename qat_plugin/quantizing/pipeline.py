"""The work of `quantize`: trace, plan, and rewrite onto copies of the layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from qat_plugin.calibration.batches import fits
from qat_plugin.calibration.ranges import set_ranges
from qat_plugin.checkpoints.finding import Origin
from qat_plugin.errors import QATError, some, warn
from qat_plugin.in_place.flat_view import trace_quantized
from qat_plugin.in_place.records import outermost
from qat_plugin.layers.lookup import is_quantized, layers_of
from qat_plugin.layers.plans import SETTINGS
from qat_plugin.models.functional import Functional
from qat_plugin.models.groups import groups_in, record_groups
from qat_plugin.planning.floats import float_by_nature, why_float
from qat_plugin.planning.placement import plan
from qat_plugin.planning.plan import Plan
from qat_plugin.planning.refusals import message_of, refusals
from qat_plugin.planning.schemes import POLICIES, Rule, Scheme
from qat_plugin.planning.settings import Settings
from qat_plugin.planning.support import Target
from qat_plugin.planning.targets import target_named
from qat_plugin.planning.unfusing import unfuse
from qat_plugin.quantizing.intake import (
    check_model,
    keeps_class_by_default,
    trace_for_quantizing,
)
from qat_plugin.quantizing.kept_blocks import with_blocks_whole
from qat_plugin.quantizing.kept_class import scale_the_loss
from qat_plugin.quantizing.retargeting import Retargeting
from qat_plugin.quantizing.rewriting import rewrite
from qat_plugin.quantizing.subclass_inputs import inputs_like
from qat_plugin.tracing.bodies import has_no_call, models_in
from qat_plugin.tracing.graph import Graph, Node
from qat_plugin.tracing.handlers import handler_of
from qat_plugin.tracing.importing import Imported, holds_kernels
from qat_plugin.tracing.keras_private import paths_for_torch, sublayers
from qat_plugin.tracing.parts import forget_sources, unsplit
from qat_plugin.tracing.rebuilding import computes_in_float16, rebuild
from qat_plugin.tracing.tasks import compile_like, is_task
from qat_plugin.tracing.tracer import functional_of
from qat_plugin.training.loss_scaling import Float16Model


def check_policy(dtype_policy: str | None) -> None:
    if dtype_policy not in (None, *POLICIES):
        raise QATError(f"Unknown dtype_policy {dtype_policy!r}. Choose from {', '.join(POLICIES)}.")


@paths_for_torch()
def quantize_keras3(
    model: Any,
    scheme: str | Scheme | None = None,
    *,
    calibration_data: Any = None,
    rules: Sequence[Rule] = (),
    target: str = "tensorrt",
    dtype_policy: str | None = None,
    keep_class: bool | None = None,
    propagate_error: bool = True,
    guarded: bool = True,
    on_trace: Callable[[Graph], None] = lambda _: None,
) -> keras.Model:
    """`propagate_error` and `guarded` are passed to `set_ranges`. `on_trace` gets the new model's graph."""
    settings, runtime = Settings(scheme, rules), target_named(target)
    move = Retargeting(model, settings, runtime) if isinstance(model, keras.Model) and is_quantized(model) else None
    example = None
    if move:
        graph, settings, keep_class = move.graph, move.settings, move.keeps_class
    else:
        check_model(model, keep_class)
        if calibration_data is not None and functional_of(model) is None:
            example, calibration_data = inputs_like(model, calibration_data)
        if keep_class is None:
            keep_class = keeps_class_by_default(model, example)
        graph = trace_for_quantizing(model, settings, runtime, example, keep_class)
    graph, imported, decisions = _planned(graph, settings, runtime)
    _report_floats(graph, imported, decisions)
    if move:
        move.keep_kernel_plans(decisions)
    if keep_class:
        qmodel = _in_its_own_class(graph, imported, decisions, dtype_policy, settings, example)
        if is_task(model):
            compile_like(qmodel, model)
            scale_the_loss(qmodel)
    else:
        qmodel = _flattened(graph, imported, decisions, dtype_policy, settings)
        if move:
            move.keep_groups(qmodel)
    graph = trace_quantized(qmodel, "quantize")
    on_trace(graph)
    _warn_of_refusals(graph, runtime)
    if move:
        move.copy_kernel_scales(graph)
    adjust_ranges = (lambda: move.copy_learned_ranges(graph)) if move else lambda: None
    if calibration_data is None:
        adjust_ranges()
    else:
        model = _model_to_calibrate(qmodel, example)
        set_ranges(
            model, calibration_data, propagate_error=propagate_error, guarded=guarded, adjust_ranges=adjust_ranges
        )
    return qmodel


def _planned(graph: Graph, settings: Settings, target: Target) -> tuple[Graph, Imported, Plan]:
    graph = unfuse(graph, settings, target)
    imported = Imported(graph)
    return graph, imported, plan(imported.program, settings.choices(imported), target)


def _flattened(
    graph: Graph, imported: Imported, decisions: Plan, dtype_policy: str | None, settings: Settings
) -> keras.Model:
    rewritten = rewrite(graph, imported, decisions, dtype_policy, settings)
    needs_loss_scaling = any(computes_in_float16(node.op) for node in rewritten.nodes)
    assembled = with_blocks_whole(rewritten, graph, imported, decisions, keep_class=False)
    qmodel = rebuild(assembled, cls=Float16Model if needs_loss_scaling else Functional)
    qmodel.origin = Origin(graph, settings.described())
    record_groups(qmodel, groups_in(graph))
    return qmodel


def _in_its_own_class(
    graph: Graph, imported: Imported, decisions: Plan, dtype_policy: str | None, settings: Settings, example: Any
) -> keras.Model:
    rewritten = rewrite(graph, imported, decisions, dtype_policy, settings)
    qmodel = with_blocks_whole(rewritten, graph, imported, decisions, keep_class=True).nodes[0].op
    forget_sources(qmodel)
    contents = handler_of(qmodel).contents
    contents.settings[SETTINGS] = settings.described()
    if not has_no_call(qmodel):
        contents.flatten = _Flattener(settings, decisions.target, dtype_policy, example)
    return qmodel


@dataclass(frozen=True)
class _Flattener:
    settings: Settings
    target: Target
    dtype_policy: str | None
    example: Any

    def __call__(self, model: keras.Model) -> keras.Model:
        graph = trace_for_quantizing(model, self.settings, self.target, self.example)
        return _flattened(*_planned(graph, self.settings, self.target), self.dtype_policy, self.settings)


def _model_to_calibrate(qmodel: keras.Model, example: Any) -> keras.Model:
    """`qmodel` or, if it has no `call`, the first model inside it that takes such data.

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
