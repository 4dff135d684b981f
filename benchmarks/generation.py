"""How fast a language model generates in ONNX Runtime GenAI, beside the int4 model of that runtime's own builder."""

import argparse
import json
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as genai

_CONTEXTS = 32, 512
_TOKENS = 16
# The builder has no GPT-2.
_FOR_THE_BUILDER = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def export(name: str, folder: Path) -> None:
    """Without calibration, which changes no speed."""
    import pretrained

    import qat_plugin as qat

    task = pretrained.language_model(name, with_tokenizer=True)
    print(qat.export(qat.quantize(task, "w4-block", target="onnxruntime"), folder, format="onnx_genai"), flush=True)


def build(python: str, name: str, folder: Path) -> None:
    command = [python, "-m", "onnxruntime_genai.models.builder", "-m", name, "-o", folder, "-p", "int4", "-e", "cpu"]
    subprocess.run([*command, "--extra_options", "hf_token=false"], check=True)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["distilgpt2", "smollm2"])
    parser.add_argument("folder", type=Path, help="for the models. Those that are there already are used as they are")
    parser.add_argument("--builder", metavar="PYTHON", help="one with onnxruntime-genai, onnx-ir, torch, transformers")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    folder = options.folder / options.model
    if not (folder / "ours").exists():
        export(options.model, folder / "ours")
    if options.builder and options.model in _FOR_THE_BUILDER and not (folder / "builder").exists():
        build(options.builder, _FOR_THE_BUILDER[options.model], folder / "builder")
    models = {path: on_one_thread(path) for path in sorted(folder.iterdir())}
    # They take turns, so that a busy machine slows them alike.
    rounds = [
        [[seconds(model, each) for each in _CONTEXTS] for model in models.values()] for _ in range(options.rounds)
    ]
    print(f"{'':<20}{'MB':>6}{'tokens/s after 32':>20}{'after 512':>12}{'512 over 32':>14}{'prompt of 512':>16}")
    for path, (short, long) in zip(models, np.median(rounds, axis=0), strict=True):
        size = sum(file.stat().st_size for file in path.glob("model.onnx*")) / 1e6
        speeds = f"{1 / short[1]:>20.1f}{1 / long[1]:>12.1f}{long[1] / short[1]:>13.2f}×{long[0]:>14.2f} s"
        print(f"{path.name:<20}{size:>6.0f}{speeds}")


if __name__ == "__main__":
    main()
