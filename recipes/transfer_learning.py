"""Teach a pretrained MobileNet your own classes, quantize it, and export it for ONNX Runtime."""

import argparse
from pathlib import Path

import keras

import qat_plugin as qat

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images", help="a folder with one folder a class")
parser.add_argument("--output", type=Path, default=Path("transfer"))
parser.add_argument("--weights", default="imagenet", help="or a file, of the model without its top")
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--epochs", type=int, default=5, help="for the new layer, and as many again when quantized")
parser.add_argument("--learning-rate", type=float, default=1e-4, help="the highest, when all layers train")
options = parser.parse_args()

shape = (options.size, options.size, 3)
images = qat.data.load_images(options.images, shape, preprocessing="tf", augment="flip", batch_size=options.batch_size)
backbone = keras.applications.MobileNet(shape, include_top=False, pooling="avg", weights=options.weights)
inputs = keras.Input(shape, name="images")
# A small data set would spoil batch norm's statistics, so they stay as they are, in the quantized model too.
features = keras.layers.Dropout(0.2)(backbone(inputs, training=False))
model = keras.Model(inputs, keras.layers.Dense(len(images.class_names), "softmax", name="classes")(features))


def compile_for(trainee: keras.Model, rate: float) -> None:
    steps = options.epochs * len(images.train)
    # Adam's first steps move every weight by the whole rate, which would upset the backbone.
    warmup = steps // 10
    decay = keras.optimizers.schedules.CosineDecay(0.0, steps - warmup, warmup_target=rate, warmup_steps=warmup)
    trainee.compile(keras.optimizers.Adam(decay), "sparse_categorical_crossentropy", metrics=["accuracy"])


def fit(trainee: keras.Model, callbacks: list[keras.callbacks.Callback]) -> float:
    """Gives the validation accuracy at the end."""
    log = trainee.fit(
        images.train, validation_data=images.validation, epochs=options.epochs, callbacks=callbacks, shuffle=False
    )
    return log.history["val_accuracy"][-1]


backbone.trainable = False
compile_for(model, 3e-3)
results = {"float": fit(model, [])}

# The backbone first adapts to the new images when it is quantized, so this run should end above the float model.
backbone.trainable = True
qmodel = qat.quantize(model, "w8a8", calibration_data=images.calibration, target="onnxruntime")
compile_for(qmodel, options.learning_rate)
results["calibrated"] = qmodel.evaluate(images.validation, return_dict=True)["accuracy"]
results["fine-tuned"] = fit(qmodel, [qat.callbacks.QuantizationSchedule()])

options.output.mkdir(parents=True, exist_ok=True)
qmodel.save(options.output / "model.keras")
(options.output / "classes.txt").write_text("\n".join(images.class_names), encoding="utf-8")
exported = qat.export(
    qmodel,
    options.output / "model.onnx",
    format="onnx",
    validation_data=images.validation,
    class_names=images.class_names,
    preprocessing="tf",
)
print(exported)
print("Validation accuracy:", ", ".join(f"{name} {accuracy:.1%}" for name, accuracy in results.items()))
