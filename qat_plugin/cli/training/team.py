"""The GPUs and workers that share a run's training. All else is the chief's work, on one device."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from qat_plugin import distribute
from qat_plugin.cli.model_file import open_model
from qat_plugin.errors import QATError


class Team:
    """Make it before any other TensorFlow work."""

    def __init__(self) -> None:
        self._strategy: Any = distribute.strategy() if keras.backend.backend() == "tensorflow" else None
        self.is_chief = self._strategy is None or distribute.is_chief()
        self.replicas = self._strategy.num_replicas_in_sync if self._strategy else 1

    def require_an_example_each(self, batch_size: int) -> None:
        if batch_size < self.replicas:
            raise QATError(
                f"A batch of {batch_size} cannot be shared among {self.replicas} devices. Raise --batch-size, or "
                "choose fewer with CUDA_VISIBLE_DEVICES."
            )

    def largest(self, number: int) -> int:
        """The largest of the workers' numbers, exact up to 2**24. It blocks until every worker has called it."""
        if self.replicas == 1 or self.replicas == len(self._strategy.extended.worker_devices):
            return number
        import tensorflow as tf

        own = self._strategy.experimental_distribute_values_from_function(
            lambda context: tf.one_hot(context.replica_id_in_sync_group, self.replicas) * float(number)
        )
        return int(np.max(self._strategy.extended.reduce_to("SUM", own, "/device:CPU:0")))

    def trainee(self, qmodel: keras.Model | None, checkpoint: Path, allow_code: bool) -> keras.Model:
        """The model that takes the steps: `qmodel` or, for several devices, its checkpoint spread over them."""
        if qmodel is not None and self.replicas == 1:
            return qmodel
        with self._strategy.scope():
            model = open_model(checkpoint, allow_code, compile=True)
        # It was compiled for one device. XLA cannot compile the all-reduces between several.
        model.jit_compile = False
        return model

    def shared(self, batches: Callable[[range | None], Any], batch_size: int) -> Any:
        """`batches` reads the examples at the given places of each batch. Each worker gets those of its devices."""
        if self.replicas == 1:
            return batches(None)
        parts = np.array_split(np.arange(batch_size), self.replicas)

        def of_a_worker(context: Any) -> Any:
            count = self.replicas // context.num_input_pipelines
            own = parts[context.input_pipeline_id * count :][:count]
            positions = range(own[0][0], own[-1][-1] + 1)
            return batches(positions).rebatch([len(part) for part in own])

        return self._strategy.distribute_datasets_from_function(of_a_worker)
