"""Language models with a cache: a folder for ONNX Runtime GenAI, and a litert file with two signatures."""

import dataclasses
import io
import json
import runpy
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

import qat_plugin as qat
from qat_plugin.cli.main import main
from qat_plugin.exporting import generating
from qat_plugin.ir.decoder import Attend
from tests import hub
from tests.support import error

genai = pytest.importorskip("onnxruntime_genai", reason="ONNX Runtime GenAI needs Python 3.11")
pytestmark = [pytest.mark.once, pytest.mark.slow]
PROMPT = np.random.default_rng(0).integers(1, hub.TOKENS, 36).tolist()
TEXT = "the quick brown fox jumps over a lazy dog.\nIt's 1,024 km (or so) away! one two three"


def families(*usual):
    marks = {name: [] if name in usual else [pytest.mark.exhaustive] for name in hub.LANGUAGE_MODELS}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=own) for name, own in marks.items()])


def quantized(model, target="onnxruntime", scheme="w4-block", **options):
    return qat.quantize(model, scheme, target=target, **options)


def logits_of(qmodel, ids):
    ids = np.int32([ids])
    takes_a_mask = isinstance(qmodel.input, dict)
    return np.asarray(qmodel({"token_ids": ids, "padding_mask": np.ones_like(ids)} if takes_a_mask else ids))[0]


def generator_for(folder, **search):
    model = genai.Model(str(folder))
    options = genai.GeneratorParams(model)
    options.set_search_options(**search)
    return genai.Generator(model, options)


def assert_generates_as(qmodel, folder):
    """From a prompt in two parts, as a chat has them."""
    generator = generator_for(folder, min_length=48, max_length=48)
    generator.append_tokens(PROMPT[:20])
    generator.append_tokens(PROMPT[20:])
    assert generator.get_output("logits").shape == (1, 1, hub.TOKENS)
    logits = []
    while not generator.is_done():
        logits.append(generator.get_logits().flatten())
        generator.generate_next_token()
    expected = logits_of(qmodel, generator.get_sequence(0))[len(PROMPT) - 1 : -1]
    assert error([expected], [np.stack(logits)]) < 0.04


@families("gpt2", "llama", "gemma2", "bloom")
def test_a_family_generates_in_genai(name, tmp_path):
    qmodel = quantized(hub.language_model(name))
    report = qat.export(qmodel, tmp_path, format="onnx_genai")
    assert_generates_as(qmodel, tmp_path)
    assert report.top1_agreement > 0.8
    assert not report.not_checked
    # The head is among them, tied or not.
    counts = {text.split()[1]: int(text.split()[0]) for text in report.details["Ops once optimized"].split(", ")}
    assert counts["MatMulNBits"] >= 5
    assert "DequantizeLinear" not in counts
    # Its experts are in float, and a softmax chooses among them.
    assert name == "mixtral" or not {"Softmax", "MatMul", "FusedMatMul", "Gemm", "Einsum"} & counts.keys()


@families("mistral")
def test_a_family_generates_in_litert(name, tmp_path, monkeypatch, capsys):
    from ai_edge_litert.interpreter import Interpreter

    model, path = hub.language_model(name), tmp_path / "model.tflite"
    qmodel = quantized(model, "litert")
    report = qat.export(qmodel, path, format="litert", input_shape=(50,))
    assert report.relative_error < 0.04
    assert Interpreter(str(path)).get_signature_list().keys() == {"prefill", "decode"}
    # The weights are stored once.
    assert name == "mixtral" or report.size_bytes < 0.6 * model.count_params() + 90_000 * model.backbone.num_layers
    monkeypatch.setattr(sys, "argv", ["generate.py", str(path), *map(str, PROMPT)])
    runpy.run_path(str(Path(__file__).parents[2] / "recipes" / "generate.py"))
    ids = list(map(int, capsys.readouterr().out.split()))
    assert len(ids) == 50
    best = np.argsort(logits_of(qmodel, ids)[len(PROMPT) - 1 : -1])[:, -2:]
    assert (best == np.array(ids)[len(PROMPT) :, None]).any(1).all()


@pytest.mark.parametrize("scheme", ["w8a8", pytest.param("w8", marks=pytest.mark.exhaustive)])
def test_other_schemes_generate_from_the_users_prompts(scheme, tmp_path):
    x = hub.texts(4)
    qmodel = quantized(hub.language_model("gpt2"), scheme=scheme, calibration_data=x)
    report = qat.export(qmodel, tmp_path, format="onnx_genai", validation_data=x)
    assert report.relative_error < 0.05
    assert "Error from rounding" in report.details


class Positions(layers.Layer):
    def call(self, x):
        angles = ops.outer(ops.arange(ops.shape(x)[1], dtype="float32"), np.linspace(0.1, 1, 64, dtype="float32"))
        return x + ops.sin(angles)


