"""The guard in `export` and `report`, and the tolerance of the comparison with the file."""

import dataclasses
import re

import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.cli.main import main
from qat_plugin.exporting import saved_model
from qat_plugin.exporting.litert.runtime import Runner
from tests.guard.models import SPREADS, alarms, detector, normal, off, quantized, with_a_kernel_behind
from tests.shapes import chain
from tests.support import crossentropy, dense_net, outputs, throughout

pytestmark = pytest.mark.once


def exported(qmodel, path, x, format="litert"):
    with alarms() as found:
        report = qat.export(qmodel, path, format=format, validation_data=x, allow_damage=True)
    assert len(found) <= 1
    return report, next(iter(found), None)


def reported(qmodel, x, **options):
    with alarms() as found:
        report = qat.report(qmodel, x, **options)
    assert len(found) <= 1
    return report, next(iter(found), None)


def test_damage_leads_the_export_and_the_report(tmp_path):
    joined, _, x = detector()
    model = with_a_kernel_behind(joined)
    qmodel, first = quantized(model, x, target="litert", rules=[qat.Rule("each", activation_bits=8)])
    file, alarm = exported(qmodel, tmp_path / "model.tflite", x)
    assert alarm == first
    assert file.top1_agreement is None
    report, alarm = reported(qmodel, x, float_model=model, exports=file)
    assert alarm == first == repr(report).splitlines()[0]
    assert "Nothing" not in repr(report)
    report.save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.index("almost no levels") < page.index("What is quantized?") < page.index("<td>channels 4 to 6</td>")


def test_the_command_warns_once(tmp_path):
    joined, _, x = detector()
    rules = [qat.Rule("each", activation_bits=8)]
    model = qat.quantize(with_a_kernel_behind(joined), target="litert", rules=rules)
    model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", x=x)
    files = [str(tmp_path / name) for name in ("model.keras", "data.npz", "report.html")]
    with alarms() as found:
        assert main(["report", *files[:2], "-o", files[2], "--formats", "litert"]) == 0
    assert len(found) == 1


def test_probabilities_finer_than_the_files_scale(tmp_path):
    logits, x = chain((8,), layers.Dense(1000)), normal(64, 8)
    model = keras.Model(logits.input, layers.Softmax(name="probabilities")(logits.output))
    qmodel, alarm = quantized(model, x, target="litert")
    assert alarm is None
    with alarms() as found:
        file = qat.export(qmodel, tmp_path / "model.tflite", format="litert", int8_io=True, allow_damage=True)
    assert "the tensor 'probabilities.quant' are finer than the scale of 1/256" in found[0]
    assert found[0].endswith("Take the last softmax out of the model, and apply it to the file's output.")
    assert repr(reported(qmodel, x, exports=file)[0]).startswith(found[0])

    assert reported(qmodel, x)[1] is exported(qmodel, tmp_path / "model.tflite", x)[1] is None
    (probabilities,) = Runner((tmp_path / "model.tflite").read_bytes()).run([x])
    assert off(outputs(model, x)[0], probabilities) < 0.1


@pytest.mark.parametrize("factor", [1 / 255, 255])
def test_ranges_from_data_on_another_scale(factor, tmp_path):
    model, x = dense_net(), normal(64, 6)
    qmodel, _ = quantized(model, x * factor)
    assert 'qat.calibrate(qmodel, data, "max")' in exported(qmodel, tmp_path / "m", x, "saved_model")[1]
    with alarms() as found:
        qat.calibrate(qmodel, x, "max")
    assert not found
    assert off(outputs(model, x)[0], outputs(qmodel, x)[0]) < 0.05


@pytest.mark.slow
def test_the_reports_rules_heal_and_each_output_has_its_error():
    inputs = keras.Input((3,))
    heads = [layers.Dense(1, name=name)(inputs[:, index : index + 1]) for index, name in enumerate(["large", "other"])]
    model, x = keras.Model(inputs, [*heads, layers.Dense(1, name="small")(inputs)]), normal(64, 3) * SPREADS
    model.get_layer("small").kernel.assign(np.float32([[0], [0], [1]]))
    report, alarm = reported(quantized(model, x, rules=[qat.Rule("small", activation_bits=8)])[0], x)
    assert "the output 'small' is" in alarm
    report, alarm = reported(quantized(model, x, rules=report.rules)[0], x, float_model=model)
    assert alarm is None
    assert re.search(r"large [\d.]+%, other [\d.]+%, small [\d.]+%", repr(report))


