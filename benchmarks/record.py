"""Record the plans, integer weights and exported files' outputs of many models, or compare them with that record.

Each model and target has two tables in record/. `plans` has the place and format of each quantizer and kernel.
`values` has what calibration and export give. Values depend on the CPU and on the packages' versions, so write and
compare them on one machine. `compare` prints each difference, and exits with 1 if there is any.
"""

import os

# One thread keeps the order of sums fixed. The libraries read these when they are imported.
os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
os.environ.update(KERAS_BACKEND="tensorflow", CUDA_VISIBLE_DEVICES="-1", ORT_DISABLE_TELEMETRY="1")

import argparse
import hashlib
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from keras import layers, ops
from zoo import MODELS as APPLICATIONS
from zoo import smooth_images, stand_in_for_trained

import qat_plugin as qat
from qat_plugin.in_place.flat_view import trace_quantized

TARGETS = ["tensorrt", "litert", "onnxruntime"]
SCHEMES = ["w8a8", "w4a4"]
# The other applications take 32.
SMALLEST_SIZES = {"InceptionV3": 75, "Xception": 71}
EXAMPLES = 4
# In a file, these stand for an empty cell and for a copy of the cell to the left.
EMPTY, DITTO = "-", "="

# Cells by row and column.
Table = dict[tuple[str, str], str]


# Only these two functions use more than the public interface, which tells neither wiring nor integers.


def places(qmodel: keras.Model) -> dict[str, str]:
    """For each layer, `producers > readers` of each of its calls."""
    graph = trace_quantized(qmodel, "record")
    calls = defaultdict(list)
    for node in graph.nodes:
        producers = [graph.producer[x].name if x in graph.producer else "input" for x in node.inputs]
        readers = sorted(reader.name for x in node.outputs for reader in graph.consumers.get(x, ()))
        calls[node.name].append(f"{','.join(producers)} > {','.join(readers) or 'output'}")
    return {name: "; ".join(sorted(found)) for name, found in calls.items()}


def integer_kernels(qmodel: keras.Model) -> dict[str, np.ndarray]:
    nodes = trace_quantized(qmodel, "record").layers()
    return {node.name: node.op.quantized_kernel().qvalues for node in nodes if hasattr(node.op, "quantized_kernel")}


# The small models are defined here, so that a change to the tests' models leaves the record valid.


class Residual(keras.Layer):
    """It has a weight of its own, so it stays a block."""

    def build(self, shape: tuple[int, ...]) -> None:
        self.conv = layers.Conv2D(shape[-1], 3, padding="same", use_bias=False, name="conv")
        self.norm = layers.BatchNormalization(name="norm")
        self.mix = layers.Conv2D(shape[-1], 1, activation="silu", name="mix")
        self.gamma = self.add_weight(shape=(shape[-1],), initializer="ones", name="gamma")

    def call(self, x: Any, training: bool | None = None) -> Any:
        return x + self.gamma * self.mix(ops.relu(self.norm(self.conv(x), training=training)))


class Net(keras.Model):
    def __init__(self) -> None:
        super().__init__(name="net")
        self.stem = layers.Conv2D(8, 3, activation="relu", name="stem")
        self.block = Residual(name="block")
        self.pool = layers.GlobalAveragePooling2D(name="pool")
        self.head = layers.Dense(4, name="head")

    def call(self, x: Any, training: bool | None = None) -> Any:
        return self.head(self.pool(self.block(self.stem(x), training=training)))


def subclassed() -> tuple[keras.Model, np.ndarray]:
    model, data = Net(), noise(8, 8, 3)
    model(data)
    return model, data


def transformer() -> tuple[keras.Model, np.ndarray]:
    ids = keras.Input((8,), dtype="int32", name="ids")
    x = layers.Embedding(20, 32, embeddings_initializer="he_normal", name="table")(ids)
    normed = layers.LayerNormalization(name="norm")(x)
    x = layers.Add()([x, layers.MultiHeadAttention(2, 16, name="attention")(normed, normed, use_causal_mask=True)])
    y = layers.Dense(64, "gelu", name="up")(layers.RMSNormalization(name="rms")(x))
    x = layers.Add()([x, layers.Dense(32, name="down")(y)])
    model = keras.Model(ids, layers.Dense(4, name="head")(layers.GlobalAveragePooling1D()(x)))
    return model, np.random.default_rng(0).integers(0, 20, (EXAMPLES, 8), "int32")


