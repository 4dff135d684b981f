"""Train a small detector that has its own loss, quantize it, fine-tune it, and export it for ONNX Runtime.

It finds clothes, shoes and bags in scenes made from the package's sample images, so it downloads nothing.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops

import qat_plugin as qat

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", type=Path, default=Path("detector"))
parser.add_argument("--scheme", default="w8a8", help="the bits of the weights and of the activations, such as w4a8")
parser.add_argument("--float-epochs", type=int, default=15)
parser.add_argument("--epochs", type=int, default=3, help="of fine-tuning, when quantized")
options = parser.parse_args()

SIZE, STRIDE, KINDS, BATCH_SIZE = 48, 8, 3, 32
CELLS = SIZE // STRIDE
# Of each of the sample's ten labels: clothes are 0, shoes 1 and bags 2.
KIND = [0, 0, 0, 0, 0, 1, 0, 1, 2, 1]
# Each cell's centre in pixels, as x, y, x, y.
CENTRES = STRIDE * (np.float32([[x, y, x, y] for y in range(CELLS) for x in range(CELLS)]) + 0.5)


def make_scenes(images: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """A scene has one item in each half. The cell under an item's centre holds its corners and its kind."""
    random, count = np.random.default_rng(0), len(images) // 2
    scenes = np.zeros((count, SIZE, SIZE, 1), "float32")
    boxes, scores = np.zeros((count, CELLS**2, 4), "float32"), np.zeros((count, CELLS**2, KINDS), "float32")
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        scene, half = divmod(index, 2)
        side = random.integers(14, SIZE // 2)
        left, top = half * SIZE // 2 + random.integers(SIZE // 2 - side), random.integers(SIZE - side)
        picks = np.arange(side) * len(image) // side
        scenes[scene, top : top + side, left : left + side] = image[picks][:, picks]
        cell = (top + side // 2) // STRIDE * CELLS + (left + side // 2) // STRIDE
        boxes[scene, cell] = left, top, left + side, top + side
        scores[scene, cell, KIND[label]] = 1
    return scenes, {"boxes": boxes, "scores": scores}


class Detector(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.body = keras.Sequential(name="body")
        for filters, strides in (16, 2), (32, 2), (32, 2), (32, 1):
            self.body.add(layers.Conv2D(filters, 3, strides, "same", use_bias=False))
            self.body.add(layers.BatchNormalization(momentum=0.9))
            self.body.add(layers.ReLU())
        self.box_head = layers.Conv2D(4, 1, name="box_head")
        self.score_head = layers.Conv2D(KINDS, 1, bias_initializer=keras.initializers.Constant(-4), name="score_head")

    def call(self, scenes, training=None):
        features = self.body(scenes, training=training)
        offsets = ops.reshape(self.box_head(features), (-1, CELLS**2, 4))
        logits = ops.reshape(self.score_head(features), (-1, CELLS**2, KINDS))
        # Two outputs, not one: a quantized tensor has one range, and pixels would leave few levels for the scores.
        return {"boxes": offsets * STRIDE + CENTRES, "scores": logits}

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        has_item = ops.max(y["scores"], axis=-1, keepdims=True)
        box_loss = has_item * ops.abs(y_pred["boxes"] - y["boxes"]) / STRIDE
        score_loss = ops.binary_crossentropy(y["scores"], y_pred["scores"], from_logits=True)
        return ops.mean(ops.sum(box_loss, axis=(1, 2)) + ops.sum(score_loss, axis=(1, 2)))


def overlap(a: list[float], b: list[float]) -> float:
    """Intersection over union."""
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return shared and shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def mean_average_precision(detector: keras.Model, scenes: np.ndarray, truth: dict[str, np.ndarray]) -> float:
    """At an overlap of 0.5, after non-maximum suppression of each scene's five best boxes of a kind."""
    found, averages = detector.predict(scenes, verbose=0), []
    for kind in range(KINDS):
        detections = []
        for scene, scores in enumerate(found["scores"][..., kind]):
            missing, kept = truth["boxes"][scene, truth["scores"][scene, :, kind] == 1].tolist(), []
            for cell in np.argsort(-scores)[:5]:
                box = found["boxes"][scene, cell].tolist()
                if all(overlap(box, other) < 0.5 for other in kept):
                    kept.append(box)
                    rest = [item for item in missing if overlap(box, item) < 0.5]
                    detections.append((scores[cell], len(rest) < len(missing)))
                    missing = rest
        hits = np.array([hit for _, hit in sorted(detections, key=lambda detection: -detection[0])])
        precision = hits.cumsum() / np.arange(1, len(hits) + 1)
        averages.append(precision[hits].sum() / truth["scores"][..., kind].sum())
    return float(np.mean(averages))


train, test = (make_scenes(*part) for part in qat.data.load_sample())


def fit(detector: keras.Model, rate: float, epochs: int, callbacks: list[keras.callbacks.Callback]) -> None:
    decay = keras.optimizers.schedules.CosineDecay(rate, epochs * len(train[0]) // BATCH_SIZE)
    detector.compile(keras.optimizers.Adam(decay))
    detector.fit(*train, batch_size=BATCH_SIZE, epochs=epochs, callbacks=callbacks, verbose=2)


model = Detector()
fit(model, 1e-2, options.float_epochs, [])
results = {"float": mean_average_precision(model, *test)}

# The calibration data shows how far each activation reaches. The model keeps its compute_loss.
qmodel = qat.quantize(model, options.scheme, calibration_data=train[0][:512], target="onnxruntime")
results["calibrated"] = mean_average_precision(qmodel, *test)
fit(qmodel, 1e-4, options.epochs, [qat.callbacks.QuantizationSchedule()])
results["fine-tuned"] = mean_average_precision(qmodel, *test)

# With validation_data, export runs the file beside the model, and raises if they differ.
exported = qat.export(qmodel, options.output / "model.onnx", format="onnx", validation_data=test[0])
print(exported)
for stage, result in results.items():
    print(f"mAP at 0.5, {stage}: {result:.1%}")
