"""Mend the damage that calibration finds, in the model itself."""

from collections.abc import Callable, Collection

import keras

from qat_plugin.guard.damage import Damage
from qat_plugin.guard.diagnosis import close_look, find_damage
from qat_plugin.guard.examples import Examples
from qat_plugin.guard.mending import cheapest_mends
from qat_plugin.guard.simulation import Rounder
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.lookup import without_dormant
from qat_plugin.layers.mends import Change, Mend, tally
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.numerics.histogram import Histogram
from qat_plugin.tracing.graph import Graph

# One for the kernels, one for the quantizers, and one for damage that those were hiding.
_ROUNDS = 3

Histograms = dict[Quantizer, Histogram]


def mend(
    source: Graph,
    graph: Graph,
    examples: Examples,
    histograms: Histograms,
    *,
    set_ranges_again: Callable[[], Histograms],
    unrounded: Collection[Rounder],
    clips_on_purpose: bool,
) -> Damage | None:
    """Returns the damage that is left.

    `source` has the model's own layers, and `graph` is its copy in float32. Both get the mends. The kernels in
    `unrounded` are judged as if in float.
    """
    own = {copy.op: node.op for node, copy in zip(source.nodes, graph.nodes, strict=True)}
    judged = graph.with_ops(lambda node: node.op.layer if node.op in unrounded else node.op)
    made: dict[Rounder, Mend] = {}
    damage = None
    for _ in range(_ROUNDS):
        diagnosis = close_look(without_dormant(judged), examples)
        if diagnosis is None:
            break
        is_wanted = diagnosis.may_be_mended() and not (clips_on_purpose and diagnosis.is_from_a_wrong_range())
        costly = sum(each.change is not Change.FULL_RANGE for each in made.values())
        mends = cheapest_mends(diagnosis, examples.small_sample(), histograms, costly) if is_wanted else {}
        if not mends:
            damage = diagnosis.damage(after_mending=True)
            break
        made |= mends
        for layer, each in mends.items():
            layer.set_mend(each)
            own[layer].set_mend(each)
        if all(isinstance(layer, KernelWrapper) for layer in mends):
            histograms = set_ranges_again()
        for layer in made.keys() & histograms.keys():
            layer.set_scale(*histograms[layer].scale_and_zero_point(layer.qtype, "max"))
    else:
        damage = find_damage(without_dormant(judged), examples, after_mending=True)
    if made and keras.config.is_interactive_logging_enabled():
        print(f"Calibration mended damage, with {tally(made.values())}. summary(qmodel) shows the cost.")
    return damage
