"""The instructions that a writer leaves to a converter.

They go into one TensorFlow function, whose inputs and outputs are the tensors that they share with the writer's ops.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from qat_plugin.exporting.job import Job
from qat_plugin.exporting.tf_graph import constant_function
from qat_plugin.ir.program import Instruction, Shape


@dataclass(frozen=True)
class Leftover:
    node: Instruction
    # The writer's names for the tensors, with the shapes of those that it reads.
    inputs: list[tuple[str, Shape]]
    outputs: list[str]
    # The name of its quantized kernel, if that is to be an input too. Otherwise the kernel is a float constant.
    kernel: str | None = None


def function_of(
    job: Job, leftovers: Sequence[Leftover], wanted: Sequence[str], **options: bool
) -> tuple[Any, list[str]]:
    """The function that computes the `wanted` ones of their outputs, and the names of its inputs."""
    made = {name: value for each in leftovers for name, value in zip(each.outputs, each.node.outputs, strict=True)}
    specs: dict[str, tuple[Shape, str]] = {}
    for each in leftovers:
        for (name, shape), value in zip(each.inputs, each.node.inputs, strict=True):
            if name not in made:
                specs[name] = shape, value.dtype
        if each.kernel:
            specs[each.kernel] = each.node.op.layout.shape, "float32"

    def compute(placeholders: Sequence[Any]) -> list[Any]:
        tensors = dict(zip(specs, placeholders, strict=True))
        for each in leftovers:
            op = each.node.op
            kernel = {}
            if getattr(op, "format", None):
                kernel["kernel"] = tensors[each.kernel] if each.kernel else tf.constant(op.kernel.values())
            results = op.call(*(tensors[name] for name, _ in each.inputs), **kernel)
            tensors.update(zip(each.outputs, results, strict=True))
        return [tf.cast(tensors[name], made[name].dtype) for name in wanted]

    signature = [tf.TensorSpec(*spec, f"input_{index}") for index, spec in enumerate(specs.values())]
    return constant_function(job, compute, signature, **options), list(specs)
