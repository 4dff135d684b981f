"""TFRecord files of encoded images, as ImageNet's are."""

import os
import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qat_plugin.data import cache
from qat_plugin.data.checking import require_readable
from qat_plugin.data.decoding import decode, require_image_shape
from qat_plugin.data.source import Source
from qat_plugin.errors import QATError

_SHARD = re.compile(r"(?P<stem>.*)[-_](?P<number>\d+)-of-(?P<total>\d+)(\..+)?", re.IGNORECASE)
_IMAGE, _LABEL, _NAME = "image/encoded", "image/class/label", "image/filename"
# Each record has its length and a checksum before it, and another checksum after it.
_HEADER = struct.Struct("<QI")
_FOOTER = 4
_MIN_RECORDS_TO_CACHE = 100


@dataclass(frozen=True)
class _Record:
    """A record's place in its file. TensorFlow's reader only streams, so it allows no exact shuffle or split."""

    file: Path
    start: int
    length: int

    def features(self) -> Any:
        from tensorflow.core.example.example_pb2 import Example

        with self.file.open("rb") as file:
            file.seek(self.start)
            return Example.FromString(file.read(self.length)).features.feature


class Records(Source):
    def read(self, item: _Record) -> np.ndarray:
        return decode(item.features()[_IMAGE].bytes_list.value[0], self.shape[-1])

    def check(self) -> None:
        def named(index: int) -> tuple[str, bytes]:
            record = self.items[index]
            features = record.features()
            name = b"".join(features[_NAME].bytes_list.value).decode(errors="replace") or "the image"
            return f"{name} at byte {record.start:,} of {record.file}", features[_IMAGE].bytes_list.value[0]

        files = {file: cache.stamp(file) for file in {record.file for record in self.items}}
        stamps = [files[record.file] ^ record.start for record in self.items]
        require_readable(self.path, stamps, named, self.shape[-1])

    def content(self) -> Iterator[bytes]:
        files = sorted({record.file for record in self.items})
        hashes = dict(zip(files, cache.content_hashes(files, *(file.resolve() for file in files)), strict=True))
        yield np.array([(hashes[record.file], record.start) for record in self.items], "<i8").tobytes()


def open_records(path: Path, files: Sequence[Path], shape: tuple[int, ...]) -> Records:
    require_image_shape(shape, path)
    if path.is_dir():
        _require_all_shards(path, files)
    records, labels = [], []
    for file in files:
        for start, length, label in _index(file).tolist():
            records.append(_Record(file, start, length))
            labels.append(label)
    return Records(path, shape, np.array(records, object), np.array(labels, int))


def _require_all_shards(folder: Path, files: Sequence[Path]) -> None:
    present = defaultdict(set)
    for shard in filter(None, (_SHARD.fullmatch(file.name) for file in files)):
        present[shard["stem"], int(shard["total"])].add(int(shard["number"]))
    for (stem, total), numbers in present.items():
        if len(numbers) < total:
            raise QATError(
                f"Only {len(numbers)} of {total} shards of {stem!r} are in {folder}. Copy the others. To use a part on "
                f"purpose, pass one file, or name the files without their total, as in {stem}-0.tfrecord."
            )


def _index(file: Path) -> np.ndarray:
    """Each record's start, length and label. To find the labels, the whole file has to be read."""
    key = "records", cache.stamp(file.resolve())
    if (rows := cache.recall(*key)) is not None:
        return rows
    try:
        rows = np.array([(record.start, record.length, _label(record)) for record in _records_in(file)], np.int64)
    except QATError:
        raise
    except Exception as error:  # struct and protobuf each have their own error types.
        raise QATError(_why_unreadable(file, error)) from error
    if len(rows) >= _MIN_RECORDS_TO_CACHE:
        cache.remember(rows, *key)
    return rows


def _why_unreadable(path: Path, error: Exception) -> str:
    with path.open("rb") as file:
        start = file.read(2)
    if start == b"\x1f\x8b":
        # gunzip goes by the name, and TensorFlow's writer adds no suffix.
        rename = "" if path.suffix == ".gz" else "end each such file's name in .gz, and "
        return f"{path} is compressed, and records are read in random order. To unpack it, {rename}run gunzip on it."
    return (
        f"{path} is cut short, compressed or no TFRecord file ({error}). Copy it again, or write it again with "
        "tf.io.TFRecordWriter and no compression."
    )


def _records_in(path: Path) -> Iterator[_Record]:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        while header := file.read(_HEADER.size):
            length, _ = _HEADER.unpack(header)
            start = file.tell()
            if start + length + _FOOTER > size:
                raise EOFError(f"the record at byte {start:,} passes its end")
            yield _Record(path, start, length)
            file.seek(length + _FOOTER, os.SEEK_CUR)


def _label(record: _Record) -> int:
    features = record.features()
    keys = sorted(features)
    if not (features[_IMAGE].bytes_list.value and len(features[_LABEL].int64_list.value) == 1):
        raise QATError(
            f"A record of {record.file} has {keys}. Each needs {_IMAGE!r} as bytes, and {_LABEL!r} as one int64."
        )
    return features[_LABEL].int64_list.value[0]
