"""All that we use of Keras's private attributes and modules. A new release of Keras is checked against this one file.

The private modules are imported only on use, so that a release which moves one cannot break `import qat_plugin`.
"""

import contextlib
import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

# What a layer inherits from `keras.Layer` and its copy must keep. The rest is wiring, which is made afresh.
_INHERITED = {
    "_allow_non_tensor_positional_args",
    "_auto_config",
    "_build_shapes_dict",
    "_call_context_args",
    "_call_has_context_arg",
    "_convert_input_args",
    "_input_spec",
    "_supports_masking",
    "_trainable",
    "activity_regularizer",
    "autocast",
    "built",
    "supports_jit",
}
# How TensorFlow tracks an object for its checkpoints. A user's own `_self_attention` is none of these.
_TENSORFLOW_TRACKING = {
    "_self_name_based_restores",
    "_self_saveable_object_factories",
    "_self_setattr_tracking",
    "_self_unconditional_checkpoint_dependencies",
    "_self_unconditional_deferred_dependencies",
    "_self_unconditional_dependency_names",
    "_self_update_uid",
}
# What Keras reads off the `call` of a layer's class when the layer is made.
_SIGNATURE = {
    "_call_has_context_arg",
    "_call_has_mask_arg",
    "_call_has_training_arg",
    "_call_signature",
    "call_signature_parameters",
}
_COMPILED = {
    "optimizer",
    "history",
    "_compiled_trainable_state",
    "_loss_tracker",
    "_compile_config",
    "_compile_metrics",
    "_eval_epoch_iterator",
}


# Layers and their variables


def sublayers(layer: Any) -> list[Any]:
    """`layer` and the layers inside it, at any depth. It may be of Keras 2."""
    return list(layer._flatten_layers())


def direct_sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._layers)


def add_sublayer(layer: keras.Layer, inner: keras.Layer) -> None:
    """In Keras 3.12, a Functional model does not notice a layer that is set as an attribute."""
    if isinstance(layer, keras.Function) and inner not in layer._layers:
        layer._layers.append(inner)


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


def untrack(layer: keras.Layer, member: Any) -> None:
    """Stop counting a layer or a variable as a part of `layer`."""
    layer._tracker.untrack(member)


def set_own_trainable(layer: keras.Layer, trainable: bool) -> None:
    """Unlike the property, this leaves the variables and the inner layers alone."""
    layer._trainable = trainable


def draws_random_numbers(layer: Any) -> bool:
    """Whether the layer itself, and not one inside it, draws random numbers in training mode."""
    return bool(getattr(layer, "_seed_generators", None)) and not isinstance(layer, keras.layers.RNN)


def global_seed_state() -> keras.Variable:
    from keras.src.random.seed_generator import global_seed_generator

    return global_seed_generator().state


def stored_value(variable: keras.Variable) -> Any:
    """The back end's own variable or array, whatever scope is open. None if it has none at present."""
    return variable._value


def kernel_without_lora(layer: keras.Layer, name: str) -> keras.Variable:
    return getattr(layer, f"_{name}")


def was_made_trainable(variable: keras.Variable) -> bool:
    """TensorFlow's own flag stays when Keras freezes the variable."""
    return variable.trainable or getattr(stored_value(variable), "trainable", False)


def autocasts(variable: keras.Variable) -> bool:
    return variable._autocast


def batch_moments(norm: keras.layers.BatchNormalization, x: Any, mask: Any) -> tuple[Any, Any]:
    return norm._moments(x, mask)


def build_without_projections(attention: keras.layers.MultiHeadAttention, rank: int) -> None:
    """Build the layer to take queries, keys and values that are already projected."""

    def unchanged(x: Any) -> Any:
        return x

    attention._query_dense = attention._key_dense = attention._value_dense = attention._output_dense = unchanged
    attention._build_attention(rank)


def application_layer(module: str, class_name: str, config: dict[str, Any]) -> keras.Layer:
    """A layer that one of `keras.applications` defines for itself."""
    entry = {"module": f"keras.src.applications.{module}", "class_name": class_name, "config": config}
    return keras.saving.deserialize_keras_object(entry)


