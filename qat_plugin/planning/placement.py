"""Where quantizers go: local rules on the roles of neighbouring nodes."""

import math
from dataclasses import dataclass, field, replace

from qat_plugin.errors import QATError
from qat_plugin.frontend.graph import Graph, Node, Tensor
from qat_plugin.numerics.grid import Grid
from qat_plugin.planning.ends import Ends
from qat_plugin.planning.forms import Form, norm_after
from qat_plugin.planning.results import Results
from qat_plugin.planning.roles import KEEPS_GRID, Kernel, Role, is_softmax, kernel_of, never_negative, role_of
from qat_plugin.planning.schemes import NormScale, Scheme, Settings, TrainedRule, matches, overrides
from qat_plugin.planning.streams import FloatStreams
from qat_plugin.planning.targets import Target


@dataclass(frozen=True)
class KernelPlan:
    kernel: Kernel
    grid: Grid
    # None for one step in all.
    channels: int | None
    # The scheme's own grid, where a first or last layer got a wider one.
    widened_from: Grid | None = None
    adaptive: bool = False
    norm_scale: NormScale = NormScale.APART


@dataclass(frozen=True, eq=False)
class Site:
    """One activation quantizer."""

    tensor: Tensor
    grid: Grid
    reason: str
    widened_from: Grid | None = None
    # For a skip: the narrow quantizer that it would share, were it not wider.
    beside: "Site | None" = None
    # The step and zero point, where the runtime prescribes them.
    fixed: tuple[float, int] | None = None
    # The site whose quantizer rounds this tensor too.
    shares: "Site | None" = None


@dataclass
class Plan:
    target: Target
    # By layer name, as all calls of a layer share its kernel.
    kernels: dict[str, KernelPlan] = field(default_factory=dict)
    # Quantizers that only some readers of a tensor use.
    inputs: dict[tuple[Node, Tensor], Site] = field(default_factory=dict)
    # Quantizers that replace a tensor for all of its readers.
    outputs: dict[Tensor, Site] = field(default_factory=dict)
    # The layers that would compute in float, where the target allows none.
    unfit: list[str] = field(default_factory=list)
    # The plan of the same call up to format 2, if that placed its quantizers otherwise. Its weights files need it.
    former: "Plan | None" = None

    def sites(self) -> set[tuple[Node | None, Tensor, Grid]]:
        """Each quantizer's reader, or None for all of them, with its tensor and its grid."""
        returned = {(None, tensor): site for tensor, site in self.outputs.items()}
        return {(*edge, site.grid) for edge, site in (*self.inputs.items(), *returned.items())}


def plan(graph: Graph, settings: Settings, target: Target) -> Plan:
    settings.check_all_match(graph.nodes)
    planner = _Planner(graph, settings, target)
    for rule in settings.rules:
        if {"weight_bits", "narrow_range", "per_channel"}.issuperset(overrides(rule) or {"skip"}) and not any(
            planner.roles[node] is Role.WEIGHTED and matches(rule, node) for node in graph.nodes
        ):
            raise QATError(f"{rule!r} sets how kernels are quantized, but matches no layer that has one.")
    decisions = planner.run()
    if planner.streams.nodes or planner.apart_from_norm:
        former = _Planner(graph, settings, target, as_in_format_2=True).run()
        decisions.former = former if former.sites() != decisions.sites() else None
    return decisions


def _plan_kernel(node: Node, scheme: Scheme, bits: int, target: Target) -> KernelPlan:
    if target.narrow_weights and bits == 8 and not scheme.narrow_range:
        raise QATError(
            f"The target {target.name} has no weight code -128, but {node.name!r} has narrow_range=False. "
            "Leave narrow_range at True."
        )
    kernel = kernel_of(node.op)
    channels = math.prod(getattr(node.op, kernel.name).shape[axis] for axis in kernel.channel_axes)
    grid, asked = (Grid(width, narrow=scheme.narrow_range) for width in (bits, scheme.weight_bits))
    narrow, adaptive = asked if asked != grid else None, scheme.adaptive_rounding and bits < 8
    return KernelPlan(kernel, grid, channels if scheme.per_channel else None, narrow, adaptive)


