"""Pretrained transformers from Hugging Face, as KerasHub models, and their data."""

import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np
from huggingface_hub import hf_hub_download
from keras.src import backend
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import qat_plugin as qat

if not hasattr(backend, "get_keras_mask"):
    # KerasHub 0.32 looks for these where Keras had them up to 3.15.
    from keras.src.backend.common import masking

    backend.get_keras_mask, backend.set_keras_mask = masking.get_keras_mask, masking.set_keras_mask

from keras_hub import models

LANGUAGE_MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
_LENGTH, _CALIBRATION_PASSAGES, _SCORED_PASSAGES = 128, 64, 32
_SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def vit() -> keras.Model:
    return models.ImageClassifier.from_preset("hf://google/vit-base-patch16-224", preprocessor=None)


def dinov2() -> keras.Model:
    """It gives the class token, which is the image's embedding."""
    backbone = models.Backbone.from_preset("hf://facebook/dinov2-small", image_shape=(224, 224, 3))
    images = keras.Input((224, 224, 3), name="images")
    standardized = keras.layers.Normalization(mean=[-0.03, -0.088, -0.188], variance=[0.2098, 0.2007, 0.2025])(images)
    return keras.Model(images, backbone({"images": standardized})[:, 0], name="dinov2")


def distilbert() -> keras.Model:
    """KerasHub leaves the head random."""
    model = models.TextClassifier.from_preset(f"hf://{_SST2}", num_classes=2, preprocessor=None)
    weights = load_file(hf_hub_download(_SST2, "model.safetensors"))
    for layer, name in (model.pooled_dense, "pre_classifier"), (model.output_dense, "classifier"):
        layer.set_weights([weights[f"{name}.weight"].T, weights[f"{name}.bias"]])
    return model


def language_model(name: str, with_tokenizer: bool = False) -> keras.Model:
    """Without dropout, which a student would learn to make up for."""
    preset = f"hf://{LANGUAGE_MODELS[name]}"
    backbone = models.Backbone.from_preset(preset, dtype="float32", dropout=0)
    task = models.GPT2CausalLM if isinstance(backbone, models.GPT2Backbone) else models.Llama3CausalLM
    return task(backbone, task.preprocessor_cls.from_preset(preset) if with_tokenizer else None)


def guarded(model: keras.Model, scheme: str | qat.Scheme | None, data: Any, **options: Any) -> tuple[keras.Model, str]:
    """The quantized model, and what the guard did."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        qmodel = qat.quantize(model, scheme, calibration_data=data, **options)
    if any("damages the model" in str(each.message) for each in caught):
        return qmodel, "warns"
    return qmodel, qat.summary(qmodel).mended_note() or "silent"


def imagenet(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Each file is named by its class. Pixels are from -1 to 1, and the images are in a fixed random order."""
    files = np.random.default_rng(0).permutation(sorted(folder.glob("*.jpg")))
    images = [
        keras.utils.load_img(file, target_size=(224, 224), interpolation="bilinear", keep_aspect_ratio=True)
        for file in files
    ]
    return np.stack(images).astype("float32") / 127.5 - 1, np.array([int(file.stem) for file in files])


def sst2(file: Path, length: int = 64) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each line has a label and then a sentence."""
    labels, sentences = zip(*(line.split(" ", 1) for line in file.read_text("utf-8").splitlines()), strict=True)
    tokenizer = _tokenizer("distilbert/distilbert-base-uncased")
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length)
    encoded = tokenizer.encode_batch(list(sentences))
    inputs = {"token_ids": [each.ids for each in encoded], "padding_mask": [each.attention_mask for each in encoded]}
    return {key: np.array(value, "int32") for key, value in inputs.items()}, np.array(labels, "int32")


def passages(name: str, file: Path, holdout: bool = False) -> list[dict[str, np.ndarray]]:
    """For training and for calibration, from the text's first eight tenths, and for scores, from its last or ninth."""
    ids = np.array(_tokenizer(LANGUAGE_MODELS[name]).encode(file.read_text("utf-8")).ids, "int32")
    ids = ids[: len(ids) // _LENGTH * _LENGTH].reshape(-1, _LENGTH)
    tenth, random = len(ids) // 10, np.random.default_rng(0)
    train = ids[random.permutation(8 * tenth)]
    scored = ids[(8 if holdout else 9) * tenth + random.permutation(tenth)]
    parts = train, train[-_CALIBRATION_PASSAGES:], scored[:_SCORED_PASSAGES]
    return [{"token_ids": part, "padding_mask": np.ones_like(part)} for part in parts]


def rows(inputs: Any, which: Any) -> Any:
    return keras.tree.map_structure(lambda array: array[which], inputs)


def _tokenizer(name: str) -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
