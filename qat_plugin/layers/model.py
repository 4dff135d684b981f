"""What a quantized model needs beyond Keras's Functional one."""

from typing import Any

from qat_plugin.frontend.fit_call import record_fit_calls
from qat_plugin.frontend.hosting import KeptClass
from qat_plugin.frontend.saving import StockFunctional, calls_in_two_modes, tie_shared_layers, without_fixed_mode
from qat_plugin.layers.loading import Origin, guard_weights
from qat_plugin.layers.widening import Widenable
from qat_plugin.versioning import serializable


@serializable
class Functional(StockFunctional):
    """For a model that calls a layer in two modes, so that its clones share that layer too.

    Named as Keras's class is, because the weights file of a model around this one finds it by that name.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        tie_shared_layers(self)


def equip(model: Any, origin: Origin | None = None) -> None:
    """Finish a quantized model that was just made or opened. Any other is left alone."""
    if not isinstance(model, StockFunctional) or isinstance(model, KeptClass):
        return
    if not any(isinstance(without_fixed_mode(op), Widenable | KeptClass) for op in model.layers):
        return
    if calls_in_two_modes(model):
        tie_shared_layers(model)
        if type(model) is StockFunctional:
            model.__class__ = Functional
    guard_weights(model, origin)
    record_fit_calls(model)
