"""`quantize` as users call it: it takes Keras 2 models too, and can try the model on a device before training."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import keras

from qat_plugin.exporting.rehearsal import target_for_device, try_generating, try_on_device, try_unusual_calls
from qat_plugin.files.keras2.conversion import convert_live, is_keras2_model
from qat_plugin.files.tfmot.transfer import transfer_and_warn
from qat_plugin.planning.schemes import Rule, Scheme
from qat_plugin.planning.settings import Settings
from qat_plugin.planning.targets import target_named
from qat_plugin.process_settings import logging_left_unconfigured
from qat_plugin.quantizing.pipeline import check_policy, quantize_keras3
from qat_plugin.tracing.graph import Graph


@logging_left_unconfigured()
def quantize(
    model: Any,
    scheme: str | Scheme | None = None,
    *,
    calibration_data: Any = None,
    rules: Sequence[Rule] = (),
    target: str | None = None,
    dtype_policy: str | None = None,
    keep_class: bool | None = None,
    device: str | None = None,
) -> keras.Model:
    """A new, uncompiled model that trains with fake quantization. `model` is left as it is.

    `scheme` is `"w8a8"`, `"w8a16"`, `"w7a8"`, `"w4a8"`, `"w4a4"`, `"w3a3"`, `"w2a8"`, `"w2a2"`, `"w8"`, `"w4"`,
    `"w4-block"`, `"fp8"`, `"nvfp4"` or a `Scheme`; `rules` make exceptions to it. The default is `"w8a8"`, except
    that for `"onnxruntime"` dense layers and convolutions get 7-bit weights, which are fast and right on every CPU.
    Without `calibration_data`, activation ranges come from the first training batches. With it, the tensors whose
    rounding damages an output are mended, as by `calibrate`. `dtype_policy`, such as `"mixed_float16"`, replaces the
    policy of the layers between preprocessing and the last one.

    `target` is `"tensorrt"`, which is the default, `"litert"` or `"onnxruntime"`. A model that was quantized for
    another target moves to this one, and keeps its weights, their bit widths and their integer values. `device` is
    one of `export`'s. It chooses the target and tries an export. A layer that the device cannot run is a `QATError`,
    and a `QATWarning` tells what else its tool does not take.

    The result is a Functional model. With `keep_class`, it is a copy of `model` in its own class, so the loss, the
    training step, other methods and attributes such as `.encoder` stay. That is the default for a model with its own
    loss, step or outputs in training, and for a KerasHub task. A task also stays compiled, and its preprocessor is
    applied to `calibration_data`.
    """
    if device is not None:
        target = target_for_device(device, target)
    settings, runtime = Settings(scheme, rules), target_named("tensorrt" if target is None else target)
    check_policy(dtype_policy)
    graphs: list[Graph] = []
    rewrite = partial(
        quantize_keras3,
        calibration_data=calibration_data,
        target=runtime.name,
        dtype_policy=dtype_policy,
        on_trace=graphs.append,
    )
    converted = convert_live(model) if is_keras2_model(model) else None
    if converted and converted.marked:
        qmodel = transfer_and_warn(converted, settings, rewrite)
    else:
        qmodel = rewrite(converted.layer if converted else model, scheme, rules=rules, keep_class=keep_class)
    if device is not None:
        try_on_device(qmodel, device)
    else:
        try_unusual_calls(qmodel, graphs[-1])
        try_generating(qmodel)
    return qmodel
