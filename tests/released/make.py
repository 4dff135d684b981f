"""Write this format version's sample: run once, on the oldest supported Keras, when the version is raised."""

from pathlib import Path

import keras
import numpy as np
from keras import layers

import qat_plugin as qat
from qat_plugin.versioning import FORMAT_VERSION

keras.utils.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(4, 5, 4)).astype("float32")
inputs = keras.Input((5, 4))
y = layers.BatchNormalization()(layers.Conv1D(4, 1)(inputs))
y = layers.Masking()(layers.BatchNormalization()(layers.Dropout(0.1)(y), training=False))
y = layers.Add()([y, layers.MultiHeadAttention(1, 2)(y, y)])
model = keras.Model(inputs, layers.Dense(2, name="out")(y))
qmodel = qat.quantize(model, rules=[qat.Rule("out", weight_bits=4, activation_bits=4)], dtype_policy="mixed_float16")
qmodel.compile(qat.LossScaleOptimizer(keras.optimizers.SGD(momentum=0.5), initial_scale=8), "mse")
qmodel.train_on_batch(x, x[..., :2])

stem = Path(__file__).with_name(f"format_{FORMAT_VERSION}")
frozen = qat.freeze(qmodel)
qmodel.save(f"{stem}.keras")
frozen.save(f"{stem}_frozen.keras")
expected = {"y": frozen(x)}

y = layers.ReLU()(layers.BatchNormalization()(layers.Conv1D(4, 1)(inputs)))
y = layers.Add()([y, layers.Dense(4, activation="sigmoid")(y)])
y = layers.SeparableConv1D(4, 1, activation="swish")(y)
model = keras.Model(inputs, layers.Dense(2)(layers.Dense(4)(layers.AveragePooling1D(2)(y))))
rules = [qat.Rule(layers.Conv1D, per_channel=False)]
for target in "tensorrt", "litert":
    qmodel = qat.quantize(model, "w4a4", calibration_data=x, target=target, rules=rules)
    qmodel.save(f"{stem}_{target}.keras")
    qmodel.save_weights(f"{stem}_{target}.weights.h5")
    expected[target] = qmodel(x)
np.savez(stem, x=x, **expected)
