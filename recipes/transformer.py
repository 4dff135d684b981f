"""Quantize a KerasHub text classifier, fine-tune it if you like, and export it for ONNX Runtime.

It needs `pip install keras-hub "tokenizers<1"`. A preset without a trained head, such as distil_bert_base_en_uncased,
needs --new-head.
"""

import argparse
import csv
from pathlib import Path

import keras
import numpy as np
from keras.src import backend

import qat_plugin as qat

# KerasHub 0.32 looks for two functions where Keras had them up to 3.15.
if not hasattr(backend, "get_keras_mask"):
    from keras.src.backend.common import masking

    backend.get_keras_mask, backend.set_keras_mask = masking.get_keras_mask, masking.set_keras_mask

import keras_hub

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("preset", help="a preset's name, or a folder that save_to_preset wrote")
parser.add_argument("texts", type=Path, help="a .csv or .tsv file with the columns text and label, which counts from 0")
parser.add_argument("--output", type=Path, default=Path("transformer"))
parser.add_argument("--scheme", default="w8a8", choices=["w8a8", "w4-block"])
parser.add_argument("--new-head", action="store_true", help="give the model a new head, and train it in float first")
parser.add_argument("--float-epochs", type=int, default=2, help="with --new-head")
parser.add_argument("--epochs", type=int, default=0, help="of fine-tuning, when quantized")
parser.add_argument("--learning-rate", type=float, default=5e-5, help="in float; fine-tuning takes a fifth of it")
parser.add_argument("--length", type=int, default=128, help="of a text, in tokens")
parser.add_argument("--batch-size", type=int, default=16)
options = parser.parse_args()

with options.texts.open(newline="", encoding="utf-8-sig") as file:
    tabs = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if options.texts.suffix == ".tsv" else {}
    rows = list(csv.DictReader(file, **tabs))
if len(rows) < 5 or not {"text", "label"} <= rows[0].keys():
    parser.error(f"{options.texts} needs a first line that names the columns text and label, and five or more rows")
np.random.default_rng(0).shuffle(rows)
texts, labels = [row["text"] for row in rows], np.array([int(row["label"]) for row in rows])
held_out = min(len(rows) // 5, 1000)
train, test = (texts[held_out:], labels[held_out:]), (texts[:held_out], labels[:held_out])


def fit(trainee: keras.Model, rate: float, epochs: int, callbacks: list[keras.callbacks.Callback]) -> None:
    # A task brings its own loss and metric.
    trainee.compile(keras.optimizers.Adam(rate))
    trainee.fit(*train, batch_size=options.batch_size, epochs=epochs, callbacks=callbacks, verbose=2)


def accuracy(scored: keras.Model) -> float:
    return float(np.mean(scored.predict(test[0], batch_size=options.batch_size, verbose=0).argmax(-1) == test[1]))


# Given num_classes, KerasHub leaves out the preset's own head.
head = {"num_classes": int(labels.max()) + 1} if options.new_head else {}
model = keras_hub.models.TextClassifier.from_preset(options.preset, **head)
model.preprocessor.sequence_length = options.length
if options.new_head:
    fit(model, options.learning_rate, options.float_epochs, [])
results = {"float": accuracy(model)}

# The quantized model keeps its class and its preprocessor, so it too takes raw text.
qmodel = qat.quantize(model, options.scheme, calibration_data=train[0][:256], target="onnxruntime")
results["calibrated"] = accuracy(qmodel)
if options.epochs:
    fit(qmodel, options.learning_rate / 5, options.epochs, [qat.callbacks.QuantizationSchedule()])
    results["fine-tuned"] = accuracy(qmodel)

# With validation_data, export runs the file beside the model, and raises if they differ.
# The file has no tokenizer: it takes the token ids that the preset's preprocessor gives.
exported = qat.export(qmodel, options.output / "model.onnx", format="onnx", validation_data=test)
results["ONNX Runtime"] = exported.accuracy
print(exported)
for stage, result in results.items():
    print(f"Accuracy, {stage}: {result:.1%}")
