"""The examples of tasks.py, made from CIFAR-10. Each function takes images of 0..255 and their classes."""

import zlib

import numpy as np
import tensorflow as tf

Examples = tuple[np.ndarray, np.ndarray]
# Airplane, automobile, ship and truck, in the alphabetical order of the classes. The others are animals.
VEHICLES = (0, 1, 8, 9)
SCENE, STRIDE = 64, 8
CELLS = SCENE // STRIDE


def _resized(images: np.ndarray, size: int) -> np.ndarray:
    return tf.image.resize(images, (size, size), "area" if size < images.shape[-2] else "bilinear").numpy()


def _backgrounds(images: np.ndarray, size: int) -> np.ndarray:
    return _resized(_resized(images[::-1], 8), size)


def scenes(images: np.ndarray, classes: np.ndarray) -> Examples:
    """Two pictures on a blurred one. The cell of each centre holds the box's corners, and a one for its kind."""
    rng, count = np.random.default_rng(0), len(images) // 2
    canvases, cells = _backgrounds(images[:count], SCENE), np.zeros((count, CELLS, CELLS, 6), "float32")
    for index, image in enumerate(images[: 2 * count]):
        height, width = rng.integers(16, 33, 2)
        top, left = rng.integers(SCENE - height + 1), rng.integers(33 - width) + 32 * (index % 2)
        canvases[index // 2, top : top + height, left : left + width] = image[
            np.ix_(np.arange(height) * 32 // height, np.arange(width) * 32 // width)
        ]
        is_vehicle = classes[index] in VEHICLES
        row, column = (top + height // 2) // STRIDE, (left + width // 2) // STRIDE
        cells[index // 2, row, column] = left, top, left + width, top + height, is_vehicle, not is_vehicle
    return canvases, cells.reshape(count, -1, 6)


def cutouts(images: np.ndarray, classes: np.ndarray) -> Examples:
    """An ellipse of one picture on a blurred one. A pixel is background, vehicle or animal."""
    rng, count = np.random.default_rng(0), len(images)
    centres, radii = (rng.uniform(*ends, (count, 1, 1, 2)) for ends in ((12, 20), (8, 14)))
    inside = np.square((np.moveaxis(np.indices((32, 32)), 0, -1) - centres) / radii).sum(-1) < 1
    kinds = np.where(np.isin(classes, VEHICLES), 1, 2)[:, None, None]
    return np.where(inside[..., None], images, _backgrounds(images, 32)), np.int32(inside * kinds)


def halved(images: np.ndarray, classes: np.ndarray) -> Examples:
    return _resized(images, 16) / 255, images / 255


def rows(images: np.ndarray, classes: np.ndarray) -> Examples:
    """A sequence of 16 rows of pixels."""
    return _resized(images, 16).reshape(-1, 16, 48) / 127.5 - 1, classes


def labelled(images: np.ndarray, classes: np.ndarray) -> Examples:
    return images, classes


def statistics(images: np.ndarray, classes: np.ndarray) -> Examples:
    """Raw features, from shares below one to sums of 400,000, and the bytes to which zlib packs the image."""
    flat = images.reshape(len(images), -1)
    columns = [
        flat.sum(1),
        flat.var(1),
        np.ptp(flat, axis=1),
        (flat > 240).mean(1),
        (flat < 16).mean(1),
        np.ptp(images, axis=-1).mean((1, 2)),
        *images.mean((1, 2)).T,
        *(np.abs(np.diff(images, axis=axis)).mean((1, 2, 3)) for axis in (1, 2)),
        *((np.diff(images, axis=axis) == 0).mean((1, 2, 3)) for axis in (1, 2, 3)),
    ]
    sizes = [[len(zlib.compress(image.astype("uint8").tobytes()))] for image in images]
    return np.float32(columns).T.copy(), np.float32(sizes)
