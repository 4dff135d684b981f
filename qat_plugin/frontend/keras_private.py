"""The small things that we need of Keras and that it keeps private.

Its private modules are imported only on use, so that a release which moves one cannot break `import qat_plugin`.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras


def sublayers(layer: Any) -> list[Any]:
    """`layer` and the layers inside it, at any depth. It may be of Keras 2."""
    return list(layer._flatten_layers())


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """Without those of the layers inside it."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


@contextlib.contextmanager
def unlocked(layer: keras.Layer) -> Iterator[None]:
    """Lets a built layer add variables."""
    was_locked = layer._tracker.locked
    layer._tracker.unlock()
    try:
        yield
    finally:
        layer._tracker.locked = was_locked


def remake(layer: keras.Layer, cls: type, variables: Sequence[keras.Variable] = ()) -> None:
    """Give a built layer another class, and `variables` in place of its own."""
    with unlocked(layer):
        for variable in own_variables(layer):
            layer._untrack_variable(variable)
        for variable in variables:
            layer._track_variable(variable)
    layer.__class__ = cls


def draws_random_numbers(layer: Any) -> bool:
    """Whether the layer itself, and not one inside it, draws random numbers in training mode."""
    return bool(getattr(layer, "_seed_generators", None)) and not isinstance(layer, keras.layers.RNN)


def batch_moments(norm: keras.layers.BatchNormalization, x: Any, mask: Any) -> tuple[Any, Any]:
    return norm._moments(x, mask)


def finish(progress: keras.utils.Progbar) -> None:
    """End the line of a bar whose target was too high, or unknown."""
    if progress._seen_so_far != progress.target:
        progress.update(progress._seen_so_far, finalize=True)


def model_as_it_is(callback: keras.callbacks.Callback) -> keras.Model:
    """On JAX, `callback.model` copies the state into the variables, which is too slow for every batch."""
    return callback._model


def was_resumed(model: keras.Model) -> bool:
    """Whether `BackupAndRestore` has resumed the fit from a backup."""
    return bool(getattr(model, "_initial_epoch", None))


def has_compiled_metrics(model: keras.Model) -> bool:
    return model._compile_metrics is not None


def added_losses(model: keras.Model) -> Any:
    """The sum of the regularizers and of `add_loss`, scaled for the replicas as `compute_loss` does."""
    return sum(map(model._aggregate_additional_loss, model.losses), keras.ops.zeros(()))


def spare_from_weight_decay(optimizer: keras.Optimizer, variables: Sequence[keras.Variable]) -> None:
    """`exclude_from_weight_decay` would drop the user's own exclusions, and refuses a built optimizer."""
    spared, decays = set(map(optimizer._var_key, variables)), type(optimizer)._use_weight_decay
    optimizer._use_weight_decay = lambda v: optimizer._var_key(v) not in spared and decays(optimizer, v)


def unbuilt_twin(optimizer: keras.Optimizer) -> keras.Optimizer:
    """One that makes the same variables. A stock schedule stands in for the user's, which may have no config."""
    if (inner := getattr(optimizer, "inner_optimizer", None)) is not None:
        return type(optimizer)(unbuilt_twin(inner))
    plain = object.__new__(type(optimizer))
    vars(plain).update(vars(optimizer))
    if not isinstance(optimizer._learning_rate, keras.Variable):
        vars(plain)["_learning_rate"] = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 1.0)
    return type(optimizer).from_config(plain.get_config())


def applied_steps(optimizer: keras.Optimizer) -> int:
    """Unlike `iterations`, this also counts the steps that only accumulate gradients."""
    return int(optimizer._iterations.numpy())


def application_layer(module: str, class_name: str, config: dict[str, Any]) -> keras.Layer:
    """A layer that one of `keras.applications` defines for itself."""
    entry = {"module": f"keras.src.applications.{module}", "class_name": class_name, "config": config}
    return keras.saving.deserialize_keras_object(entry)


def forget_compiled_metrics(model: keras.Model) -> None:
    """Compiled again without metrics, a model would keep its earlier ones."""
    model._compile_metrics = None


def build_for_training(model: keras.Model, batches: Any) -> None:
    """Make the optimizer's and the metrics' variables. TensorFlow traces a step twice if that has to make them."""
    is_stock = all(
        getattr(getattr(model, name), "__func__", None) is getattr(keras.Model, name)
        for name in ("train_step", "compute_loss", "compute_metrics")
    )
    if is_stock and (spec := getattr(batches, "element_spec", None)) is not None:
        # What fails here is left to the trace, whose error says more.
        with contextlib.suppress(Exception):
            model._symbolic_build(data_batch=spec)
