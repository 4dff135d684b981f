"""Run `qat-plugin train`."""

import argparse
import contextlib
import dataclasses
import math
import sys
from typing import Any

import keras

import qat_plugin as qat
from qat_plugin.analysis.findings import examine
from qat_plugin.analysis.reporting import report_of
from qat_plugin.cli.activity import doing, stage
from qat_plugin.cli.data_files import warn_of_guessing
from qat_plugin.cli.exports import (
    check_exports,
    export_each,
    require_fitting_options,
    require_fitting_target,
    require_no_failures,
)
from qat_plugin.cli.model_file import open_model
from qat_plugin.cli.training import start
from qat_plugin.cli.training.choices import better_of_start_and_end, require_limit, tuned
from qat_plugin.cli.training.examples import Examples
from qat_plugin.cli.training.fingerprints import fingerprint_of_a_sample, is_of_a_sample
from qat_plugin.cli.training.fitting import Run, fine_tune, settle, steps_done
from qat_plugin.cli.training.folder import RunFolder, save_model
from qat_plugin.cli.training.frozen_layers import unfreeze
from qat_plugin.cli.training.judging import Judge
from qat_plugin.cli.training.new_head import with_new_head
from qat_plugin.cli.training.scoring import compile_classifier, gives_logits, score
from qat_plugin.cli.training.settings import PATH_KEYS, RunSettings
from qat_plugin.cli.training.stages import recorded_scores
from qat_plugin.cli.training.team import Team
from qat_plugin.data.pipeline import holds_pixels
from qat_plugin.errors import QATError
from qat_plugin.exporting.rehearsal import try_on_device
from qat_plugin.exporting.staging import check_destination
from qat_plugin.guard.damage import hold_damage_warnings
from qat_plugin.layers.lookup import has_ranges, is_quantized, target_of_files
from qat_plugin.tables import text_table
from qat_plugin.tracing.copying import Copier
from qat_plugin.tracing.handlers import handler_of

# How far the same loss may differ, as between a CPU and a GPU.
_BETWEEN_MACHINES = 0.01


def run(options: argparse.Namespace) -> None:
    settings = options.run_settings
    team = Team()
    keras.utils.set_random_seed(settings.seed)
    if not team.is_chief:
        _assist(settings, team, options)
        return
    with contextlib.closing(RunFolder(options.output)) as folder:
        _lead(settings, folder, team, options.allow_code)


def _lead(settings: RunSettings, folder: RunFolder, team: Team, allow_code: bool) -> None:
    doing("Opening the model")
    model = start.open_start(settings, allow_code)
    settings = start.completed(folder.with_own_defaults(settings), model)
    resuming = folder.resumes(settings)
    folder.require_no_input(settings)
    if not settings.no_report:
        check_destination(folder.report, is_folder=False)
    check_exports(folder.path, settings.formats or [], settings.export_options())
    if model is None:
        model = qat.load_model(folder.float_model, compile=False) if resuming else start.build_start(settings)
    examples = Examples(settings, model, checked=resuming)
    team.require_an_example_each(examples.batch_size)
    if resuming and is_of_a_sample(folder.metrics["data"]["fingerprint"]):
        _complete_fingerprint(model, examples, folder)
    folder.begin(settings, {"model": start.fingerprint(settings), "data": examples.description}, resuming)
    folder.record(holds_pixels=all(map(holds_pixels, examples.sources)))
    run = Run(settings, examples, folder, team, allow_code)
    try:
        if resuming:
            stage(f"Going on from {folder.checkpoint}")
            qmodel = open_model(folder.checkpoint, allow_code, compile=True)
            settle(run, qmodel)
        else:
            model = _float_model(model, settings, examples, folder)
            qmodel = _calibrated(model, settings, examples, folder)
        doing("Waiting for the other workers")
        team.largest(steps_done(run))
        if folder.epochs_done < settings.epochs:
            stage(f"Fine-tuning on {team.replicas} devices" if team.replicas > 1 else "Fine-tuning")
            if frozen := qat.summary(qmodel).frozen_note():
                print(f"{frozen} To train all, start a run with --unfreeze.")
            fine_tune(run, qmodel, model if settings.distill else None)
        qmodel = better_of_start_and_end(qmodel, settings, examples, folder, allow_code)
        _deliver(None if is_quantized(model) else model, qmodel, settings, examples, folder)
    except KeyboardInterrupt:
        saved = f"{steps_done(run):,} of {settings.epochs * examples.steps:,} steps are saved in {folder.path}"
        print(f"\nqat-plugin: stopped. {saved}; the same command goes on from there.", file=sys.stderr)
        raise


