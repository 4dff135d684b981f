"""Our files for each device, beside the TFLite converter's post-training file, as the devices' own tools see them."""

import argparse
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from runtimes import images
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import qat_plugin as qat
from qat_plugin.exporting.devices import micro, micro_runtime, vela
from qat_plugin.tables import text_table

NPUS = "ethos-u55-128", "ethos-u85-256"
PARTS = "embedded", "micro", "openvino", "stablehlo"


def post_training(model: keras.Model, train: np.ndarray) -> bytes:
    """As Arm recommends: one example at a time, and int8 throughout."""
    spec = tf.TensorSpec((1, *train.shape[1:]))
    function = tf.function(lambda x: model(x, training=False)).get_concrete_function(spec)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([convert_variables_to_constants_v2(function)])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([x[None]] for x in train)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    return converter.convert()


def costs(for_micro: bytes, for_npus: bytes) -> list[int]:
    with micro_runtime.start_worker() as worker:
        figures = [len(for_micro), micro.arena_of(worker, for_micro).size]
    with vela.start_worker() as worker:
        for compiled in (vela.compile_for(worker, for_npus, name) for name in NPUS):
            figures += [compiled.cpu_ops, compiled.cycles, compiled.sram_bytes, compiled.flash_bytes]
    return figures


def embedded(qmodels: dict[str, keras.Model], rival: bytes, path: Path) -> None:
    def content(qmodel: keras.Model, device: str) -> bytes:
        return qat.export(qmodel, path, device=device).path.read_bytes()

    theirs = costs(rival, rival)
    rows = [["post-training", *(f"{figure:,}" for figure in theirs)]]
    for name, qmodel in qmodels.items():
        ours = costs(content(qmodel, "micro"), content(qmodel, NPUS[0]))
        rows.append([name, *(f"{a:,} ({a / b:.3f})" if b else str(a) for a, b in zip(ours, theirs, strict=True))])
    columns = [f"{npu[6:9]} {each}" for npu in NPUS for each in ("CPU ops", "cycles", "SRAM", "flash")]
    print(text_table(["File", "Micro flash", "Micro arena", *columns], rows), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path, help="holds train/ and test/, each with one folder a class")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--samples", type=int, default=1000, help="test images on which the files are compared")
    parser.add_argument("--scale", type=float, default=1.0, help="pixels 0..255 are multiplied by this")
    parser.add_argument("--offset", type=float, default=0.0, help="and then shifted by this")
    options = parser.parse_args()
    keras.config.disable_interactive_logging()
    warnings.simplefilter("ignore", qat.QATWarning)
    model = qat.load_model(options.model, compile=False)
    train, test = (
        images(options, split, model.input_shape[1:3], count)[0]
        for split, count in (("train", 128), ("test", options.samples))
    )

    def quantized(scheme: str | qat.Scheme, target: str = "litert") -> keras.Model:
        return qat.quantize(model, scheme, calibration_data=train, target=target)

    def compare(name: str, qmodel: keras.Model, path: Path, **how: str) -> None:
        report = qat.export(qmodel, path, validation_data=test, **how)
        speed = f", {report.float_latency_ms / report.latency_ms:.2f}× float's speed" if report.latency_ms else ""
        in_int8 = f", kernels in int8: {report.details['Kernels in int8']}" if speed else ""
        print(f"{name}: {report.top1_agreement:.2%} agreement{speed}{in_int8}", flush=True)

    qmodel = quantized("w8a8")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        if "embedded" in options.parts:
            embedded({"w8a8": qmodel, "w4a8": quantized("w4a8")}, post_training(model, train), path)
        if "micro" in options.parts:
            compare("LiteRT Micro", qmodel, path, device="micro")
        if "stablehlo" in options.parts:
            compare("IREE", qmodel, path.with_suffix(".mlir"), format="stablehlo")
        for bits in (8, 7) if "openvino" in options.parts else ():
            qmodel = quantized(qat.Scheme(weight_bits=bits), "onnxruntime")
            compare(f"OpenVINO, {bits}-bit weights", qmodel, path.with_suffix(".onnx"), device="openvino")


if __name__ == "__main__":
    main()
