"""Train on several devices or machines with tf.distribute."""

import json
import os
from typing import Any

from keras import tree

from qat_plugin.errors import QATError

__all__ = ["is_chief", "strategy"]


def _cluster() -> tuple[dict[str, Any], str, int]:
    """The cluster in TF_CONFIG, and this process's task type and index."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        if not config.get("cluster"):
            return {}, "chief", 0
        return config["cluster"], config["task"]["type"], int(config["task"]["index"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise QATError(
            f"TF_CONFIG is malformed ({error!r}). It should read like "
            '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from error


def is_chief() -> bool:
    """Whether this is the one process that should write files."""
    cluster, kind, index = _cluster()
    return kind == "chief" or ("chief" not in cluster and (kind, index) == ("worker", 0))


def strategy() -> Any:
    """A strategy over the workers in TF_CONFIG or, without it, over this machine's GPUs.

    Call it before any other TensorFlow work, and quantize and compile in its scope.
    """
    import tensorflow as tf

    stock: Any = tf.distribute.MultiWorkerMirroredStrategy if _cluster()[0] else tf.distribute.MirroredStrategy

    class Strategy(stock):
        """Keras 3's `fit` calls `reduce` on whole batches, and on axis 0 of scalars. The stock one can fail on both."""

        def reduce(self, reduce_op: Any, value: Any, axis: int | None = None) -> Any:
            if tree.is_nested(value):
                # The batch only serves to build the model, for which one replica's share will do.
                return tree.map_structure(lambda part: self.experimental_local_results(part)[0], value)
            is_scalar = tf.convert_to_tensor(self.experimental_local_results(value)[0]).shape.rank == 0
            return super().reduce(reduce_op, value, None if is_scalar else axis)

    return Strategy()