def test_a_model_that_was_trained_with_few_bits_is_no_damage_unless_it_got_worse(tmp_path):
    """Its float weights have drifted but round as before, and it has learned what the float model never knew."""
    model, x = dense_net(16), normal(256, 6)
    y = x[:, :3].argmax(-1)
    qmodel = qat.quantize(model, dataclasses.replace(throughout("w4a4"), weight_bits=2, activation_bits=3))
    # At a constant rate, the last flips of two-bit weights would decide the accuracy.
    qmodel.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 240)), crossentropy())
    qmodel.fit(x, y, epochs=30, verbose=0)
    file, alarm = exported(qmodel, tmp_path / "m", (x, y), "saved_model")
    assert alarm is None
    assert file.accuracy > 0.8
    assert reported(qmodel, (x, y), float_model=model, max_samples=32)[1] is None
    old_answers = outputs(model, x)[0].argmax(-1)
    assert "different weights" in reported(qmodel, (x, old_answers), float_model=model, max_samples=32)[1]


def with_faulty_outputs(monkeypatch, fault):
    write = saved_model.write

    def faulty(job, path):
        artifact = write(job, path)
        return dataclasses.replace(artifact, run=lambda inputs: [fault(artifact.run(inputs)[0])])

    monkeypatch.setattr(saved_model, "write", faulty)


def test_a_noisy_model_does_not_excuse_a_wrong_file(tmp_path, monkeypatch):
    model, x = dense_net(32), normal(64, 6)
    qmodel, _ = quantized(model, x, qat.Scheme(activation_bits=2))
    assert off(outputs(model, x)[0], outputs(qmodel, x)[0]) > 0.4
    assert exported(qmodel, tmp_path / "m", x, "saved_model")[0].relative_error < 0.01
    with_faulty_outputs(monkeypatch, lambda values: 1.2 * values)
    with pytest.raises(qat.QATError, match=r"disagrees with the model: its outputs are 20\.0% off"):
        qat.export(qmodel, tmp_path / "m", format="saved_model", validation_data=x)


def test_large_channels_do_not_hide_small_ones_that_the_file_lost(tmp_path, monkeypatch):
    model, _, x = detector()
    with_faulty_outputs(monkeypatch, lambda values: values * (np.arange(7) < 4))
    with pytest.raises(qat.QATError, match=r"disagrees with the model: .* off in channels? [456]"):
        qat.export(quantized(model, x)[0], tmp_path / "m", format="saved_model", validation_data=x)


@pytest.mark.parametrize(
    ("last", "shape", "labels", "shown"),
    [
        (layers.Identity, (6,), None, True),
        (layers.Softmax, (5, 6), None, True),
        (layers.Identity, (5, 6), np.zeros((16, 5), int), True),
        (layers.Identity, (5, 6), None, False),
        (layers.Identity, (6,), normal(16, 3), False),
        (lambda: layers.Activation("sigmoid"), (6,), None, False),
        (lambda: layers.Rescaling(SPREADS), (6,), None, False),
        (layers.UnitNormalization, (6,), None, False),
        (layers.UnitNormalization, (6,), np.zeros(16, int), False),
        (layers.GlobalAveragePooling1D, (5, 6), None, False),
        (layers.Identity, (6,), np.arange(16), False),
    ],
    ids=[
        "logits",
        "segmentation",
        "labelled positions",
        "feature map",
        "regression",
        "attributes",
        "uneven",
        "embedding",
        "labelled embedding",
        "pooled features",
        "ids",
    ],
)
def test_top_1_agreement_is_for_class_scores(last, shape, labels, shown, tmp_path):
    x = normal(16, *shape)
    qmodel, _ = quantized(chain(shape, layers.Dense(3), last()), x)
    report, _ = exported(qmodel, tmp_path / "m", (x, labels), "saved_model")
    assert report.top1_agreement == (1 if shown else None)
