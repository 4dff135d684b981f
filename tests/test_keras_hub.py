"""KerasHub's tasks and backbones, unedited."""

import dataclasses
import string
import warnings

import keras
import numpy as np
import pytest

import qat_plugin as qat
from qat_plugin.exporting.verify import agreement
from qat_plugin.guard.parts import OutputSlices
from qat_plugin.in_place.flat_view import trace_quantized
from qat_plugin.planning.schemes import SCHEMES
from tests import hub
from tests.support import assert_same, error, outputs, reloaded, wrappers

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore:Weights stay in float")]
FORMATS = {"onnxruntime": "onnx", "litert": "litert", "tensorrt": "tensorrt"}
# The default blocks for TensorRT do not fit these narrow models.
SMALL_BLOCKS = dataclasses.replace(SCHEMES["w4-block"], block_size=32)
WITHOUT_A_CACHE = pytest.mark.filterwarnings("ignore:The litert file of this model has one forward pass")
SENTENCES = ["a good film", "a dull and slow film", "good and fast", "a dull plot"] * 2


def labels_for(name, model, x):
    if name == "retinanet":
        # No anchor matches a smaller box, and the loss would be zero.
        boxes = np.tile(np.float32([[0, 0, 28, 28]]), (len(x), 1, 1))
        return {"boxes": boxes, "labels": np.ones((len(x), 1), "float32")}
    scores = outputs(model, x)[0]
    return scores if name in ("dinov2", "deeplab", "segformer") else scores.argmax(-1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scheme", "target"),
    [
        ("bert", "w8a8", "tensorrt"),
        ("distilbert", "w8a8", "litert"),
        pytest.param("gpt2", "w8a8", "litert", marks=[pytest.mark.exhaustive, WITHOUT_A_CACHE]),
        ("llama", "w4-block", "onnxruntime"),
        ("untied_llama", "w4-block", "litert"),
        ("vit", "fp8", "tensorrt"),
        pytest.param("dinov2", "w8a8", "litert", marks=pytest.mark.exhaustive),
        pytest.param("resnet", "w8a8", "onnxruntime", marks=pytest.mark.exhaustive),
        ("retinanet", "w8a8", "onnxruntime"),
        pytest.param("deeplab", "w8a8", "litert", marks=pytest.mark.exhaustive),
        pytest.param("segformer", "w8a8", "onnxruntime", marks=pytest.mark.exhaustive),
    ],
)
def test_a_family_trains_saves_and_exports(name, scheme, target, tmp_path, monkeypatch):
    monkeypatch.setattr(agreement, "_costs", lambda *_: {})
    model, x = hub.family(name)
    qmodel = qat.quantize(model, scheme, target=target, calibration_data=x)
    assert error(outputs(model, x), outputs(qmodel, x)) < 0.25
    assert not [row.name for row in qat.summary(qmodel).rows if "Dense" in row.kind and not row.weight_bits]
    if name == "dinov2":
        qmodel.compile("adam", "mse")
    else:
        assert isinstance(qmodel, type(model))
    kernels = [wrapper.kernel.numpy() for wrapper in wrappers(qmodel).values()]
    assert np.isfinite(qmodel.fit(x, labels_for(name, model, x)).history["loss"]).all()
    assert (
        np.mean([(a != b.kernel.numpy()).any() for a, b in zip(kernels, wrappers(qmodel).values(), strict=True)]) > 0.7
    )
    loaded = reloaded(qmodel, tmp_path)
    for saved, restored in zip(qmodel.weights, loaded.weights, strict=True):
        # KerasHub's DINOv2 computes this weight afresh as it loads, in a float model too.
        if saved.name == "interpolated_position_embeddings":
            restored.assign(saved)
    assert_same(outputs(qmodel, x), outputs(loaded, x))
    shape = {"input_shape": (hub.LENGTH,)} if isinstance(x, dict) and "token_ids" in x and scheme == "w8a8" else {}
    report = qat.export(loaded, tmp_path / "file", format=FORMATS[target], validation_data=x, **shape)
    assert report.relative_error < 0.1
    if target == "tensorrt":
        assert report.details["Attention"].startswith("1 of 1 fused")


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Weights stay in float")
@pytest.mark.parametrize(
    ("name", "scheme", "target", "kernels"),
    [
        ("t5", "w8a8", "litert", 18),
        ("deberta", "w4-block", "litert", 6),
        exhaustive("deberta", "w4-block", "onnxruntime", 6),
        exhaustive("t5", "w8a8", "onnxruntime", 18),
        exhaustive("t5", "w8", "litert", 18),
        exhaustive("whisper", "w8a8", "onnxruntime", 18),
        exhaustive("whisper", "w8a8", "litert", 18),
        exhaustive("bart", "w8a8", "litert", 16),
        exhaustive("t5gemma", "w8", "litert", 18),
        exhaustive("moonshine", "w8a8", "onnxruntime", 19),
    ],
)
def test_every_projection_of_attention_is_an_integer_kernel(name, scheme, target, kernels, tmp_path, monkeypatch):
    monkeypatch.setattr(agreement, "_costs", lambda *_: {})
    model, x = hub.family(name)
    qmodel = qat.quantize(model, scheme, target=target, calibration_data=x)
    assert error(outputs(model, x), outputs(qmodel, x)) < 0.1
    shapes = {key: value.shape[1:] for key, value in x.items()} if (scheme, target) == ("w8a8", "litert") else None
    report = qat.export(qmodel, tmp_path / "file", format=FORMATS[target], validation_data=x, input_shape=shapes)
    assert len(report.integer_layers) >= kernels
    assert report.relative_error < 0.05


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["t5", "moonshine"])
def test_an_encoder_decoder_trains_and_loads(name, tmp_path):
    model, x = hub.family(name)
    qmodel = qat.quantize(model, calibration_data=x)
    if name == "moonshine":
        qmodel.compile("adam", {"decoder_sequence_output": "mse"})
    labels = x["decoder_token_ids"] if name == "t5" else {"decoder_sequence_output": np.ones((8, 6, hub.WIDTH))}
    before = outputs(qmodel, x)
    qmodel.fit(x, labels)
    assert 0 < error(before, outputs(qmodel, x)) < 1
    assert_same(outputs(qmodel, x), outputs(reloaded(qmodel, tmp_path), x))


