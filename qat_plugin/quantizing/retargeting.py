"""Move a quantized model to another target, with its bit widths, kernel scales and learned ranges."""

from dataclasses import replace

import keras

from qat_plugin.decompose.joining import join
from qat_plugin.errors import QATError
from qat_plugin.in_place.flat_view import trace_with_dormant
from qat_plugin.ir.ops import SelfContained
from qat_plugin.layers.activation import ActivationQuantizer, Quantizer
from qat_plugin.layers.lookup import (
    input_quantizer,
    layers_of,
    require_trainable,
    target_of,
    target_of_quantizers,
    without_dormant,
    without_quantization,
)
from qat_plugin.layers.mends import RULED, is_ruled
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.models.groups import record_groups, recorded_groups
from qat_plugin.numerics.qtype import BYTE_BITS
from qat_plugin.planning.plan import Plan
from qat_plugin.planning.schemes import Rule, Scheme, TrainedRule, exactly
from qat_plugin.planning.settings import Settings
from qat_plugin.planning.support import Target
from qat_plugin.quantizing.intake import check_finite, trace_for_quantizing
from qat_plugin.quantizing.stripping import strip
from qat_plugin.tracing.graph import Graph, Node
from qat_plugin.tracing.handlers import handler_of, has_handlers
from qat_plugin.tracing.importing import holds_kernels, is_unknown, op_of


class Retargeting:
    """`graph` is the model without its quantization, and `settings` give each layer the widths that it has."""

    def __init__(self, qmodel: keras.Model, asked: Settings, target: Target) -> None:
        if target_of(qmodel) == target_of_quantizers(qmodel) == target or not asked.is_w8a8 or asked.rules:
            raise QATError(
                f"The model {qmodel.name!r} is already quantized, for {target_of(qmodel).name}. To start again, pass "
                "strip(model). To move it as it is, name another target, and no scheme or rules."
            )
        require_trainable(qmodel, "quantize")
        if any(wrapper.qtype.is_float for wrapper in layers_of(qmodel, KernelWrapper)):
            raise QATError(
                f"The target {target.name} has no FP8 or FP4 kernels. Quantize strip(qmodel) with another scheme."
            )
        check_finite(qmodel)
        # Mends are for one target, so the layers move as they were planned.
        self._source = without_dormant(trace_with_dormant(qmodel, "quantize"), keeps_mended=True)
        self._wrappers = {node.name: node.op for node in self._source.nodes if isinstance(node.op, KernelWrapper)}
        layers = [node for node in self._source.layers() if holds_kernels(node)]
        # Adds and pools get 8 bits, which is no coarser than they were trained on.
        bits = [quantizer.unmended_qtype.bits for quantizer in layers_of(qmodel, Quantizer)]
        self._scheme = scheme = Scheme(activation_bits=max(min(bits), BYTE_BITS) if bits else None)
        self.settings = Settings(scheme, [self._rule(node) for node in layers])
        self._groups = recorded_groups(qmodel)
        self.keeps_class = handler_of(qmodel) is not None
        may_open = (node for node in self._source.layers() if node.op.weights and not holds_kernels(node))
        if has_handlers(qmodel) or (target.integer_only and any(map(is_unknown, may_open))):
            example = self._source.input_structure
            self.graph = trace_for_quantizing(strip(qmodel), self.settings, target, example, self.keeps_class)
        else:
            self.graph = join(without_quantization(self._source), kernels_too=False)

    def _rule(self, node: Node) -> Rule:
        if node.name not in self._wrappers:
            return Rule(exactly(node.name), skip=True)
        quantizer, qtype = input_quantizer(self._source, node), node.op.qtype
        own = (
            self._scheme.activation_bits
            if isinstance(op_of(node), SelfContained)
            else quantizer and quantizer.unmended_qtype.bits
        )
        return TrainedRule(
            exactly(node.name),
            norm_scale=node.op.norm_scale,
            weight_bits=qtype.bits,
            activation_bits=own,
            narrow_range=qtype.narrow,
            per_channel=node.op.per_channel,
        )

    def keep_kernel_plans(self, plan: Plan) -> None:
        """Copy each kernel's format into the plan. From its bits alone, a widened one would lose its learned scales."""
        for name, wrapper in self._wrappers.items():
            plan.kernels[name] = replace(
                plan.kernels[name], format=wrapper.format, widened_from=wrapper.widened_from, adaptive=wrapper.adaptive
            )

    def keep_groups(self, qmodel: keras.Model) -> None:
        """The graph of a flat model does not show its nested models."""
        record_groups(qmodel, {**self._groups, **recorded_groups(qmodel)})

    def copy_kernel_scales(self, graph: Graph) -> None:
        for node in graph.layers():
            if node.name in self._wrappers:
                node.op.set_weights(self._wrappers[node.name].get_weights())
                record = self._wrappers[node.name].record
                node.op.note(**{key: record.get(key) for key in ("wants_one_scale", "pruned", "waiting", RULED)})
                # Weights alone compute the same for every target, and need no new calibration.
                if self._scheme.activation_bits is None:
                    node.op.take_findings(record)

    def copy_learned_ranges(self, graph: Graph) -> None:
        """Below 8 bits the weights are tuned to their input's range, so it stays wherever the new target has it."""
        calls = ([node for node in side.nodes if node.name in self._wrappers] for side in (self._source, graph))
        for before, after in zip(*calls, strict=True):
            old, new = input_quantizer(self._source, before), input_quantizer(graph, after)
            if not (isinstance(old, ActivationQuantizer) and isinstance(new, ActivationQuantizer)):
                continue
            if old.qtype.bits == new.qtype.bits and is_ruled(old):
                new.note(**{RULED: True})
            zero_point = int(old.zero_point()) - old.qtype.low + new.qtype.low
            if (
                old.qtype.bits == new.qtype.bits
                and old.qtype.is_coarse
                and old.has_range()
                and (new.qtype.asymmetric or zero_point == 0)
            ):
                new.set_scale(float(old.scale()), zero_point)
