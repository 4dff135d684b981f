"""Top-1 accuracy of a classifier after calibration, after fine-tuning, and as exported.

Fine-tuning takes batches of 64 with random left-right flips, and Adam with a cosine decay from 1e-4, or from 5e-4
at four bits.
"""

import argparse
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import qat_plugin as qat
from qat_plugin.tables import text_table

HEADER = ["Scheme", "Trained in", "Calibrated", "Fine-tuned", "As ONNX", "ONNX agrees", "SavedModel agrees"]


def images(options: argparse.Namespace, split: str, size: tuple[int, int]) -> tf.data.Dataset:
    data = keras.utils.image_dataset_from_directory(
        options.images / split,
        image_size=size,
        batch_size=64,
        seed=options.seed,
        shuffle=split == "train",
        verbose=False,
    )
    return data.map(lambda x, y: (x * options.scale + options.offset, y))


def accuracy(model: keras.Model, test: tf.data.Dataset) -> str:
    hits = [model.predict_on_batch(x).argmax(-1) == y for x, y in test.as_numpy_iterator()]
    return f"{100 * np.concatenate(hits).mean():.1f}"


def run(model: keras.Model, variant: str, options: argparse.Namespace, test: tf.data.Dataset) -> list[str]:
    scheme, _, policy = variant.partition(":")
    keras.utils.set_random_seed(options.seed)
    train = images(options, "train", model.input_shape[1:3])
    qmodel = qat.quantize(model, scheme, calibration_data=train.take(16), dtype_policy=policy or None)
    row = [scheme, policy or "float32", accuracy(qmodel, test), ""]
    if options.steps:
        rate = keras.optimizers.schedules.CosineDecay(5e-4 if "4" in scheme else 1e-4, options.steps)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=options.logits)
        qmodel.compile(keras.optimizers.Adam(rate), loss, jit_compile=options.xla)
        flipped = train.repeat().map(lambda x, y: (tf.image.random_flip_left_right(x), y)).prefetch(1)
        schedule = qat.callbacks.QuantizationSchedule()
        qmodel.fit(flipped, steps_per_epoch=options.steps, callbacks=[schedule], shuffle=False, verbose=2)
        row[-1] = accuracy(qmodel, test)
    with tempfile.TemporaryDirectory() as folder:
        onnx, saved = (
            qat.export(qmodel, Path(folder, name), format=name, validation_data=test)
            for name in ("onnx", "saved_model")
        )
    return [*row, f"{100 * onnx.accuracy:.1f}", f"{onnx.top1_agreement:.2%}", f"{saved.top1_agreement:.2%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path, help="holds train/ and test/, each with one folder a class")
    parser.add_argument("variants", nargs="*", default=["w8a8"], help="schemes, as w8a8 or w4a8:mixed_float16")
    parser.add_argument("--steps", type=int, default=0, help="of fine-tuning (default: none)")
    parser.add_argument("--scale", type=float, default=1.0, help="pixels 0..255 are multiplied by this")
    parser.add_argument("--offset", type=float, default=0.0, help="and then shifted by this")
    parser.add_argument("--logits", action="store_true", help="the model has no softmax at its end")
    parser.add_argument("--xla", action="store_true", help="fine-tune with jit_compile=True")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    model = qat.load_model(options.model, compile=False)
    test = images(options, "test", model.input_shape[1:3]).cache()
    print(f"Float: {accuracy(model, test)}")
    print(text_table(HEADER, [run(model, variant, options, test) for variant in options.variants]))


if __name__ == "__main__":
    main()
