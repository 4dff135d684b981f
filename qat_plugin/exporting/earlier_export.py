"""Tell what this package wrote from what a user did, by its content. Only the first may be replaced."""

import mmap
import re
import zipfile
from pathlib import Path
from typing import Any

TFTRT_MANIFEST = Path("assets", "qat_plugin_tftrt_graph.json")
# TensorFlow keeps this folder for what its own loader does not read.
SAVED_METADATA = Path("assets.extra", "qat_plugin_metadata.json")
NETWORK_NAME = "qat_plugin"
GENAI_CONFIG = "genai_config.json"
GENAI_MODEL = "model.onnx"

_HEAD_BYTES = 1 << 16
# How each kind of file has begun, in every release.
_BEGINNINGS = {
    "ONNX": rb"\x08.\x12\x0aqat_plugin",
    "StableHLO": rb'module \{\r?\n  func\.func @main\(%arg0[^\n]*\n    %0 = "stablehlo\.',
    "C array": rb"// A model for LiteRT Micro, written by qat_plugin\.",
    "report": rb"\s*<!DOCTYPE html>.*: quantization report</title>",
}
# A flatbuffer stores a string with its length in front.
_LITERT_DESCRIPTION = b"\x0a\x00\x00\x00qat_plugin\x00"
_OF_GENAI = {GENAI_CONFIG, GENAI_MODEL, f"{GENAI_MODEL}.data", "tokenizer.json", "tokenizer_config.json"}
_OF_A_SAVED_MODEL = re.compile(
    r"saved_model\.pb|fingerprint\.pb|debug/saved_model_debug_info\.pb|variables/variables\.(index|data-\d+-of-\d+)"
)


def is_exported_file(path: Path) -> bool:
    """An empty file counts, since nothing is lost with it."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if not head or any(re.match(beginning, head, re.DOTALL) for beginning in _BEGINNINGS.values()):
        return True
    if head[4:8] == b"TFL3":
        return mentions(path, _LITERT_DESCRIPTION)
    if head[1:4] == b"trt":
        # An engine has its network's name, and those of its layers.
        return mentions(path, NETWORK_NAME.encode()) or mentions(path, b"qat/")
    return _holds_reference_outputs(path)


def mentions(path: Path, text: bytes) -> bool:
    if not (path.is_file() and path.stat().st_size):
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(text) >= 0


def _holds_reference_outputs(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return {"version.npy", "allowed_error.npy"} <= set(archive.namelist())
    except zipfile.BadZipFile:
        return False


def foreign_entry(folder: Path) -> Path | None:
    """Something in the folder that no export wrote, if there is any."""
    entries = sorted(entry.relative_to(folder) for entry in folder.rglob("*") if entry.name != ".DS_Store")
    if (folder / GENAI_CONFIG).is_file() and is_exported_file(folder / GENAI_MODEL):
        return next((x for x in entries if x.as_posix() not in _OF_GENAI or (folder / x).is_symlink()), None)
    assets = _assets_of_export(folder / "saved_model.pb")
    for entry in entries:
        if assets is None or (folder / entry).is_symlink():
            return entry
        if (folder / entry).is_dir():
            is_own = entry.as_posix() in ("assets", "assets.extra", "debug", "variables")
        else:
            is_own = entry in assets or bool(_OF_A_SAVED_MODEL.fullmatch(entry.as_posix()))
        if not is_own:
            return entry
    return None


def _assets_of_export(file: Path) -> set[Path] | None:
    """None unless the file is the graph of a SavedModel that `saved_model.save_function` wrote."""
    if not file.is_file():
        return None
    from google.protobuf.message import DecodeError
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    try:
        graphs = SavedModel.FromString(file.read_bytes()).meta_graphs
    except DecodeError:
        return None
    if len(graphs) != 1 or not _serves_our_function(graphs[0].object_graph_def.nodes):
        return None
    return {TFTRT_MANIFEST, SAVED_METADATA, *(Path("assets", asset.filename) for asset in graphs[0].asset_file_def)}


def _serves_our_function(objects: Any) -> bool:
    """The first object is the model itself. A user's module around an export has our function further down."""
    served = [objects[child.node_id] for root in objects[:1] for child in root.children if child.local_name == "serve"]
    return any(name.startswith("__inference_by_structure_") for x in served for name in x.function.concrete_functions)
