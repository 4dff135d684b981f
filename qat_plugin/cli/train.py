"""Quantize a classifier, fine-tune it on your images, export it and write the report.

DATA is a folder with one folder a class, an .npz file of x and y, or ImageNet-style TFRecords. It may
hold train and val (or test) splits. The output folder gets model.keras, the exports, report.html,
settings.json and metrics.json. After an interruption, the same command goes on from the last whole epoch.
"""

import argparse
import contextlib
import dataclasses
import sys
from pathlib import Path
from typing import Any

import keras

import qat_plugin as qat
from qat_plugin.cli.data_files import warn_of_guessing
from qat_plugin.cli.exports import FILE_NAMES, export_each, require_fitting_target, require_no_failures
from qat_plugin.cli.model_file import add_code_argument, open_model
from qat_plugin.cli.options import add_options
from qat_plugin.cli.training import start
from qat_plugin.cli.training.choices import better_of_start_and_end, require_limit, tuned
from qat_plugin.cli.training.examples import Examples
from qat_plugin.cli.training.fitting import compile_classifier, fine_tune, gives_logits, score
from qat_plugin.cli.training.folder import RunFolder, save_model
from qat_plugin.cli.training.judging import Judge
from qat_plugin.cli.training.new_head import with_new_head
from qat_plugin.cli.training.settings import RunSettings, settings_from
from qat_plugin.exporting.rehearsal import try_on_device
from qat_plugin.exporting.request import check_request
from qat_plugin.guard.damage import held_back
from qat_plugin.layers.lookup import has_ranges, is_quantized, target_of_files
from qat_plugin.tables import text_table

EXAMPLES = """
qat-plugin train model.keras photos --preprocessing tf --scheme w4a8 --distill
qat-plugin train MobileNetV2 flowers --new-head --formats litert
qat-plugin train model.keras photos --preprocessing tf --scheme w4a8 --max-drop 0.005
qat-plugin train ResNet50 imagenet --augment crop --batch-size 256 --dtype-policy mixed_float16
qat-plugin train --settings qat-run/settings.json --seed 1 --output second-run
"""
_OTHERWISE = "Try a lower --learning-rate, --distill, or --epochs 0."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a .keras or .h5 file, or a keras.applications name")
    parser.add_argument("data", nargs="?", metavar="DATA", help="the images and their classes")
    parser.add_argument("-o", "--output", type=Path, default=Path("qat-run"), metavar="FOLDER", help="default: qat-run")
    parser.add_argument("--settings", type=Path, metavar="JSON", help="the options below, and rules; flags win over it")
    add_code_argument(parser)
    add_options(parser.add_argument_group("settings"), dataclasses.fields(RunSettings))


def run(options: argparse.Namespace) -> None:
    settings = settings_from(options)
    with contextlib.closing(RunFolder(options.output)) as folder:
        _run(settings, folder, options.allow_code)


def _run(settings: RunSettings, folder: RunFolder, allow_code: bool) -> None:
    keras.utils.set_random_seed(settings.seed)
    model = start.open_start(settings, allow_code)
    settings = start.completed(settings, model)
    resuming = folder.resumes(settings)
    for name in settings.formats or []:
        check_request(folder.path / FILE_NAMES[name], name, {})
    if model is None:
        model = qat.load_model(folder.float_model, compile=False) if resuming else start.build_start(settings)
    examples = Examples(settings, model)
    folder.begin(settings, {"model": start.fingerprint(settings), "data": examples.description}, resuming)
    try:
        if resuming:
            print(f"\nGoing on from {folder.checkpoint}")
            qmodel = open_model(folder.checkpoint, allow_code, compile=True)
        else:
            model = _float_model(model, settings, examples, folder)
            qmodel = _calibrated(model, settings, examples, folder)
        if folder.epochs_done < settings.epochs:
            print("\nFine-tuning")
            teacher, batches = model if settings.distill else None, examples.batches_from(folder.epochs_done)
            fine_tune(qmodel, teacher, batches, examples.steps, examples.validation, settings, folder)
        qmodel = better_of_start_and_end(qmodel, settings, examples, folder, allow_code)
        _deliver(None if is_quantized(model) else model, qmodel, settings, examples, folder)
    except KeyboardInterrupt:
        saved = f"{folder.epochs_done} of {settings.epochs} epochs are saved in {folder.path}"
        print(f"\nqat-plugin: stopped. {saved}; the same command goes on from there.", file=sys.stderr)
        raise


