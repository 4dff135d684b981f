"""Calibration without labels on ImageNet models: how near ResNet-18 stays to float, and ResNet50's memory.

ResNet-18 is calibrated on 128 images and compared with float on the others. Each of ResNet50's stages has a process.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import keras
import numpy as np
from pretrained import imagenet
from resnet18 import resnet18
from scale import peak_megabytes

import qat_plugin as qat
from qat_plugin.calibration.ranges import set_ranges
from qat_plugin.tables import text_table

CALIBRATED, BATCH = 128, 32


def divergences(folder: Path, ways: list[bool]) -> None:
    model, (images, labels) = resnet18(), imagenet(folder)

    def log_probabilities(candidate: keras.Model) -> np.ndarray:
        return np.asarray(keras.ops.log_softmax(candidate.predict(images[CALIBRATED:], verbose=0)))

    def row(name: str, scores: np.ndarray) -> list[str]:
        shares = (np.mean(scores.argmax(-1) == truth) for truth in (exact.argmax(-1), labels[CALIBRATED:]))
        return [name, f"{np.sum(np.exp(exact) * (exact - scores), -1).mean():.4f}", *(f"{x:.1%}" for x in shares)]

    rows = [row("float", exact := log_probabilities(model))]
    for scheme in "w4a8", "w4a4":
        for apart in ways:
            set_ranges(qmodel := qat.quantize(model, scheme), images[:CALIBRATED], propagate_error=not apart)
            rows.append(row(scheme + ":apart" * apart, log_probabilities(qmodel)))
    print(text_table(["Contender", "KL", "Agrees", "Top-1"], rows))


def stage(name: str, folder: Path) -> list[str]:
    model, (images, labels) = keras.applications.ResNet50(weights=None), imagenet(folder)
    start = time.process_time()
    if name == "calibration":
        qat.quantize(model, "w4a4", calibration_data=images[:CALIBRATED])
    else:
        model.compile("adam", "sparse_categorical_crossentropy", jit_compile=False)
        model.fit(images[: 2 * BATCH], labels[: 2 * BATCH], batch_size=BATCH)
    return [name, f"{peak_megabytes():,.0f} MB", f"{time.process_time() - start:.0f} s"]


def memory(folder: Path) -> None:
    rows = []
    for name in "float training", "calibration":
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows.append(pool.submit(stage, name, folder).result())
    print(text_table(["Stage", "Peak memory", "Processor time"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["divergence", "memory"])
    parser.add_argument("images", type=Path, help="JPEG files that are named by their ImageNet class")
    parser.add_argument("--apart", action="store_true", help="also round each kernel against float inputs")
    options = parser.parse_args()
    if options.measure == "memory":
        memory(options.images)
    else:
        divergences(options.images, [False, True] if options.apart else [False])


if __name__ == "__main__":
    main()
