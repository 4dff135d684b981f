"""The quantizer of a residual skip, beside the narrower one through which a kernel reads the same tensor."""

import weakref
from typing import Any

from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.versioning import serializable


@serializable
class SkipQuantizer(ActivationQuantizer):
    """A weights file numbers layers by class. With a class of its own, this one shifts no other's number.

    So the file of a model whose skips shared the narrow quantizer still loads, and this one copies that one.
    """

    # Weak, or Keras would save that layer inside this one.
    _narrow: "weakref.ref[ActivationQuantizer] | None" = None
    _absent_from_file = False

    def stand_beside(self, narrow: ActivationQuantizer) -> None:
        self._narrow = weakref.ref(narrow)
        # Either of the two may be loaded first.
        narrow.after_loading = weakref.WeakMethod(self._copy_narrow)

    def load_own_variables(self, store: Any) -> None:
        self._absent_from_file = self._narrow is not None and not list(store.keys())
        if self._absent_from_file:
            self.narrow_again()
            self._copy_narrow()
        else:
            super().load_own_variables(store)

    def _copy_narrow(self) -> None:
        if self._absent_from_file and self._narrow and (narrow := self._narrow()) and narrow.has_range():
            self.set_step(narrow.step())
