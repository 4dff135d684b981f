"""Keep the zeros of a pruned kernel through training."""

from typing import Any

from keras import ops

from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.numerics.sparsity import is_pruned, masks_of, waiting_runs


class MayBePruned(KernelWrapper):
    """Its record says whether the kernel is pruned, and which empty rows or columns are only waiting to be learned."""

    @property
    def is_pruned(self) -> bool:
        return bool(self.record.get("pruned"))

    def notice_pruning(self) -> None:
        kernel = ops.convert_to_numpy(ops.cast(self.kernel, "float32"))
        waiting = waiting_runs(kernel, self.channel_axes)
        if is_pruned(kernel, self.channel_axes, waiting):
            self.note(pruned=True, waiting=waiting)
        else:
            self.note(pruned=None, waiting=None)

    def review_pruning(self) -> None:
        """A mark without `waiting` is from a release that took empty rows and columns for pruning too."""
        if self.is_pruned and "waiting" not in self.record:
            self.notice_pruning()

    def exact_kernel(self) -> Any:
        """A pruned weight gets no gradient and so stays zero, which makes the kernel its own mask."""
        kernel = super().exact_kernel()
        if not self.is_pruned:
            return kernel
        free = ops.not_equal(self.kernel, 0)
        for waiting in masks_of(self.record.get("waiting", ()), self.kernel.shape):
            free = ops.logical_or(free, waiting)
        return ops.where(free, kernel, 0.0)
