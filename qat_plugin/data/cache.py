"""Cache the results of a full pass over a large data set, in the user's cache folder.

A file that is lost, or cannot be written, only costs that pass again.
"""

import contextlib
import hashlib
import os
import zipfile
from pathlib import Path

import numpy as np
import platformdirs

from qat_plugin.errors import QATError
from qat_plugin.exporting.staging import staged


def _hashed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest(), "little", signed=True)


def stamp(file: str | Path) -> int:
    """Changes when the file does."""
    status = os.stat(file)
    return _hashed(os.fspath(file), status.st_size, status.st_mtime_ns)


def _file(key: tuple[object, ...]) -> Path:
    return platformdirs.user_cache_path("qat-plugin") / f"{_hashed(*key) % 2**64:016x}.npz"


def recall(*key: object) -> np.ndarray | None:
    # A damaged file fails the archive's checksum, and counts as missing.
    with contextlib.suppress(OSError, ValueError, KeyError, zipfile.BadZipFile), _file(key).open("rb") as file:
        return np.lib.npyio.NpzFile(file, allow_pickle=False)["rows"]
    return None


def remember(rows: np.ndarray, *key: object) -> None:
    with contextlib.suppress(QATError), staged(_file(key)) as draft:
        np.savez(draft, rows=rows)
