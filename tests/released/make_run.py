"""Write a run of `train` that stopped after its first epoch, on the oldest supported Keras."""

import json
import os
from pathlib import Path

import keras
import numpy as np
from keras import layers

from qat_plugin.cli.main import main
from qat_plugin.cli.training import fitting
from qat_plugin.cli.training.settings import FORMAT_VERSION

folder = Path(__file__).with_name(f"run_{FORMAT_VERSION}")
folder.mkdir()
os.chdir(folder)
keras.utils.set_random_seed(0)
keras.Sequential([keras.Input((4,)), *(layers.Dense(3, name=name) for name in "abc")]).save("float.keras")
np.savez("data.npz", x=np.random.default_rng(0).normal(size=(30, 4)).astype("float32"), y=np.arange(30) % 3)
settings = {"preprocessing": "raw", "scheme": "w4a4", "epochs": 2, "batch_size": 9, "formats": []}
Path("given.json").write_text(json.dumps(settings | {"rules": [{"pattern": "a", "weight_bits": 6}]}))


def stop(callback, epoch, logs=None):
    if epoch == 1:
        raise KeyboardInterrupt


fitting._Resumable.on_epoch_begin = stop
assert main(["train", "float.keras", "data.npz", "--settings", "given.json"]) == 130
Path("given.json").unlink()
for record in Path("qat-run").glob("*.json"):
    record.write_text(record.read_text().replace(str(Path.cwd()), ".."))
Path("qat-run").rename("output")
