"""What a format's writer is given, and what it hands back."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qat_plugin.errors import QATError, some
from qat_plugin.exporting.devices.table import Device
from qat_plugin.exporting.metadata.content import Metadata
from qat_plugin.exporting.open_file import OpenFile
from qat_plugin.exporting.signature import BatchSizes, Input, Run
from qat_plugin.ir.decoder import Decoder, Vocabulary
from qat_plugin.ir.ops import Recurrent
from qat_plugin.ir.program import Instruction, Program
from qat_plugin.planning.support import Target
from qat_plugin.planning.targets import TENSORRT

FOR_VNNI = {"Runs on": "ARM, and x86 with VNNI. It is wrong on other x86 CPUs, because of assume_vnni"}
# Each activation quantizer's quantized values, by name and in Keras's layout, and then the file's outputs.
QValues = tuple[dict[str, np.ndarray], list[np.ndarray]]


@dataclass(frozen=True)
class Nesting:
    """The lists and dicts that a model has its inputs, or its outputs, in."""

    pack: Callable[[list[Any]], Any]
    flatten: Callable[[Any], list[Any]]
    # TensorFlow sorts the keys of an OrderedDict, and Keras does not.
    has_tensorflows_order: bool


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str
    program: Program
    inputs: list[Input]
    output_names: list[str]
    batch_sizes: BatchSizes | None
    input_nesting: Nesting
    output_nesting: Nesting
    # For each layer with weights, why it is in float if the file does not have it in integers.
    float_reasons: dict[str, str]
    # The same network without quantization.
    in_float: Callable[[], "Job"]
    float16: bool = False
    allow_fallback: bool = False
    int8_io: bool = False
    int8_weights: bool = False
    # Whether to make each input and output int8 where that loses nothing.
    prefers_int8_io: bool = False
    assume_vnni: bool = False
    will_be_run: bool = False
    target: Target = TENSORRT
    device: Device | None = None
    metadata: Metadata = field(default_factory=Metadata)
    # For a file that generates text, which has this in place of the program.
    decoder: Decoder | None = None
    vocabulary: Vocabulary | None = None

    @property
    def halves_kernels(self) -> bool:
        """That is how OpenVINO is kept from saturating."""
        return bool(self.device and self.device.may_overflow and not self.assume_vnni)

    def require_fixed_sizes(self, result: str = "An engine", *, takes_ranges: bool = False) -> None:
        free = [spec.name for spec in self.inputs if None in spec.shape[1:] and not (takes_ranges and spec.has_ranges)]
        if free:
            raise QATError(
                f"{result} needs fixed sizes, but {free} have free axes. Pass input_shape, as (224, 224, 3)."
            )


@dataclass(frozen=True)
class FloatFile:
    """The same network without quantization, in the same format and runtime."""

    size_bytes: int
    run: OpenFile


@dataclass
class Artifact:
    """A written file, described from the file itself."""

    integer_layers: list[str]
    # Why the runtime does a fully quantized layer in float all the same, by name.
    fallbacks: dict[str, str] = field(default_factory=dict)
    # Why an op runs in float, by name. These give no warning, and include the float ends of an all-integer file.
    float_ops: dict[str, str] = field(default_factory=dict)
    # The layers with weights but no kernel that are integer too.
    integer_ops: list[str] = field(default_factory=list)
    # Runs the file on flat inputs; None where this machine cannot.
    run: Run | None = None
    # Continues a prompt by so many greedy tokens. Gives those, and the logits that each was chosen by.
    generate: Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]] | None = None
    runtime: str = ""
    run_qvalues: Callable[[Sequence[np.ndarray]], QValues] | None = None
    # Milliseconds for one batch of these inputs.
    time: Callable[[Sequence[np.ndarray]], float] | None = None
    batch_sizes: BatchSizes | None = None
    details: dict[str, str] = field(default_factory=dict)
    not_checked: list[str] = field(default_factory=list)
    # By quantizer, how far an integer value may be off where the runtime's arithmetic is coarser than rounding.
    qvalue_errors: dict[str, float] = field(default_factory=dict)
    # Whether the runtime rounds the float inputs of kernels, to 8 bits for each row.
    rounds_inputs: bool = False
    float_file: Callable[[], FloatFile] | None = None
    arena_bytes: int | None = None
    flash_bytes: int | None = None

    def as_a_stand_in(self) -> "Artifact":
        """For a file that needs VNNI, on a CPU without it. What runs is the file's form for every CPU."""
        note = "The file's own kernels and its latency, as this CPU lacks VNNI. Its form without assume_vnni was run."
        return replace(self, float_file=None, not_checked=[*self.not_checked, note])

    def float_layers(self, job: Job) -> dict[str, str]:
        """Why each float layer is in float, by name."""
        integer = {*self.integer_layers, *self.integer_ops}
        with_weights = {name: reason for name, reason in job.float_reasons.items() if name not in integer}
        return with_weights | self.float_ops | self.fallbacks


def op_counts(ops: Iterable[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(ops).most_common())


def packing_note(is_packed: dict[str, bool]) -> dict[str, str]:
    """A line of the report, on the layers of at most 4 bits."""
    note = f"{sum(is_packed.values())} of {len(is_packed)} kernels are stored as two integers per byte"
    if loose := [name for name, done in is_packed.items() if not done]:
        note += f", and the others, such as {loose[0]}, as int8"
    return {"4-bit weights": note} if is_packed else {}


def loops_note(integer: Sequence[Instruction]) -> dict[str, str]:
    names = [node.name for node in integer if isinstance(node.op, Recurrent)]
    return {"Loops": f"{some(names)}: the products are integer, and the gates are float"} if names else {}
