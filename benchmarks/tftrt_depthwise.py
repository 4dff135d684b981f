"""What NVIDIA's builder makes of each way to write a depthwise layer for TF-TRT.

The graphs are replayed through TensorRT-RTX as in the tests, so run it from the checkout's root:
    python -m benchmarks.tftrt_depthwise [MODEL_FILE]
"""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import qat_plugin as qat
from qat_plugin.exporting.tftrt import convolutions
from qat_plugin.exporting.tftrt.flat_graph import FlatGraph
from qat_plugin.exporting.tftrt.kernels import IntegerKernel
from qat_plugin.tables import text_table
from tests.exporting.tftrt.replay import replay


def shifted_slices(x: Any, kernel: IntegerKernel, strides: Any, dilations: Any, padding: str) -> Any:
    """A slice of the input times a constant for each tap. For MobileNet's square kernels only."""
    taps, stride = kernel.qvalues.shape[0], strides[0]
    if padding == "same":
        x = tf.pad(x, [(0, 0), *[(taps // 2, taps // 2)] * 2, (0, 0)])
    span = (x.shape[1] - taps) // stride * stride + 1
    weights = np.float32(kernel.qvalues[:, :, 0] * kernel.scales)
    products = [x[:, i : i + span : stride, j : j + span : stride] * weights[i, j] for i, j in np.ndindex(taps, taps)]
    return sum(products[1:], products[0]) + kernel.bias


CANDIDATES = {
    **{f"Slices of {count} channels": ("SLICE_CHANNELS", count) for count in (32, 64, 128)},
    "One diagonal kernel": ("SLICE_CHANNELS", 2**20),
    "Shifted slices times constants": ("_grouped", shifted_slices),
}


def multiplications(path: Path) -> int:
    ops = [op for op in FlatGraph.load(path).function().graph.get_operations() if op.type == "Conv2D"]
    return sum(math.prod(op.outputs[0].shape[1:3]) * math.prod(op.inputs[1].shape) for op in ops)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="by default MobileNetV2 at 224 px, with random weights")
    keras.config.disable_interactive_logging()
    file = parser.parse_args().model
    model = qat.load_model(file) if file else keras.applications.MobileNetV2(weights=None)
    qmodel = qat.quantize(model, calibration_data=np.random.default_rng(0).normal(size=(2, *model.input_shape[1:])))
    rows = []
    for name, (attribute, value) in CANDIDATES.items():
        with tempfile.TemporaryDirectory() as folder, mock.patch.object(convolutions, attribute, value):
            path = qat.export(qmodel, folder, format="tftrt_graph").path
            verdict, count = replay(path), multiplications(path)
        integer = list(verdict.types.values()).count("Int8")
        kernels = verdict.layers["correlation"] + verdict.layers["kgen"]
        cells = (
            f"{integer} of {len(verdict.types)}",
            kernels,
            f"{count / 1e6:,.0f} M",
            f"{verdict.size_bytes / 1e6:.1f} MB",
        )
        rows.append([name, *map(str, cells)])
    print(text_table(["Lowering", "Convolutions in INT8", "Kernels", "Their multiplications", "Engine"], rows))


if __name__ == "__main__":
    main()
