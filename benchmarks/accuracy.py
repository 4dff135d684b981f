"""Top-1 accuracy of a classifier before fine-tuning, after it, and as exported, beside a float control and two peers.

Fine-tuning takes batches of 64 with random left-right flips, and Adam with a cosine decay from the rate of
`qat-plugin train`. A contender is "float" or a scheme, then any options, each after a colon: w4a4:distill, w4a8:tfmot,
w4a4:brevitas:rate=1e-3. A seed chooses the batches and flips, which are the same for every contender. All seeds start
from one calibration. The exports are scored on the first seed alone.

Only the exports and tfmot need TensorFlow, so the rest also runs with KERAS_BACKEND=jax.
"""

import argparse
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import keras
import numpy as np
from contenders import OPTIONS, Contender, Training, prepare
from image_batches import ImageBatches, Images

import qat_plugin as qat
from qat_plugin.cli.training.start import default_rate
from qat_plugin.planning.schemes import SCHEMES
from qat_plugin.tables import text_table

CALIBRATION_BATCHES = 16
DEFAULTS = ["float", "w8a8", "w4a8", "w4a4", "w4a8:tfmot", "w4a4:tfmot"]
# These say what to run and where to keep it. Every other argument bears on a run's result.
SELECTORS = ("contenders", "seeds", "record", "calibrated", "processes")


def score(model: Any, data: list[Images], options: argparse.Namespace) -> tuple[float, float]:
    """Top-1 in percent, and the cross-entropy, which is the less noisy of the two."""
    pairs = [(model.predict_on_batch(x), y) for x, y in data]
    scores, labels = map(np.concatenate, zip(*pairs, strict=True))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=options.logits)(labels, scores)
    return 100 * float((scores.argmax(-1) == labels).mean()), float(loss)


def training_of(contender: Contender, options: argparse.Namespace) -> Training:
    own = contender.options
    common_rate = options.rate or default_rate(SCHEMES.get(contender.scheme, qat.Scheme()))
    (rate,) = own.get("rate", [common_rate])
    return Training(options.steps, rate, "sgd" in own, "constant" in own, options.logits, options.xla)


def run(contender: Contender, seed: int, size: tuple[int, int], options: argparse.Namespace) -> dict[str, float]:
    images = ImageBatches(options, size)
    scored = images.scored()
    keras.utils.set_random_seed(0)
    job = prepare(contender, options, images.calibration(CALIBRATION_BATCHES))
    result, first = {}, seed == options.seeds[0]
    if options.steps and first and (job.ours or "brevitas" in contender.options) and not options.holdout:
        result["before"] = score(job.model, scored, options)[0]
    if options.steps:
        keras.utils.set_random_seed(seed)
        job.fit(images.training(seed), training_of(contender, options))
        if "mixed_float16" in contender.options:
            print(f"{contender}, seed {seed}: {sum(job.model.history.history['skipped_steps']):.0f} steps skipped")
    result["after"], result["loss"] = score(job.finish(), scored, options)
    for name in options.formats if job.ours and first else ():
        with tempfile.TemporaryDirectory() as folder:
            report = qat.export(
                job.model, Path(folder, name), format=name, validation_data=iter(scored), allow_damage=True
            )
        result |= {name: 100 * report.accuracy, f"{name} agrees": 100 * report.top1_agreement}
    return result


def recorded_run(
    contender: Contender, seed: int, size: tuple[int, int], options: argparse.Namespace
) -> dict[str, float]:
    settings = {name: str(value) for name, value in vars(options).items() if name not in SELECTORS}
    key = {"contender": str(contender), "seed": seed, **settings}
    lines = options.record.read_text().splitlines() if options.record and options.record.exists() else []
    for entry in map(json.loads, lines):
        if entry["key"] == key:
            return entry["result"]
    result = run(contender, seed, size, options)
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
    parser.add_argument("--rate", type=float, help="the first learning rate of contenders without their own")
    parser.add_argument("--seeds", "--seed", type=int, nargs="+", default=[0])
    parser.add_argument("--holdout", type=float, help="score this share of train/, shifted by a pixel, and not test/")
    parser.add_argument("--scale", type=float, default=1.0, help="pixels 0..255 are multiplied by this")
    parser.add_argument("--offset", type=float, default=0.0, help="and then shifted by this")
    parser.add_argument("--logits", action="store_true", help="the model has no softmax at its end")
    parser.add_argument("--xla", action="store_true", help="fine-tune with jit_compile=True")
    parser.add_argument("--momentum", type=float, help="replaces that of the model's batch norms")
    parser.add_argument("--formats", nargs="*", default=["onnx"], help="exports to score (default: onnx)")
    parser.add_argument("--keras2", type=Path, help="the model as a Keras 2 file, for tfmot (default: MODEL.h5)")
    parser.add_argument("--record", type=Path, help="a file that keeps each run, so that none is done twice")
    parser.add_argument("--calibrated", type=Path, help="a folder that keeps this model's calibrated weights")
    parser.add_argument("--processes", type=int, default=1, help="runs at a time")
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
    size = model.input_shape[1:3]
    processes = ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as folder, processes:
        options.calibrated = options.calibrated or Path(folder)
        runs = [
            [processes.submit(recorded_run, contender, seed, size, options) for seed in options.seeds]
            for contender in options.contenders
        ]
        start, loss = score(model, ImageBatches(options, size).scored(), options)
        print(f"The float model as given: {start:.2f}, with a cross-entropy of {loss:.3f}")
        results = [[each.result() for each in seeds] for seeds in runs]
    rows = [row(*each, start, options.formats) for each in zip(options.contenders, results, strict=True)]
    exports = [column for name in options.formats for column in (f"As {name}", "Agrees")]
    print(text_table(["Contender", "Before", "After", "By seed", "Lost", "Cross-entropy", *exports], rows))


if __name__ == "__main__":
    main()
