"""The images that come with the package."""

import importlib.resources

import numpy as np

Split = tuple[np.ndarray, np.ndarray]


def load_sample() -> tuple[Split, Split]:
    """5,000 training and 1,000 test images of Fashion-MNIST, 28 by 28 by 1 and scaled to 0..1, with their labels."""
    with (importlib.resources.files(__package__) / "fashion_mnist.npz").open("rb") as file, np.load(file) as data:
        train, test = ((data[f"x_{s}"][..., None] / np.float32(255), data[f"y_{s}"]) for s in ("train", "test"))
    return train, test
