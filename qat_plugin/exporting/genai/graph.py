"""A decoder with the inputs and outputs that ONNX Runtime GenAI expects."""

from dataclasses import replace

from qat_plugin.exporting.job import Job
from qat_plugin.exporting.signature import Input
from qat_plugin.ir.decoder import Attend, Decoder, LastToken, Positions
from qat_plugin.ir.program import Instruction, Program, Value

INPUT_NAMES = {
    "input_ids": "input_ids",
    "attention_mask": "attention_mask",
    "past_key_names": "past_key_values.%d.key",
    "past_value_names": "past_key_values.%d.value",
}
OUTPUT_NAMES = {"logits": "logits", "present_key_names": "present.%d.key", "present_value_names": "present.%d.value"}


def with_cache(job: Job, decoder: Decoder) -> Job:
    program = decoder.program
    old_tokens, old_positions = program.inputs
    tokens = Value((None, None), old_tokens.dtype, INPUT_NAMES["input_ids"])
    mask = Value((None, None), "int64", INPUT_NAMES["attention_mask"])
    positions = Value((None, None), "int64")
    # The runtime tells by this shape that only the last token has logits.
    logits = Value((None, 1, decoder.vocabulary_size))
    new = {old_tokens: tokens, old_positions: positions, program.outputs[0]: logits}
    inputs = [tokens, mask]
    outputs = {OUTPUT_NAMES["logits"]: logits}
    nodes = [Instruction("positions", Positions(), [tokens, mask], [positions])]
    for node in program.nodes:
        read = [new.get(value, value) for value in node.inputs]
        written = [new.get(value, value) for value in node.outputs]
        if isinstance(node.op, Attend):
            layer = len(outputs) // 2
            shape = None, node.op.key_heads, None, node.op.head_size
            for kind in "key", "value":
                inputs.append(Value(shape, name=INPUT_NAMES[f"past_{kind}_names"] % layer))
                written.append(outputs.setdefault(OUTPUT_NAMES[f"present_{kind}_names"] % layer, Value(shape)))
            read += inputs[-2:]
        if isinstance(node.op, Attend | LastToken):
            read += [tokens, mask]
        nodes.append(replace(node, inputs=read, outputs=written))
    return replace(
        job,
        program=Program(inputs, list(outputs.values()), nodes),
        inputs=[Input(value.name, value.shape, value.dtype) for value in inputs],
        output_names=list(outputs),
    )
