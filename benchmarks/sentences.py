"""A pretrained sentence encoder in ONNX Runtime, beside the runtime's own dynamic quantization."""

import argparse
import tempfile
from pathlib import Path

import keras
import numpy as np
import pretrained
import side_by_side
from onnxruntime import quantization
from pretrained import rows

import qat_plugin as qat
from qat_plugin.tables import text_table

_NEIGHBOURS = 10
_TIMED_LENGTHS = 16, 64, 256


def encoder() -> keras.Model:
    """It takes sentences without padding, and gives the mean of their tokens as a unit vector."""
    backbone = pretrained.models.BertBackbone.from_preset("hf://sentence-transformers/all-MiniLM-L6-v2")
    inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in backbone.input}
    tokens = backbone(inputs)["sequence_output"]
    return keras.Model(inputs, keras.layers.UnitNormalization()(keras.ops.mean(tokens, axis=1)))


def sentences(file: Path) -> list[dict[str, np.ndarray]]:
    padded, _ = pretrained.sst2(file)
    padded["segment_ids"] = np.zeros_like(padded["token_ids"])
    lengths = padded["padding_mask"].sum(1)
    return [rows(padded, np.s_[index : index + 1, :length]) for index, length in enumerate(lengths)]


def nearest(embeddings: np.ndarray) -> np.ndarray:
    similarities = embeddings @ embeddings.T
    np.fill_diagonal(similarities, -np.inf)
    return np.argsort(-similarities)[:, :_NEIGHBOURS]


def scored(embeddings: np.ndarray, expected: np.ndarray) -> list[str]:
    """The mean cosine to the float embedding, and the share of its nearest sentences that are found again."""
    found = [np.isin(ours, theirs) for ours, theirs in zip(nearest(embeddings), nearest(expected), strict=True)]
    return [f"{(embeddings * expected).sum(1).mean():.4f}", f"{np.mean(found):.3f}"]


def write_files(folder: Path) -> dict[str, Path]:
    paths = {name: folder / f"{name}.onnx" for name in ("float", "quantize_dynamic", "w8", "w8, assume_vnni")}
    qmodel = qat.quantize(encoder(), "w8", target="onnxruntime")
    side_by_side.write_float_onnx(qmodel, paths["float"])
    quantization.quantize_dynamic(paths["float"], paths["quantize_dynamic"])
    qat.export(qmodel, paths["w8"], format="onnx")
    qat.export(qmodel, paths["w8, assume_vnni"], format="onnx", assume_vnni=True)
    return paths


def compare(paths: dict[str, Path], file: Path) -> None:
    test = sentences(file)
    runs = {name: side_by_side.opened(path) for name, path in paths.items()}
    embeddings = {name: np.concatenate(list(map(run, test))) for name, run in runs.items()}
    text = keras.tree.map_structure(lambda *parts: np.concatenate(parts, 1), *test)
    speeds = [side_by_side.speeds(runs, rows(text, np.s_[:, :length])) for length in _TIMED_LENGTHS]
    table = []
    for name in [*runs][1:]:
        size = paths[name].stat().st_size / paths["float"].stat().st_size
        ratios = [f"{each[name]:.2f}" for each in speeds]
        table.append([name, *scored(embeddings[name], embeddings["float"]), f"{size:.3f}", *ratios])
    at_lengths = [f"× float speed, {length} tokens" for length in _TIMED_LENGTHS]
    print(text_table(["File", "Cosine", f"Recall at {_NEIGHBOURS}", "× float size", *at_lengths], table))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", type=Path, help="each line has a label and then a sentence, as in SST-2")
    options = parser.parse_args()
    keras.config.disable_interactive_logging()
    with tempfile.TemporaryDirectory() as folder:
        compare(write_files(Path(folder)), options.sentences)


if __name__ == "__main__":
    main()
