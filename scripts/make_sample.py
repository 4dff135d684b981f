#!/usr/bin/env python3
"""Make the demo's sample of Fashion-MNIST from Debian's package dataset-fashion-mnist."""

import argparse
import gzip
from pathlib import Path

import numpy as np

# The first images of each class, which keeps the file under 3 MB.
PER_CLASS = {"train": 500, "test": 100}


def read(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "qat_plugin/data/fashion_mnist.npz")
    options = parser.parse_args()
    arrays = {}
    for split, prefix in [("train", "train"), ("test", "t10k")]:
        images = read(options.source / f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = read(options.source / f"{prefix}-labels-idx1-ubyte.gz", 8)
        chosen = np.sort(np.concatenate([np.flatnonzero(labels == c)[: PER_CLASS[split]] for c in range(10)]))
        arrays[f"x_{split}"], arrays[f"y_{split}"] = images[chosen], labels[chosen]
    np.savez_compressed(options.output, **arrays)


if __name__ == "__main__":
    main()
