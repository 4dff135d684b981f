"""Small image sets on disk. An image's class is its colour, and its shade tells it from the others."""

import io

import numpy as np
import tensorflow as tf
from PIL import Image

import qat_plugin as qat

NAMES = ("blue", "green", "red")


def load(path, shape=(8, 8, 3), **options):
    return qat.data.load_images(path, shape, **{"preprocessing": "raw", "batch_size": 6} | options)


def pixels(label, shade=0, size=8):
    image = np.full((size, size, 3), 20 + shade, np.uint8)
    image[..., (2 - label) % 3] = 200 - label // 3 * 90
    image[:, : size // 2] //= 2
    return image


def examples(each=6, start=0, size=8, classes=3):
    labels = np.repeat(np.arange(classes), each)
    return np.stack([pixels(label, start + index, size) for index, label in enumerate(labels)]), labels


def write_folder(path, each=6, start=0, size=8, names=NAMES):
    for index, (image, label) in enumerate(zip(*examples(each, start, size, len(names)), strict=True)):
        (path / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path / names[label] / f"{index:02}.png")
    return path


def encoded(image, format="PNG"):
    Image.fromarray(image).save(buffer := io.BytesIO(), format)
    return buffer.getvalue()


def write_records(path, files, labels, options=None, key="image/encoded"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), options) as writer:
        for index, (file, label) in enumerate(zip(files, labels, strict=True)):
            example = tf.train.Example()
            example.features.feature[key].bytes_list.value.append(file)
            example.features.feature["image/filename"].bytes_list.value.append(f"n{index}.JPEG".encode())
            example.features.feature["image/class/label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())


def write_shards(folder, each=6, size=8, first=1):
    """As ImageNet's are named and numbered."""
    x, y = examples(each, size=size)
    for shard in (0, 1):
        write_records(folder / f"train-0000{shard}-of-00002", map(encoded, x[shard::2]), y[shard::2] + first)
    x, y = examples(2, 50, size)
    write_records(folder / "validation-00000-of-00001", map(encoded, x), y + first)
    return folder
