"""One split of a data set, whichever way it is stored."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

# The words that name a split, the preferred first.
TRAINING = ("train", "training")
TEST = ("test", "testing")
VALIDATION = ("val", "valid", "validation", *TEST)


@dataclass(frozen=True, eq=False)
class Source:
    """`items` are whatever `read` takes, and `labels` their classes, by name or by number."""

    path: Path
    shape: tuple[int, ...]
    items: np.ndarray
    labels: np.ndarray
    # Files among the images that are not images of a class.
    ignored: list[Path] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, item: Any) -> np.ndarray:
        """One example with `shape`'s rank and channels. An image may be of any size."""
        raise NotImplementedError

    def check(self) -> None:
        """Raises if an example cannot be read."""

    def content(self) -> Iterator[bytes]:
        """Bytes that change whenever an example does, and stay the same when the files move."""
        raise NotImplementedError

    def subset(self, indices: np.ndarray) -> "Source":
        return replace(self, items=self.items[indices], labels=self.labels[indices])
