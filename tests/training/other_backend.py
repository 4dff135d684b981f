"""Run by test_distribution.py with KERAS_BACKEND=jax or torch."""

import json
import sys
from pathlib import Path

# Only export needs it.
sys.modules["tensorflow"] = None

import keras  # noqa: E402
import numpy as np  # noqa: E402

import qat_plugin as qat  # noqa: E402
from qat_plugin.tracing.inference import true_float32  # noqa: E402
from tests.guard.models import off, outlier_token  # noqa: E402

folder = Path(sys.argv[1])
x, y = np.load(folder / "x.npy"), np.load(folder / "y.npy")
model = qat.load_model(folder / "float.keras")
results = {"backend": keras.backend.backend()}
qmodel = qat.quantize(model, "w4a4", dtype_policy="mixed_float16")
try:
    qmodel.predict(x, verbose=0)
except Exception as error:
    results["before training"] = str(error)

qmodel = qat.quantize(model, "w4a4", calibration_data=x, dtype_policy="mixed_float16")
qmodel.compile(keras.optimizers.AdamW(1e-2), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
callbacks = [
    qat.callbacks.QuantizationSchedule(freeze_ranges=0.8),
    qat.callbacks.Distillation(model, weight=0.1),
    qat.callbacks.QuantizationLogger(),
    qat.callbacks.LossScaleMonitor(),
]
results["history"] = qmodel.fit(x, y, epochs=10, verbose=0, callbacks=callbacks).history
if results["backend"] == "torch":
    # Torch clears only the gradients that it knows of.
    assert {id(variable.value) for variable in qmodel.trainable_variables} <= set(map(id, qmodel.parameters()))
qat.reestimate_batch_norm(qmodel, x)
results["compared"] = [row.name for row in qat.compare(model, qmodel, x[:8]).rows if row.effect > 0]
results["accuracy"] = float((qmodel.predict(x, verbose=0).argmax(-1) == y).mean())
qmodel.save(folder / "trained.keras")
np.save(folder / "frozen.npy", qat.freeze(qmodel).predict(x, verbose=0))

# A kernel of few bits steps in units of its levels here too.
dense = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8, name="a")])
qmodel = qat.quantize(dense, qat.Scheme(weight_bits=2, activation_bits=None))
qmodel.compile(keras.optimizers.Adam(1e-5), "mse")
qmodel.train_on_batch(np.ones((1, 8)), np.full((1, 8), 100.0))
moved = qmodel.get_layer("a").kernel.numpy() - dense.get_layer("a").kernel.numpy()
assert np.median(moved) > 4e-5


def allows_tensor_float_32():
    if results["backend"] == "torch":
        return sys.modules["torch"].backends.cudnn.allow_tf32
    return sys.modules["jax"].config.jax_default_matmul_precision != "highest"


with true_float32():
    assert not allows_tensor_float_32()
assert allows_tensor_float_32()

# Kernels in blocks, small floats and a model that keeps its class calibrate and train.
wide = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64)])
rows = np.random.default_rng(0).normal(size=(64, 64)).astype("float32")
in_blocks = qat.Scheme(weight_bits=4, activation_bits=None, block_size=32, adaptive_rounding=True)
for scheme, keep_class in (in_blocks, False), ("fp8", True):
    qmodel = qat.quantize(wide, scheme, calibration_data=rows, keep_class=keep_class)
    qmodel.compile(keras.optimizers.Adam(0.02), "mse")
    losses = [qmodel.train_on_batch(rows, rows) for _ in range(4)]
    assert losses[-1] < 0.9 * losses[0]

# Layers that are taken out of a block, or split, get names with dots, which torch refuses in a variable's path.
inputs = keras.Input((4, 8))
block = keras.Sequential([keras.layers.Dense(8), keras.layers.LayerNormalization()], name="block")
features = keras.layers.SeparableConv1D(8, 1)(block(inputs))
features = keras.layers.BatchNormalization()(features)
sequences = np.random.default_rng(0).normal(size=(16, 4, 8)).astype("float32")
dotted = keras.Model(inputs, keras.layers.MultiHeadAttention(2, 4)(features, features))
qmodel = qat.quantize(dotted, calibration_data=sequences)
qmodel.save(folder / "dotted.keras")
expected = qmodel.predict(sequences, verbose=0)
for made in qat.load_model(folder / "dotted.keras"), qat.freeze(qmodel), qat.strip(qmodel):
    np.testing.assert_allclose(made.predict(sequences, verbose=0), expected, atol=0.1)
keras.saving.load_model(folder / "trained.keras")

# A mended model gives its mends with its weights, and trains. On torch, it is calibrated from a real loader.
uneven, tokens = outlier_token()
data = tokens
if results["backend"] == "torch":
    loading = sys.modules["torch"].utils.data
    data = loading.DataLoader(list(zip(tokens, range(len(tokens)), strict=True)), batch_size=16)
qmodel, fresh = qat.quantize(uneven, calibration_data=data), qat.quantize(uneven)
fresh.set_weights(qmodel.get_weights())
expected = uneven.predict(tokens, verbose=0)
fresh.compile("sgd", "mse")
fresh.fit(tokens, expected, verbose=0, callbacks=[keras.callbacks.EarlyStopping("loss", restore_best_weights=True)])
assert off(expected, fresh.predict(tokens, verbose=0)) < 0.1
print(json.dumps(results))
