"""timm's ResNet-18 for ImageNet, as a Keras model that takes pixels from -1 to 1 and gives logits."""

from typing import Any

import keras
from huggingface_hub import hf_hub_download
from keras import layers
from safetensors.numpy import load_file


def resnet18() -> keras.Model:
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def loaded(layer: keras.Layer, x: Any, *values: Any) -> Any:
        result = layer(x)
        layer.set_weights(values)
        return result

    def convolved(x: Any, conv: str, norm: str, strides: int = 1) -> Any:
        kernel = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)
        size, filters = len(kernel), kernel.shape[-1]
        x = layers.ZeroPadding2D(size // 2)(x) if size > 1 else x
        x = loaded(layers.Conv2D(filters, size, strides, use_bias=False, name=conv), x, kernel)
        values = (weights[f"{norm}.{name}"] for name in ("weight", "bias", "running_mean", "running_var"))
        return loaded(layers.BatchNormalization(epsilon=1e-5, name=norm), x, *values)

    images = keras.Input((224, 224, 3))
    x = layers.Normalization(mean=[-0.03, -0.088, -0.188], variance=[0.2098, 0.2007, 0.2025])(images)
    x = layers.ReLU()(convolved(x, "conv1", "bn1", 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = layers.ReLU()(convolved(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks))
        y = convolved(y, f"{block}.conv2", f"{block}.bn2")
        skip = convolved(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = layers.ReLU()(layers.Add()([y, skip]))
    x = layers.GlobalAveragePooling2D()(x)
    return keras.Model(images, loaded(layers.Dense(1000, name="fc"), x, weights["fc.weight"].T, weights["fc.bias"]))