# Calls and masks


def takes_training(layer: Any) -> bool:
    """Whether its `call` has a `training` argument."""
    return isinstance(layer, keras.Layer) and layer._call_has_training_arg


def takes_mask(layer: Any) -> bool:
    """Whether its `call` has a `mask` argument."""
    return isinstance(layer, keras.Layer) and layer._call_has_mask_arg


def mask_on(tensor: Any) -> Any:
    """The Keras mask of a back end's tensor, or None."""
    from keras.src.backend.common.masking import get_keras_mask

    return get_keras_mask(tensor)


def with_mask(tensor: Any, mask: Any) -> Any:
    from keras.src.backend.common.masking import set_keras_mask

    set_keras_mask(tensor, mask)
    return tensor


def symbolic_mask(tensor: keras.KerasTensor) -> keras.KerasTensor | None:
    return getattr(tensor, "_keras_mask", None)


def set_symbolic_mask(tensor: keras.KerasTensor, mask: keras.KerasTensor) -> None:
    tensor._keras_mask = mask


def call_context() -> Any:
    """What Keras hands from a layer's call to the calls inside it, such as `training`. None outside any call."""
    from keras.src.backend.common.global_state import get_global_attribute

    return get_global_attribute("current_call_ctx")


def infers_shapes() -> bool:
    """Whether Keras runs the current call only to find the shapes of its results."""
    from keras.src.backend.common.symbolic_scope import in_symbolic_scope

    return in_symbolic_scope()


def stateless_scope() -> keras.StatelessScope | None:
    """The scope that takes the assignments to variables at this point."""
    from keras.src.backend.common.stateless_scope import get_stateless_scope

    return get_stateless_scope()


def is_stateless() -> bool:
    """Whether a `StatelessScope` is open."""
    from keras.src.backend.common.stateless_scope import in_stateless_scope

    return in_stateless_scope()


# The graph that Keras records between symbolic tensors


def maker(tensor: keras.KerasTensor) -> Any:
    """The layer or operation that produced `tensor`."""
    return tensor._keras_history.operation


def has_history(tensor: keras.KerasTensor) -> bool:
    return hasattr(tensor, "_keras_history")


def producing_call(tensor: keras.KerasTensor) -> Any:
    """Keras's record of the call that produced `tensor`."""
    op, index, _ = tensor._keras_history
    return op._inbound_nodes[index]


def calls_of(op: keras.Operation) -> list[Any]:
    """Keras's own list of the op's symbolic calls, so a change to it changes the op."""
    return op._inbound_nodes


def calls_after(op: keras.Operation) -> list[Any]:
    """The symbolic calls that read a result of the op."""
    return op._outbound_nodes


def add_keyword(call: Any, name: str, value: Any) -> None:
    """Each model that runs the recorded call passes this argument too. Its config and its clones do not have it."""
    op, arguments = call.operation, call.arguments

    def fill_in(tensors: dict[int, Any]) -> tuple[Any, dict[str, Any]]:
        args, kwargs = type(arguments).fill_in(arguments, tensors)
        is_symbolic = any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten((args, kwargs)))
        return args, kwargs if is_symbolic else {**kwargs, name: value}

    vars(arguments).update({"fill_in": fill_in, name: value})
    if isinstance(op, keras.Layer) and name not in (parameters := op._call_signature.parameters):
        added = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
        op._call_signature = inspect.Signature(sorted([*parameters.values(), added], key=lambda each: each.kind))


def added_keyword(call: Any, name: str) -> Any:
    return vars(call.arguments).get(name)


def functional_inside(model: keras.Sequential) -> keras.Model | None:
    return model._functional


def standardized_inputs(model: keras.Model, inputs: Any) -> list[Any]:
    """The flat tensors on which a Functional model runs its graph."""
    return model._standardize_inputs(inputs)


# Copies


def attributes_of(layer: Any) -> dict[str, Any]:
    """The layer's attributes, including the sublayers that torch keeps apart in `_modules`."""
    modules = vars(layer).get("_modules", {}) if keras.backend.backend() == "torch" else {}
    return vars(layer) | {name: module for name, module in modules.items() if name != "_torch_params"}


