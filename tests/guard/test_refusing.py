"""`export` refuses a model that is ruined now, whatever calibration said before."""

import keras
import numpy as np
import pytest

import qat_plugin as qat
from qat_plugin.cli.main import main
from tests.guard.models import detector, outlier_token, quantized
from tests.support import assert_same, outputs, reloaded

pytestmark = [pytest.mark.once, pytest.mark.allow_minor_warnings]
RULES = [qat.Rule("last", activation_bits=8)]
REFUSAL = "Quantization damages the model.*allow_damage=True"


def ruined():
    model, x = outlier_token()
    qmodel, alarm = quantized(model, x, rules=RULES)
    assert alarm
    return model, qmodel, x


def export(qmodel, folder, **options):
    return qat.export(qmodel, folder / "model.onnx", format="onnx", **options)


def set_gain(qmodel, first):
    """As if it had been trained."""
    gain = qmodel.get_layer("gain")
    gain.gamma.assign(np.where(np.arange(8) == 0, first, 1))


def test_a_ruined_model_is_refused_with_data_and_without(tmp_path):
    _, qmodel, x = ruined()
    for data in None, x:
        with pytest.raises(qat.QATError, match=REFUSAL):
            export(qmodel, tmp_path, validation_data=data)
        assert not list(tmp_path.iterdir())
    with pytest.warns(qat.QATWarning, match="Quantization damages"):
        assert "A rule of yours" in export(qmodel, tmp_path, allow_damage=True).details["Damage"]


def test_the_verdict_goes_wherever_the_weights_do(tmp_path):
    model, qmodel, _ = ruined()
    qmodel.save_weights(tmp_path / "m.weights.h5")
    fresh = qat.quantize(model, rules=RULES, keep_class=True)
    fresh.load_weights(tmp_path / "m.weights.h5")
    for copy in fresh, reloaded(qmodel, tmp_path), qat.freeze(qmodel):
        with pytest.raises(qat.QATError, match=REFUSAL):
            export(copy, tmp_path)


def test_a_model_is_judged_again_once_its_weights_have_changed(tmp_path):
    _, qmodel, x = ruined()
    qmodel.compile(keras.optimizers.SGD(1e-9), "mse")
    qmodel.fit(x, np.zeros((len(x), 7, 3)), verbose=0)
    with pytest.raises(qat.QATError, match=REFUSAL):
        export(qmodel, tmp_path)
    set_gain(qmodel, 1)
    qmodel.get_layer("gain.quant").set_scale(4 / 127)
    assert len(export(qmodel, tmp_path).not_checked) == 1
    # No examples are saved, so nothing is left to judge this one by.
    assert "the weights have changed since" in " ".join(export(reloaded(qmodel, tmp_path), tmp_path).not_checked)


def test_damage_that_training_brought_is_refused_and_calibration_mends_it(tmp_path):
    model, x = outlier_token(1)
    qmodel, _ = quantized(model, x)
    set_gain(qmodel, 200)
    quantizer = qmodel.get_layer("gain.quant")
    quantizer.set_scale(float(quantizer.scale()) * 160)
    with pytest.raises(qat.QATError, match=r"Call qat\.calibrate\(qmodel, data\) on such data"):
        export(qmodel, tmp_path)
    qat.calibrate(qmodel, x)
    assert "Mended with" in export(qmodel, tmp_path).details


def test_int8_ends_that_calibration_found_ruinous_are_refused(tmp_path):
    model, _, x = detector()
    qmodel, _ = quantized(model, x, target="litert")
    with pytest.raises(qat.QATError, match=r"as separate outputs.*allow_damage"):
        qat.export(qmodel, tmp_path / "model.tflite", format="litert", int8_io=True)


def test_a_refusal_after_fit_loses_no_training(tmp_path):
    model, qmodel, x = ruined()
    qmodel.compile(keras.optimizers.SGD(1e-9), "mse")
    callback = qat.callbacks.ExportModel(tmp_path / "model.onnx", format="onnx")
    with pytest.raises(qat.QATError, match=r"The trained weights are in .*model\.onnx\.refused\.weights\.h5"):
        qmodel.fit(x, model(x), callbacks=[callback], verbose=0)
    fresh = qat.quantize(model, rules=RULES)
    fresh.load_weights(tmp_path / "model.onnx.refused.weights.h5")
    assert_same(outputs(qmodel, x), outputs(fresh, x))


def test_the_command_line(tmp_path, capsys):
    ruined()[1].save(tmp_path / "model.keras")
    command = ["export", str(tmp_path / "model.keras"), str(tmp_path / "model.onnx"), "--format", "onnx"]
    assert main(command) == 1
    assert "--allow-damage" in capsys.readouterr().err
    with pytest.warns(qat.QATWarning, match="Quantization damages"):
        assert main([*command, "--allow-damage"]) == 0
