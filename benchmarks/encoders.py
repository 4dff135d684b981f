"""Pretrained encoders at W8A8 and in FP8, by calibration alone: their accuracy, and DistilBERT's files."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pretrained
import side_by_side
import tensorflow as tf
from onnxruntime import quantization
from pretrained import guarded, rows

import qat_plugin as qat
from qat_plugin.tables import text_table

_CALIBRATION_IMAGES, _CALIBRATION_SENTENCES = 32, 128
_SCHEMES = {
    "onnxruntime": {"default": None, "w8a8": "w8a8", "w7a8": "w7a8"},
    "litert": {"w8a8": "w8a8", "w8": "w8"},
}


def scored(scores: np.ndarray, expected: np.ndarray, labels: np.ndarray) -> list[str]:
    ours, theirs = (np.asarray(keras.ops.log_softmax(each)) for each in (scores, expected))
    divergence = (np.exp(theirs) * (theirs - ours)).sum(-1).mean()
    shares = (np.mean(scores.argmax(-1) == other) for other in (labels, expected.argmax(-1)))
    return [*(f"{share:.2%}" for share in shares), f"{divergence:.4f}"]


def vit(options: argparse.Namespace) -> None:
    model, (x, labels) = pretrained.vit(), pretrained.imagenet(options.data)
    train, test, labels = x[:_CALIBRATION_IMAGES], x[_CALIBRATION_IMAGES:], labels[_CALIBRATION_IMAGES:]
    expected = model.predict(test)
    table = [["float", *scored(expected, expected, labels), ""]]
    for scheme in options.schemes:
        qmodel, guard = guarded(model, scheme, train)
        table.append([scheme, *scored(qmodel.predict(test), expected, labels), guard])
    print(text_table(["Scheme", "Top-1", "Agreement", "KL", "Guard"], table))


def dinov2(options: argparse.Namespace) -> None:
    model, (x, _) = pretrained.dinov2(), pretrained.imagenet(options.data)
    train, test = x[:_CALIBRATION_IMAGES], x[_CALIBRATION_IMAGES : 3 * _CALIBRATION_IMAGES]
    expected, table = keras.utils.normalize(model.predict(test)), []
    for scheme in options.schemes:
        qmodel, guard = guarded(model, scheme, train)
        table.append([scheme, f"{(keras.utils.normalize(qmodel.predict(test)) * expected).sum(-1).mean():.3f}", guard])
    print(text_table(["Scheme", "Cosine to float", "Guard"], table))


def onnx_files(_: keras.Model, qmodel: keras.Model, train: Any, folder: Path) -> dict[str, Path]:
    """The runtime's own are its dynamic quantization, which it recommends for transformers, and its static one."""
    paths = {name: folder / f"{name}.onnx" for name in ("float", "own, dynamic", "own, static")}
    side_by_side.write_float_onnx(qmodel, paths["float"], batch_size=1, input_shape=train["token_ids"].shape[1:])
    feeds = (rows(train, [index]) for index in range(_CALIBRATION_SENTENCES))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    quantization.quantize_dynamic(paths["float"], paths["own, dynamic"])
    options = {"activation_type": quantization.QuantType.QUInt8, "op_types_to_quantize": ["MatMul", "Gemm"]}
    quantization.quantize_static(paths["float"], paths["own, static"], Reader(), **options)
    return paths


def litert_files(model: keras.Model, _: keras.Model, train: Any, folder: Path) -> dict[str, Path]:
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    specs = {key: tf.TensorSpec((1, *x.shape[1:]), x.dtype, key) for key, x in train.items()}
    function = tf.function(lambda x: model(x, training=False)).get_concrete_function(specs)
    function = convert_variables_to_constants_v2(function)
    paths = {name: folder / f"{name}.tflite" for name in ("float", "own, dynamic", "own, static")}
    for name, path in paths.items():
        converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
        converter.optimizations = [] if name == "float" else [tf.lite.Optimize.DEFAULT]
        if name == "own, static":
            examples = [keras.tree.flatten(rows(train, [index])) for index in range(_CALIBRATION_SENTENCES)]
            converter.representative_dataset = examples.__iter__
        path.write_bytes(converter.convert())
    return paths


def files_for(model: keras.Model, target: str, train: Any, folder: Path) -> dict[str, Path]:
    """The float file, the runtime's own, and ours."""
    format, suffix, rivals = ("litert", "tflite", litert_files) if target == "litert" else ("onnx", "onnx", onnx_files)
    paths = {}
    for name, scheme in _SCHEMES[target].items():
        qmodel, guard = guarded(model, scheme, train, target=target)
        path, shape = folder / f"{name}.{suffix}", train["token_ids"].shape[1:]
        sizes = {"input_shape": shape, "batch_size": 1}
        paths[f"{name}, guard {guard}"] = qat.export(qmodel, path, format=format, **sizes).path
        if (target, name) == ("litert", "w8a8"):
            paths["w8a8, all integer"] = qat.export(qmodel, folder / "npu.tflite", device="npu", **sizes).path
    return rivals(model, qmodel, train, folder) | paths


def distilbert(options: argparse.Namespace) -> None:
    model, (test, labels) = pretrained.distilbert(), pretrained.sst2(options.data / "sst2-dev.txt")
    train, _ = pretrained.sst2(options.data / "sst2-train.txt")
    train = rows(train, np.random.default_rng(0).permutation(len(train["token_ids"]))[:_CALIBRATION_SENTENCES])
    expected = model.predict(test)
    table = [["float", *scored(expected, expected, labels), ""]]
    for scheme in options.schemes:
        qmodel, guard = guarded(model, scheme, train)
        table.append([scheme, *scored(qmodel.predict(test), expected, labels), guard])
    print(text_table(["Scheme for tensorrt", "Top-1", "Agreement", "KL", "Guard"], table), flush=True)
    for target in options.targets:
        with tempfile.TemporaryDirectory() as folder:
            paths = files_for(model, target, train, Path(folder))
            runs = {name: side_by_side.opened(path) for name, path in paths.items()}
            speeds, table = side_by_side.speeds(runs, rows(test, [0])), []
            for name in [*runs][1:]:
                scores = np.concatenate([runs[name](rows(test, [index])) for index in range(len(labels))])
                size = paths[name].stat().st_size / paths["float"].stat().st_size
                table.append([name, *scored(scores, expected, labels), f"{size:.3f}", f"{speeds[name]:.2f}"])
        print(text_table([target, "Top-1", "Agreement", "KL", "× float size", "× float speed"], table), flush=True)


def main() -> None:
    models = {run.__name__: run for run in (vit, dinov2, distilbert)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=list(models))
    parser.add_argument(
        "data", type=Path, help="ImageNet images named by their class, or sst2-train.txt and sst2-dev.txt"
    )
    parser.add_argument("--schemes", nargs="*", default=["w8a8", "fp8"])
    parser.add_argument("--targets", nargs="*", default=["onnxruntime", "litert"], help="for DistilBERT's files")
    options = parser.parse_args()
    keras.config.disable_interactive_logging()
    models[options.model](options)


if __name__ == "__main__":
    main()
