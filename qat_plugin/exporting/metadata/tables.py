"""The tables of LiteRT's metadata schema that we fill in.

LiteRT ships no code for this schema, and MediaPipe, which does, is far larger than all of LiteRT.
"""

from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np

# Each table's fields in the schema's order, as far as the last one that we use. A union is a type and then a table.
_FIELDS = {
    "ModelMetadata": "name description version subgraph_metadata author license associated_files min_parser_version",
    "SubGraphMetadata": "name description input_tensor_metadata output_tensor_metadata",
    "TensorMetadata": "name description dimension_names content process_units stats associated_files",
    "Content": "content_properties_type content_properties",
    "FeatureProperties": "",
    "ImageProperties": "color_space",
    "ProcessUnit": "options_type options",
    "NormalizationOptions": "mean std",
    "ScoreThresholdingOptions": "global_score_threshold",
    "AssociatedFile": "name description type",
}
# Each table's number in the union that it is a member of.
UNION_TYPES = {"FeatureProperties": 1, "ImageProperties": 2, "NormalizationOptions": 1, "ScoreThresholdingOptions": 3}
COLOR_SPACES = {"UNKNOWN": 0, "RGB": 1, "GRAYSCALE": 2}
FILE_TYPES = {"DESCRIPTIONS": 1, "TENSOR_AXIS_LABELS": 2}


@dataclass(frozen=True)
class Table:
    """A field is a text, an enum's number, a float, an array of floats, a table or a list of tables."""

    kind: str
    fields: dict[str, Any]


def table(kind: str, **fields: Any) -> Table:
    return Table(kind, fields)


def serialized(root: Table) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(_offset(builder, root), file_identifier=b"M001")
    return bytes(builder.Output())


def _offset(builder: flatbuffers.Builder, value: Any) -> int:
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value.astype(np.float32))
    if isinstance(value, Table):
        return _table_offset(builder, value)
    items = [_offset(builder, item) for item in value]
    builder.StartVector(4, len(items), 4)
    for item in reversed(items):
        builder.PrependUOffsetTRelative(item)
    return builder.EndVector()


def _table_offset(builder: flatbuffers.Builder, source: Table) -> int:
    names = _FIELDS[source.kind].split()
    values = {names.index(name): value for name, value in source.fields.items()}
    offsets = {slot: _offset(builder, value) for slot, value in values.items() if not isinstance(value, int | float)}
    builder.StartObject(len(names))
    for slot, value in values.items():
        if slot in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offsets[slot], 0)
        elif isinstance(value, float):
            builder.PrependFloat32Slot(slot, value, 0)
        else:
            builder.PrependUint8Slot(slot, value, 0)
    return builder.EndObject()
