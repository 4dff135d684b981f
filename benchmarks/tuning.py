"""`tune` against widening the smallest kernels first: the bytes that each needs to stay within a limit.

The limit is on the KL divergence from the float model, on training images that calibration does not read. Both
contenders bisect.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from accuracy import score
from image_batches import ImageBatches

import qat_plugin as qat
from qat_plugin.analysis.tuning.search import Candidates, Search
from qat_plugin.layers.lookup import layers_of
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.planning.settings import Settings
from qat_plugin.tables import text_table


def smallest_first(model: keras.Model, scheme: str) -> list[list[qat.Rule]]:
    narrow = [layer for layer in layers_of(qat.quantize(model, scheme), QuantizedLayer) if layer.qtype.has_few_bits]
    narrow.sort(key=lambda layer: np.prod(layer.kernel.shape))
    rules = [qat.Rule(layer.name, weight_bits=8) for layer in narrow]
    return [rules[: count + 1] for count in range(len(rules))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path, help="holds train/, with one folder a class")
    parser.add_argument("--scheme", default="w4")
    parser.add_argument("--share", type=float, default=0.5, help="the limit, as a share of the scheme's own divergence")
    parser.add_argument("--scale", type=float, default=1.0, help="pixels 0..255 are multiplied by this")
    parser.add_argument("--offset", type=float, default=0.0, help="and then shifted by this")
    parser.set_defaults(holdout=0.04, logits=False)
    options = parser.parse_args()
    model = qat.load_model(options.model, compile=False)
    batches = ImageBatches(options, model.input_shape[1:3])
    data = [images for images, _ in batches.calibration(4)]
    held_out = np.concatenate([images for images, _ in batches.scored()])
    exact = model.predict(held_out, verbose=0)

    def evaluate(candidate: keras.Model) -> float:
        return -float(np.mean(keras.losses.kl_divergence(exact, candidate.predict(held_out, verbose=0))))

    max_drop = -options.share * evaluate(qat.quantize(model, options.scheme, calibration_data=data))
    ours = qat.tune(model, data, evaluate=evaluate, max_drop=max_drop, scheme=options.scheme)
    candidates = Candidates(model, data, Settings(options.scheme, ()), "tensorrt", None)
    control = Search(candidates.quantized, evaluate, model, max_drop)
    control.bisect(smallest_first(model, options.scheme))
    rows = [
        [
            name,
            str(len(result.trials)),
            f"{qat.summary(result.model).size_bytes - ours.trials[0].size_bytes:,}",
            f"{-result.score:.4f}",
            f"{score(result.model, batches.scored(), options)[0]:.2f}",
        ]
        for name, result in (("tune", ours), ("smallest first", control.result()))
    ]
    print(f"The scheme alone: {ours.trials[0].size_bytes:,} bytes, and a divergence of {-ours.trials[0].score:.4f}")
    print(text_table(["Contender", "Trials", "Added bytes", "Divergence", "Top-1"], rows))


if __name__ == "__main__":
    main()
