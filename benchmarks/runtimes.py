"""Size, agreement and latency in LiteRT and ONNX Runtime, beside each runtime's own post-training model and tfmot's.

`build` writes one model's files into a folder. `time` then runs all files in that folder, and wants a quiet machine.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx
import tensorflow as tf
from onnxruntime import InferenceSession, SessionOptions, quantization
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from zoo import stand_in_for_trained

import qat_plugin as qat
from qat_plugin.exporting.litert.runtime import Runner
from qat_plugin.files.tfmot.original import import_tfmot
from qat_plugin.tables import text_table

FILES = {"litert": ("litert", "tflite"), "onnxruntime": ("onnx", "onnx")}


def images(options: argparse.Namespace, split: str, size: tuple[int, int], count: int) -> tuple[np.ndarray, np.ndarray]:
    data = keras.utils.image_dataset_from_directory(
        options.images / split, image_size=size, batch_size=None, seed=0, verbose=False
    )
    x, y = next(data.batch(count).as_numpy_iterator())
    return x * options.scale + options.offset, y


def build(options: argparse.Namespace) -> None:
    keras.utils.set_random_seed(0)
    keras.config.disable_interactive_logging()
    path = Path(options.model)
    model = qat.load_model(path, compile=False) if path.exists() else None
    size = (224, 224) if model is None else model.input_shape[1:3]
    train = images(options, "train", size, 16 if model is None else 256)[0]
    test = images(options, "test", size, options.samples)
    model = model or stand_in_for_trained(options.model, train, classes=1000)
    folder, rows = options.folder / path.stem, []
    for scheme, target in itertools.product(options.schemes, options.targets):
        kind, suffix = FILES[target]
        qmodel = qat.quantize(model, None if scheme == "default" else scheme, calibration_data=train, target=target)
        report = qat.export(qmodel, folder / f"{scheme}.{suffix}", format=kind, validation_data=test)
        if options.assume_vnni and (scheme, kind) == ("w8a8", "onnx"):
            qat.export(qmodel, folder / "w8a8-vnni.onnx", format=kind, assume_vnni=True)
        counts = f"{len(report.integer_layers)} / {len(report.float_layers)}"
        shares = (f"{share:.2%}" for share in (report.top1_agreement, report.accuracy, report.model_accuracy))
        rows.append([target, scheme, counts, f"{report.relative_error:.2%}", *shares])
    header = ["Target", "Scheme", "Integer / float layers", "Output error", "Agreement", "Accuracy", "In Keras"]
    print(text_table(header, rows), flush=True)
    for name, write in RIVALS.items():
        if not (folder / name).exists():
            write(folder / name, model, train, path)


def tflite(model: Any, train: np.ndarray | None = None, *, quantized: bool = False) -> bytes:
    if isinstance(model, keras.Model):
        function = tf.function(lambda x: model(x, training=False)).get_concrete_function(
            tf.TensorSpec(model.input_shape)
        )
        converter = tf.lite.TFLiteConverter.from_concrete_functions([convert_variables_to_constants_v2(function)])
    else:
        converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if quantized:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if train is not None:
        converter.representative_dataset = lambda: ([x[None]] for x in train)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    return converter.convert()


def write_tfmot(path: Path, model: keras.Model, train: np.ndarray, source: Path) -> None:
    """From the Keras 2 twin of the model: an .h5 file beside it, or the same application with the same weights."""
    tfmot = import_tfmot()
    import tf_keras

    try:
        if source.exists():
            twin = tf_keras.models.load_model(source.with_suffix(".h5"), compile=False)
        else:
            twin = getattr(tf_keras.applications, source.name)(
                weights=None, input_shape=train.shape[1:], classifier_activation=None
            )
            twin.set_weights(model.get_weights())
        twin = tfmot.quantization.keras.quantize_model(twin)
    except (AttributeError, OSError, RuntimeError, ValueError) as error:
        print(f"No tfmot model: {str(error)[:200]}")
        return
    twin(train[:8], training=True)
    path.write_bytes(tflite(twin, quantized=True))


def write_float_onnx(path: Path, model: keras.Model, *_: Any) -> None:
    import tf2onnx

    function, signature = tf.function(lambda x: model(x, training=False)), [tf.TensorSpec(model.input_shape, name="x")]
    tf2onnx.convert.from_function(function, signature, opset=17, output_path=str(path))


def write_post_training_onnx(path: Path, _: keras.Model, train: np.ndarray, __: Path) -> None:
    """As ONNX Runtime recommends for x86: preprocessed, Q/DQ, uint8 activations and int8 weights per channel."""
    feeds = iter({"x": x[None]} for x in train)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    quantization.quant_pre_process(path.with_name("float.onnx"), path, skip_symbolic_shape=True)
    quantization.quantize_static(
        onnx.load(path), path, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )


RIVALS: dict[str, Callable[..., Any]] = {
    "float.tflite": lambda path, model, *_: path.write_bytes(tflite(model)),
    "post-training.tflite": lambda path, model, train, _: path.write_bytes(tflite(model, train, quantized=True)),
    "float.onnx": write_float_onnx,
    "post-training.onnx": write_post_training_onnx,
    "tfmot.tflite": write_tfmot,
}


def runner(path: Path) -> Callable[[], Any]:
    """One image on one thread."""
    if path.suffix == ".tflite":
        interpreter = Runner(path.read_bytes())
        x = np.random.default_rng(0).normal(size=interpreter.inputs[0]["shape"]).astype("float32")
        return lambda: interpreter.run_raw([x])
    options = SessionOptions()
    options.intra_op_num_threads = 1
    session = InferenceSession(path, options, ["CPUExecutionProvider"])
    spec = session.get_inputs()[0]
    feed = {spec.name: np.random.default_rng(0).normal(size=(1, *spec.shape[1:])).astype("float32")}
    return lambda: session.run(None, feed)


def time_files(options: argparse.Namespace) -> None:
    rows = []
    for folder, suffix in itertools.product(sorted(options.folder.iterdir()), ("tflite", "onnx")):
        runs = {path: runner(path) for path in sorted(folder.glob(f"*.{suffix}"))}
        seconds: dict[Path, list[float]] = {path: [] for path in runs}
        deadline = time.perf_counter() + options.seconds
        while runs and time.perf_counter() < deadline:
            for path, run in runs.items():
                run()  # Warms the caches, which the others have used since.
                start = time.perf_counter()
                run()
                seconds[path].append(time.perf_counter() - start)
        plain, rival = (folder / f"{name}.{suffix}" for name in ("float", "post-training"))
        for path, own in seconds.items():
            size = path.stat().st_size
            speeds = (f"{np.median(np.divide(seconds[other], own)):.2f}" for other in (plain, rival))
            sizes = f"{size / 1e6:.2f}", f"{size / plain.stat().st_size:.3f}"
            rows.append([folder.name, path.name, *sizes, f"{1000 * np.median(own):.3g}", *speeds])
    print(text_table(["Model", "File", "MB", "× float size", "ms", "× float speed", "× post-training speed"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    builder, timer = commands.add_parser("build"), commands.add_parser("time")
    builder.set_defaults(run=build)
    builder.add_argument(
        "model", help="a model file, or a keras.applications name, which gets random weights at 224 px"
    )
    builder.add_argument("images", type=Path, help="holds train/ and test/, each with one folder a class")
    builder.add_argument("--schemes", nargs="*", default=["default", "w4a8"])
    builder.add_argument("--assume-vnni", action="store_true", help="also write that form of the ONNX file of w8a8")
    builder.add_argument("--targets", nargs="+", default=list(FILES))
    builder.add_argument("--samples", type=int, default=5000, help="test images on which the files are compared")
    builder.add_argument("--scale", type=float, default=1.0, help="pixels 0..255 are multiplied by this")
    builder.add_argument("--offset", type=float, default=0.0, help="and then shifted by this")
    timer.set_defaults(run=time_files)
    timer.add_argument("--seconds", type=float, default=5.0, help="for each model in each runtime")
    for command in builder, timer:
        command.add_argument("folder", type=Path)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
