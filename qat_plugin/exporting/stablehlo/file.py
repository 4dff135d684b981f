"""The `stablehlo` format: write it, have StableHLO verify it, and run it in IREE."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tensorflow.compiler.mlir.stablehlo import stablehlo

from qat_plugin.errors import QATError, some
from qat_plugin.exporting.job import Artifact, Job, QValues, packing_note
from qat_plugin.exporting.open_file import OpenFile
from qat_plugin.exporting.stablehlo.builder import Builder, Tensor, activation_type, plain_type
from qat_plugin.exporting.stablehlo.table import clamp, emitter_of
from qat_plugin.exporting.storage import unstored
from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program
from qat_plugin.lowering.integer import lowered
from qat_plugin.planning.flow import IntegerFlow
from qat_plugin.planning.refusals import floats_in_the_middle


class _Function:
    def __init__(self, program: Program) -> None:
        self.builder = Builder()
        self._program = program
        self.inputs = [Tensor(f"%arg{i}", x.shape, plain_type(x.dtype)) for i, x in enumerate(program.inputs)]  # type: ignore[arg-type]
        # By quantizer.
        self.qvalues: dict[str, Tensor] = {}
        results = zip(program.run(self.inputs, self._write), program.outputs, strict=True)
        self.outputs = [self.builder.floats(x) if value.is_float else x for x, value in results]

    def _write(self, node: Instruction, inputs: list[Tensor]) -> list[Tensor]:
        if isinstance(node.op, ops.Quantize):
            return [self._quantize(node, inputs[0])]
        emit = emitter_of(node.op)
        qparams = self._program.qparams_of(node.result)
        assert emit is not None
        result = emit(self.builder, node, inputs)
        return [self.builder.as_type(result, activation_type(qparams)) if qparams else result]

    def _quantize(self, node: Instruction, x: Tensor) -> Tensor:
        op, qparams = node.op, node.op.qparams
        ends = qparams.qvalue(op.bounds, op.qtype)
        if tuple(ends) != (qparams.storage.low, qparams.storage.high):
            x = clamp(self.builder, x, *(ends - qparams.zero_point) * qparams.scale)
        x = self.builder.as_type(x, activation_type(qparams))
        if op.in_model:
            self.qvalues[node.name] = x
        return x

    def text(self) -> str:
        return self.builder.finish(self.inputs, self.outputs)

    def text_with_qvalues(self) -> str:
        """The function with each quantizer's integer values as further outputs."""
        plain = [
            self.builder.op("bitcast_convert", [x], x.shape, "i8" if "<i8" in x.element else "i16")
            for x in self.qvalues.values()
        ]
        return self.builder.finish(self.inputs, [*self.outputs, *plain])


def write(job: Job, path: Path) -> Artifact:
    job.require_fixed_sizes("A stablehlo file")
    program = lowered(job.program)
    _require_rows(program)
    function = _Function(program)
    text = function.text()
    _verify(text)
    path.write_text(text, "ascii")
    kernels = [node for node in job.program.integer_kernels() if not job.program.qparams_of(node.inputs[0]).is_wide]  # type: ignore[union-attr]
    wide = {node.name: "it sums 16-bit integers" for node in job.program.integer_kernels() if node not in kernels}
    floats = IntegerFlow(job.program, job.target).floats
    input_names = ", ".join(spec.name for spec in job.inputs)
    output_names = ", ".join(job.output_names)
    artifact = Artifact(
        [node.name for node in kernels],
        details={
            "Function": f"main({input_names}) -> ({output_names})",
            "Verified by": f"StableHLO {stablehlo.get_current_version()}",
            **packing_note({node.name: False for node in kernels if node.op.format.type.packs}),
        },
        fallbacks={node.name: reason for node, reason in floats_in_the_middle(job.program, job.target).items()} | wide,
        float_ops={node.name: reason for node, reason in floats.items() if node.touches_floats},
        integer_ops=[node.name for node in job.program.nodes if node not in floats],
    )
    if job.will_be_run:
        _open(artifact, job, function, text)
    return artifact


def _require_rows(program: Program) -> None:
    lacking = (node for node in program.nodes if not (isinstance(node.op, ops.Quantize) or emitter_of(node.op)))
    if names := list(dict.fromkeys(f"{node.name!r} ({node.op.origin or type(node.op).__name__})" for node in lacking)):
        raise QATError(
            f'format="stablehlo" has the ops of MobileNets and ResNets, and none for {some(names)}. '
            'Use format="litert".'
        )


def _verify(text: str) -> None:
    # TensorFlow 2.17 has it under the second name.
    serialize = getattr(stablehlo, "serialize_portable_artifact_str", None) or stablehlo.serialize_portable_artifact
    try:
        serialize(text, stablehlo.get_current_version())
    except (ValueError, SystemError) as error:  # TensorFlow 2.17 wraps the first in the second.
        reason = error.__cause__ or error
        raise QATError(f'The verifier of StableHLO refuses the file: {reason}. Use format="litert".') from error


def _open(artifact: Artifact, job: Job, function: _Function, text: str) -> None:
    from qat_plugin.exporting.stablehlo import runtime

    worker = runtime.start_worker()
    count = len(function.outputs)

    def run(file: OpenFile, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return file([x.astype(spec.dtype) for x, spec in zip(inputs, job.inputs, strict=True)])

    def run_qvalues(inputs: Sequence[np.ndarray]) -> QValues:
        results = run(OpenFile(worker, runtime.Runner, function.text_with_qvalues()), inputs)
        return dict(zip(function.qvalues, map(unstored, results[count:]), strict=True)), results[:count]

    artifact.run = functools.partial(run, OpenFile(worker, runtime.Runner, text))
    artifact.runtime = runtime.NAME
    artifact.run_qvalues = run_qvalues