def _float_model(model: keras.Model, settings: RunSettings, examples: Examples, folder: RunFolder) -> keras.Model:
    if settings.new_head:
        print("\nFitting a new last layer")
        model = with_new_head(model, examples.plain(), len(examples.classes))
    if not start.is_file(settings):
        save_model(model, folder.float_model)
    return model


def _calibrated(model: keras.Model, settings: RunSettings, examples: Examples, folder: RunFolder) -> keras.Model:
    """The compiled model before any training, which is the first checkpoint."""
    qmodel, figures, rules = model, dict[str, Any](), [qat.Rule(**rule) for rule in settings.rules]
    if settings.max_drop is not None:
        rules, figures["tuning"] = tuned(model, rules, settings, examples)
    print("\nCalibrating")
    if not is_quantized(model) or target_of_files(model).name != settings.target:
        qmodel = qat.quantize(
            model,
            settings.scheme or "w8a8",
            calibration_data=examples.calibration,
            rules=rules,
            target=str(settings.target),
            dtype_policy=settings.dtype_policy,
        )
    elif not has_ranges(model):
        qat.calibrate(model, examples.calibration)
    require_fitting_target(qmodel, settings.formats or [])
    if settings.device:
        try_on_device(qmodel, settings.device, examples.shape)
    logits = gives_logits(qmodel if is_quantized(model) else model, examples.calibration)
    if not is_quantized(model):
        print("\nScoring the float model")
        compile_classifier(model, None, logits)
        figures["float"] = score(model, examples.validation)
        warn_of_guessing(figures["float"]["accuracy"], len(examples.classes))
    print("\nScoring the calibrated model")
    rate = keras.optimizers.schedules.CosineDecay(settings.learning_rate, max(settings.epochs, 1) * examples.steps)
    compile_classifier(qmodel, keras.optimizers.Adam(rate), logits)
    qmodel.optimizer.build(qmodel.trainable_variables)
    figures["calibrated"] = score(qmodel, examples.validation)
    judged = Judge(settings.metric, examples.validation, logits).of_stage(figures["calibrated"], qmodel)
    save_model(_bare(qmodel), folder.calibrated_model)
    folder.record_with(qmodel, **figures, logits=logits, scores={"calibrated": judged})
    return qmodel


def _bare(qmodel: keras.Model) -> keras.Model:
    """Without the optimizer, which is twice the model's size."""
    return type(qmodel)(qmodel.input, qmodel.output, name=qmodel.name)


def _deliver(
    model: keras.Model | None, qmodel: keras.Model, settings: RunSettings, examples: Examples, folder: RunFolder
) -> None:
    save_model(_bare(qmodel), folder.path / "model.keras")
    metrics = folder.metrics
    # The report tells of any damage, once.
    with held_back():
        exports, failures = export_each(
            qmodel, folder.path, settings.formats or [], examples.for_exports, examples.shape, settings.device
        )
    done: dict[str, Any] = {e.format: dataclasses.asdict(e) | {"path": e.path.name} for e in exports}
    folder.record(exports=metrics.get("exports", {}) | done | {name: {"error": why} for name, why in failures.items()})

    print("\nWriting the report")
    page = qat.report(qmodel, examples.for_report, float_model=model, exports=exports)
    page.save(folder.path / "report.html")
    stages = [stage for stage in ("float", "calibrated", "trained") if stage in metrics]
    rows = [[stage, f"{metrics[stage]['accuracy']:.2%}", f"{metrics[stage]['loss']:.4f}"] for stage in stages]
    print(f"\n{page}\n\n{text_table(['Model', 'Accuracy', 'Loss'], rows if folder.epochs_done else rows[:-1])}")
    if folder.epochs_done and metrics["delivered"] == "calibrated":
        print(f"Fine-tuning made the {settings.metric} worse, so the files hold the calibrated model. {_OTHERWISE}")
    elif metrics["trained"]["loss"] > metrics["calibrated"]["loss"]:
        print(f"Fine-tuning raised the loss. {_OTHERWISE}")
    print(
        f"These are on {examples.description['validation']:,} validation examples. Open {folder.path / 'report.html'}."
    )
    require_no_failures(failures)
    require_limit(settings, metrics)
