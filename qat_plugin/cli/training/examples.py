"""A run's data, checked against its model."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import keras

from qat_plugin.cli.activity import doing
from qat_plugin.cli.data_files import class_count
from qat_plugin.cli.training.fingerprints import fingerprint
from qat_plugin.cli.training.settings import RunSettings
from qat_plugin.data.classes import numbered
from qat_plugin.data.images import CALIBRATION_SAMPLES
from qat_plugin.data.listing import plain_name
from qat_plugin.data.pipeline import Pipeline
from qat_plugin.data.splits import open_splits
from qat_plugin.errors import QATError, some
from qat_plugin.exporting.pipeline import MAX_VALIDATION_SAMPLES

_CHECK_BATCH_SIZE = 32


class Examples:
    def __init__(self, settings: RunSettings, model: keras.Model, *, checked: bool = False) -> None:
        """`checked` skips decoding every image, for a run that did so when it began."""
        doing("Listing the examples")
        keyed = any(isinstance(getattr(model, end, None), dict) for end in ("input", "output"))
        if class_count(model) is None or keyed or len(model.inputs) > 1:
            raise QATError(
                "train takes a Functional or Sequential classifier, with one input and one output of class scores, "
                "neither in a dict. Fine-tune any other model from Python, with quantize and fit."
            )
        assert settings.resize
        self.shape = settings.shape_for(model)
        self._pipeline = Pipeline(
            settings.scaling(), settings.batch_size, settings.resize, settings.augment, settings.seed
        )
        other = Path(settings.validation_data) if settings.validation_data else None
        sources = open_splits(Path(settings.data), self.shape, settings.class_names, other, settings.validation_split)
        count = None if settings.new_head else class_count(model)
        (self._train, validation), self.classes = numbered(sources, count, settings.class_names, settings.first_label)
        self.description = {"classes": self.classes, "training": len(self._train), "validation": len(validation)}

        print(f"{len(self.classes)} classes: {some(self.classes)}")
        print(f"{len(self._train):,} training examples in {plain_name(str(self._train.path))},")
        print(f"and {len(validation):,} for validation in {plain_name(str(validation.path))}")
        if ignored := sorted({*self._train.ignored, *validation.ignored}):
            print(f"Passing over what is no image of a class: {some([plain_name(path.name) for path in ignored])}")
        doing("Checking the examples")
        for source in () if checked else (self._train, validation):
            self._pipeline.check(source)
        self.sources = [self._train, validation]
        self.description["fingerprint"] = fingerprint(self.sources)
        self.validation = self._pipeline.plain(validation)
        self.calibration = self.plain(CALIBRATION_SAMPLES)
        # Checks run outside the GPU, where a training batch may be too large.
        small = dataclasses.replace(self._pipeline, batch_size=min(settings.batch_size, _CHECK_BATCH_SIZE))
        self.for_exports = small.plain(validation, MAX_VALIDATION_SAMPLES)
        # The report runs the model once a layer.
        are_small_images = math.prod(self.shape) <= 96 * 96 * 3
        self.for_report = small.plain(validation, 128 if are_small_images else 32)
        self.batch_size = self._pipeline.training_batch_size(self._train)
        self.steps = settings.steps_per_epoch or self._pipeline.steps(self._train)

    def require_unchanged(self) -> None:
        """Call it before a figure is recorded, since images are read anew at each use."""
        doing("Checking the examples")
        if fingerprint(self.sources) != self.description["fingerprint"]:
            raise QATError(
                "The data changed while this run went on, so its figures cannot be compared. Put the data back and "
                "run the same command to go on, or choose another --output."
            )

    def plain(self, limit: int | None = None) -> Any:
        return self._pipeline.plain(self._train, limit)

    def batches_from(self, step: int, share: range | None = None) -> Any:
        """Endless, and the same batches that a run which never stopped would get from that step on."""
        import tensorflow as tf

        passes, into = divmod(step, self._pipeline.steps(self._train))
        return self._pipeline.epochs(self._train, tf.data.Dataset.counter(passes), into, share)