def fields_never_copied(layer: keras.Layer) -> set[str]:
    return _TENSORFLOW_TRACKING | (_COMPILED if isinstance(layer, keras.Model) else set())


def fresh_fields_of_layer(twin: keras.Layer, original: keras.Layer) -> set[str]:
    """Those that Keras's base class has just given to `twin`, and that the original's must not replace."""
    fresh = set(vars(twin)) - _INHERITED
    arguments = list(inspect.signature(type(twin).__init__).parameters)
    if getattr(original, "_auto_config", None) is None and arguments == ["self", "kwargs"]:
        # A layer made with a policy object has no automatic config, so it cannot be saved outside its block.
        # This one has no arguments of its own, so the copy's fresh config is complete.
        fresh.add("_auto_config")
    return fresh


def fresh_fields_of_clone(clone: keras.Model) -> set[str]:
    """Those that `clone_model` has made, and that the original's must not replace."""
    return set(vars(clone)) - _SIGNATURE - {"_auto_config", "_trainable", "activity_regularizer"}


def uncalled_copy(op: keras.Operation) -> keras.Operation:
    twin = object.__new__(type(op))
    vars(twin).update(vars(op), _inbound_nodes=[], _outbound_nodes=[])
    # It would be bound to the original.
    vars(twin).pop("call", None)
    return twin


def tracked_by(layer: keras.Layer) -> dict[str, list[Any]]:
    """The layer's variables, inner layers, metrics and seed generators, in order, by the name of their kind."""
    return {kind: list(members) for kind, (_, members) in layer._tracker.config.items()}


def track(layer: keras.Layer, kind: str, member: Any) -> None:
    layer._tracker.add_to_store(kind, member)


class _ScopesWithoutDots(list):
    def append(self, scope: Any) -> None:
        scope = copy.copy(scope)
        scope.name = scope.name.replace(".", ":")
        if scope.override_parent:
            scope.override_parent = scope.override_parent.replace(".", ":")
        super().append(scope)


@contextlib.contextmanager
def paths_for_torch() -> Iterator[None]:
    """On torch, the variables that this thread makes in the block get colons in their paths in place of dots.

    Keras registers variables with torch by path, and torch refuses the dots that our layers' names have.
    """
    if keras.backend.backend() != "torch":
        yield
        return
    from keras.src.backend.common.global_state import get_global_attribute, set_global_attribute

    outer, inner = get_global_attribute("name_scope_stack", []), _ScopesWithoutDots()
    for scope in outer:
        inner.append(scope)
    set_global_attribute("name_scope_stack", inner)
    try:
        yield
    finally:
        set_global_attribute("name_scope_stack", outer)


# Compiling and training


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    return model._compile_config.config


def has_compiled_metrics(model: keras.Model) -> bool:
    return model._compile_metrics is not None


def forget_compiled_metrics(model: keras.Model) -> None:
    """Compiled again without metrics, a model would keep its earlier ones."""
    model._compile_metrics = None


def compiled_metrics(model: keras.Model) -> list[tuple[str, object]]:
    """Each metric with its name, also those given to `compile`, which Keras builds only in the first step.

    The averages that Keras keeps of the losses are left out.
    """
    from keras.src.utils.naming import get_object_name

    held = model._compile_metrics
    given = keras.tree.flatten([held._user_metrics, held._user_weighted_metrics]) if held is not None else []
    of_keras = [None, held, model._loss_tracker, *getattr(model._compile_loss, "metrics", ())]
    named = []
    for each in (*given, *model.metrics):
        if not any(each is other for other in of_keras):
            # Which accuracy "acc" means depends on the labels.
            metric = keras.metrics.get("accuracy" if str(each).lower() in ("acc", "accuracy") else each)
            named.append((each if isinstance(each, str) else get_object_name(metric), metric))
    return named


def output_keys(model: keras.Model) -> list[str]:
    """What may stand before the name of a figure that is of one output."""
    given = [getattr(model._compile_metrics, "_user_metrics", None), getattr(model._compile_loss, "_user_loss", None)]
    keys = (key for each in (*given, getattr(model, "_outputs_struct", None)) if isinstance(each, dict) for key in each)
    return [*getattr(model, "output_names", ()), *map(str, keys)]