class OwnAttention(layers.Layer):
    """It turns neighbouring values, and adds its mask."""

    def __init__(self, visible, **options):
        super().__init__(**options)
        self.visible = visible
        self.projection = layers.Dense(3 * 64)

    def build(self, shape):
        self.projection.build(shape)

    def call(self, x):
        batch, length = ops.shape(x)[:2]
        queries, keys, values = (ops.reshape(y, (batch, length, 4, 16)) for y in ops.split(self.projection(x), 3, -1))
        places = ops.arange(length, dtype="float32")
        angles = places[:, None, None] * np.geomspace(1, 0.01, 8, dtype="float32")

        def turned(y):
            even, odd = y[..., 0::2], y[..., 1::2]
            pairs = even * ops.cos(angles) - odd * ops.sin(angles), odd * ops.cos(angles) + even * ops.sin(angles)
            return ops.reshape(ops.stack(pairs, -1), (batch, length, 4, 16))

        scores = ops.einsum("bqhd,bkhd->bhqk", turned(queries), turned(keys))
        hidden = ops.where(self.visible(places[:, None] - places), 0.0, -1e9)
        attended = ops.einsum("bhqk,bkhd->bqhd", ops.softmax(scores + hidden), values)
        return ops.reshape(attended, (batch, length, 64))


def causal(x, size=16):
    return layers.MultiHeadAttention(2, size)(x, x, use_causal_mask=True)


def own_model(mix=causal, length=None):
    keras.utils.set_random_seed(0)
    ids = keras.Input((length,), dtype="int32")
    x = layers.LayerNormalization()(Positions()(layers.Embedding(hub.TOKENS, 64)(ids)))
    return hub.sharpened(keras.Model(ids, layers.Dense(hub.TOKENS)(x + mix(x))))


def in_a_window(distances):
    return (distances >= 0) & (distances < 45)


@pytest.mark.parametrize("mix", [causal, lambda x: OwnAttention(in_a_window)(x)], ids=["stock", "own"])
def test_a_model_of_the_users_own_generates(mix, tmp_path):
    qmodel = quantized(own_model(mix))
    qat.export(qmodel, tmp_path, format="onnx_genai", input_shape=(100,))
    assert_generates_as(qmodel, tmp_path)
    assert json.loads((tmp_path / "genai_config.json").read_text())["model"]["context_length"] == 100


def with_a_far_gap(distances):
    return (distances >= 0) & (distances != 90)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"mix": lambda x: layers.MultiHeadAttention(2, 16)(x, x)}, "does not look at all the tokens so far"),
        ({"mix": lambda x: OwnAttention(with_a_far_gap)(x)}, "does not look at all the tokens so far"),
        ({"mix": lambda x: causal(layers.Conv1D(64, 2, padding="causal", name="shift")(x))}, "'shift' mixes tokens"),
        ({"mix": layers.Dense(64)}, "no attention"),
        ({"mix": lambda x: causal(x, 12)}, "multiple of 8"),
        ({"length": 8}, "fixed size"),
    ],
)
def test_what_has_no_cache_is_refused(options, reason, tmp_path):
    with pytest.raises(qat.QATError, match=reason):
        qat.export(quantized(own_model(**options)), tmp_path / "folder", format="onnx_genai", input_shape=(100,))
    assert not list(tmp_path.iterdir())


def test_quantize_foretells_a_file_without_a_cache(tmp_path):
    with pytest.warns(qat.QATWarning, match="onnx_genai.* cannot hold this model.*multiple of 8"):
        quantized(hub.language_model("gpt2", num_heads=32))
    with pytest.warns(qat.QATWarning, match="no cache for generating.*weights alone"):
        quantized(hub.language_model("gpt2"), "litert", "w8a8")


@pytest.fixture(scope="module")
def small():
    return quantized(hub.language_model("gpt2"))


def test_a_wrong_decoder_leaves_the_earlier_folder(small, tmp_path, monkeypatch):
    qat.export(small, tmp_path, format="onnx_genai")
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    assert before.keys() == {"model.onnx", "genai_config.json"}
    decoder_of = generating.decoder_of

    def narrowed(node):
        if isinstance(node.op, Attend):
            return [dataclasses.replace(node, op=dataclasses.replace(node.op, window=20))]
        return None

    def forgetful(*arguments):
        decoder = decoder_of(*arguments)
        return dataclasses.replace(decoder, program=decoder.program.rewritten(narrowed))

    monkeypatch.setattr(generating, "decoder_of", forgetful)
    with pytest.raises(qat.QATError, match="generates otherwise than the model"):
        qat.export(small, tmp_path, format="onnx_genai")
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before
    (tmp_path / "notes.txt").touch()
    with pytest.raises(qat.QATError, match=r"notes\.txt"):
        qat.export(small, tmp_path, format="onnx_genai")


