"""Top-1 accuracy of a classifier before fine-tuning, after it, and as exported, beside a float control and tfmot.

Fine-tuning takes batches of 64 with random left-right flips, and Adam with a cosine decay from the rate of
`qat-plugin train`. A contender is "float" or a scheme, then any options, each after a colon: w4a4:distill, w4a8:tfmot.
The exports are scored on the first seed alone.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from contenders import OPTIONS, Contender, prepare

import qat_plugin as qat
from qat_plugin.cli.training.start import default_rate
from qat_plugin.planning.schemes import SCHEMES
from qat_plugin.tables import text_table

BATCH = 64
CALIBRATION_BATCHES = 16
DEFAULTS = ["float", "w8a8", "w4a8", "w4a4", "w4a8:tfmot", "w4a4:tfmot"]
# These say what to run and where to keep it. Every other argument bears on a run's result.
SELECTORS = ("contenders", "seeds", "record")


def load_images(options: argparse.Namespace, size: tuple[int, int]) -> tuple[tf.data.Dataset, tf.data.Dataset]:
    """Single training images, and batches to score."""
    reading = {"image_size": size, "batch_size": None, "seed": 0, "verbose": False}
    read = keras.utils.image_dataset_from_directory
    if options.holdout:
        parts = read(options.images / "train", validation_split=options.holdout, subset="both", **reading)
    else:
        parts = read(options.images / "train", **reading), read(options.images / "test", shuffle=False, **reading)
    train, scored = (part.map(lambda x, y: (x * options.scale + options.offset, y)) for part in parts)
    return train, scored.batch(BATCH).cache()


def score(model: Any, data: tf.data.Dataset, options: argparse.Namespace) -> tuple[float, float]:
    """Top-1 in percent, and the cross-entropy, which is the less noisy of the two."""
    pairs = [(model.predict_on_batch(x), y) for x, y in data.as_numpy_iterator()]
    scores, labels = map(np.concatenate, zip(*pairs, strict=True))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=options.logits)(labels, scores)
    return 100 * float((scores.argmax(-1) == labels).mean()), float(loss)


def run(contender: Contender, seed: int, data: tuple[Any, Any], options: argparse.Namespace) -> dict[str, float]:
    keras.utils.set_random_seed(seed)
    train, scored = data[0].shuffle(4096, seed=seed).repeat().batch(BATCH), data[1]
    job = prepare(contender, options, train.take(CALIBRATION_BATCHES))
    result, first = {}, seed == options.seeds[0]
    if options.steps and job.ours and not options.holdout:
        result["before"] = score(job.model, scored, options)[0]
    if options.steps:
        library = job.library
        rate = options.rate or default_rate(SCHEMES.get(contender.scheme, qat.Scheme()))
        optimizer = library.optimizers.Adam(library.optimizers.schedules.CosineDecay(rate, options.steps))
        loss = library.losses.SparseCategoricalCrossentropy(from_logits=options.logits)
        job.model.compile(optimizer, loss if job.labels else None, jit_compile=options.xla)
        flipped = train.map(lambda x, y: (tf.image.random_flip_left_right(x), y)[: 1 + job.labels]).prefetch(1)
        job.model.fit(flipped, steps_per_epoch=options.steps, callbacks=job.callbacks, shuffle=False, verbose=2)
    result["after"], result["loss"] = score(job.finish(), scored, options)
    for name in options.formats if job.ours and first else ():
        with tempfile.TemporaryDirectory() as folder:
            report = qat.export(job.model, Path(folder, name), format=name, validation_data=scored)
        result |= {name: 100 * report.accuracy, f"{name} agrees": 100 * report.top1_agreement}
    return result


def recorded_run(contender: Contender, seed: int, data: Any, options: argparse.Namespace) -> dict[str, float]:
    settings = {name: str(value) for name, value in vars(options).items() if name not in SELECTORS}
    key = {"contender": str(contender), "seed": seed, **settings}
    lines = options.record.read_text().splitlines() if options.record and options.record.exists() else []
    for entry in map(json.loads, lines):
        if entry["key"] == key:
            return entry["result"]
    result = run(contender, seed, data, options)
    if options.record:
        with options.record.open("a") as file:
            print(json.dumps({"key": key, "result": result}), file=file)
    keras.utils.clear_session()
    return result


def row(contender: Contender, results: list[dict[str, float]], start: float, formats: list[str]) -> list[str]:
    def mean(name: str, digits: int) -> str:
        values = [result[name] for result in results if name in result]
        return f"{np.mean(values):.{digits}f}" if values else ""

    after = [result["after"] for result in results]
    each = ", ".join(f"{value:.1f}" for value in after)
    exports = [mean(column, digits) for name in formats for column, digits in ((name, 2), (f"{name} agrees", 2))]
    lost = f"{start - np.mean(after):.2f}"
    return [str(contender), mean("before", 2), mean("after", 2), each, lost, mean("loss", 3), *exports]


def parse() -> argparse.Namespace:
    epilog = "options of a contender:\n" + "\n".join(f"  {name:16} {text}" for name, text in OPTIONS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path, help="holds train/ and test/, each with one folder a class")
    parser.add_argument("contenders", nargs="*", type=Contender.parse, help=f"default: {' '.join(DEFAULTS)}")
    parser.add_argument("--steps", type=int, default=0, help="of fine-tuning (default: none)")
    parser.add_argument("--rate", type=float, help="the first learning rate of every contender")
    parser.add_argument("--seeds", "--seed", type=int, nargs="+", default=[0])
    parser.add_argument("--holdout", type=float, help="score this share of train/, for tuning; test/ is not read")
    parser.add_argument("--scale", type=float, default=1.0, help="pixels 0..255 are multiplied by this")
    parser.add_argument("--offset", type=float, default=0.0, help="and then shifted by this")
    parser.add_argument("--logits", action="store_true", help="the model has no softmax at its end")
    parser.add_argument("--xla", action="store_true", help="fine-tune with jit_compile=True")
    parser.add_argument("--momentum", type=float, help="replaces that of the model's batch norms")
    parser.add_argument("--formats", nargs="*", default=["onnx"], help="exports to score (default: onnx)")
    parser.add_argument("--keras2", type=Path, help="the model as a Keras 2 file, for tfmot (default: MODEL.h5)")
    parser.add_argument("--record", type=Path, help="a file that keeps each run, so that none is done twice")
    options = parser.parse_args()
    options.keras2 = options.keras2 or options.model.with_suffix(".h5")
    if not options.contenders:
        names = [name for name in DEFAULTS if "tfmot" not in name or options.keras2.exists()]
        options.contenders = list(map(Contender.parse, names))
        if names != DEFAULTS:
            print("tfmot is left out: it opens only Keras 2 files. Pass one with --keras2.")
    return options


def main() -> None:
    options = parse()
    model = qat.load_model(options.model, compile=False)
    data = load_images(options, model.input_shape[1:3])
    start, loss = score(model, data[1], options)
    print(f"The float model as given: {start:.2f}, with a cross-entropy of {loss:.3f}")
    rows = [
        row(contender, [recorded_run(contender, seed, data, options) for seed in options.seeds], start, options.formats)
        for contender in options.contenders
    ]
    exports = [column for name in options.formats for column in (f"As {name}", "Agrees")]
    print(text_table(["Contender", "Before", "After", "By seed", "Lost", "Cross-entropy", *exports], rows))


if __name__ == "__main__":
    main()
