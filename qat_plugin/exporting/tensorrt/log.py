"""Read from the builder's verbose log which layers it made in INT8. Nothing else tells without a GPU."""

import re
from collections import defaultdict
from collections.abc import Iterable

# The tag that the ONNX writer puts before the name of each convolution and matrix product.
_TAG = re.compile(r"qat/weighted_\d+/")
_COMPILER_LINE = re.compile(
    r"^Name: .*?, LayerType: (?P<type>\w+), Inputs: (?P<reads>.*?), Outputs: .*Metadata: (?P<ops>.*)"
)
_CLASSIC_LINE = re.compile(r"^Layer\((?P<type>\w+)\): (?P<ops>.*?), Tactic: \w+, (?P<reads>.*?) ->")
_TYPE = re.compile(r"Datatype: (\w+)|\((\w+)\[")
# Layers that prepare an op's input or finish its output, and carry its name as well.
_HELPERS = {"kgen", "Reformat", "NoOp", "Shuffle", "Constant", "Myelin", "memcpy", "reshape", "shape_call"}


def tag_of(op_name: str) -> str:
    return _TAG.findall(op_name)[0]


def input_types(messages: Iterable[str]) -> dict[str, str]:
    """By tag, the type that each op's kernel reads: "Int8" only if all of its kernels do."""
    kernels: dict[str, list[str]] = defaultdict(list)
    helpers: dict[str, list[str]] = defaultdict(list)
    for line in (line for message in messages for line in message.splitlines()):
        if match := _COMPILER_LINE.match(line) or _CLASSIC_LINE.match(line):
            types = ["".join(groups) for groups in _TYPE.findall(match["reads"])]
            for tag in set(_TAG.findall(match["ops"])):
                if match["type"] in _HELPERS:
                    helpers[tag] += types
                elif types:
                    kernels[tag].append(types[0])
    found = {tag: next((kind for kind in types if kind != "Int8"), "Int8") for tag, types in kernels.items()}
    # A very small product gets no kernel of its own, and is generated inside a neighbour's.
    return {tag: "Int8" if "Int8" in types else types[0] for tag, types in helpers.items() if types} | found