@pytest.mark.parametrize(("shape", "message"), [((65,), "at most 64"), ([(1, 8, 16)], "most tokens in a text")])
def test_a_length_that_cannot_be_had_is_refused(small, shape, message, tmp_path):
    with pytest.raises(qat.QATError, match=message):
        qat.export(small, tmp_path, format="onnx_genai", input_shape=shape)


def test_the_command_writes_a_folder_that_takes_a_batch(small, tmp_path):
    small.save(tmp_path / "model.keras")
    assert main(["export", str(tmp_path / "model.keras"), str(tmp_path / "out"), "--format", "onnx_genai"]) == 0
    pad = json.loads((tmp_path / "out/genai_config.json").read_text())["model"]["pad_token_id"]
    prompts = [PROMPT[:9], [7, 0, 5]]
    generator = generator_for(tmp_path / "out", batch_size=2, max_length=20)
    generator.append_tokens(np.int32([prompt + [pad] * (9 - len(prompt)) for prompt in prompts]))
    for _ in range(3):
        found = generator.get_logits().reshape(2, -1).copy()
        assert error([np.stack([logits_of(small, prompt)[-1] for prompt in prompts])], [found]) < 0.04
        generator.generate_next_token()
        prompts = [[*prompt, token] for prompt, token in zip(prompts, generator.get_next_tokens(), strict=True)]


def byte_pairs(models):
    tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "Ġ", "Ċ", "th", "the", "Ġa", *sorted({*TEXT} - {*" \n"})]
    ids = {token: index for index, token in enumerate([*tokens, "H", "Ġ1"])}
    tokenizer = models.GPT2Tokenizer(ids, ["t h", "th e", "Ġ a", "Ġ 1"], unsplittable_tokens=tokens[:3])
    return models.GPT2CausalLMPreprocessor(tokenizer)


def sentencepiece(kind, adds_a_space):
    def make(models):
        trainer = pytest.importorskip("sentencepiece").SentencePieceTrainer
        file = io.BytesIO()
        options = {"vocab_size": 70 if kind == "bpe" else 46, "pad_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}
        options |= {"user_defined_symbols": ["<start_of_turn>", "<end_of_turn>", "\n"], "hard_vocab_limit": False}
        options |= {"model_type": kind, "add_dummy_prefix": adds_a_space, "normalization_rule_name": "identity"}
        trainer.train(sentence_iterator=iter([TEXT, "Hi"]), model_writer=file, minloglevel=2, **options)
        return models.GemmaCausalLMPreprocessor(models.GemmaTokenizer(file.getvalue()))

    return make


CHAT_ML = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
GEMMA = "<bos><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n"


@pytest.mark.parametrize(
    ("make", "chat", "turn_end"),
    [
        (byte_pairs, CHAT_ML, "<|im_end|>"),
        (sentencepiece("bpe", False), GEMMA, "<end_of_turn>"),
        (sentencepiece("bpe", True), GEMMA, "<end_of_turn>"),
        (sentencepiece("unigram", True), None, "<end_of_turn>"),
    ],
    ids=["byte pairs", "as Gemma", "as Llama", "unigram"],
)
def test_the_folder_has_the_tasks_tokenizer(small, make, chat, turn_end, tmp_path, monkeypatch):
    monkeypatch.setattr(small, "preprocessor", make(hub.keras_hub().models))
    own = small.preprocessor.tokenizer
    qat.export(small, tmp_path, format="onnx_genai")
    tokenizer = genai.Tokenizer(genai.Model(str(tmp_path)))
    text = "the lazy fox jumps over 240 dogs"
    assert list(tokenizer.encode(text)) == np.asarray(own(text)).tolist()
    assert tokenizer.decode(tokenizer.encode(text)).lstrip() == text
    assert list(tokenizer.eos_token_ids) == [own.end_token_id, own.token_to_id(turn_end)]
    messages = json.dumps([{"role": "user", "content": "Hi"}])
    assert chat is None or tokenizer.apply_chat_template(messages, add_generation_prompt=True) == chat
    assert own.token_to_id(turn_end) in tokenizer.encode(f"a{turn_end}")


def test_a_template_on_the_tokenizer_is_used(small, tmp_path, monkeypatch):
    monkeypatch.setattr(small, "preprocessor", byte_pairs(hub.keras_hub().models))
    small.preprocessor.tokenizer.chat_template = "Q: {{ messages[0]['content'] }}"
    qat.export(small, tmp_path, format="onnx_genai")
    tokenizer = genai.Tokenizer(genai.Model(str(tmp_path)))
    assert tokenizer.apply_chat_template(json.dumps([{"role": "user", "content": "Hi"}])) == "Q: Hi"
