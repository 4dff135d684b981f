"""Run `qat-plugin confirm`."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import tree

from qat_plugin.calibration.batches import Batches
from qat_plugin.cli.confirming.checklist import Checklist
from qat_plugin.cli.data_files import read_examples
from qat_plugin.cli.image_options import ImageOptions
from qat_plugin.cli.model_file import open_model
from qat_plugin.cli.options import given
from qat_plugin.cli.training.applications import application_named
from qat_plugin.errors import QATError
from qat_plugin.exporting.signature import resized
from qat_plugin.layers.lookup import is_quantized
from qat_plugin.quantizing.stripping import strip
from qat_plugin.tracing.tracer import trace

_DATA_EXAMPLES = 256
_RANDOM_EXAMPLES = 16


def run(options: argparse.Namespace) -> None:
    if keras.backend.backend() != "tensorflow":
        raise QATError("confirm runs on TensorFlow. Set KERAS_BACKEND=tensorflow.")
    # Not at the top, as the other commands also run on back ends without TensorFlow.
    from qat_plugin.cli.confirming import machine, routes, training

    keras.utils.set_random_seed(0)
    cases = [(Path(name).name, *_model_and_inputs(name, options)) for name in options.models]
    checklist = Checklist()
    for name, fact in machine.facts().items():
        checklist.state(name, fact)
    try:
        for name, model, inputs in cases:
            data = _as_given_to(model, inputs)
            batch = resized(inputs, options.batch_size)
            with tempfile.TemporaryDirectory() as folder:
                route = routes.Routes(data, batch, Path(folder))
                if checklist.run(f"{name}: calibration", partial(route.calibrate, model, options.scheme)):
                    for title, check in route.checks().items():
                        checklist.run(f"{name}: {title}", check)
        # Last, as TensorFlow never gives back the GPU memory that training takes.
        checklist.run("Rounding on the GPU", training.rounding)
        for name, model, inputs in cases:
            steps = partial(
                training.steps, model, options.scheme, _as_given_to(model, resized(inputs, options.batch_size))
            )
            checklist.run(f"{name}: float16 steps with XLA", partial(steps, xla=True))
            checklist.run(f"{name}: float16 steps without XLA", steps)
            checklist.run(f"{name}: float16 steps on all GPUs", partial(steps, all_gpus=True))
    finally:
        print(f"\n{checklist}")
    if checklist.count("FAIL"):
        raise QATError("Some checks failed. Paste the table into a bug report.")


def _as_given_to(model: keras.Model, inputs: list[np.ndarray]) -> Any:
    packed = tree.pack_sequence_as(trace(model).input_structure, inputs)
    return tuple(packed) if isinstance(packed, list) else packed


def _model_and_inputs(name: str, options: argparse.Namespace) -> tuple[keras.Model, list[np.ndarray]]:
    is_file = Path(name).expanduser().exists() or bool(Path(name).suffix)
    if is_file:
        model = open_model(Path(name), options.allow_code)
        model = strip(model) if is_quantized(model) else model
    else:
        size = ImageOptions(**given(ImageOptions, options)).height_and_width()
        try:
            model = application_named(name)(weights=None, input_shape=size and (*size, 3), classifier_activation=None)
        except ValueError as error:
            raise QATError(f"Cannot build {name}: {error}") from error
    graph = trace(model)
    if any(tensor.dtype == "string" for tensor in graph.inputs):
        raise QATError(f"{name} takes text, which no engine does. Pass the model without its text preprocessing.")
    if options.data:
        data, _ = read_examples(options.data, options, model, _DATA_EXAMPLES)
        batches = [batch.inputs for batch in Batches(data, graph, "--data", _DATA_EXAMPLES)]
        inputs = [np.concatenate(parts) for parts in zip(*batches, strict=True)]
    elif any(None in tensor.shape[1:] for tensor in graph.inputs):
        raise QATError(f"{name} has inputs of free size. Pass --data.")
    else:
        # Whole numbers come out as 0 or 1, which any embedding has.
        draw = np.random.default_rng(0).uniform
        inputs = [draw(-0.99, 2, (_RANDOM_EXAMPLES, *t.shape[1:])).astype(t.dtype) for t in graph.inputs]
    if not is_file:
        _fit_batch_norm(model, inputs[0][:_RANDOM_EXAMPLES])
    return model, inputs


def _fit_batch_norm(model: keras.Model, images: np.ndarray) -> None:
    """On its initial statistics a deep network's signal dies out, and any engine would match."""
    norms = {layer: layer.momentum for layer in model.layers if isinstance(layer, keras.layers.BatchNormalization)}
    for layer in norms:
        layer.momentum = 0.0
        if layer.center:
            # Mostly above the ReLU's knee, or an untrained network would blow rounding up into noise.
            layer.beta.assign(layer.beta + 2)
    model(images, training=True)
    for layer, momentum in norms.items():
        layer.momentum = momentum
