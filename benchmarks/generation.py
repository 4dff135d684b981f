"""A language model's speed and perplexity in ONNX Runtime GenAI, beside those of that runtime's own builder."""

import argparse
import itertools
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnxruntime_genai as genai
import pretrained
from language import distil

import qat_plugin as qat
from qat_plugin.tables import text_table

_CONTEXTS = 32, 512
_TOKENS = 16
# The builder has no GPT-2.
_FOR_THE_BUILDER = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
_RULES = {
    "default": [],
    "4-bit-table": [qat.Rule("*token_embedding", block_size=64)],
    # The builder's own format.
    "blocks-of-32": [qat.Rule("*", block_size=32)],
}


def export(name: str, variant: str, train: Any, calibration: Any, folder: Path) -> None:
    """The calibrated model, and the distilled one."""
    task = pretrained.language_model(name, with_tokenizer=True)
    # The passages are tokens already.
    preprocessor, task.preprocessor = task.preprocessor, None
    qmodel = qat.quantize(task, "w4-block", target="onnxruntime", rules=_RULES[variant], calibration_data=calibration)

    def write(stage: str) -> None:
        qmodel.preprocessor = preprocessor
        print(qat.export(qmodel, folder / f"{variant}-{stage}", format="onnx_genai"), flush=True)
        qmodel.preprocessor = None

    write("calibrated")
    distil(qmodel, task, train)
    write("distilled")


def build(python: str, name: str, precision: str, folder: Path) -> None:
    command = [python, "-m", "onnxruntime_genai.models.builder", "-m", name, "-p", precision, "-e", "cpu"]
    with tempfile.TemporaryDirectory() as cache:
        subprocess.run([*command, "-o", folder, "-c", cache, "--extra_options", "hf_token=false"], check=True)


def on_one_thread(folder: Path) -> Any:
    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}))
    return genai.Model(config)


def seconds(model: Any, context: int) -> tuple[float, float]:
    """Of processor time: for a prompt of so many tokens, and for each token after it."""
    length = context + _TOKENS + 2
    options = genai.GeneratorParams(model)
    options.set_search_options(min_length=length, max_length=length, do_sample=False)
    generator = genai.Generator(model, options)
    start = time.process_time()
    generator.append_tokens(np.random.default_rng(0).integers(100, 10_000, context).astype("int32"))
    # The first token comes from the prompt's own logits.
    generator.generate_next_token()
    prompted = time.process_time()
    for _ in range(_TOKENS):
        generator.generate_next_token()
    return prompted - start, (time.process_time() - prompted) / _TOKENS


def perplexity(model: Any, passages: np.ndarray) -> float:
    """The tokens go in one at a time, through the kernels that generate."""
    losses = []
    for passage in passages:
        options = genai.GeneratorParams(model)
        options.set_search_options(max_length=len(passage) + 1)
        generator = genai.Generator(model, options)
        for token, following in itertools.pairwise(passage):
            generator.append_tokens([token])
            losses.append(-float(keras.ops.log_softmax(generator.get_logits().ravel())[following]))
    return float(np.exp(np.mean(losses)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["distilgpt2", "smollm2"])
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path, help="for the models. Those that are there already are used as they are")
    parser.add_argument("--builder", metavar="PYTHON", help="one with onnxruntime-genai, onnx-ir, torch, transformers")
    parser.add_argument("--variants", nargs="+", choices=_RULES, default=list(_RULES))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    folder = options.folder / options.model
    train, calibration, scored = pretrained.passages(options.model, options.text)
    for variant in options.variants:
        if not (folder / f"{variant}-distilled").exists():
            export(options.model, variant, train, calibration, folder)
    for precision in ("int4", "fp32") if options.builder and options.model in _FOR_THE_BUILDER else ():
        if not (folder / f"builder-{precision}").exists():
            build(options.builder, _FOR_THE_BUILDER[options.model], precision, folder / f"builder-{precision}")
    models = {path: on_one_thread(path) for path in sorted(folder.iterdir())}
    # They take turns, so that a busy machine slows them alike.
    rounds = [
        [[seconds(model, each) for each in _CONTEXTS] for model in models.values()] for _ in range(options.rounds)
    ]
    rows = []
    for (path, model), (short, long) in zip(models.items(), np.median(rounds, axis=0), strict=True):
        size = sum(file.stat().st_size for file in path.glob("model.onnx*")) / 1e6
        figures = size, perplexity(model, scored["token_ids"]), 1 / short[1], 1 / long[1], long[1] / short[1], long[0]
        rows.append([path.name, *(f"{each:.2f}" for each in figures)])
    columns = ["", "MB", "Perplexity", "Tokens/s after 32", "After 512", "512 over 32", "Seconds for a prompt of 512"]
    print(text_table(columns, rows))


if __name__ == "__main__":
    main()
