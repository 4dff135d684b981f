"""`quantize`: trace, plan, and rewrite onto copies of the layers."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import keras

from qat_plugin.errors import QATError, QATWarning
from qat_plugin.files.keras2 import convert_live, is_keras2_model
from qat_plugin.files.tfmot_transfer import transfer_and_warn
from qat_plugin.graph.copying import Copier
from qat_plugin.graph.history import maker
from qat_plugin.graph.ir import Graph, Node, Tensor, like
from qat_plugin.graph.rebuilding import computes_in_float16, rebuild
from qat_plugin.graph.tracing import functional_of
from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.batch_norm import ScheduledBatchNorm
from qat_plugin.layers.skip import SkipQuantizer, link_skips
from qat_plugin.layers.wrapper import QuantizedLayer
from qat_plugin.planning.floats import before_any_kernel, float_by_nature, why_float
from qat_plugin.planning.placement import Plan, Site, plan
from qat_plugin.planning.schemes import Rule, Scheme, Settings
from qat_plugin.planning.targets import target_named
from qat_plugin.training.calibration import calibrate
from qat_plugin.training.data import first_inputs
from qat_plugin.training.intake import check_model, trace_for_quantizing
from qat_plugin.training.loss_scaling import Float16Model

_POLICIES = ("float32", "mixed_float16", "mixed_bfloat16")


def quantize(
    model: Any,
    scheme: str | Scheme = "w8a8",
    *,
    calibration_data: Any = None,
    rules: Sequence[Rule] = (),
    target: str = "tensorrt",
    dtype_policy: str | None = None,
) -> keras.Model:
    """A new, uncompiled Functional model that trains with fake quantization. `model` is left as it is.

    `scheme` is `"w8a8"`, `"w4a8"`, `"w4a4"`, `"w8"`, `"w4"` or a `Scheme`; `rules` make exceptions to it.
    Without `calibration_data`, activation ranges come from the first training batches. `dtype_policy`, such
    as `"mixed_float16"`, replaces the policy of the layers between preprocessing and the last one.
    """
    settings, runtime = Settings(scheme, rules), target_named(target)
    if dtype_policy not in (None, *_POLICIES):
        raise QATError(f"Unknown dtype_policy {dtype_policy!r}. Choose from {', '.join(_POLICIES)}.")
    if is_keras2_model(model):
        converted = convert_live(model)
        if converted.marked:
            again = partial(quantize, calibration_data=calibration_data, target=target, dtype_policy=dtype_policy)
            return transfer_and_warn(converted, settings, again)
        model = converted.layer
    check_model(model)
    example = None
    if calibration_data is not None and functional_of(model) is None:
        example, calibration_data = first_inputs(calibration_data)
    graph = trace_for_quantizing(model, settings, example)
    decisions = plan(graph, settings, runtime)
    _report_floats(graph, decisions)
    graph = rewrite(graph, decisions, dtype_policy)
    needs_loss_scaling = any(computes_in_float16(node.op) for node in graph.nodes)
    qmodel = rebuild(graph, cls=Float16Model if needs_loss_scaling else keras.Model)
    if calibration_data is not None:
        calibrate(qmodel, calibration_data)
    return qmodel


def _report_floats(graph: Graph, decisions: Plan) -> None:
    left = [
        f"{node.name} ({why_float(node.op)})"
        for node in graph.layers()
        if node.op.weights and node.name not in decisions.kernels and not float_by_nature(node.op)
    ]
    listed = ", ".join(left[:8]) + (f" and {len(left) - 8} more" if len(left) > 8 else "")
    if not (decisions.kernels or decisions.inputs or decisions.outputs):
        raise QATError(
            f"Nothing in {graph.name!r} would be quantized: it needs a convolution or dense layer that no rule "
            f"skips. Layers with weights: {listed or 'none'}."
        )
    if decisions.kernels and all(kernel.widened_from for kernel in decisions.kernels.values()):
        warnings.warn(
            "Every quantized layer is a first or a last one, so none got the scheme's narrow width. To apply it to "
            "those too, pass a Scheme without first_last_bits, such as Scheme(weight_bits=4).",
            QATWarning,
            stacklevel=3,
        )
    if left:
        warnings.warn(f"Weights stay in float in {listed}. summary(qmodel) lists them.", QATWarning, stacklevel=3)


def rewrite(graph: Graph, decisions: Plan, dtype_policy: str | None = None) -> Graph:
    """The graph on copies of its layers, with the plan's wrappers and quantizers."""
    copier = Copier()
    # A softmax in 16 bits underflows, and a Lambda may hold float32 constants.
    wide = {graph.producer[tensor].name for tensor in graph.outputs if tensor in graph.producer}
    wide |= before_any_kernel(graph) | {node.name for node in graph.nodes if isinstance(node.op, keras.layers.Lambda)}
    ops = {node.name: node for node in graph.nodes}
    for name, node in ops.items():
        copier.dtype = "float32" if dtype_policy and name in wide else dtype_policy
        ops[name] = op = copier(node.op, name, _training_class(node.op))
        if (kernel := decisions.kernels.get(name)) is not None:
            ops[name] = op = QuantizedLayer(
                op,
                kernel.kernel.name,
                kernel.kernel.channel_axes,
                kernel.grid,
                channels=kernel.channels,
                learned=(kernel.widened_from or kernel.grid).bits < 8,
                widened_from=kernel.widened_from,
            )
            op.fit_steps()

    nodes: list[Node] = []
    replaced: dict[Tensor, Tensor] = {}
    placed: dict[Site, Tensor] = {}
    quantizers: dict[Site, Any] = {}
    taken = {*ops, *(maker(tensor).name for tensor in graph.inputs)}

    def place(site: Site) -> Tensor:
        if site not in placed:
            source = graph.producer.get(site.tensor) or maker(site.tensor)
            name = f"{source.name}.quant"
            while name in taken:
                name += "_"
            taken.add(name)
            learned = (site.widened_from or site.grid).bits < 8 and not site.beside
            cls = SkipQuantizer if site.beside else ActivationQuantizer
            quantizers[site] = quantizer = cls(site.grid, site.reason, learned, site.widened_from, name=name)
            placed[site] = like(site.tensor)
            nodes.append(Node(name, quantizer, (replaced.get(site.tensor, site.tensor),), {}, [placed[site]]))
        return placed[site]

    for node in graph.nodes:
        own = {t: place(decisions.inputs[node, t]) for t in node.inputs if (node, t) in decisions.inputs}
        inputs = {t: replaced[t] for t in node.inputs if t in replaced} | own
        nodes.append(replace(node.reading(inputs), op=ops[node.name]))
        replaced.update({t: place(decisions.outputs[t]) for t in node.outputs if t in decisions.outputs})
    graph = graph.with_nodes(nodes, replaced)
    link_skips(graph, {quantizer: quantizers[site.beside] for site, quantizer in quantizers.items() if site.beside})
    return graph


def _training_class(op: Any) -> type | None:
    return ScheduledBatchNorm if type(op) is keras.layers.BatchNormalization else None