class _Planner:
    def __init__(self, graph: Graph, settings: Settings, target: Target, *, as_in_format_2: bool = False) -> None:
        self.graph, self.settings, self.target = graph, settings, target
        self.as_in_format_2 = as_in_format_2
        self.streams = FloatStreams(graph, wanted=not (target.integer_only or as_in_format_2))
        self.apart_from_norm: set[str] = set()
        self.roles = {node: role_of(node.op) for node in graph.nodes}
        self.schemes = {node: settings.scheme_for(node) for node in graph.nodes}
        self.plan = Plan(target)
        self.shared: dict[tuple[Tensor, int], Site] = {}
        self.skips: dict[Site, Site] = {}
        self.ends = Ends(graph)
        self.depth = self.ends.before
        self.never_negative: set[Tensor] = set()
        for node in graph.nodes:
            if never_negative(node.op) or self._keeps_sign(node):
                self.never_negative.update(node.outputs)
        # Tensors on their way into a softmax. What is added to those may be a mask of -1e9.
        self.scores: set[Tensor] = set()
        for node in reversed(graph.nodes):
            passes_on = self.roles[node] in (*KEEPS_GRID, Role.ADD, Role.MULTIPLY)
            if is_softmax(node.op) or (passes_on and self.scores.intersection(node.outputs)):
                self.scores.update(node.inputs)

    def run(self) -> Plan:
        chosen = [(node, scheme) for node, scheme in self.schemes.items() if scheme is not None]
        for node, scheme in chosen:
            if self.roles[node] is Role.WEIGHTED:
                bits = self.ends.weight_bits(node, scheme.weight_bits, self.settings)
                kernel, rule = _plan_kernel(node, scheme, bits, self.target), self.settings.rule_for(node)
                if isinstance(rule, TrainedRule) and not scheme.per_channel:
                    kernel = replace(kernel, norm_scale=rule.norm_scale)
                self.plan.kernels.setdefault(node.name, kernel)
            if scheme.activation_bits and self._wants_output(node, scheme):
                tensor = self._after_epilogue(node)
                self.plan.outputs.setdefault(tensor, self._site(node, tensor, scheme.activation_bits, "output"))
        if self.target.quantizes_results:
            self.apart_from_norm = self._plan_norm_scales()
            results = Results(
                self.graph, self.schemes, self.target, self.ends, self.scores, self.streams, self.apart_from_norm
            )
            self._fold_only_fused_norms(results)
            self._quantize_results(results)
            self.plan.unfit = results.unfit()
            return self.plan
        # Adds come last, to find the narrow quantizers that other readers asked for.
        for node, scheme in sorted(chosen, key=lambda pair: self.roles[pair[0]] is Role.ADD):
            reason, tensors = self._integer_inputs(node)
            for tensor in tensors:
                if scheme.activation_bits and "float" in tensor.dtype:
                    self._quantize_input(node, tensor, scheme.activation_bits, reason)
        return self.plan

    def _norms_after_single_steps(self) -> dict[Node, list[Node | None]]:
        """For the first call of each kernel with one step in all, the batch norm after each of its calls."""
        firsts, norms = dict[str, Node](), dict[Node, list[Node | None]]()
        for node in self.graph.nodes:
            if (kernel := self.plan.kernels.get(node.name)) and kernel.channels is None:
                norms.setdefault(firsts.setdefault(node.name, node), []).append(norm_after(self.graph, node, node.op))
        return norms

    def _plan_norm_scales(self) -> set[str]:
        """One step holds a norm's scale only if the kernel trains with it. Gives the layers where it cannot."""
        apart = set()
        for node, norms in self._norms_after_single_steps().items():
            kernel, is_trained = self.plan.kernels[node.name], isinstance(self.settings.rule_for(node), TrainedRule)
            if self.as_in_format_2 or not any(norms):
                continue
            if not is_trained and len({norm and norm.name for norm in norms}) == 1:
                self.plan.kernels[node.name] = replace(kernel, norm_scale=NormScale.IN_KERNEL)
            elif kernel.norm_scale is NormScale.APART:
                apart.add(node.name)
        return apart

    def _fold_only_fused_norms(self, results: Results) -> None:
        for node, norms in self._norms_after_single_steps().items():
            if not (results.fused.issuperset(norms) or isinstance(self.settings.rule_for(node), TrainedRule)):
                self.plan.kernels[node.name] = replace(self.plan.kernels[node.name], norm_scale=NormScale.APART)

    def _quantize_results(self, results: Results) -> None:
        """Give each rounded result the widest grid that a reader wants. Other readers get quantizers of their own."""
        for node in results.forms:
            if self.target.fixed_grid(node.op):
                self.plan.outputs.pop(node.outputs[0], None)
        # The site whose grid each tensor lies on.
        sites: dict[Tensor, Site] = dict(self.plan.outputs)
        for node, form in results.forms.items():
            read = [self._site_read_by(node, tensor, results, sites) for tensor in node.inputs]
            result, grid = node.outputs[0], self.target.activation_grid
            if result in sites:
                continue
            if form is Form.MOVE and read[0]:
                sites[result] = read[0]
            elif result in results.rounded:
                if fixed := self.target.fixed_grid(node.op):
                    site = Site(result, grid(8), "on the grid that the runtime prescribes", fixed=fixed)
                elif results.keeps_grid(node) and read[0]:
                    site = Site(result, read[0].grid, read[0].reason, shares=read[0].shares or read[0])
                else:
                    reason = "shared by a concatenation" if form is Form.CONCATENATE else "result of an integer op"
                    site = Site(result, grid(results.widest_wanted(result, self._wanted_bits)), reason)
                sites[result] = self.plan.outputs[result] = site

    def _site_read_by(self, node: Node, tensor: Tensor, results: Results, sites: dict[Tensor, Site]) -> Site | None:
        site, bits = sites.get(tensor), self._wanted_bits(node, tensor)
        if self.graph.producer.get(tensor) not in results.forms and site is None:
            bits = results.widest_wanted(tensor, self._wanted_bits, [node])
        elif site is None or site.grid.bits <= bits or results.forms[node] is not Form.KERNEL:
            return site
        asker, tensor = self._above_reshapes(node, tensor)
        fresh = Site(tensor, self.target.activation_grid(bits), "input of an integer op")
        self.plan.inputs[asker, tensor] = self.shared.setdefault((tensor, bits), fresh)
        return self.plan.inputs[asker, tensor]

    def _wanted_bits(self, node: Node, tensor: Tensor) -> int:
        """Codes are stored in 8 bits anyway, so only a kernel, or a layer that a rule names, reads fewer."""
        scheme, rule = self.schemes[node], self.settings.rule_for(node)
        named = rule is not None and "activation_bits" in overrides(rule) and self.roles[node] is not Role.ACTIVATION
        if scheme is None or not scheme.activation_bits or not (named or self.roles[node] is Role.WEIGHTED):
            return 8
        return self.ends.activation_bits(node, tensor, scheme.activation_bits, self.settings)

    def _integer_inputs(self, node: Node) -> tuple[str, list[Tensor]]:
        role, inputs = self.roles[node], node.inputs
        same_shape = len({tensor.shape[1:] for tensor in inputs}) == 1
        if role is Role.WEIGHTED:
            return "input of a weighted layer", inputs[:1]
        if node in self.streams.nodes or (role is Role.ADD and node.outputs[0] in self.scores):
            return "", []
        if role is Role.AVERAGE_POOL:
            return "input of an average pool", inputs[:1]
        # A broadcast operand is a bias, a position code or a mask, whose scale would swamp a shared grid.
        if role is Role.ADD and len(inputs) > 1 and same_shape and any(self.depth[t] for t in inputs):
            fused = max(filter(self._fuses_into_add, inputs), key=self.depth.__getitem__, default=None)
            return "skip of a residual add", [tensor for tensor in inputs if tensor is not fused]
        if role is Role.MULTIPLY and len(inputs) == 2 and not same_shape and all(self.depth[t] for t in inputs):
            return "input of a gating multiply", inputs
        return "", []

    def _fuses_into_add(self, tensor: Tensor) -> bool:
        """Whether the kernel that computes `tensor` can do the add too; a quantizer would split them."""
        while (node := self.graph.producer.get(tensor)) and self.graph.sole_consumer(tensor):
            if self.roles[node] is Role.WEIGHTED:
                return True
            # One-input multiplies are constant scales, and are as good as part of the kernel.
            if len(node.inputs) > 1 or self.roles[node] not in (
                Role.BATCH_NORM,
                Role.IDENTITY,
                Role.MULTIPLY,
            ):
                break
            tensor = node.inputs[0]
        return False

    def _wants_output(self, node: Node, scheme: Scheme) -> bool:
        if not scheme.quantize_output or "float" not in node.outputs[0].dtype:
            return False
        rule = self.settings.rule_for(node)
        return self.roles[node] is Role.WEIGHTED or (rule is not None and rule.quantize_output is True)

    def _after_epilogue(self, node: Node) -> Tensor:
        """A layer's output, past the batch norm and activation that a runtime fuses with it."""
        tensor = node.outputs[0]
        for role in (Role.BATCH_NORM, Role.ACTIVATION):
            reader = self.graph.sole_consumer(tensor)
            if reader and self.roles[reader] is role:
                tensor = reader.outputs[0]
        return tensor

    def _quantize_input(self, reader: Node, tensor: Tensor, bits: int, reason: str) -> None:
        if self._already_fits(tensor, bits):
            return
        asker, (reader, tensor) = reader, self._above_reshapes(reader, tensor)
        own = self._site(asker, tensor, bits, reason)
        site = self.shared.setdefault((tensor, bits), own)
        if self.roles[asker] is Role.ADD and own.grid.bits > site.grid.bits:
            site = self.skips.setdefault(site, replace(own, beside=site))
        self.plan.inputs[reader, tensor] = site

    def _above_reshapes(self, reader: Node, tensor: Tensor) -> tuple[Node, Tensor]:
        # Above dropout, so that the range seen in training is the one that ships; above padding, so that the
        # padding can merge into the convolution.
        while (node := self.graph.producer.get(tensor)) and self.graph.sole_consumer(tensor):
            if self.roles[node] not in (Role.IDENTITY, Role.RESHAPE) or node.training or tensor in self.plan.outputs:
                break
            if "float" not in node.inputs[0].dtype:
                break
            reader, tensor = node, node.inputs[0]
        return reader, tensor

    def _already_fits(self, tensor: Tensor, bits: int) -> bool:
        while tensor not in self.plan.outputs:
            node = self.graph.producer.get(tensor)
            if node is None or self.roles[node] not in KEEPS_GRID:
                return False
            tensor = node.inputs[0]
        site = self.plan.outputs[tensor]
        return (site.widened_from or site.grid).bits <= bits

    def _site(self, asker: Node, tensor: Tensor, bits: int, reason: str) -> Site:
        widths = self.ends.activation_bits(asker, tensor, bits, self.settings), bits
        grid, asked = (self.target.activation_grid(width, tensor in self.never_negative) for width in widths)
        return Site(tensor, grid, reason, asked if asked != grid else None)

    def _keeps_sign(self, node: Node) -> bool:
        role = self.roles[node]
        if role in (Role.ADD, Role.MULTIPLY) and len(node.inputs) < 2:
            return False  # The other operand is a constant of unknown sign.
        keeps = role in (*KEEPS_GRID, Role.AVERAGE_POOL, Role.CONCATENATE, Role.ADD, Role.MULTIPLY)
        return keeps and self.never_negative.issuperset(node.inputs)
