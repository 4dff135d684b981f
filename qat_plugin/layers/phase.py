"""The switches that a schedule turns during training."""

from dataclasses import dataclass


@dataclass
class Phase:
    """Read while the training step is traced, so a switch costs nothing at run time and is never saved.

    Inference ignores it: validation always measures the model that would ship.
    """

    quantize: bool = True
    move_ranges: bool = True
    move_statistics: bool = True
