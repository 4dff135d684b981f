"""What an emitter is given."""

from collections.abc import Callable
from dataclasses import dataclass

from qat_plugin.exporting.devices.table import Device
from qat_plugin.exporting.litert.flatbuffer import Builder, Tensor
from qat_plugin.exporting.worker import Worker
from qat_plugin.ir.program import Instruction, Shape
from qat_plugin.numerics.qtype import QParams


@dataclass(frozen=True)
class Request:
    """Write `node` on these inputs, with its result quantized by `qparams`."""

    builder: Builder
    worker: Worker
    node: Instruction
    inputs: list[Tensor]
    qparams: QParams
    # The schema's number of the activation that the op is to do as well.
    fused: int = 0
    packs: bool = False
    # Whether another instruction has the same kernel.
    shares_kernel: bool = False
    device: Device | None = None

    @property
    def x(self) -> Tensor:
        return self.inputs[0]

    @property
    def shape(self) -> Shape:
        return self.node.result.shape


Emitter = Callable[[Request], Tensor]