def recurrent() -> tuple[keras.Model, np.ndarray]:
    inputs = keras.Input((6, 4), name="x")
    x = layers.Conv1D(8, 2, activation="relu", name="stem")(inputs)
    x = layers.GRU(8, name="gru")(layers.LSTM(8, return_sequences=True, name="lstm")(x))
    return keras.Model(inputs, layers.Dense(4, name="head")(x)), noise(6, 4)


def shared() -> tuple[keras.Model, np.ndarray]:
    """One layer is called twice, on ranges that differ."""
    inputs, twice = keras.Input((8,), name="x"), layers.Dense(8, activation="relu", name="twice")
    x = twice(layers.Dense(8, name="stem")(inputs))
    x = twice(layers.Rescaling(10.0, name="louder")(x))
    return keras.Model(inputs, layers.Dense(4, name="head")(x)), noise(8)


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(EXAMPLES, *shape)).astype("float32")


def randomize(model: keras.Model) -> None:
    """Fresh biases and norms are zeros and ones, which would hide a wrong fold."""
    rng = np.random.default_rng(0)
    for variable in model.weights:
        if variable.name in ("gamma", "scale", "moving_variance"):
            variable.assign(rng.uniform(0.6, 1.4, variable.shape))
        elif variable.name in ("beta", "moving_mean", "bias"):
            variable.assign(rng.normal(0, 0.1, variable.shape))


# Each is quantized as it comes and, under the name with this suffix, with keep_class.
SMALL = {build.__name__: build for build in (subclassed, transformer, recurrent, shared)}
KEPT = "_kept"
MODELS = [*SMALL, *(name + KEPT for name in SMALL), *APPLICATIONS]


@dataclass(frozen=True)
class Case:
    name: str
    model: keras.Model
    data: np.ndarray

    def quantized(self, scheme: str, target: str, *, calibrated: bool) -> keras.Model:
        start_afresh()
        data = self.data if calibrated else None
        keep_class = self.name.endswith(KEPT)
        return qat.quantize(self.model, scheme, target=target, calibration_data=data, keep_class=keep_class)


def start_afresh() -> None:
    """Automatic names and random numbers must not depend on what ran before."""
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    keras.config.disable_interactive_logging()


def case_named(name: str) -> Case:
    start_afresh()
    if name in APPLICATIONS:
        # The last maps are 1x1, so batch norm needs more examples than calibration gets.
        images = smooth_images(16, SMALLEST_SIZES.get(name, 32))
        return Case(name, stand_in_for_trained(name, images, classes=10), images[:EXAMPLES])
    model, data = SMALL[name.removesuffix(KEPT)]()
    randomize(model)
    return Case(name, model, data)


def plans(case: Case, target: str) -> Table:
    table = {}
    for scheme in SCHEMES:
        qmodel = case.quantized(scheme, target, calibrated=False)
        place_of = places(qmodel)
        for row in qat.summary(qmodel).rows:
            if row.kind == "quantizer":
                table[row.name, f"{scheme} place"] = place_of[row.name]
                table[row.name, f"{scheme} format"] = f"a{row.activation_bits} {row.grid.split(', ')[0]}"
            elif row.weight_bits:
                table[row.name, f"{scheme} place"] = place_of[row.name]
                widths = f"w{row.weight_bits}a{row.activation_bits or 'float'}"
                table[row.name, f"{scheme} format"] = f"{widths} {row.grid}"
    # Like columns stand side by side, so that most of the second scheme's places are dittos.
    return dict(sorted(table.items(), key=lambda cell: cell[0][1].endswith("format")))


def values(case: Case, target: str) -> Table:
    table = {}
    for scheme in SCHEMES[:1] if case.name in APPLICATIONS else SCHEMES:
        qmodel = case.quantized(scheme, target, calibrated=True)
        kernels = integer_kernels(qmodel)
        for row in qat.summary(qmodel).rows:
            if row.kind == "quantizer":
                table[row.name, scheme] = row.grid.partition(", ")[2] or "float"
            elif row.weight_bits:
                table[row.name, scheme] = digest(kernels[row.name])
        if scheme == "w8a8":
            table |= {(f"file: {name}", scheme): text for name, text in exported(case, qmodel, target).items()}
    return table


