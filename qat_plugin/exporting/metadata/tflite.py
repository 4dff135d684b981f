"""Metadata as LiteRT defines it: a flatbuffer inside the model, and the files that it names in a zip archive behind."""

import io
import re
import zipfile
from collections.abc import Mapping

import numpy as np

from qat_plugin.errors import some, warn
from qat_plugin.exporting.job import Job
from qat_plugin.exporting.litert.flatbuffer import Builder, Tensor
from qat_plugin.exporting.metadata.content import Metadata
from qat_plugin.exporting.metadata.tables import COLOR_SPACES, FILE_TYPES, UNION_TYPES, Table, serialized, table
from qat_plugin.preprocessing import Scaling

_LABELS = "labels.txt"
# It has what the standard fields cannot hold.
_EXACT = "metadata.json"
# What ends a line, or a C string, for some reader.
_BREAKS = re.compile("\r\n|[\0\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
_COLOR_SPACE_OF = {1: "GRAYSCALE", 3: "RGB", 4: "RGB"}


def finished(builder: Builder, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], job: Job) -> bytes:
    """The file, with the job's metadata. A microcontroller gets none there, as it would only take flash."""
    metadata = job.metadata
    if not metadata or (job.device and job.device.is_embedded):
        return builder.finish(inputs, outputs)
    graph = table(
        "SubGraphMetadata",
        input_tensor_metadata=[_input(metadata, index, *end) for index, end in enumerate(inputs.items())],
        output_tensor_metadata=[_output(metadata, index, name) for index, name in enumerate(outputs)],
    )
    model = table(
        "ModelMetadata",
        name=job.name,
        subgraph_metadata=[graph],
        associated_files=[table("AssociatedFile", name=_EXACT, type=FILE_TYPES["DESCRIPTIONS"])],
        min_parser_version="1.0.0",
    )
    content = builder.finish(inputs, outputs, {"TFLITE_METADATA": serialized(model)})
    files = {_EXACT: metadata.as_json()}
    if metadata.class_names:
        files[_LABELS] = _label_file(metadata)
    return _with_archive(content, files)


def _input(metadata: Metadata, index: int, name: str, tensor: Tensor) -> Table:
    scaling = metadata.scaling
    if scaling is None or index != metadata.input:
        return table("TensorMetadata", name=name)
    mean, std = map(np.array, scaling.of_one_length())
    return table(
        "TensorMetadata",
        name=name,
        description=str(scaling),
        content=_content(_properties(scaling, tensor)),
        process_units=[_process_unit(table("NormalizationOptions", mean=mean, std=std))],
    )


def _properties(scaling: Scaling, tensor: Tensor) -> Table:
    channels = tensor.shape[-1] if len(tensor.shape) == 4 else None
    if channels not in _COLOR_SPACE_OF:
        return table("FeatureProperties")
    # The schema has no BGR, and MediaPipe shrinks a photo to one pixel for free sizes. It refuses an unknown space.
    is_misread = scaling.to_bgr or None in tensor.shape[1:]
    space = "UNKNOWN" if is_misread else _COLOR_SPACE_OF[channels]
    return table("ImageProperties", color_space=COLOR_SPACES[space])


def _output(metadata: Metadata, index: int, name: str) -> Table:
    if not metadata.class_names or index != metadata.output:
        return table("TensorMetadata", name=name)
    units = []
    if metadata.threshold is not None:
        units.append(_process_unit(table("ScoreThresholdingOptions", global_score_threshold=metadata.threshold)))
    return table(
        "TensorMetadata",
        name=name,
        content=_content(table("FeatureProperties")),
        process_units=units,
        associated_files=[table("AssociatedFile", name=_LABELS, type=FILE_TYPES["TENSOR_AXIS_LABELS"])],
    )


def _content(properties: Table) -> Table:
    return table("Content", content_properties_type=UNION_TYPES[properties.kind], content_properties=properties)


def _process_unit(options: Table) -> Table:
    return table("ProcessUnit", options_type=UNION_TYPES[options.kind], options=options)


def _label_file(metadata: Metadata) -> str:
    """One line for each score."""
    names = metadata.class_names if metadata.threshold is None else metadata.class_names[1:]
    return "".join(f"{_BREAKS.sub(' ', name)}\n" for name in names)


def _with_archive(content: bytes, files: dict[str, str]) -> bytes:
    """Readers map the files in place, so they are not compressed. They have no date, so that an export repeats."""
    file = io.BytesIO(content)
    file.seek(0, io.SEEK_END)
    with zipfile.ZipFile(file, "w") as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text)
    return file.getvalue()


def warn_of_gaps(metadata: Metadata) -> None:
    """Of what the standard fields cannot hold."""
    exact = f"{_EXACT}, which the file holds as a zip archive does"
    if metadata.scaling and metadata.scaling.to_bgr:
        warn(
            "LiteRT's metadata cannot say that a model takes BGR, so the file has an unknown color space, which "
            f"MediaPipe refuses. The order is in {exact}. For MediaPipe, make the preprocessing part of the model, and "
            'export with the preprocessing "raw".'
        )
    if broken := [repr(name) for name in metadata.class_names if _BREAKS.search(name)]:
        warn(
            f"LiteRT's metadata has one line for each class, so {some(broken)} got a space for each line break. "
            f"The exact names are in {exact}."
        )
