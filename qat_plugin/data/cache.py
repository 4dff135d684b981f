"""Cache the results of a full pass over a large data set, in the user's cache folder.

A file that is lost, or cannot be written, only costs that pass again.
"""

import contextlib
import hashlib
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import platformdirs

from qat_plugin.errors import QATError
from qat_plugin.exporting.staging import staged


def _hashed(*parts: object) -> int:
    digest = hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def stamp(file: str | Path) -> int:
    """Changes when the file does, also if a copy of the same size and time takes its place."""
    status = os.stat(file)
    return _hashed(os.fspath(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def content_hashes(files: Sequence[str | Path], *key: object) -> list[int]:
    """A hash of each file's bytes. A file is read again only once its stamp has changed."""
    stamps = list(map(stamp, files))
    rows = recall("hashes", *key)
    known = {} if rows is None else dict(rows.tolist())
    if new := {each: file for each, file in zip(stamps, files, strict=True) if each not in known}:
        known |= {each: _content_hash(file) for each, file in new.items()}
        remember(np.array([(each, known[each]) for each in stamps], np.int64), "hashes", *key)
    return [known[each] for each in stamps]


def _content_hash(file: str | Path) -> int:
    digest = hashlib.sha256()
    with open(file, "rb") as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return int.from_bytes(digest.digest()[:8], "little", signed=True)


def _file(key: tuple[object, ...]) -> Path:
    return platformdirs.user_cache_path("qat-plugin") / f"{_hashed(*key) % 2**64:016x}.npz"


def recall(*key: object) -> np.ndarray | None:
    # A damaged file fails the archive's checksum, and counts as missing.
    with contextlib.suppress(OSError, ValueError, KeyError, zipfile.BadZipFile), _file(key).open("rb") as file:
        return np.lib.npyio.NpzFile(file, allow_pickle=False)["rows"]
    return None


def remember(rows: np.ndarray, *key: object) -> None:
    with contextlib.suppress(QATError), staged(_file(key), is_owned=True) as draft:
        np.savez(draft, rows=rows)
