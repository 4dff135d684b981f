"""A pretrained language model in 4-bit blocks: its perplexity by each method, and its file in ONNX Runtime."""

import argparse
import gc
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pretrained
import side_by_side
import tensorflow as tf
from pretrained import guarded, rows

import qat_plugin as qat

_BATCH, _STEPS, _RATE = 4, 60, 3e-5


class Scorer:
    """Prints a row for each way of computing the logits."""

    def __init__(self, passages: dict[str, np.ndarray]) -> None:
        self._passages, self._perplexities = passages, dict[str, float]()
        # The first model's, which is the float one.
        self._log_probabilities: list[np.ndarray] = []

    def model(self, name: str, model: keras.Model, note: str = "") -> None:
        self.run(name, tf.function(lambda x: model(x, training=False)), note)

    def run(self, name: str, run: side_by_side.Run, note: str = "") -> None:
        losses, divergences = [], []
        for index in range(len(self._passages["token_ids"])):
            x = rows(self._passages, [index])
            ours = np.asarray(keras.ops.log_softmax(run(x)[0, :-1]))
            if not self._perplexities:
                self._log_probabilities.append(ours)
            losses.append(-np.take_along_axis(ours, x["token_ids"][0, 1:, None], 1))
            divergences.append(np.sum(np.exp(theirs := self._log_probabilities[index]) * (theirs - ours), -1))
        found = self._perplexities
        found[name] = float(np.exp(np.mean(losses)))
        if found[name] < found.get("nearest", 0):
            note = f"{(found['nearest'] - found[name]) / (found['nearest'] - found['float']):.0%} won back  {note}"
        print(f"{name:<20}{found[name]:8.2f}  KL {np.mean(divergences):.4f}  {note}", flush=True)


def distil(qmodel: keras.Model, model: keras.Model, passages: Any, steps: int = _STEPS, rate: float = _RATE) -> None:
    decay = keras.optimizers.schedules.CosineDecay(rate, steps)
    qmodel.compile(keras.optimizers.Adam(decay), weighted_metrics=None, jit_compile=False)
    callbacks = [qat.callbacks.Distillation(model, temperature=1)]
    qmodel.fit(rows(passages, slice(steps * _BATCH)), batch_size=_BATCH, callbacks=callbacks, verbose=0)


def score_files(qmodel: keras.Model, scorer: Scorer) -> None:
    with tempfile.TemporaryDirectory() as folder:
        ours, plain = Path(folder, "ours.onnx"), Path(folder, "float.onnx")
        qat.export(qmodel, ours, format="onnx")
        side_by_side.write_float_onnx(qmodel, plain)
        size = ours.stat().st_size / plain.stat().st_size
        scorer.run("in ONNX Runtime", side_by_side.opened(ours), f"{size:.3f}× float's size")


def keras_gptq(model: keras.Model, calibration: Any) -> keras.Model:
    """In place. It has zero points, and leaves the embedding and the head in float."""
    count, length = calibration["token_ids"].shape
    sizes = {"num_samples": count, "sequence_length": length, "group_size": 64}
    config = keras.quantizers.GPTQConfig(calibration["token_ids"], np.asarray, activation_order=True, **sizes)
    model.quantize("gptq", config=config)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=list(pretrained.LANGUAGE_MODELS))
    parser.add_argument("text", type=Path)
    parser.add_argument(
        "--methods", nargs="*", choices=(methods := ["w4-block", "table", "w8a8", "default", "gptq"]), default=methods
    )
    parser.add_argument("--steps", type=int, default=_STEPS)
    parser.add_argument("--rate", type=float, default=_RATE)
    parser.add_argument("--holdout", action="store_true", help="score the tenth before the last, to choose settings")
    options = parser.parse_args()
    keras.config.disable_interactive_logging()
    keras.utils.set_random_seed(0)

    train, calibration, scored = pretrained.passages(options.model, options.text, options.holdout)
    model, scorer = pretrained.language_model(options.model), Scorer(scored)
    scorer.model("float", model)
    if set(options.methods) - {"w8a8", "default"}:
        scorer.model("nearest", qat.quantize(model, "w4-block"))
    if "w4-block" in options.methods:
        qmodel, guard = guarded(model, "w4-block", calibration, target="onnxruntime")
        scorer.model("calibrated", qmodel, f"guard: {guard}")
        if options.steps:
            distil(qmodel, model, train, options.steps, options.rate)
            scorer.model("distilled", qmodel)
        score_files(qmodel, scorer)
        del qmodel
        gc.collect()
    if "table" in options.methods:
        rules = [qat.Rule("*token_embedding", block_size=64)]
        qmodel, guard = guarded(model, "w4-block", calibration, target="onnxruntime", rules=rules)
        scorer.model("with a 4-bit table", qmodel, f"guard: {guard}")
        score_files(qmodel, scorer)
    for target in ("tensorrt", "onnxruntime") if "w8a8" in options.methods else ():
        qmodel, guard = guarded(model, "w8a8", rows(calibration, slice(16)), target=target)
        scorer.model(f"w8a8, {target}", qmodel, f"guard: {guard}")
        if target == "onnxruntime":
            score_files(qmodel, scorer)
    if "default" in options.methods:
        qmodel, guard = guarded(model, None, rows(calibration, slice(16)), target="onnxruntime")
        scorer.model("default, onnxruntime", qmodel, f"guard: {guard}")
    if "gptq" in options.methods:
        scorer.model("Keras's GPTQ", keras_gptq(model, calibration))


if __name__ == "__main__":
    main()