@pytest.mark.slow
def test_a_familys_own_norm_is_no_cause_for_a_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", qat.QATWarning)
        qmodel = qat.quantize(hub.family("llama")[0], "w4-block")
    assert {row.note for row in qat.summary(qmodel).rows if "Norm" in row.kind} == {"normalization runs in float"}


def text_classifier():
    models = hub.keras_hub().models
    words = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", *sorted({*" ".join(SENTENCES).split()})]
    preprocessor = models.DistilBertTextClassifierPreprocessor(models.DistilBertTokenizer(words), sequence_length=8)
    model, _ = hub.family("distilbert")
    model.preprocessor = preprocessor
    return model


def test_a_task_keeps_its_preprocessor_and_its_loss(tmp_path, monkeypatch):
    monkeypatch.setattr(agreement, "_costs", lambda *_: {})
    model, labels = text_classifier(), np.array([1, 0] * 4)
    qmodel = qat.quantize(model, target="onnxruntime", calibration_data=SENTENCES)
    assert type(qmodel.loss) is type(model.loss)
    assert qmodel.optimizer is not model.optimizer
    assert error([model.predict(SENTENCES)], [qmodel.predict(SENTENCES)]) < 0.1
    assert "sparse_categorical_accuracy" in qmodel.fit(SENTENCES, labels).history
    report = qat.export(qmodel, tmp_path / "file", format="onnx", validation_data=(SENTENCES, labels))
    assert report.accuracy == report.model_accuracy == np.mean(qmodel.predict(SENTENCES).argmax(-1) == labels)
    assert "padding_mask, token_ids" in report.details["Preprocessor"]


def generator():
    models, (model, _) = hub.keras_hub().models, hub.family("gpt2")
    tokens = ["<pad>", "<|endoftext|>", "Ġ", "Ġa", *string.ascii_letters, *string.digits, *string.punctuation][
        : hub.TOKENS
    ]
    tokenizer = models.GPT2Tokenizer({token: index for index, token in enumerate(tokens)}, ["Ġ a"])
    model.preprocessor = models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=hub.LENGTH)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [SMALL_BLOCKS, "w8a8"], ids=["w4-block", "w8a8"])
def test_generate_runs_on_the_rounded_weights(scheme, tmp_path):
    model = generator()
    # With the cache, the tensors inside attention are not rounded.
    rules = [qat.Rule("*self_attention.*", activation_bits=None)]
    qmodel = qat.quantize(model, scheme, rules=rules, calibration_data=SENTENCES)
    qmodel.compile(keras.optimizers.Adam(3e-3), sampler="greedy")
    qmodel.fit(SENTENCES * 30, batch_size=4)
    assert qmodel.generate("a dull p", max_length=hub.LENGTH).startswith("a dull plo")
    # The cache takes another way through each block than `fit` does.
    x, _, _ = qmodel.preprocessor(SENTENCES[1:2])
    cached = qmodel.call_with_cache(x["token_ids"], qmodel._build_cache(x["token_ids"])[1], 0)[0]
    wanted = outputs(qmodel, x | {"padding_mask": keras.ops.ones_like(x["padding_mask"])})
    assert error(wanted, [np.asarray(cached)]) < error(wanted, outputs(qat.strip(qmodel), x)) / 10


@pytest.mark.slow
def test_a_backbones_adapters_learn_from_the_float_model_without_labels(tmp_path):
    model, x = hub.family("llama")
    model.backbone.enable_lora(2)
    qmodel = qat.quantize(model, SMALL_BLOCKS, dtype_policy="mixed_float16")
    trained = {weight.name for weight in qmodel.trainable_weights}
    assert trained - {"step_gain"} == {"lora_kernel_a", "lora_kernel_b"}
    qmodel.compile(keras.optimizers.Adam(1e-3), weighted_metrics=None)
    assert isinstance(qmodel.optimizer, keras.optimizers.LossScaleOptimizer)
    losses = qmodel.fit(x, epochs=30, callbacks=[qat.callbacks.Distillation(model, temperature=1)]).history["loss"]
    assert losses[-1] < losses[0]
    assert error(outputs(qmodel, x), outputs(reloaded(qmodel, tmp_path), x)) < 1e-3


@pytest.mark.slow
def test_adapters_that_would_bypass_the_rounding_are_refused():
    model, x = hub.family("bert")
    qmodel = qat.quantize(model, "w4-block")
    qmodel.backbone.enable_lora(2)
    with pytest.raises(qat.QATError, match="after quantize"):
        qmodel(x)


@pytest.mark.slow
def test_the_guard_reads_a_tasks_logits_as_probabilities():
    model, x = hub.family("gpt2")
    offsets = np.random.default_rng(0).normal(0, 100, (8, hub.LENGTH, 1))
    logits = 5 * outputs(model, x)[0] + offsets
    parts = OutputSlices(trace_quantized(qat.quantize(model, "w8"), "test"), [logits])
    assert parts.errors([logits - offsets]).max() < 1e-6
    assert parts.errors([np.roll(logits, 1, -1)]).min() > 0.5