def _complete_fingerprint(model: keras.Model, examples: Examples, folder: RunFolder) -> None:
    """An earlier release hashed only a few examples. The starting model's loss stands in for the others."""
    recorded = folder.metrics["data"]
    if recorded != examples.description | {"fingerprint": fingerprint_of_a_sample(examples.sources)}:
        return
    if "float" in folder.metrics:
        stage("Scoring the float model")
        compile_classifier(model, None, gives_logits(model, examples.calibration))
        loss = score(model, examples.validation)["loss"]
        if not math.isclose(loss, folder.metrics["float"]["loss"], rel_tol=_BETWEEN_MACHINES, abs_tol=1e-4):
            return
    folder.record(data=examples.description)


def _assist(own: RunSettings, team: Team, options: argparse.Namespace) -> None:
    """Train as a worker other than the chief. It takes the chief's settings, except for the paths of its files."""
    stage("Waiting for the chief")
    step = team.largest(0)
    folder = RunFolder(options.output, as_worker=True)
    elsewhere = QATError(f"The chief's run is not in {folder.path}. Give all workers one --output on a shared disk.")
    if "calibrated" not in folder.metrics:
        raise elsewhere
    settings = RunSettings(**folder.metrics["settings"] | {key: getattr(own, key) for key in PATH_KEYS})
    if folder.epochs_done == settings.epochs:
        return
    model = start.open_start(settings, options.allow_code) or qat.load_model(folder.float_model, compile=False)
    run = Run(settings, Examples(settings, model, checked=True), folder, team, options.allow_code)
    if run.examples.description != folder.metrics["data"]:
        raise QATError(f"{settings.data} is not the data that the chief has. Give all workers the same.")
    if steps_done(run) != step:
        raise elsewhere
    stage("Fine-tuning")
    fine_tune(run, None, model if settings.distill else None)


def _float_model(model: keras.Model, settings: RunSettings, examples: Examples, folder: RunFolder) -> keras.Model:
    if settings.new_head:
        stage("Fitting a new last layer")
        model = with_new_head(model, examples.plain(), len(examples.classes))
    if not start.is_file(settings):
        save_model(model, folder.float_model)
    return model