def exported(case: Case, qmodel: keras.Model, target: str) -> dict[str, str]:
    """The file for TensorRT is the ONNX file, which runs without a GPU."""
    format = "litert" if target == "litert" else "onnx"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite" if format == "litert" else "model.onnx")
        report = qat.export(qmodel, path, format=format)
        outputs = run_litert(path, case.data) if format == "litert" else run_onnx(path, case.data, target)
    if not np.isfinite(outputs).all() or (outputs == outputs[0]).all():
        raise ValueError(f"The outputs of {case.name} for {target} are not finite, or the same for every example.")
    expected = np.asarray(case.model(case.data))
    error = np.linalg.norm(outputs - expected) / np.linalg.norm(expected - expected.mean(axis=0))
    return {
        "integer layers": str(len(report.integer_layers)),
        "float layers": ",".join(sorted(report.float_layers)) or "none",
        "first outputs": " ".join(f"{value:.4g}" for value in outputs[:, :2].ravel()),
        "all outputs": digest(outputs),
        "error over the float outputs' spread": f"{error:.1%}",
    }


def run_litert(path: Path, data: np.ndarray) -> np.ndarray:
    interpreter = Interpreter(model_path=str(path), num_threads=1)
    index = interpreter.get_input_details()[0]["index"]
    interpreter.resize_tensor_input(index, data.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(index, data)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def run_onnx(path: Path, data: np.ndarray, target: str) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    if target == "tensorrt":
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: data})[0]


def digest(array: np.ndarray) -> str:
    """It covers the shape and the values, but not the dtype. Adding zero turns -0 into 0."""
    content = (array.astype("float32") + 0.0).tobytes()
    return hashlib.sha256(str(array.shape).encode() + content).hexdigest()[:10]


def write(table: Table, path: Path) -> None:
    columns = list(dict.fromkeys(column for _, column in table))
    lines = ["\t".join(["name", *columns])]
    for row in dict.fromkeys(row for row, _ in table):
        cells = [table.get((row, column), EMPTY) for column in columns]
        short = [DITTO if cell == left != EMPTY else cell for left, cell in zip([None, *cells], cells, strict=False)]
        lines.append("\t".join([row, *short]))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")


def read(path: Path) -> Table:
    header, *lines = (line.split("\t") for line in path.read_text().splitlines())
    table, text = {}, EMPTY
    for row, *cells in lines:
        for column, cell in zip(header[1:], cells, strict=True):
            text = text if cell == DITTO else cell
            if text != EMPTY:
                table[row, column] = text
    return table


def differences(table: Table, path: Path) -> Iterator[str]:
    if not path.exists():
        yield "there is no record"
        return
    recorded = read(path)
    for row, column in recorded | table:
        was, now = (cells.get((row, column), "absent") for cells in (recorded, table))
        if was != now:
            yield f"{row} ({column}) was {was!r}, is {now!r}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["write", "compare"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS)
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--plans-only", action="store_true", help="skip calibration and export")
    only.add_argument("--values-only", action="store_true", help="skip the plans")
    parser.add_argument("--folder", type=Path, default=Path(__file__).with_suffix(""), help="of the record")
    options = parser.parse_args()
    warnings.simplefilter("ignore", qat.QATWarning)

    count = 0
    for part in [plans] if options.plans_only else [values] if options.values_only else [plans, values]:
        for name in options.models:
            start, case = time.monotonic(), case_named(name)
            for target in options.targets:
                path = options.folder / part.__name__ / f"{name}.{target}.tsv"
                try:
                    table = part(case, target)
                except Exception as error:
                    # One broken model must not hide what the others would show.
                    found = [f"failed with {error!r}"]
                else:
                    if options.command == "write":
                        write(table, path)
                    found = list(differences(table, path))
                for difference in found:
                    print(f"{name}, {target}, {part.__name__}: {difference}", flush=True)
                count += len(found)
            print(f"{part.__name__} of {name}: {time.monotonic() - start:.0f} s", file=sys.stderr)
    print(f"Differences and failures: {count}")
    return int(count > 0)


if __name__ == "__main__":
    sys.exit(main())
