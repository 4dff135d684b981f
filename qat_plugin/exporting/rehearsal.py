"""Find out before training whether the export after it can succeed."""

import contextlib
import itertools
import random
import tempfile
from collections.abc import Iterator, Sized
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import keras

from qat_plugin.calibration.batches import Batches
from qat_plugin.distribute import is_chief
from qat_plugin.errors import DeviceError, QATError, held_warnings, require_installed, warn
from qat_plugin.exporting.devices.table import device_named
from qat_plugin.exporting.formats import FORMATS, SUFFIXES
from qat_plugin.exporting.pipeline import MAX_VALIDATION_SAMPLES, export
from qat_plugin.exporting.report import ON_THE_CPU
from qat_plugin.exporting.request import check_request, check_target, format_for
from qat_plugin.exporting.staging import staged, trial_place
from qat_plugin.exporting.streaming import with_states
from qat_plugin.exporting.verify.agreement import check_shapes, require_repeatable, runner
from qat_plugin.in_place.flat_view import trace_quantized
from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.lookup import has_ranges, layers_of, target_of
from qat_plugin.planning.refusals import refusals
from qat_plugin.tracing.bodies import has_no_call
from qat_plugin.tracing.copying import Copier
from qat_plugin.tracing.graph import Graph
from qat_plugin.tracing.importing import Imported
from qat_plugin.tracing.inference import in_precision
from qat_plugin.tracing.replicas import outside_any_strategy
from qat_plugin.tracing.tasks import is_language_model

# tf.data's figure for a length that it cannot tell.
_UNKNOWN = -2


@outside_any_strategy
def rehearse(qmodel: keras.Model, path: Any, format: str, options: dict[str, Any]) -> None:
    """Exports once and throws the result away. An iterator in `options` is replaced by one with the same batches.

    The file is not compared with the model, as training is about to change every value in both. Nor is
    damage refused, which training may heal.
    """
    destination = check_request(path, format, options)
    check_target(qmodel, format, options)
    with _without_side_effects():
        model = _with_ranges(qmodel)
        if options.get("validation_data") is not None:
            _check_data(in_precision(trace_quantized(model, "ExportModel"), "float32"), options)
        if options.get("save_reference") and is_chief():
            with trial_place(Path(options["save_reference"]).expanduser()) as place, staged(place) as draft:
                draft.touch()
        without_data = {k: v for k, v in options.items() if k not in ("validation_data", "save_reference")}
        without_data["allow_damage"] = True
        # Every worker takes part, so that all of them stop together, but only the chief's disk matters.
        with trial_place(destination if is_chief() else Path(tempfile.gettempdir(), destination.name)) as place:
            report = export(model, place, format=format, **without_data)
    if ON_THE_CPU in report.details:
        warn(report.details[ON_THE_CPU])


def target_for_device(name: str, target: str | None) -> str:
    """Raises unless the device takes the target, and its tool is installed."""
    device = device_named(name)
    if target not in (None, *(each for format in device.formats for each in FORMATS[format].targets)):
        raise QATError(f'The device {name} takes a model for target="{device.target}". Leave out target.')
    require_installed(device.package, extra=device.extra, purpose=f'device="{name}"')
    return target or device.target


def try_on_device(qmodel: keras.Model, device: str, input_shape: Any = None) -> None:
    """Raises for a layer that the device cannot run. Warns of what else an export would refuse, or leave to the CPU."""
    format = format_for(qmodel, None, device)

    def failure(**options: Any) -> QATError | None:
        options |= {"device": device, "input_shape": input_shape}
        try:
            rehearse(qmodel, Path(tempfile.gettempdir(), f"trial{SUFFIXES[format]}"), format, options)
        except DeviceError:
            raise
        except QATError as error:
            return error
        return None

    if error := failure():
        if format == "litert":
            # The way round a layer without an integer op is to leave it in float, if the device can run that.
            failure(allow_fallback=True)
        warn(f"A trial of export(qmodel, device={device!r}) failed: {error}")


def try_unusual_calls(qmodel: keras.Model, graph: Graph) -> None:
    """Warns if the target's converter does not take one of the model's calls. `graph` may lack its mends."""
    target = target_of(qmodel)
    format = "litert" if target.integer_only else "onnx"
    can_export = keras.backend.backend() == "tensorflow" and all(map(find_spec, FORMATS[format].packages))
    if not can_export or has_no_call(qmodel):
        return
    from qat_plugin.exporting.unusual_calls import has_unusual_calls

    with _without_side_effects():
        is_in_doubt = has_unusual_calls(graph)
    # `quantize` has warned of the refusals that the target's table tells.
    if not is_in_doubt or refusals(Imported(trace_quantized(qmodel, "quantize")).program, target):
        return
    try:
        rehearse(qmodel, Path(tempfile.gettempdir(), f"trial{SUFFIXES[format]}"), format, {})
    except Exception as error:  # Whatever stops this export, the model can still be trained.
        warn(f"export will refuse this model. {error}")


@outside_any_strategy
def try_generating(qmodel: keras.Model) -> None:
    """Warns if the file of a language model will have no cache."""
    if is_language_model(qmodel) and keras.backend.backend() == "tensorflow":
        # It imports TensorFlow.
        from qat_plugin.exporting.generating import foretell

        with _without_side_effects():
            trouble = foretell(_with_ranges(qmodel))
        if trouble:
            warn(trouble)


@contextlib.contextmanager
def _without_side_effects() -> Iterator[None]:
    """Mutes warnings, which the real export gives, and restores the random state, so training gets the same seeds."""
    state = random.getstate()
    try:
        with held_warnings():
            yield
    finally:
        random.setstate(state)


def _with_ranges(qmodel: keras.Model) -> keras.Model:
    """The model or, if training has yet to find some ranges, a copy with those set to 1."""
    if has_ranges(qmodel):
        return qmodel
    twin = Copier()(qmodel)
    for quantizer in layers_of(twin, ActivationQuantizer):
        if not quantizer.has_range():
            quantizer.set_scale(1 / quantizer.qtype.high)
    return twin


def _peeking(batches: Iterator[Any]) -> tuple[Iterator[Any], Iterator[Any]]:
    """The first batch alone, and all of them."""
    first = list(itertools.islice(batches, 1))
    return iter(first), itertools.chain(first, batches)


def _check_data(graph: Graph, options: dict[str, Any]) -> None:
    from qat_plugin.exporting.importing import inputs_of, streaming

    data = options["validation_data"]
    if isinstance(data, Iterator):
        data, options["validation_data"] = _peeking(data)
    # A source that does not know its length may be fed by a generator, which reading would use up.
    is_stored = int(data.cardinality()) != _UNKNOWN if hasattr(data, "cardinality") else isinstance(data, Sized)
    plain = Batches(data, graph, "validation_data", MAX_VALIDATION_SAMPLES)
    graph = streaming(graph)
    batches = with_states(plain, graph)
    first = next(batches)
    inputs = inputs_of(graph, options.get("batch_size"), options.get("input_shape"))
    for batch in itertools.chain([first], batches if is_stored else []):
        check_shapes(inputs, batch)
    require_repeatable(runner(graph), first)