def declared_mode(metric: keras.Metric) -> str | None:
    """Whether the metric is best at its `"min"` or its `"max"`, where it says so."""
    return {"down": "min", "up": "max"}.get(getattr(metric, "_direction", ""))


def added_losses(model: keras.Model) -> Any:
    """The sum of the regularizers and of `add_loss`, scaled for the replicas as `compute_loss` does."""
    return sum(map(model._aggregate_additional_loss, model.losses), keras.ops.zeros(()))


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


def finish_progress(progress: keras.utils.Progbar) -> None:
    """End the line of a bar whose target was too high, or unknown."""
    if progress._seen_so_far != progress.target:
        progress.update(progress._seen_so_far, finalize=True)


def model_without_sync(callback: keras.callbacks.Callback) -> keras.Model:
    """On JAX, `callback.model` copies the state into the variables, which is too slow for every batch."""
    return callback._model


def as_pickled(layer: keras.Layer) -> tuple[Any, ...]:
    """What Keras's `__reduce__` returns, but without naming the layer's own class."""
    _, arguments = keras.Layer.__reduce__(layer)
    return keras.Layer._unpickle_model, arguments


def variable_key(optimizer: keras.Optimizer, variable: Any) -> object:
    """The same for a Keras variable, the back end's own, and each replica's copy."""
    return optimizer._var_key(variable)


def spare_from_weight_decay(optimizer: keras.Optimizer, variables: Sequence[keras.Variable]) -> None:
    """`exclude_from_weight_decay` would drop the user's own exclusions, and refuses a built optimizer."""
    spared = set(map(optimizer._var_key, variables))

    def decay(candidates: Sequence[Any]) -> None:
        # Torch refuses an empty list.
        if others := [variable for variable in candidates if optimizer._var_key(variable) not in spared]:
            type(optimizer)._apply_weight_decay(optimizer, others)

    optimizer._apply_weight_decay = decay


def peak_rate(optimizer: keras.Optimizer) -> float:
    """About the highest rate of its schedule, or its present rate if it has no schedule."""
    schedule = optimizer._learning_rate
    if not isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
        return float(ops.convert_to_numpy(optimizer.learning_rate))
    rates = [optimizer.learning_rate]
    # A user's schedule may be a table that ends with the run, and each back end has its own error for that.
    with contextlib.suppress(Exception):
        for step in sorted({int(1.5**power) for power in range(-1, 32)}):
            rates.append(schedule(ops.convert_to_tensor(step, optimizer._iterations.dtype)))
    return float(np.nanmax([ops.convert_to_numpy(rate) for rate in rates]))


def update_one_by_one(optimizer: keras.Optimizer) -> None:
    """On torch, most optimizers update all variables in one call, which passes `update_step` by."""
    if hasattr(optimizer, "_parallel_update_step"):
        from keras.src.backend.torch.optimizers.torch_parallel_optimizer import TorchParallelOptimizer

        # The function and not the bound method, which would be pickled as a name that leads back to torch's.
        stock = super(TorchParallelOptimizer, type(optimizer))._backend_update_step
        vars(optimizer)["_parallel_update_step"] = functools.partial(stock, optimizer)


def optimizers_in(layer: keras.Layer) -> list[keras.Optimizer]:
    """Those in attributes of the layer and of the layers inside it, also in a list or a dict."""
    found = []
    for value in (value for inner in sublayers(layer) for value in vars(inner).values()):
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        found += [item for item in items if isinstance(item, keras.Optimizer)]
    return found


