"""The memory that `export` takes for a language model with random weights. It runs on Linux, and needs KerasHub.

    python benchmarks/memory.py --model 82M --scheme w4-block --target onnxruntime

The figure is the peak, during `export`, of the resident memory of this process and of its workers together. So it has
the quantized model in it. From it is taken what the process holds after exporting a tiny model, which is TensorFlow's
own. The float model is deleted first.

With oneDNN, TensorFlow never hands memory back, so the figure includes the peak of `quantize`, with the float model.
TF_ENABLE_ONEDNN_OPTS=0 gives that of `export` alone.
"""

import argparse
import contextlib
import gc
import os
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from pretrained import models

import qat_plugin as qat
from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.lookup import layers_of

GB = 1e9
_INTERVAL = 0.02
_LENGTH = 16
_FORMATS = {"onnxruntime": "onnx", "litert": "litert"}


def float_model(size: str) -> keras.Model:
    if size == "1B":
        # The shape of TinyLlama, with 19 of its 22 layers.
        return models.Llama3CausalLM(models.Llama3Backbone(32000, 19, 32, 2048, 5632, 4))
    # The shape of distilgpt2, whose table of tokens is half of it.
    sizes = (50257, 6, 12, 768, 3072) if size == "82M" else (100, 1, 2, 128, 256)
    return models.GPT2CausalLM(models.GPT2Backbone(*sizes))


def _bytes_in(process: str, field: str) -> int:
    with contextlib.suppress(OSError):
        if found := re.search(rf"{field}:\s+(\d+) kB", Path("/proc", process, "status").read_text()):
            return int(found[1]) * 1024
    return 0


def _workers() -> list[str]:
    """Those that have started their own program. Until then, one shares its parent's memory."""
    found = []
    own = Path("/proc/self/cmdline").read_bytes()
    for child in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
        with contextlib.suppress(OSError):
            if Path("/proc", child, "cmdline").read_bytes() != own:
                found.append(child)
    return found


@contextlib.contextmanager
def sampled() -> Iterator[list[int]]:
    """For each interval, this process's peak in it, plus what its workers hold at its end."""
    samples: list[int] = []
    done = threading.Event()

    def sample() -> None:
        while True:
            Path("/proc/self/clear_refs").write_text("5")
            is_last = done.wait(_INTERVAL)
            samples.append(_bytes_in("self", "VmHWM") + sum(_bytes_in(each, "VmRSS") for each in _workers()))
            if is_last:
                return

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def measured(size: str, scheme: str, target: str, validates: bool) -> dict[str, Any]:
    ids = np.random.default_rng(0).integers(1, 100, (4, _LENGTH)).astype("int32")
    text = {"token_ids": ids, "padding_mask": np.ones_like(ids)}
    model = float_model(size)
    weights = 4 * model.count_params()
    qmodel = qat.quantize(model, scheme, target=target)
    del model
    if scheme == "w8a8":
        # Any ranges will do, and calibration would leave its own peak in TensorFlow's pool.
        for quantizer in layers_of(qmodel, ActivationQuantizer):
            quantizer.set_scale(0.05)
    gc.collect()
    before = _bytes_in("self", "VmRSS")
    options = {"validation_data": text if validates else None, "allow_damage": True}
    start = time.process_time()
    with tempfile.TemporaryDirectory() as folder, sampled() as samples:
        report = qat.export(qmodel, Path(folder, "model"), format=_FORMATS[target], **options)
    seconds = time.process_time() - start
    return {"weights": weights, "before": before, "peak": max(samples), "file": report.size_bytes, "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=["82M", "1B"], default="82M")
    parser.add_argument("--scheme", choices=["w4-block", "w8", "w8a8"], default="w4-block")
    parser.add_argument("--target", choices=_FORMATS, default="onnxruntime")
    parser.add_argument("--validate", action="store_true", help="pass validation_data")
    arguments = parser.parse_args()
    settings = arguments.scheme, arguments.target, arguments.validate
    measured("tiny", *settings)
    gc.collect()
    own = _bytes_in("self", "VmRSS")
    found = measured(arguments.model, *settings)
    print(f"Float weights {found['weights'] / GB:.2f} GB, file {found['file'] / GB:.2f} GB")
    print(f"TensorFlow's own {own / GB:.2f} GB, peak {found['peak'] / GB:.2f} GB, {found['seconds']:.0f} s")
    for name, label in ("before", "Before export"), ("peak", "At its peak"):
        print(f"{label}: {(found[name] - own) / found['weights']:.2f} times the float weights")


if __name__ == "__main__":
    main()
