"""`build` for an ONNX file. It imports nothing but NumPy, so it runs where the model is deployed."""

import argparse
from pathlib import Path

from qat_plugin.cli.paths import require_no_input
from qat_plugin.errors import QATError, warn
from qat_plugin.exporting.signature import BatchSizes, in_allowed_batches, resized
from qat_plugin.exporting.staging import check_destination, data_file, staged
from qat_plugin.exporting.tensorrt import building
from qat_plugin.exporting.tensorrt.network import Signature
from qat_plugin.exporting.verify.reference import Reference


def run(source: Path, sizes: BatchSizes | None, options: argparse.Namespace) -> None:
    # A model with its weights in a second file has to be read from its place.
    path = options.output.expanduser()
    model = str(source) if data_file(source).exists() else source.read_bytes()
    require_no_input(path, source, options.reference)
    check_destination(path, is_folder=False)
    reference = options.reference and Reference.read(options.reference.expanduser())
    with building.start_worker() as worker, staged(path) as draft:
        building.check_builder(worker)
        builder = building.Builder(worker, model, sizes)
        if reference:
            reference.require_fit(builder.signature.inputs, builder.signature.output_names)
        engine = builder.build(options.allow_fallback)
        if not (engine.integer_ops or engine.untold_ops or options.allow_fallback):
            raise QATError(
                f"No layer of {source} has both a quantized kernel and a quantized input, so nothing would run in "
                'INT8. Export a model of a scheme such as "w8a8", or pass --allow-fallback.'
            )
        figures = _measure(engine, builder.signature, reference)
        draft.write_bytes(engine.content)
    if engine.float_ops:
        warn(f"These layers run in float: {engine.float_ops}.")
    rows = {
        "File": f"{path} ({len(engine.content):,} bytes)",
        "Layers in INT8" if "Kernels" not in engine.details else "Quantized layers": len(
            set(engine.integer_ops) - engine.float_ops.keys()
        ),
        "Quantized layers in float": len(engine.float_ops),
    }
    for name, value in (rows | engine.details | figures).items():
        print(f"{name}: {value}")
    for check in engine.not_checked:
        print(f"Not checked: {check}")


def _measure(engine: building.Engine, signature: Signature, reference: Reference | None) -> dict[str, str]:
    if engine.run is None or engine.milliseconds is None:
        return {}
    figures = {}
    sizes = signature.batch_sizes
    if reference is None:
        engine.not_checked.append("The engine's outputs. Export with --save-reference, and pass --reference here.")
        inputs = [spec.zeros(sizes.usual) for spec in signature.inputs]
    else:
        error = reference.error_of(in_allowed_batches(engine.run, sizes), signature.inputs, signature.output_names)
        figures["Output error"] = f"{error:.2%} on {reference.samples} examples"
        inputs = resized([reference.inputs[spec.name] for spec in signature.inputs], sizes.usual)
    return figures | {"Latency": f"{engine.milliseconds(inputs):.3g} ms a batch of {sizes.usual}"}
