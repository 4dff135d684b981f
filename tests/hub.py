"""Small KerasHub models with random weights: one of each family, and a batch for it."""

import keras
import numpy as np
import pytest

TOKENS, LENGTH, WIDTH = 96, 12, 64


def keras_hub():
    """Its release 0.32 looks for two functions where Keras had them up to 3.15."""
    from keras.src import backend

    if not hasattr(backend, "get_keras_mask"):
        from keras.src.backend.common import masking

        backend.get_keras_mask, backend.set_keras_mask = masking.get_keras_mask, masking.set_keras_mask
    return pytest.importorskip("keras_hub", reason="KerasHub needs Keras 3.15 or later")


def texts(count=8, length=LENGTH, segments=False):
    random = np.random.default_rng(0)
    ids = random.integers(1, TOKENS, (count, length)).astype("int32")
    mask = (np.arange(length) < random.integers(length // 2, length + 1, (count, 1))).astype("int32")
    return {"token_ids": ids * mask, "padding_mask": mask, **({"segment_ids": mask // 2} if segments else {})}


def images(count=8, size=32):
    return np.random.default_rng(0).uniform(-1, 1, (count, size, size, 3)).astype("float32")


def _text_sizes():
    return {"vocabulary_size": TOKENS, "num_layers": 1, "hidden_dim": WIDTH, "intermediate_dim": 2 * WIDTH}


def bert(models):
    backbone = models.BertBackbone(**_text_sizes(), num_heads=2, max_sequence_length=32)
    return models.BertTextClassifier(backbone, num_classes=3), texts(segments=True)


def distilbert(models):
    backbone = models.DistilBertBackbone(**_text_sizes(), num_heads=2, max_sequence_length=32)
    return models.DistilBertTextClassifier(backbone, num_classes=3), texts()


def gpt2(models):
    return models.GPT2CausalLM(models.GPT2Backbone(**_text_sizes(), num_heads=2, max_sequence_length=32)), texts()


def llama(models, tied=True):
    heads = {"num_query_heads": 4, "num_key_value_heads": 2}
    return models.Llama3CausalLM(models.Llama3Backbone(**_text_sizes(), **heads, tie_word_embeddings=tied)), texts()


def untied_llama(models):
    return llama(models, tied=False)


def deberta(models):
    sizes = _text_sizes() | {"hidden_dim": 2 * WIDTH}
    return models.DebertaV3Backbone(**sizes, num_heads=2, max_sequence_length=16, bucket_size=8), texts()


def _side(name, length):
    return {f"{name}_{key}": value for key, value in texts(length=length).items()}


def _pairs():
    return _side("encoder", LENGTH) | _side("decoder", 6)


def t5(models):
    return models.T5Seq2SeqLM(models.T5Backbone(**_text_sizes(), num_heads=2)), _pairs()


def bart(models):
    return models.BartSeq2SeqLM(models.BartBackbone(**_text_sizes(), num_heads=2, max_sequence_length=16)), _pairs()


def t5gemma(models):
    side = WIDTH, 2 * WIDTH, 1, 2, 1, 32, ["sliding_attention"]
    return models.T5GemmaBackbone(TOKENS, *side, *side, sliding_window=4), _pairs()


def _noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def whisper(models):
    lengths = {"max_encoder_sequence_length": 32, "max_decoder_sequence_length": 16}
    backbone = models.WhisperBackbone(**_text_sizes(), num_heads=2, num_mels=8, **lengths)
    return backbone, {"encoder_features": _noise(8, 16, 8), **_side("decoder", 6)}


def moonshine(models):
    audio = {"encoder_input_values": _noise(8, 4000, 1), "encoder_padding_mask": np.ones((8, 4000), bool)}
    return models.MoonshineBackbone(TOKENS, WIDTH, 1, 1, WIDTH, WIDTH, 2, 2), audio | _side("decoder", 6)


def vit(models):
    backbone = models.ViTBackbone((32, 32, 3), (4, 4), 1, 2, WIDTH, 2 * WIDTH)
    return models.ViTImageClassifier(backbone, num_classes=3), images()


def dinov2(models):
    sizes = {"image_shape": (32, 32, 3), "position_embedding_shape": (32, 32)}
    return models.DINOV2Backbone(8, 1, WIDTH, 2, 2 * WIDTH, **sizes), {"images": images()}


def _resnet(models):
    return models.ResNetBackbone([64], [3], [64, 16, 16], [1, 1, 1], [1, 2, 2], "basic_block", image_shape=(32, 32, 3))


def resnet(models):
    return models.ResNetImageClassifier(_resnet(models), num_classes=3), images()


def retinanet(models):
    backbone = models.RetinaNetBackbone(_resnet(models), 3, 4, use_p5=False, image_shape=(32, 32, 3))
    return models.RetinaNetObjectDetector(backbone, num_classes=3, pre_logits_num_conv_layers=1), images()


def deeplab(models):
    backbone = models.DeepLabV3Backbone(
        _resnet(models), "P4", 4, [2], low_level_feature_key="P2", projection_filters=8, image_shape=(32, 32, 3)
    )
    return models.DeepLabV3ImageSegmenter(backbone, num_classes=3), images()


def segformer(models):
    encoder = models.MiTBackbone(
        [1, 1], 2, [1, 2], [2, 1], 0.1, [7, 3], [4, 2], image_shape=(32, 32, 3), hidden_dims=[8, 16]
    )
    return models.SegFormerImageSegmenter(models.SegFormerBackbone(encoder, 8), num_classes=3), images()


FAMILIES = {
    make.__name__: make
    for make in (
        *(bert, distilbert, deberta, gpt2, llama, untied_llama, t5, bart, t5gemma, whisper, moonshine),
        *(vit, dinov2, resnet, retinanet, deeplab, segformer),
    )
}


def family(name):
    """A model, and inputs for it."""
    models = keras_hub().models
    keras.utils.set_random_seed(0)
    model, x = FAMILIES[name](models)
    # Layers of one shape start with the same weights, and runtimes would merge them.
    for weight in model.trainable_weights:
        weight.assign(weight * np.random.uniform(0.5, 1.5, weight.shape))
    return model, x


def _language_models():
    sizes = {"vocabulary_size": TOKENS, "num_layers": 1, "hidden_dim": 2 * WIDTH, "intermediate_dim": 4 * WIDTH}
    plain = sizes | {"num_heads": 2}
    grouped = sizes | {"num_query_heads": 4, "num_key_value_heads": 2}
    gemma = grouped | {"head_dim": 16}
    windows = {"use_sliding_window_attention": True, "sliding_window_size": 6}
    caps = {"attention_logit_soft_cap": 2.0, "final_logit_soft_cap": 3.0}
    experts = {"num_experts": 2, "top_k": 1}
    smollm = {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_bias": False, "attention_dropout": 0.0}
    smollm |= {"rope_layer_enabled_list": [True], "layer_types": ["attention"], "mlp_bias": False}
    smollm |= {"layer_norm_epsilon": 1e-5, "max_position_embeddings": 64, "rope_theta": 1e4, "partial_rotary_factor": 1}
    stretched = {"max_sequence_length": 256, "pretraining_sequence_length": 64, "rope_scaling_type": "su"}
    stretched |= {"rope_scaling_short_factor": [1.5] * 16, "rope_scaling_long_factor": [4.0] * 16}
    return {
        "gpt2": ("GPT2", plain | {"max_sequence_length": 64}),
        "llama": ("Llama3", grouped | {"tie_word_embeddings": True}),
        "mistral": ("Mistral", grouped | {"sliding_window": 6}),
        "qwen": ("Qwen", grouped),
        "gemma": ("Gemma", gemma | {"num_key_value_heads": 1}),
        "gemma2": ("Gemma", gemma | windows | caps | {"num_layers": 2}),
        "gemma3": ("Gemma3", gemma | windows | {"image_size": None}),
        "bloom": ("Bloom", plain),
        "falcon": ("Falcon", sizes | {"num_attention_heads": 2}),
        "gpt_neo_x": ("GPTNeoX", plain | {"max_sequence_length": 64}),
        "mixtral": ("Mixtral", grouped | experts | {"sliding_window": 6}),
        "opt": ("OPT", plain | {"max_sequence_length": 64}),
        "phi3": ("Phi3", grouped | stretched),
        "qwen3": ("Qwen3", grouped | {"head_dim": 16}),
        "smollm3": ("SmolLM3", sizes | smollm),
    }


LANGUAGE_MODELS = list(_language_models())


def language_model(name, **changes):
    """Its weights are large enough for a mistake in attention to show in the logits."""
    models = keras_hub().models
    keras.utils.set_random_seed(0)
    prefix, options = _language_models()[name]
    backbone = getattr(models, f"{prefix}Backbone")(**options | changes)
    return sharpened(getattr(models, f"{prefix}CausalLM")(backbone=backbone, preprocessor=None))


def sharpened(model):
    for weight in model.weights:
        if weight.name in ("kernel", "embeddings", "bias"):
            weight.assign(np.random.normal(0, 0.1, weight.shape))
    return model
