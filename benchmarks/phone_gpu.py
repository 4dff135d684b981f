"""The share of a file's ops that LiteRT's GPU accelerator takes, for our files and for the TFLite converter's.

It also gives how far the accelerator's outputs are from the CPU's. The weights are untrained.
`scripts/test --prepare` installs the Vulkan driver that this needs.
"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

import accelerator
import keras
import numpy as np
import shipping
import zoo
from keras import layers
from side_by_side import speeds
from task_data import SCENE
from task_models import TASKS

import qat_plugin as qat
from qat_plugin.exporting.litert.runtime import Runner
from qat_plugin.exporting.worker import Worker
from qat_plugin.tables import text_table

HEADER = ["Model", "Ours on the GPU", "Off the CPU", "Converter's on the GPU", "Off the CPU"]
EXAMPLES, IMAGE_SIZE = 4, 75
# An example's shape, and its highest value.
TASK_INPUTS = {
    "detector": ((SCENE, SCENE, 3), 255),
    "unet": ((32, 32, 3), 255),
    "super-resolution": ((16, 16, 3), 1),
    "recurrent": ((32, 96), 1),
    "embedding": ((32, 32, 3), 255),
    "tabular": ((12,), 1),
}


def transformer() -> keras.Model:
    """Two pre-norm blocks on 64 tokens."""
    source = keras.Input((64, 16))
    x = layers.Dense(128)(source)
    for _ in range(2):
        normed = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, 32)(normed, normed)
        x = x + layers.Dense(128)(layers.Dense(512, "gelu")(layers.LayerNormalization()(x)))
    return keras.Model(source, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


def models_of(name: str) -> tuple[keras.Model, keras.Model, np.ndarray]:
    """The model, the same for the converter, whose calibration crashes on a loop, and examples."""
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    if name in TASKS:
        shape, highest = TASK_INPUTS[name]
        x = rng.uniform(0, highest, (EXAMPLES, *shape)).astype("float32")
        model, unrolled = TASKS[name].build(x), TASKS[name].unrolled
        return model, unrolled(x) if unrolled else model, x
    if name == "transformer":
        model = transformer()
        return model, model, rng.normal(size=(EXAMPLES, *model.input_shape[1:])).astype("float32")
    x = zoo.smooth_images(EXAMPLES, IMAGE_SIZE)
    model = zoo.stand_in_for_trained(name, x)
    return model, model, x


def on_the_gpu(worker: Worker, content: bytes, x: np.ndarray) -> list[str]:
    try:
        outcome = accelerator.run(worker, content, [x[:1, None]])
    except qat.QATError:
        return ["does not load", ""]
    taken = outcome.op_count - outcome.left_on_cpu
    error = np.linalg.norm(outcome.on_gpu[0] - outcome.on_cpu[0]) / np.linalg.norm(outcome.on_cpu[0])
    return [f"{taken} of {outcome.op_count}", f"{error:.1%}"]


def ours(qmodel: keras.Model, **options: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        return qat.export(qmodel, Path(folder, "file"), format="litert", allow_damage=True, **options).path.read_bytes()


def row_of(name: str, worker: Worker) -> list[str]:
    model, for_converter, x = models_of(name)
    qmodel = qat.quantize(model, "w8a8", calibration_data=x, target="litert")
    own, theirs = ours(qmodel), shipping.convert(for_converter, x)
    if name == "transformer":
        files = {"float": theirs, "ours": own, 'ours with device="npu"': ours(qmodel, device="npu")}
        found = speeds({key: Runner(content).run for key, content in files.items()}, [x[:1]])
        del found["float"]
        print("The transformer's speed on the CPU, over the converter's:", {k: round(v, 2) for k, v in found.items()})
    return [name, *on_the_gpu(worker, own, x), *on_the_gpu(worker, theirs, x)]


def main() -> None:
    names = [*zoo.MODELS, *TASKS, "transformer"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=names, default=names, metavar="NAME")
    options = parser.parse_args()
    keras.config.disable_interactive_logging()
    warnings.simplefilter("ignore")
    rows = []
    with accelerator.start_worker() as worker:
        for name in options.models:
            rows.append(row_of(name, worker))
            print(*rows[-1], sep=" | ", file=sys.stderr)
            keras.backend.clear_session()
    print(text_table(HEADER, rows))


if __name__ == "__main__":
    main()