def trained_by(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The variables for which it was built."""
    return list(optimizer._trainable_variables)


def updaters(optimizer: keras.Optimizer, variables: Sequence[keras.Variable]) -> list[keras.Optimizer]:
    """The optimizer or, if it wraps others, those that would update `variables`. It need not be built."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    choose = getattr(optimizer, "_optimizer_map", None)
    return [optimizer] if choose is None else list(map(choose, variables))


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


# Saved files


# By the model. TensorFlow matches objects by identity, and an attribute would be copied and saved with the model.
_TEXT_STATES = weakref.WeakKeyDictionary[Any, Any]()


class CheckpointsText:
    """Mixin for models. A TensorFlow checkpoint gets their text only if there is one, so older ones still match."""

    text_name: str
    checkpoint_text: Callable[[], str]
    restore_text: Callable[[str], None]

    def _text_state(self) -> Any:
        import tensorflow as tf

        model: Any = weakref.proxy(self)

        class State(tf.train.experimental.PythonState):
            def serialize(self) -> str:
                return model.checkpoint_text()

            def deserialize(self, text: Any) -> None:
                model.restore_text(tf.compat.as_text(text))

        return _TEXT_STATES.setdefault(self, State())

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = super()._trackable_children(save_type, **kwargs)  # type: ignore[misc]
        if save_type == "checkpoint" and self.checkpoint_text():
            return {**children, self.text_name: self._text_state()}
        return children

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name == self.text_name:
            return self._text_state()
        return super()._lookup_dependency(name, *args, **kwargs)  # type: ignore[misc]


def class_in_files(cls: type) -> str:
    from keras.src.utils.naming import to_snake_case

    return to_snake_case(cls.__name__)


def entries_of(layer: keras.Layer, path: str) -> dict[str, dict[str, Any]]:
    """What a weights file gets of the layer and of those inside it, by path. Variables stand for their values."""
    return _saved_in_memory(layer, path)[0]


def layers_in_files(layer: keras.Layer) -> dict[str, keras.Layer]:
    """The layer and those inside it, by their paths in its weights file."""
    return {path: member for path, member in members_in_files(layer).items() if isinstance(member, keras.Layer)}


def members_in_files(layer: keras.Layer) -> dict[str, Any]:
    """`layers_in_files`, and the optimizers of them all."""
    by_id = {id(member): member for member in (*sublayers(layer), *optimizers_in(layer))}
    return {path: by_id[saved] for path, saved in _saved_in_memory(layer, "")[1].items() if saved in by_id}


def _saved_in_memory(layer: keras.Layer, path: str) -> tuple[dict[str, dict[str, Any]], dict[str, int]]:
    """By path: the entries, and the id of what they are of."""
    from keras.src.saving.saving_lib import H5IOStore, _save_state

    entries: dict[str, dict[str, Any]] = {}
    ids: dict[str, int] = {}

    class StoreInMemory(H5IOStore):
        def __init__(self) -> None:
            """It opens no file."""

        def __bool__(self) -> bool:
            return True

        def make(self, path: str, metadata: Any = None) -> dict[str, Any]:
            return entries.setdefault(path, {})

    class Visited(set[int]):
        def add(self, saved: int) -> None:
            """Keras notes an object as soon as it has saved its entries."""
            ids.setdefault(next(reversed(entries)), saved)
            super().add(saved)

    _save_state(layer, StoreInMemory(), None, path, Visited())
    return entries, ids


def current_path_in(store: Any) -> str:
    """The path in a weights file that Keras is reading or writing."""
    return store._h5_entry_path


def switch_shard(store: Any, name: str) -> None:
    store._switch_h5_file(name, "r")
    # `get` goes by this to tell whether it has to switch.
    store.current_shard_path = store.path.with_name(name)


def in_safe_mode() -> bool | None:
    """The `safe_mode` of the load that is under way."""
    from keras.src.saving import serialization_lib

    return serialization_lib.in_safe_mode()


# Keras 2


def network_config(layer: Any, entry_of: Callable[[Any], Any]) -> dict[str, Any] | None:
    """The config of a Functional model, with `entry_of` serializing each layer. None for any other layer."""
    from tf_keras.src.engine.functional import Functional, get_network_config

    return get_network_config(layer, serialize_layer_fn=entry_of) if isinstance(layer, Functional) else None


def as_json_type(value: Any) -> Any:
    from tf_keras.src.saving.legacy.saved_model.json_utils import get_json_type

    return get_json_type(value)


def own_weights(layer: Any) -> list[Any]:
    """The layer's weights, without those of the layers inside it."""
    return layer._trainable_weights + layer._non_trainable_weights
