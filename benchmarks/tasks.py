"""Six kinds of model at W8A8, each by its own metric: in float, in our three files, and in the TFLite converter's.

Every contender calibrates on the same training examples, and is scored on examples made from the test images. With
`--holdout` it is scored on other training images, which is for choosing settings.
"""

import argparse
import functools
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import shipping
import tensorflow as tf
from class_folders import read_images, with_tensorflow
from task_data import Examples
from task_models import TASKS, Task

import qat_plugin as qat
from qat_plugin.tables import text_table

BATCH, CALIBRATION = 32, 4096
# Of the fine-tuning.
RATE = 3e-5
# Of images.
TRAINING, SCORED = 20_000, 5_000
TARGETS = ("litert", "onnxruntime", "tensorrt")
COLUMNS = ("float", *TARGETS, "converter")
# A file's outputs, and what must be said of how it was made.
Outputs = tuple[np.ndarray, str]


def splits(images: Path, cache: Path, holdout: bool) -> list[Examples]:
    """For training, and for the scores."""
    path = cache / "images.npz"
    if not path.exists():
        read = functools.partial(read_images, decode=with_tensorflow)
        np.savez(path, *read(images / "train", TRAINING + SCORED), *read(images / "test", SCORED))
    with np.load(path) as file:
        x, y, *test = file.values()
    pairs = (x[:TRAINING], y[:TRAINING]), (x[TRAINING:], y[TRAINING:]) if holdout else test
    return [(pixels.astype("float32"), classes) for pixels, classes in pairs]


def fit(model: keras.Model, task: Task, train: Examples, steps: int, rate: float, *callbacks: object) -> None:
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps)), task.loss)
    batches = tf.data.Dataset.from_tensor_slices(train).shuffle(2048, seed=0).repeat().batch(BATCH)
    model.fit(batches, steps_per_epoch=steps, callbacks=list(callbacks), shuffle=False, verbose=0)


@functools.lru_cache(maxsize=1)
def _prepared(
    name: str, images: Path, cache: Path, holdout: bool
) -> tuple[keras.Model, Examples, Examples, np.ndarray]:
    """The float model, the examples for training and for the scores, and its outputs on those."""
    task = TASKS[name]
    train, scored = (task.examples(*split) for split in splits(images, cache, holdout))
    keras.utils.set_random_seed(0)
    weights = cache / f"{name}.weights.h5"
    if not weights.exists():
        trained = task.build(train[0])
        fit(trained, task, train, task.steps, 5e-3)
        trained.save_weights(weights)
    model = task.build(train[0])
    model.load_weights(weights)
    return model, train, scored, model.predict(scored[0], 250, verbose=0)


def ours(model: keras.Model, task: Task, train: Examples, x: np.ndarray, target: str, steps: int) -> Outputs:
    keras.utils.set_random_seed(0)
    calibration = train[0][:CALIBRATION]
    qmodel = qat.quantize(model, "w8a8", calibration_data=calibration, target=target, keep_class=not task.loss)
    if steps:
        # The statistics of batches this small would add more noise than the rounding does.
        fit(qmodel, task, train, steps, RATE, qat.callbacks.QuantizationSchedule(freeze_batch_norm=0))
    with tempfile.TemporaryDirectory() as folder:
        path, checks = Path(folder, "file"), {"validation_data": calibration[:32]}
        if target == "litert":
            note = shipping.export(qmodel, path, "litert", **checks)
            return shipping.run_litert(path.read_bytes(), x), note
        # Running an engine takes a GPU, so it is built, and its ONNX source is scored.
        note = shipping.export(qmodel, Path(folder, "engine"), "tensorrt") if target == "tensorrt" else ""
        shipping.export(qmodel, path, "onnx", **checks)
        return shipping.run_onnx(path, x, optimize=target == "onnxruntime"), note


def converters(model: keras.Model, task: Task, calibration: np.ndarray, x: np.ndarray) -> Outputs:
    """Its calibration crashes on a loop, so it gets a twin whose recurrent layers are unrolled."""
    note = ""
    if task.unrolled:
        weights, model, note = model.get_weights(), task.unrolled(calibration), "unrolled"
        model.set_weights(weights)
    return shipping.run_litert(shipping.convert(model, calibration), x), note


def cell(name: str, column: str, options: argparse.Namespace) -> str:
    task, start = TASKS[name], time.perf_counter()
    model, train, (x, truth), floats = _prepared(name, options.images, options.cache, options.holdout)
    try:
        if column == "float":
            outputs, note = floats, ""
        elif column == "converter":
            outputs, note = converters(model, task, train[0][:CALIBRATION], x)
        else:
            outputs, note = ours(model, task, train, x, column, options.steps)
    except Exception as error:  # The converter and the runtimes raise many types.
        print(f"{name}, {column}: {type(error).__name__}: {str(error)[:600]}", file=sys.stderr)
        return "refused" if isinstance(error, qat.QATError) else "fails"
    distance = np.linalg.norm(outputs - floats) / np.linalg.norm(floats - floats.mean(0))
    notes = ", ".join(filter(None, [f"{distance:.1%}" * (column != "float"), note]))
    print(f"{name}, {column}: {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return f"{task.metric(truth, outputs):.2f}" + (f" ({notes})" if notes else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="CIFAR-10 as train/ and test/, each with one folder a class")
    parser.add_argument("cache", type=Path, help="a folder that keeps the decoded images and the float weights")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=COLUMNS)
    parser.add_argument("--steps", type=int, default=400, help="of fine-tuning our models; 0 only calibrates")
    parser.add_argument("--holdout", action="store_true", help="score on training images that no model has seen")
    options = parser.parse_args()
    keras.config.disable_interactive_logging()
    options.cache.mkdir(parents=True, exist_ok=True)
    child, rows = shipping.Child(), []
    for name in options.tasks:
        rows.append(
            [name, TASKS[name].metric_name, *(child.call(cell, name, each, options) for each in options.columns)]
        )
        print(*rows[-1], sep=" | ", file=sys.stderr)
    print(text_table(["Task", "Metric", *options.columns], rows))


if __name__ == "__main__":
    main()
