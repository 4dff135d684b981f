"""Which ops an engine runs quantized, by the engine inspector or, without a GPU, the builder's verbose log."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

# What stands before the name of each convolution and matrix product.
TAG = re.compile(r"qat/weighted_\d+/")
# The same for attention's first product, and for either of its two products.
ATTENTION = re.compile(r"qat/scores_\d+/")
ATTENTION_PART = re.compile(r"qat/(scores|attended)_\d+/")
_FUSED_ATTENTION = re.compile("_gemm_mha")
_INTEGER_TYPES = INT8, INT4, FP8, FP4 = "Int8", "Int4", "FP8", "FP4"
# Of an op that is in the engine, but whose kernel is not described.
UNTOLD = "untold"
_COMPILER_LINE = re.compile(
    r"Name: (?P<name>.*?), LayerType: (?P<kind>\w+), Inputs: (?P<reads>.*?), Outputs: (.*Metadata: (?P<metadata>.*))?"
)
_CLASSIC_LINE = re.compile(r"Layer\((?P<kind>\w+)\): (?P<name>.*?), Tactic: \w+, (?P<reads>.*?) ->(?P<metadata>)")
_DESCRIBED_TYPE = re.compile(r"Datatype: ([^,}]*)|\((\w+)\[")
# A type is one word in some versions, and in others part of a sentence on the memory layout.
_TYPE_NAMES = {"FP32": "Float", "FP16": "Half", "BF16": "BFloat16", "INT8": INT8, "INT32": "Int32", "FP4E2M1": FP4}
_TYPE = re.compile(rf"\b({'|'.join([*_TYPE_NAMES, *_TYPE_NAMES.values()])}|U?Int\d+|FP\d|Bool)\b")
_TACTICS = {"_i8i8": INT8, "_i8f32": INT8, "_f16f16": "Half", "_f32f32": "Float"}
# Layers that prepare an op's input or finish its output, and carry its name as well.
_HELPERS = re.compile(
    "kgen|memcpy|reshape|shape_call|Activation|Cast|Constant|ElementWise|NoOp|PointWise.*|Reformat|Scale|Shuffle|Slice"
)
# A whole subgraph as one layer. Its inputs say nothing of the kernels inside.
_SUBGRAPH = "Myelin"


@dataclass(frozen=True)
class _Layer:
    kind: str
    # Its name and metadata, which list all the ops that were merged into it.
    ops: str
    input_types: list[str]


def from_log(messages: Iterable[str]) -> dict[str, str]:
    """By tag, the type that each op's kernel reads. It is a quantized type only if all of the op's kernels read one."""
    return _types_by_tag(_logged_layers(messages))


def fused_attention(messages: Iterable[str]) -> dict[str, str]:
    """By the tag of its first product, the type that each fused kernel reads."""
    fused = (layer for layer in _logged_layers(messages) if _FUSED_ATTENTION.match(layer.ops) and layer.input_types)
    return {tag: _first_quantized_type(layer.input_types) for layer in fused for tag in ATTENTION.findall(layer.ops)}


def _first_quantized_type(types: list[str]) -> str:
    return next((kind for kind in types if kind in _INTEGER_TYPES), types[0])


def from_inspector(information: str) -> dict[str, str]:
    """The same, from the inspector's JSON."""
    layers = []
    for layer in json.loads(information, strict=False)["Layers"]:
        # Without detailed profiling, a layer is only its name.
        layer = layer if isinstance(layer, dict) else {"Name": layer, "LayerType": _SUBGRAPH}
        described = [tensor.get("Datatype") or tensor.get("Format/Datatype", "") for tensor in layer.get("Inputs", ())]
        # Where the formats are left open, the weights' type or the kernel's name may still tell.
        types = _types(described) or _types([layer.get("Weights", {}).get("Type", "")])
        types = types or [kind for mark, kind in _TACTICS.items() if mark in layer.get("TacticName", "")]
        layers.append(_Layer(layer["LayerType"], layer["Name"] + layer.get("Metadata", ""), types))
    return _types_by_tag(layers)


def _logged_layers(messages: Iterable[str]) -> Iterator[_Layer]:
    # Not `splitlines`, which also splits at the control characters that join the parts of the metadata.
    for line in (line for message in messages for line in message.split("\n")):
        if match := _COMPILER_LINE.match(line) or _CLASSIC_LINE.match(line):
            described = map("".join, _DESCRIBED_TYPE.findall(match["reads"]))
            yield _Layer(match["kind"], match["name"] + (match["metadata"] or ""), _types(described))


def _types(descriptions: Iterable[str]) -> list[str]:
    return [_TYPE_NAMES.get(match[1], match[1]) for match in map(_TYPE.search, descriptions) if match]


def _types_by_tag(layers: Iterable[_Layer]) -> dict[str, str]:
    kernels: dict[str, list[str]] = defaultdict(list)
    helpers: dict[str, list[str]] = defaultdict(list)
    untold = {}
    for layer in layers:
        for tag in set(TAG.findall(layer.ops)):
            if _HELPERS.fullmatch(layer.kind):
                helpers[tag] += layer.input_types
            elif layer.kind == _SUBGRAPH or not layer.input_types:
                untold[tag] = UNTOLD
            else:
                # A kernel on INT4 weights reads floats first.
                kernels[tag].append(INT4 if INT4 in layer.input_types else layer.input_types[0])
    found = {
        tag: next((kind for kind in types if kind not in _INTEGER_TYPES), types[0]) for tag, types in kernels.items()
    }
    # A very small product gets no kernel of its own, and is generated inside a neighbour's.
    return {tag: _first_quantized_type(types) for tag, types in helpers.items() if types} | untold | found