def _calibrated(model: keras.Model, settings: RunSettings, examples: Examples, folder: RunFolder) -> keras.Model:
    """The compiled model before any training, which is the first checkpoint."""
    qmodel = model
    figures = dict[str, Any]()
    rules = [qat.Rule(**rule) for rule in settings.rules]
    if settings.max_drop is not None:
        rules, figures["tuning"] = tuned(model, rules, settings, examples)
    stage("Calibrating")
    if not is_quantized(model) or target_of_files(model).name != settings.target:
        qmodel = qat.quantize(
            model,
            settings.scheme,
            calibration_data=examples.calibration,
            rules=rules,
            target=str(settings.target),
            dtype_policy=settings.dtype_policy,
        )
    elif not has_ranges(model):
        qat.calibrate(model, examples.calibration)
    if settings.unfreeze:
        unfreeze(qmodel)
    require_fitting_target(qmodel, settings.formats or [])
    require_fitting_options(qmodel, settings.formats or [], settings.device, settings.export_options())
    if settings.device:
        try_on_device(qmodel, settings.device, examples.shape)
    logits = gives_logits(qmodel if is_quantized(model) else model, examples.calibration)
    if not is_quantized(model):
        stage("Scoring the float model")
        compile_classifier(model, None, logits)
        figures["float"] = score(model, examples.validation)
        warn_of_guessing(figures["float"]["accuracy"], len(examples.classes))
    stage("Scoring the calibrated model")
    rate = keras.optimizers.schedules.CosineDecay(settings.learning_rate, max(settings.epochs, 1) * examples.steps)
    compile_classifier(qmodel, keras.optimizers.Adam(rate), logits)
    qmodel.optimizer.build(qmodel.trainable_variables)
    figures["calibrated"] = score(qmodel, examples.validation)
    judged = Judge(settings.metric, examples.validation, logits).of_stage(figures["calibrated"], qmodel)
    examples.require_unchanged()
    doing("Saving")
    save_model(_bare(qmodel), folder.calibrated_model)
    folder.record_with(qmodel, **figures, logits=logits, scores={"calibrated": judged})
    return qmodel


def _bare(qmodel: keras.Model) -> keras.Model:
    """Without the optimizer, which is twice the model's size."""
    if handler_of(qmodel) is not None:
        # It keeps its class, and holds the record of its quantizers itself.
        return Copier(share_weights=True)(qmodel)
    return type(qmodel)(qmodel.input, qmodel.output, name=qmodel.name)


def _deliver(
    model: keras.Model | None, qmodel: keras.Model, settings: RunSettings, examples: Examples, folder: RunFolder
) -> None:
    doing("Saving")
    save_model(_bare(qmodel), folder.model)
    metrics = folder.metrics
    # The report tells of any damage, once.
    with contextlib.nullcontext() if settings.no_report else hold_damage_warnings():
        exports, failures = export_each(
            qmodel,
            folder.path,
            settings.formats or [],
            examples.for_exports,
            examples.shape,
            settings.device,
            settings.export_options(),
            folder.description(),
        )
    examples.require_unchanged()
    done: dict[str, Any] = {e.format: dataclasses.asdict(e) | {"path": e.path.name} for e in exports}
    failed = {name: {"error": why} for name, why in failures.items()}
    folder.record(exports=metrics.get("exports", {}) | done | failed)

    if not settings.no_report:
        stage("Writing the report")
        scores = recorded_scores(model, settings, examples, metrics)
        page = report_of(examine(qmodel, examples.for_report, model, None, scores=scores), exports)
        examples.require_unchanged()
        page.save(folder.report)
        print(f"\n{page}")
    names = [name for name in ("float", "calibrated", "trained") if name in metrics]
    rows = [[name, f"{metrics[name]['accuracy']:.2%}", f"{metrics[name]['loss']:.4f}"] for name in names]
    print(f"\n{text_table(['Model', 'Accuracy', 'Loss'], rows if folder.epochs_done else rows[:-1])}")
    if folder.epochs_done and metrics["delivered"] == "calibrated":
        print(
            f"Fine-tuning made the {settings.metric} worse, so the files hold the calibrated model. {_remedy(qmodel)}"
        )
    elif metrics["trained"]["loss"] > metrics["calibrated"]["loss"]:
        print(f"Fine-tuning raised the loss. {_remedy(qmodel)}")
    ending = f"The files are in {folder.path}" if settings.no_report else f"Open {folder.report}"
    print(f"These are on {examples.description['validation']:,} validation examples. {ending}.")
    require_no_failures(failures)
    require_limit(settings, metrics)


def _remedy(qmodel: keras.Model) -> str:
    """For fine-tuning that did not help."""
    summary = qat.summary(qmodel)
    if summary.frozen_kernels > summary.kernels / 2:
        return f"{summary.frozen_note()} Try --unfreeze."
    return "Try a lower --learning-rate, --distill, or --epochs 0."
