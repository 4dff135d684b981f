"""How long a small job keeps its user waiting, over a float `fit` of ten steps. Each of the two has a fresh process."""

import argparse
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import keras
import numpy as np

import qat_plugin as qat
from qat_plugin.tables import text_table

BATCH, STEPS, CALIBRATED, CHECKED = 32, 10, 128, 64


def stages(path: Path, scheme: str, x: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """Processor seconds of each, with those of the workers that it ends."""
    keras.config.disable_interactive_logging()
    model, seconds = qat.load_model(path, compile=False), {}

    def timed(name: str, work: Callable[[], Any]) -> Any:
        start, result = sum(os.times()[:4]), work()
        seconds[name] = sum(os.times()[:4]) - start
        return result

    def fit(trained: keras.Model, *callbacks: keras.callbacks.Callback) -> None:
        trained.compile(keras.optimizers.Adam(1e-5), "sparse_categorical_crossentropy", metrics=["accuracy"])
        trained.fit(x, y, batch_size=BATCH, callbacks=list(callbacks), verbose=0)

    if scheme == "float":
        timed("fit", lambda: fit(model))
        return seconds
    qmodel = timed("calibrate", lambda: qat.quantize(model, scheme, calibration_data=x[:CALIBRATED]))
    timed("predict", lambda: qmodel.predict(x[:CHECKED], verbose=0))
    timed("fit", lambda: fit(qmodel, qat.callbacks.QuantizationSchedule()))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.onnx")
        exported = timed("export", lambda: qat.export(qmodel, file, format="onnx", validation_data=x[:CHECKED]))
    timed("report", lambda: qat.report(qmodel, x[:BATCH], float_model=model, exports=exported))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a trained classifier")
    parser.add_argument("images", type=Path, help="one folder a class")
    parser.add_argument("--preprocessing", default="tf")
    parser.add_argument("--schemes", nargs="+", default=["w8a8", "w4a4"])
    options, results = parser.parse_args(), {}
    shape = qat.load_model(options.model, compile=False).input_shape[1:]
    images = qat.data.load_images(options.images, shape, preprocessing=options.preprocessing, batch_size=BATCH * STEPS)
    x, y = next(images.calibration.as_numpy_iterator())
    for scheme in "float", *options.schemes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[scheme] = pool.submit(stages, options.model, scheme, x, y).result()
    unit = results.pop("float")["fit"]
    rows = [[name, *(f"{x / unit:.2f}×" for x in (*own.values(), sum(own.values())))] for name, own in results.items()]
    print(f"The float model's fit: {unit:.1f} s")
    print(text_table(["Scheme", *results[options.schemes[0]], "all"], rows))


if __name__ == "__main__":
    main()
