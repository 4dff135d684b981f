"""What the guard costs, as a share of the rest of calibration's CPU time, and whether it is quiet on healthy models.

A model is a name in keras.applications, which gets random weights and images, or a .keras file, which gets images
from a folder of class folders. Exits with 1 if any model is mended or raises an alarm.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
from zoo import MODELS, smooth_images, stand_in_for_trained

import qat_plugin as qat
from qat_plugin.calibration import ranges
from qat_plugin.guard.damage import hold_damage_warnings
from qat_plugin.tables import text_table

HEADER = ["Model", "Scheme", "Target", "Calibration", "Guard", "Share", "Alarm"]


def variants(name: str, options: argparse.Namespace) -> Iterator[tuple[str, keras.Model, np.ndarray]]:
    keras.utils.set_random_seed(0)
    if name.endswith(".keras"):
        model = qat.load_model(name, compile=False)
        reading = {"image_size": model.inputs[0].shape[1:3], "batch_size": options.samples, "seed": 0, "verbose": False}
        images = next(iter(keras.utils.image_dataset_from_directory(options.images, labels=None, **reading)))
        yield Path(name).stem, model, images.numpy() * options.scale + options.offset
        return
    images = smooth_images(options.samples, options.size)
    yield f"{name}, plain", getattr(keras.applications, name)(weights=None, input_shape=images.shape[1:]), images
    yield f"{name}, fitted", stand_in_for_trained(name, images[:32]), images


def timed(function: Callable[..., Any], spent: list[float]) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        start = time.process_time()
        result = function(*args, **kwargs)
        spent.append(time.process_time() - start)
        return result

    return run


def measure(model: keras.Model, images: np.ndarray, scheme: str, target: str) -> list[str]:
    qmodel = qat.quantize(model, scheme, target=target)
    spent: list[float] = []
    steps = {name: timed(getattr(ranges, name), spent) for name in ("mend", "find_damage", "record_verdict")}
    start = time.process_time()
    with mock.patch.multiple(ranges, **steps), hold_damage_warnings() as alarms:
        qat.calibrate(qmodel, images)
    guard = sum(spent)
    calibration = time.process_time() - start - guard
    alarm = " ".join([*alarms, qat.summary(qmodel).mended_note()]).strip()
    return [f"{calibration:.2f} s", f"{guard:.2f} s", f"{guard / calibration:.0%}", alarm]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--schemes", nargs="+", default=["w8a8"])
    parser.add_argument("--targets", nargs="+", default=["tensorrt"])
    parser.add_argument("--samples", type=int, default=256, help="to calibrate on (default: 256)")
    parser.add_argument("--size", type=int, default=75, help="of the random images (default: 75)")
    parser.add_argument("--images", type=Path, help="for a .keras file")
    parser.add_argument("--scale", type=float, default=1.0, help="of those images' pixels")
    parser.add_argument("--offset", type=float, default=0.0, help="added after the scale")
    options = parser.parse_args()
    keras.config.disable_interactive_logging()
    rows = []
    for name in options.models:
        for label, model, images in variants(name, options):
            for scheme, target in itertools.product(options.schemes, options.targets):
                rows.append([label, scheme, target, *measure(model, images, scheme, target)])
                print(*rows[-1], file=sys.stderr)
        keras.backend.clear_session()
    print(text_table(HEADER, rows))
    return int(any(row[-1] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
