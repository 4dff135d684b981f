"""Writes that the system really cuts short."""

import json
import subprocess
import sys

import pytest

# In a process of its own, as the limit on a file's size would also hit pytest's own files.
PROGRAM = """
import json, resource, signal
from pathlib import Path
import keras, numpy as np, qat_plugin as qat
from qat_plugin.cli.training.folder import save_model

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(256)])
x, results = np.ones((2, 64), "float32"), []
for name in "saved_model", "tftrt_graph", "onnx", "litert", "keras":
    qmodel = qat.quantize(model, calibration_data=x, target="litert" if name == "litert" else "tensorrt")
    write = lambda: save_model(qmodel, Path(name)) if name == "keras" else qat.export(qmodel, name, format=name)
    contents = lambda: {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    write()
    before = contents()
    for room in 50, 8000:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
        try:
            write()
        except qat.QATError as error:
            results.append([name, str(error), contents() == before])
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
print(json.dumps(results))
"""


@pytest.mark.slow
@pytest.mark.once
def test_a_write_without_room_is_explained_and_keeps_the_earlier_result(tmp_path):
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout.splitlines()[-1])
    assert len(results) == 10
    for name, message, kept in results:
        assert message == f"Cannot write {tmp_path / name}: File too large. Choose a writable place with enough room."
        assert kept
